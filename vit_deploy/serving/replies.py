"""What the routes share: JSON replies, errors, and the refusal of what the model lacks."""

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from vit_deploy.runtime.model import Model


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


def shape_of(model: Model, name: str) -> tuple[int, ...]:
    shapes = {output.name: output.shape for output in model.outputs}
    if name not in shapes:
        raise HTTPException(404, f"This model has no {name[:100]!r} output, only {', '.join(shapes)}. /run gives them.")
    return shapes[name]


def require_text(model: Model) -> None:
    if model.require_manifest().text is None:
        raise HTTPException(400, "This model has no text tower. Export it again with --text, or send images.")
