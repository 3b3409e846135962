"""What the routes share: JSON replies, errors, and the refusal of what the model lacks."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.runtime.answers.choice import METHODS
from vit_deploy.runtime.model import Model
from vit_deploy.system.threads import ThreadPool

NPY = "application/x-npy"

_METHOD_ROUTES = ("classify", "embed", "detect", "segment", "depth")

_encoder = ThreadPool(1, "vit-deploy-encode")


async def in_turn(encode: Callable[..., Response], *arguments: Any) -> Response:
    """Encoding takes several times a reply's size for a moment, so replies take turns on a thread of their own."""
    return await asyncio.wrap_future(_encoder.submit(encode, *arguments))


def as_json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")


def as_error(path: str, error: HTTPException) -> Response:
    """OpenAI's and Infinity's clients read `error`. Jina's read `detail`, as on the other routes."""
    document: dict[str, object] = {"detail": error.detail}
    if path.startswith("/v1/") or path in ("/embeddings", "/models"):
        kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
        document["error"] = {"message": error.detail, "type": kind, "param": None, "code": str(error.status_code)}
    return Response(msgspec.json.encode(document), error.status_code, error.headers, "application/json")


def reserve_reply(request: Request, size: int) -> None:
    """Sets memory aside before a reply that may be large is computed, or raises 429. See `AdmissionMiddleware`."""
    request.scope["state"]["reserve_reply"](size)


def routes_for(manifest: Manifest) -> list[str]:
    """Returns the routes for images that suit a model."""
    methods = {METHODS.get(spec.kind) for spec in manifest.specs.values()} | {"classify" if manifest.text else None}
    return [*(f"/{method}" for method in _METHOD_ROUTES if method in methods), "/run"]


def advice(model: Model) -> str:
    *routes, raw = routes_for(model.require_manifest())
    return f"Use {' or '.join(routes)}, or {raw} for its raw outputs." if routes else f"Use {raw} for its raw outputs."


def embedding_width(model: Model) -> int:
    manifest = model.require_manifest()
    if manifest.embedding is None:
        raise HTTPException(404, f"This model has no embedding, only {', '.join(manifest.specs)}. {advice(model)}")
    return manifest.embedding.shape[0]


def shape_of(model: Model, name: str) -> tuple[int, ...]:
    shapes = {output.name: output.shape for output in model.outputs}
    if name not in shapes:
        detail = f"This model has no {name[:100]!r} output, only {', '.join(shapes)}. {advice(model)}"
        raise HTTPException(404, detail)
    return shapes[name]


def require_text(model: Model) -> None:
    if model.require_manifest().text is None:
        raise HTTPException(400, "This model has no text tower. Export it again with --text, or send images.")
