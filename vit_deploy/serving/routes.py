"""The routes. Each declares its options and its reply once, for the checks and for /openapi.json."""

import asyncio
import io
import math
import zipfile
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vit_deploy.artefact.spec import FREE
from vit_deploy.bulk.rows import nine_digits
from vit_deploy.images.batches import batched
from vit_deploy.images.decode import Named
from vit_deploy.pictures.encoding import npy
from vit_deploy.runtime.answers.classes import Prediction
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.model import Model
from vit_deploy.runtime.text import MAX_CHARACTERS
from vit_deploy.serving import answers, embeddings, openapi
from vit_deploy.serving.answers import DetectOptions, Found, MapOptions
from vit_deploy.serving.embeddings import EmbeddingList, EmbeddingsRequest, InfinityModelList, ModelList
from vit_deploy.serving.openapi import Operation
from vit_deploy.serving.options import ImageOptions, options_of
from vit_deploy.serving.replies import (
    NPY,
    advice,
    as_json,
    embedding_width,
    in_turn,
    require_text,
    reserve_reply,
    shape_of,
)
from vit_deploy.serving.service import Service
from vit_deploy.serving.uploads import read_images

MAX_LABELS = 1_000
MAX_JSON_VALUES = 2_000_000  # in a reply of /run; about 25 MB of text
MAX_NPZ_VALUES = 64_000_000  # 256 MB of float32
MAX_PREDICTIONS = 500_000  # in a reply of /classify

_NPZ = "application/x-npz"
_LABEL_FIELDS = ("labels", "template")  # a form may hold them, as an address has no room for many
_NONE: list[str] = msgspec.field(default_factory=list)
_JSON_VALUE_BYTES = 16
_PREDICTION_BYTES = 300  # as an object and as text, less its label


class ClassifyOptions(ImageOptions):
    top_k: Annotated[int, Meta(ge=1, description="A whole number of at least 1: the classes to give per image.")] = 5
    output: Annotated[str, Meta(description="The name of the head, if the model has several.")] = "logits"
    labels: Annotated[list[str], Meta(description="Texts to choose from. Repeat it, or put commas between them.")] = (
        _NONE
    )
    template: Annotated[list[str], Meta(description="A sentence with {} to put each label in. It may be repeated.")] = (
        _NONE
    )


class EmbedOptions(ImageOptions):
    normalize: Annotated[bool, Meta(description="true or false: whether to scale each vector to unit length.")] = False


class RunOptions(ImageOptions):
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
    options = options_of(request, ClassifyOptions)
    fields: dict[str, list[str]] = {name: [] for name in _LABEL_FIELDS}
    images = await read_images(request, service.require_room, fields)
    labels, templates = options.labels, options.template
    if labels or templates or any(fields.values()):
        labels, templates = _labels_and_templates(options, fields)
        fields.clear()  # the form's parser refers to it, and waits for the collector
    with service.answering(len(images)) as model:
        if labels:
            require_text(model)
        else:
            shape = shape_of(model, options.output)
            if not model.require_manifest().specs[options.output].scoring:
                raise HTTPException(422, f"The output {options.output!r} is no list of classes. {advice(model)}")
        count = len(images) * min(options.top_k, len(labels) or shape[0])
        if count > MAX_PREDICTIONS:
            raise HTTPException(
                413,
                f"The reply would have {count:,} predictions, and the limit is {MAX_PREDICTIONS:,}. "
                "Send fewer images, or lower top_k.",
            )
        reserve_reply(request, count * (_PREDICTION_BYTES + (max(map(len, labels)) if labels else 0)))
        predictions = await model.aclassify(
            images,
            options.top_k,
            output=options.output,
            labels=labels or None,
            template=templates or None,
            size=options.size_for(model),
        )
    return as_json(Predictions(predictions))


async def embed(service: Service, request: Request) -> Response:
    """Gives one vector for each image."""
    options = options_of(request, EmbedOptions)
    images = await read_images(request, service.require_room)
    with service.answering(len(images)) as model:
        embedding_width(model)
        vectors = await model.aembed(images, options.normalize, size=options.size_for(model))
    if _accepts(request, NPY):
        return Response(npy(vectors), media_type=NPY)
    return as_json(Embeddings(nine_digits(vectors)))


async def run(service: Service, request: Request) -> Response:
    """Gives the model's outputs as they are, with a row for each image."""
    options, binary = options_of(request, RunOptions), _accepts(request, _NPZ)
    images = await read_images(request, service.require_room)
    with service.answering(len(images)) as model:
        wanted = options.outputs.split(",") if options.outputs else [output.name for output in model.outputs]
        shapes = {name: shape_of(model, name) for name in (map(str.strip, wanted) if options.outputs else wanted)}
        size = options.size_for(model)
        if any(FREE in shape for shape in shapes.values()):
            outputs = await _run_ragged(request, model, images, list(shapes), size)
        else:
            _reserve_values(request, model, {name: len(images) * math.prod(shape) for name, shape in shapes.items()})
            batches = await model.calls.arun(images, "rgb", lambda rows: {name: rows[name] for name in shapes}, size)
            outputs = {name: np.concatenate([batch.pop(name) for batch in batches]) for name in shapes}
    return await in_turn(_npz if binary else _outputs_json, outputs)


async def _run_ragged(
    request: Request, model: Model, images: list[Named], names: list[str], size: object
) -> dict[str, Any]:
    """How large these outputs are shows only as they come, so the limits are applied after each batch."""
    outputs: dict[str, list[Any]] = {name: [] for name in names}
    for batch in batched(images, model.calls.batch_size):
        for row in await model.calls.aanswer(batch, "rgb", lambda each: [each.outputs[name] for name in names], size):
            for name, values in zip(names, row, strict=True):
                outputs[name].append(values)
        _reserve_values(request, model, {name: sum(row.size for row in rows) for name, rows in outputs.items()})
        if _accepts(request, _NPZ) and any(row.shape != rows[0].shape for rows in outputs.values() for row in rows):
            raise HTTPException(
                422,
                "These images give outputs of different shapes, and an array has one. "
                "Add size=HEIGHTxWIDTH, send one image at a time, or take JSON.",
            )
    return outputs


def _reserve_values(request: Request, model: Model, counts: dict[str, int]) -> None:
    values, binary = sum(counts.values()), _accepts(request, _NPZ)
    if values > (MAX_NPZ_VALUES if binary else MAX_JSON_VALUES):
        raise HTTPException(
            413,
            f"The reply would have {values:,} values. The limit is {MAX_JSON_VALUES:,} in JSON, and "
            f"{MAX_NPZ_VALUES:,} with the header Accept: {_NPZ}. Send fewer images, or name fewer outputs.",
        )
    size = sum(counts.get(output.name, 0) * np.dtype(output.dtype).itemsize for output in model.outputs)
    reserve_reply(request, size if binary else values * _JSON_VALUE_BYTES)


async def health(service: Service, request: Request) -> Response:
    """Gives 200 if the model answers, and 503 if it is loading or failing. It needs no key."""
    await service.require_health()
    return as_json(Health("ok"))


async def info(service: Service, request: Request) -> Response:
    """Describes the artefact, and what runs it."""
    return as_json(service.loaded.info)


async def metrics(service: Service, request: Request) -> Response:
    """Gives Prometheus metrics."""
    return Response(await asyncio.to_thread(service.metrics.text), media_type=CONTENT_TYPE_LATEST)


async def describe(service: Service, request: Request) -> Response:
    """Gives this description of the routes."""
    return as_json(openapi.document(OPERATIONS))


OPERATIONS = (
    Operation("POST", "/classify", classify, Predictions, ClassifyOptions, form_fields=_LABEL_FIELDS),
    Operation("POST", "/embed", embed, Embeddings, EmbedOptions, other_type=NPY),
    Operation("POST", "/detect", answers.detect, list[Found | list[Found]], DetectOptions),
    Operation("POST", "/segment", answers.segment, None, MapOptions, other_type=answers.PNG),
    Operation("POST", "/depth", answers.depth, None, MapOptions, other_type=NPY),
    Operation("POST", "/run", run, Outputs, RunOptions, other_type=_NPZ),
    Operation("POST", "/v1/embeddings", embeddings.embeddings, EmbeddingList, body=EmbeddingsRequest),
    Operation("GET", "/v1/models", embeddings.models, ModelList),
    Operation("POST", "/embeddings", embeddings.infinity_embeddings, EmbeddingList, body=EmbeddingsRequest),
    Operation("GET", "/models", embeddings.infinity_models, InfinityModelList),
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


def _labels_and_templates(options: ClassifyOptions, fields: dict[str, list[str]]) -> tuple[list[str], list[str]]:
    for name, given in fields.items():
        if given and getattr(options, name):
            raise HTTPException(422, f"The parameter {name} is given both in the address and in the form.")
    labels, templates = fields["labels"] or options.labels, fields["template"] or options.template
    if len(labels) == 1:
        labels = labels[0].split(",", MAX_LABELS)
    if len(labels) * max(len(templates), 1) > MAX_LABELS:
        raise HTTPException(413, f"A request may have up to {MAX_LABELS:,} labels, counting each in each template.")
    for text in (*labels, *templates):
        if "\n" in text:
            raise HTTPException(422, f"{text[:40]!r} has a line break. Repeat labels, or put commas between them.")
    longest = max(map(len, labels), default=0)
    if any(len(template) + template.count("{}") * longest > MAX_CHARACTERS for template in templates or ["{}"]):
        raise HTTPException(413, f"A label in its template may have up to {MAX_CHARACTERS:,} characters.")
    return labels, templates


def _accepts(request: Request, media_type: str) -> bool:
    return media_type in request.headers.get("accept", "").lower()


def _outputs_json(outputs: Arrays) -> Response:
    return as_json(Outputs({name: _as_lists(rows) for name, rows in outputs.items()}))


def _as_lists(rows: Any) -> list[Any]:
    if isinstance(rows, list):
        return [_as_lists(row[None])[0] for row in rows]
    return nine_digits(rows) if rows.dtype.kind == "f" else rows.tolist()


def _npz(outputs: Arrays) -> Response:
    """`np.savez` would take an output that is named `file` for its own argument."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, rows in outputs.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, rows)
    return Response(file.getvalue(), media_type=_NPZ)
