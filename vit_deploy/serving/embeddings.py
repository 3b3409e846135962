"""OpenAI's embeddings API, with the fields that Infinity's and Jina's clients add. Nothing in it is ever fetched."""

import base64
import re
from functools import cache
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from vit_deploy.artefact.metrics import unit_rows
from vit_deploy.bulk.rows import nine_digits
from vit_deploy.images.decode import Named
from vit_deploy.serving.replies import as_json, embedding_width, require_text
from vit_deploy.serving.service import Service

Encoding = Literal["float", "base64", "binary", "ubinary"]

_DATA_URI = re.compile(r"\s*data:([\w.+-]+/[\w.+-]+)?(;[^,]{0,200})?,", re.IGNORECASE)
_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/]{32}")  # how JPEG, PNG, GIF and WebP begin


class Item(Struct, forbid_unknown_fields=True):
    text: str | None = None
    image: str | None = None
    bytes: str | None = None  # these two are LlamaIndex's names for an image
    url: str | None = None


class EmbeddingsRequest(Struct, forbid_unknown_fields=True):
    input: str | Item | list[str | Item]
    model: str | None = None  # a server has one, whatever a client calls it
    encoding_format: Encoding | None = None
    dimensions: int | None = None  # Infinity's clients send 0 for the model's own
    user: str | None = None
    modality: Literal["text", "image"] | None = None  # Infinity's
    embedding_type: Encoding | None = None  # this and the rest are Jina's
    encoding_type: Encoding | None = None
    late_chunking: bool = False
    normalized: bool = True
    truncate: bool = False
    task: str | None = None  # a model like CLIP embeds queries and passages alike


class _UnreadRequest(EmbeddingsRequest):
    """Its input is still JSON, so that the items can be counted before each becomes an object."""

    input: msgspec.Raw  # type: ignore[assignment]


class Embedding(Struct, kw_only=True):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str
    usage: Usage


class ListedModel(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "vit-deploy"


class ModelList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ListedModel]


class InfinityModel(Struct):
    id: str
    stats: dict[str, int]


class InfinityModelList(Struct):
    data: list[InfinityModel]


async def embeddings(service: Service, request: Request) -> Response:
    """Embeds texts and images, as OpenAI's clients ask."""
    if request.scope["query_string"]:
        raise HTTPException(400, "This route takes no parameters in its address. Put them in the JSON body.")
    service.require_room(1)
    body, items = _decoded(await request.body(), service)
    service.require_room(len(items), "texts and images")
    encoding = _encoding(body)
    texts, images = _texts_and_images(items, body.modality)
    with service.answering(len(items)) as model:
        width, tokens = embedding_width(model), 0
        if body.dimensions not in (None, 0, width):
            raise HTTPException(400, f"This model's embeddings have {width} dimensions, and cannot be shortened.")
        vectors = np.empty((len(items), width), "<f4")
        if texts:
            require_text(model)
            vectors[list(texts)], tokens = await model.on_text_thread(
                lambda encoder: encoder.embed(texts.values(), truncate=body.truncate)
            )
        if images:
            vectors[list(images)] = await model.aembed(list(images.values()))
    vectors = unit_rows(vectors) if body.normalized else vectors
    data = [Embedding(index=index, embedding=row) for index, row in enumerate(_encoded(vectors, encoding))]
    return as_json(EmbeddingList(data=data, model=model.path.stem, usage=Usage(tokens, tokens)))


async def models(service: Service, request: Request) -> Response:
    """Lists the one model, as OpenAI's clients ask."""
    return as_json(ModelList(data=[ListedModel(id=service.loaded.model.path.stem)]))


async def infinity_embeddings(service: Service, request: Request) -> Response:
    """Does what /v1/embeddings does, at the address that Infinity's clients use."""
    return await embeddings(service, request)


async def infinity_models(service: Service, request: Request) -> Response:
    """Lists the one model, as Infinity's clients ask."""
    return as_json(
        InfinityModelList([InfinityModel(service.loaded.model.path.stem, {"queue_absolute": service.queued})])
    )


def _decoded(content: bytes, service: Service) -> tuple[EmbeddingsRequest, list[str | Item]]:
    """Returns the request, and the items of its input."""
    try:
        body = msgspec.json.decode(content, type=_UnreadRequest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"The body is not an embeddings request: {str(error)[:200]}.") from None
    if body.late_chunking:
        raise HTTPException(400, "This model embeds each text by itself. Leave late_chunking out.")
    try:
        if content.count(b",") >= service.max_queue and _has_over(service.max_queue, body.input):
            service.require_room(service.max_queue + 1, "texts and images")
        given = msgspec.json.decode(body.input, type=str | Item | list[str | Item])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        detail = f"The input is wrong: {str(error)[:200]}. Send texts as strings, not as token ids."
        raise HTTPException(400, detail) from None
    if given == []:
        raise HTTPException(400, "The input is empty.")
    return body, given if isinstance(given, list) else [given]


def _has_over(limit: int, value: msgspec.Raw) -> bool:
    """Returns whether the JSON is a list of more than `limit` items, in memory that does not grow with the list."""
    return memoryview(value)[:1] == b"[" and _first_items(limit + 1).decode(value).last is not None


@cache
def _first_items(count: int) -> "msgspec.json.Decoder[Any]":
    """msgspec checks a list's length only once it has built it, but skips the items that a struct has no field for."""
    names = [*(f"item{index}" for index in range(count - 1)), "last"]
    fields = [(name, msgspec.Raw, None) for name in names]
    return msgspec.json.Decoder(msgspec.defstruct("FirstItems", fields, array_like=True))


def _encoding(body: EmbeddingsRequest) -> Encoding:
    given = {name for name in (body.encoding_format, body.embedding_type, body.encoding_type) if name}
    if len(given) > 1:
        raise HTTPException(400, "encoding_format, embedding_type and encoding_type differ. Give one of them.")
    return given.pop() if given else "float"


def _encoded(vectors: NDArray[np.float32], encoding: Encoding) -> list[Any]:
    if encoding == "float":
        return nine_digits(vectors)
    if encoding == "base64":
        return [base64.b64encode(row.tobytes()).decode() for row in vectors]
    signs = np.packbits(vectors > 0, axis=1).astype(int)  # eight to a byte
    rows: list[Any] = (signs - 128 if encoding == "binary" else signs).tolist()
    return rows


def _texts_and_images(items: list[str | Item], modality: str | None) -> tuple[dict[int, str], dict[int, Named]]:
    """Returns both by their places in the input."""
    texts, images = {}, {}
    for index, item in enumerate(items):
        if isinstance(item, str):
            is_image = modality == "image" if modality else _is_encoded_file(item)
            item = Item(image=item) if is_image else Item(text=item)
        given = [value for value in msgspec.structs.astuple(item) if value is not None]
        if len(given) != 1:
            raise HTTPException(400, f"Input {index} must have either a text or an image.")
        if item.text is None:
            images[index] = Named(_image_bytes(given[0], index), f"input {index}")
        elif _is_encoded_file(item.text):
            raise HTTPException(
                400, f'Input {index} is an encoded file, and was sent as a text. Send {{"image": ...}}.'
            )
        else:
            texts[index] = item.text
    return texts, images


def _is_encoded_file(text: str) -> bool:
    return bool(_DATA_URI.match(text) or _BASE64_IMAGE.match(text))


def _image_bytes(text: str, index: int) -> bytes:
    start = uri.end() if (uri := _DATA_URI.match(text)) else 0
    try:
        return base64.b64decode(text[start:].encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        raise HTTPException(
            400, f"Input {index} is not base64, bare or in a data URI. This server never fetches a URL or opens a path."
        ) from None
