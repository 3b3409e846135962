"""The OpenAPI description of the routes, made from their handlers and types."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from vit_deploy import __version__

_BYTES = {"type": "string", "format": "binary"}
_TEXTS = {"type": "array", "items": {"type": "string"}}


class Operation(NamedTuple):
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]  # its docstring is the summary
    reply: Any  # the type of its JSON
    options: type | None = None  # its query's parameters
    other_type: str | None = None  # a media type that it gives besides JSON
    body: type | None = None  # of its request's JSON; a POST without one takes images
    form_fields: tuple[str, ...] = ()  # options that a form of images may hold


class Error(msgspec.Struct):
    detail: str


def document(operations: Sequence[Operation]) -> dict[str, Any]:
    replies = [Error, *(kind for operation in operations for kind in (operation.reply, operation.body) if kind)]
    references, schemas = msgspec.json.schema_components(replies, ref_template="#/components/schemas/{name}")
    json_of = {kind: {"application/json": {"schema": ref}} for kind, ref in zip(replies, references, strict=True)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "vit-deploy", "version": __version__},
        "paths": {each.path: {each.method.lower(): _described(each, json_of)} for each in operations},
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],  # a key only if the server was given one
    }


def _described(operation: Operation, json_of: dict[Any, Any]) -> dict[str, Any]:
    other = {operation.other_type: {"schema": _BYTES}} if operation.other_type else {}
    described: dict[str, Any] = {
        "operationId": operation.handler.__name__,
        "summary": operation.handler.__doc__,
        "responses": {
            "200": {"description": "The answer.", "content": json_of.get(operation.reply, {}) | other},
            "default": {"description": "Why there is no answer.", "content": json_of[Error]},
        },
    }
    if operation.options:
        fields = msgspec.json.schema(operation.options)["$defs"][operation.options.__name__]["properties"]
        described["parameters"] = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    if operation.body:
        return described | {"requestBody": {"required": True, "content": json_of[operation.body]}}
    return described | ({"requestBody": _images(operation.form_fields)} if operation.method == "POST" else {})


def _images(form_fields: Sequence[str]) -> dict[str, Any]:
    properties = {"files": {"type": "array", "items": _BYTES}, **dict.fromkeys(form_fields, _TEXTS)}
    form = {"type": "object", "properties": properties, "required": ["files"]}
    return {
        "description": "One image's bytes, or a form of image files.",
        "required": True,
        "content": {"application/octet-stream": {"schema": _BYTES}, "multipart/form-data": {"schema": form}},
    }
