"""A request's images. They are always bytes, so that nothing a client sends is taken for a path or an address."""

from collections.abc import Callable

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import Request

from vit_deploy.images.decode import Named
from vit_deploy.system.files import printable

_HOW = "Send an image's bytes as the body (curl --data-binary @cat.jpg), or files in a form (curl -F files=@cat.jpg)."
_MAX_FIELDS = 2_000  # of one name
_IN_MEMORY = {"MAX_MEMORY_FILE_SIZE": 1 << 62}  # the body's size is limited already


async def read_images(
    request: Request, require_room: Callable[[int], None], fields: dict[str, list[str]] | None = None
) -> list[Named]:
    """Returns the body as one image, or every file of a form. `require_room` raises if there are too many.

    A form's texts are added to the list of their name in `fields`, and are refused if there is none.
    """
    require_room(1)  # before the body is read
    if is_form(request):
        boundary = parse_options_header(_content_type(request))[1].get(b"boundary")
        return await _read_form(request, boundary, require_room, fields or {})
    body = b"".join([chunk async for chunk in request.stream()])
    if body[:100].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[", b'"')):
        raise HTTPException(400, f"The body is JSON, which this route does not take. {_HOW}")
    return [Named(body, "the request's body")]


def is_form(request: Request) -> bool:
    return _content_type(request).lower().startswith(b"multipart/form-data")


def _content_type(request: Request) -> bytes:
    return dict(request.scope["headers"]).get(b"content-type", b"")


async def _read_form(
    request: Request, boundary: bytes | None, require_room: Callable[[int], None], fields: dict[str, list[str]]
) -> list[Named]:
    """Starlette's own reader would pass over the last part of a form that is cut short."""
    images: list[Named] = []
    ended = []

    def on_file(file: File) -> None:
        require_room(len(images) + 1)
        file.file_object.seek(0)
        name = f"{_text(file.file_name) or 'the file'} (at index {len(images)})"
        images.append(Named(file.file_object.read(), name))
        file.close()

    def on_field(field: Field) -> None:
        name = _text(field.field_name)
        if name not in fields:
            raise HTTPException(
                400,
                f"The form's field {name!r} is not a file. "
                f"Options go in the address, as in /embed?normalize=true. {_HOW}",
            )
        if len(fields[name]) == _MAX_FIELDS:
            raise HTTPException(413, f"The form has over {_MAX_FIELDS:,} fields that are named {name}.")
        try:
            fields[name].append((field.value or b"").decode())
        except UnicodeDecodeError:
            raise HTTPException(400, f"The form's field {name!r} is not UTF-8 text.") from None

    try:
        parser = FormParser(
            "multipart/form-data", on_field, on_file, lambda: ended.append(True), boundary, config=_IN_MEMORY
        )
        async for chunk in request.stream():
            parser.write(chunk)
        if not ended:
            raise HTTPException(400, "The multipart form is cut short: it has no closing boundary.")
        if not images:
            raise HTTPException(400, f"The form has no files. {_HOW}")
        return images.copy()
    except FormParserError as error:
        raise HTTPException(400, f"The multipart form is malformed: {str(error)[:200]}") from None
    finally:
        images.clear()  # the parser and its callbacks refer to each other, and so wait for the collector


def _text(name: bytes | None) -> str:
    return printable((name or b"").decode(errors="surrogateescape"))[:200]
