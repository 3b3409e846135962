"""OpenAI's embeddings API, with the fields that Infinity's and Jina's clients add. Nothing in it is ever fetched."""

import base64
import re
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from vit_deploy.artefact.metrics import unit_rows
from vit_deploy.bulk.rows import nine_digits
from vit_deploy.images.decode import Named
from vit_deploy.serving.replies import as_json, require_text, shape_of
from vit_deploy.serving.service import Service

Encoding = Literal["float", "base64"]

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,")


class Item(Struct, forbid_unknown_fields=True):
    text: str | None = None
    image: str | None = None


class EmbeddingsRequest(Struct, forbid_unknown_fields=True):
    input: str | Item | list[str | Item]
    model: str | None = None  # a server has one, whatever a client calls it
    encoding_format: Encoding | None = None
    dimensions: int | None = None  # Infinity's clients send 0 for the model's own
    user: str | None = None
    modality: Literal["text", "image"] = "text"  # Infinity's
    embedding_type: Encoding | None = None  # this and the rest are Jina's
    normalized: bool = True
    truncate: bool = False
    task: str | None = None  # a model like CLIP embeds queries and passages alike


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


async def embeddings(service: Service, request: Request) -> Response:
    """Embeds texts and images, as OpenAI's clients ask."""
    service.require_room(1)
    body = _decoded(await request.body(), request)
    items = body.input if isinstance(body.input, list) else [body.input]
    service.require_room(len(items))
    texts, images = _texts_and_images(items, body.modality)
    with service.answering(len(items)) as model:
        (width,), tokens = shape_of(model, "embedding"), 0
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
    in_base64 = "base64" in (body.encoding_format, body.embedding_type)
    rows = [base64.b64encode(row.tobytes()).decode() for row in vectors] if in_base64 else nine_digits(vectors)
    data = [Embedding(index=index, embedding=row) for index, row in enumerate(rows)]
    return as_json(EmbeddingList(data=data, model=model.path.stem, usage=Usage(tokens, tokens)))


async def models(service: Service, request: Request) -> Response:
    """Lists the one model, as OpenAI's clients ask."""
    return as_json(ModelList(data=[ListedModel(id=service.loaded.model.path.stem)]))


def _decoded(content: bytes, request: Request) -> EmbeddingsRequest:
    if request.scope["query_string"]:
        raise HTTPException(400, "This route takes no parameters in its address. Put them in the JSON body.")
    try:
        body = msgspec.json.decode(content, type=EmbeddingsRequest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cure = " Send texts as strings, not as token ids." * ("$.input[" in str(error))
        raise HTTPException(400, f"The body is not an embeddings request: {str(error)[:200]}.{cure}") from None
    if body.input == []:
        raise HTTPException(400, "The input is empty.")
    if body.encoding_format and body.embedding_type not in (None, body.encoding_format):
        raise HTTPException(400, "encoding_format and embedding_type differ. Give one of them.")
    return body


def _texts_and_images(items: list[str | Item], modality: str) -> tuple[dict[int, str], dict[int, Named]]:
    """Returns both by their places in the input."""
    texts, images = {}, {}
    for index, item in enumerate(items):
        item = Item(**{modality: item}) if isinstance(item, str) else item
        if item.text is not None and item.image is None:
            texts[index] = item.text
        elif item.image is not None and item.text is None:
            images[index] = Named(_image_bytes(item.image, index), f"input {index}")
        else:
            raise HTTPException(400, f"Input {index} must have either a text or an image.")
    return texts, images


def _image_bytes(text: str, index: int) -> bytes:
    try:
        return base64.b64decode("".join(_DATA_URI.sub("", text, count=1).split()), validate=True)
    except ValueError:
        raise HTTPException(
            400, f"Input {index} is neither base64 nor a data URI. This server never fetches a URL or opens a path."
        ) from None
