"""The routes."""

import io
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from vit_deploy.bulk.rows import nine_digits
from vit_deploy.images.decode import Named
from vit_deploy.runtime.model import Model
from vit_deploy.serving.service import Service
from vit_deploy.system.files import printable

T = TypeVar("T")

_COUNT = Annotated[int, msgspec.Meta(ge=1)]
_NPY = "application/x-npy"
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def application(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    app.add_exception_handler(Exception, _our_fault)

    async def classify(request: Request) -> Response:
        model, top_k = _model_with("logits", service), _parameter(request, "top_k", _COUNT, 5)
        images = await _uploads(request, service)
        return _json({"predictions": await service.answer(len(images), lambda: model.aclassify(images, top_k))})

    async def embed(request: Request) -> Response:
        model, normalize = _model_with("embedding", service), _parameter(request, "normalize", bool, False)
        images = await _uploads(request, service)
        vectors = await service.answer(len(images), lambda: model.aembed(images, normalize))
        if _NPY in request.headers.get("accept", "").lower():
            np.save(file := io.BytesIO(), vectors)
            return Response(file.getvalue(), media_type=_NPY)
        return _json({"embeddings": nine_digits(vectors)})

    # Plain routes: solving FastAPI's dependencies would cost as much as the rest of a request's HTTP.
    app.add_route("/classify", classify, methods=["POST"])
    app.add_route("/embed", embed, methods=["POST"])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        await service.require_health()
        return _json({"status": "ok"})

    @app.get("/info")
    async def info() -> Response:
        model = service.model
        return _json(service.info | {"backend": model.backend, "device": model.device_name})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _model_with(output: str, service: Service) -> Model:
    if output not in (names := [tensor.name for tensor in service.model.outputs]):
        raise HTTPException(404, f"This model has no {output!r} output, only {', '.join(names)}.")
    return service.model


async def _uploads(request: Request, service: Service) -> list[Named]:
    """Always bytes, so that nothing a client sends is taken for a path or an address."""
    service.require_room(1)  # before the body is read
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [Named(b"".join([chunk async for chunk in request.stream()]), "the request's body")]
    async with request.form(max_files=max(1000, service.max_queue)) as form:
        parts = form.getlist("files")
        files = [part for part in parts if not isinstance(part, str)]
        if not files or len(files) < len(parts):
            raise HTTPException(400, "Send each image as a file in the field 'files', as in: curl -F files=@cat.jpg")
        return [
            Named(await file.read(), f"{printable(file.filename or 'the file')[:200]} (at index {index})")
            for index, file in enumerate(files)
        ]


def _json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")


def _parameter(request: Request, name: str, kind: Any, default: T) -> T:
    if not request.scope["query_string"] or name not in request.query_params:
        return default
    try:
        return msgspec.convert(request.query_params[name], kind, strict=False)
    except msgspec.ValidationError:
        wanted = "true or false" if kind is bool else "a whole number of at least 1"
        raise HTTPException(422, f"{name} must be {wanted}.") from None


async def _our_fault(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": "The server failed. Its log says why."}, 500)
