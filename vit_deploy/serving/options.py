"""The parameters in a request's address."""

from functools import cache
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request

from vit_deploy.errors import BadInput
from vit_deploy.images.sizes import parse_size, with_size
from vit_deploy.runtime.model import Model

T = TypeVar("T")


class ImageOptions(Struct, kw_only=True):
    size: Annotated[
        str, Meta(description="For an export with a range of sizes: the shorter side, or HEIGHTxWIDTH, in pixels.")
    ] = ""

    def size_for(self, model: Model) -> tuple[int, ...] | None:
        try:
            size = parse_size(self.size) if self.size else None
            with_size(model.require_manifest().preprocessing, size)
        except BadInput as error:
            raise HTTPException(422, " ".join(str(error).replace("`", "").split())) from None
        return size


def options_of(request: Request, kind: type[T]) -> T:
    """Returns the query's parameters, and refuses any that is unknown, repeated or of the wrong type."""
    if not request.scope["query_string"]:
        return kind()
    types, values = _option_types(cast(type, kind)), dict[str, Any]()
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


@cache
def _option_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)
