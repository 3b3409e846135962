"""The routes. Each declares its options and its reply once, for the checks and for /openapi.json."""

import asyncio
import io
import math
import zipfile
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vit_deploy.bulk.rows import nine_digits
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.predictions import Prediction
from vit_deploy.serving import openapi
from vit_deploy.serving.embeddings import EmbeddingList, EmbeddingsRequest, ModelList, embeddings, models
from vit_deploy.serving.openapi import Operation
from vit_deploy.serving.replies import as_json, require_text, shape_of
from vit_deploy.serving.service import Service
from vit_deploy.serving.uploads import read_images

T = TypeVar("T")

MAX_LABELS = 1_000
MAX_JSON_VALUES = 2_000_000  # in a reply of /run; about 25 MB of text
MAX_NPZ_VALUES = 64_000_000  # 256 MB of float32

_NPY, _NPZ = "application/x-npy", "application/x-npz"


class ClassifyOptions(Struct):
    top_k: Annotated[int, Meta(ge=1, description="A whole number of at least 1: the classes to give per image.")] = 5
    output: Annotated[str, Meta(description="The name of the head, if the model has several.")] = "logits"
    labels: Annotated[list[str], Meta(description="Texts to choose from. Repeat it, or put commas between them.")] = []
    template: Annotated[
        list[str], Meta(description="A sentence with {} to put each label in. It may be repeated.")
    ] = []


class EmbedOptions(Struct):
    normalize: Annotated[bool, Meta(description="true or false: whether to scale each vector to unit length.")] = False


class RunOptions(Struct):
    outputs: Annotated[str, Meta(description="Names with commas between them. By default, every output.")] = ""


class Predictions(Struct):
    predictions: list[list[Prediction]]


class Embeddings(Struct):
    embeddings: list[list[float]]


class Outputs(Struct):
    outputs: dict[str, list[Any]]


class Health(Struct):
    status: Literal["ok"]


async def classify(service: Service, request: Request) -> Response:
    """Gives the likeliest classes of each image, best first."""
    options = _options(request, ClassifyOptions)
    labels = options.labels[0].split(",") if len(options.labels) == 1 else options.labels
    if len(labels) * max(len(options.template), 1) > MAX_LABELS:
        raise HTTPException(413, f"A request may have up to {MAX_LABELS:,} labels, counting each in each template.")
    images = await read_images(request, service.require_room)
    with service.answering(len(images)) as model:
        if labels:
            require_text(model)
        elif len(shape_of(model, options.output)) != 1:
            raise HTTPException(422, f"The output {options.output!r} is no list of classes. Ask /run for it.")
        predictions = await model.aclassify(
            images, options.top_k, output=options.output, labels=labels or None, template=options.template or None
        )
    return as_json(Predictions(predictions))


async def embed(service: Service, request: Request) -> Response:
    """Gives one vector for each image."""
    options = _options(request, EmbedOptions)
    images = await read_images(request, service.require_room)
    with service.answering(len(images)) as model:
        shape_of(model, "embedding")
        vectors = await model.aembed(images, options.normalize)
    if _accepts(request, _NPY):
        np.save(file := io.BytesIO(), vectors)
        return Response(file.getvalue(), media_type=_NPY)
    return as_json(Embeddings(nine_digits(vectors)))


async def run(service: Service, request: Request) -> Response:
    """Gives the model's outputs as they are, with a row for each image."""
    wanted, binary = _options(request, RunOptions).outputs, _accepts(request, _NPZ)
    images = await read_images(request, service.require_room)
    with service.answering(len(images)) as model:
        names = [name.strip() for name in wanted.split(",")] if wanted else [output.name for output in model.outputs]
        values = len(images) * sum(math.prod(shape_of(model, name)) for name in dict.fromkeys(names))
        if values > (MAX_NPZ_VALUES if binary else MAX_JSON_VALUES):
            raise HTTPException(
                413,
                f"The reply would have {values:,} values. The limit is {MAX_JSON_VALUES:,} in JSON, and "
                f"{MAX_NPZ_VALUES:,} with the header Accept: {_NPZ}. Send fewer images, or name fewer outputs.",
            )
        batches = await model.calls.arun(images, "rgb", lambda outputs: {name: outputs[name] for name in names})
    outputs = {name: np.concatenate([batch[name] for batch in batches]) for name in names}
    return await asyncio.to_thread(_npz if binary else _outputs_json, outputs)


async def health(service: Service, request: Request) -> Response:
    """Gives 200 if the model answers, and 503 if it is loading or failing. It needs no key."""
    await service.require_health()
    return as_json(Health("ok"))


async def info(service: Service, request: Request) -> Response:
    """Describes the artefact, and what runs it."""
    return as_json(service.loaded.info)


async def metrics(service: Service, request: Request) -> Response:
    """Gives Prometheus metrics."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def describe(service: Service, request: Request) -> Response:
    """Gives this description of the routes."""
    return as_json(openapi.document(OPERATIONS))


OPERATIONS = (
    Operation("POST", "/classify", classify, Predictions, ClassifyOptions),
    Operation("POST", "/embed", embed, Embeddings, EmbedOptions, other_type=_NPY),
    Operation("POST", "/run", run, Outputs, RunOptions, other_type=_NPZ),
    Operation("POST", "/v1/embeddings", embeddings, EmbeddingList, body=EmbeddingsRequest),
    Operation("GET", "/v1/models", models, ModelList),
    Operation("GET", "/health", health, Health),
    Operation("GET", "/info", info, dict),
    Operation("GET", "/metrics", metrics, None, other_type="text/plain"),
    Operation("GET", "/openapi.json", describe, dict),
)


def application(service: Service) -> ASGIApp:
    """Returns the ASGI application, which raises `HTTPException` for `AdmissionMiddleware` to answer."""
    operations = {operation.path: operation for operation in OPERATIONS}
    service.metrics.routes.update(operations)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if (operation := operations.get(scope["path"])) is None:
            raise HTTPException(404, f"There is no such route. This server has {', '.join(operations)}.")
        if operation.method != ("GET" if scope["method"] == "HEAD" else scope["method"]):
            raise HTTPException(405, f"Method Not Allowed. Use {operation.method}.", {"Allow": operation.method})
        response = await operation.handler(service, Request(scope, receive))
        await response(scope, receive, send)

    return app


def _options(request: Request, kind: type[T]) -> T:
    """Returns the query's parameters, and refuses any that is unknown, repeated or of the wrong type."""
    if not request.scope["query_string"]:
        return kind()
    types, values = get_type_hints(kind, include_extras=True), dict[str, Any]()
    for name, text in request.query_params.multi_items():
        if name not in types:
            raise HTTPException(422, f"There is no parameter {name[:100]!r}. This route takes {', '.join(types)}.")
        if get_origin(get_args(types[name])[0]) is list:
            values.setdefault(name, []).append(text)
            continue
        if name in values:
            raise HTTPException(422, f"The parameter {name} is given twice.")
        try:
            values[name] = msgspec.convert(text, types[name], strict=False)
        except msgspec.ValidationError:
            raise HTTPException(422, f"{name} is wrong. {get_args(types[name])[1].description}") from None
    return kind(**values)


def _accepts(request: Request, media_type: str) -> bool:
    return media_type in request.headers.get("accept", "").lower()


def _outputs_json(outputs: Arrays) -> Response:
    lists = {name: nine_digits(rows) if rows.dtype.kind == "f" else rows.tolist() for name, rows in outputs.items()}
    return as_json(Outputs(lists))


def _npz(outputs: Arrays) -> Response:
    """`np.savez` would take an output that is named `file` for its own argument."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, rows in outputs.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, rows)
    return Response(file.getvalue(), media_type=_NPZ)
