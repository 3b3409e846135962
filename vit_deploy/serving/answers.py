"""The routes for boxes, masks and depth maps, which are all in the photograph's own pixels."""

import math
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.pictures.encoding import mask_png, mask_type, npy
from vit_deploy.runtime.answers.boxes import Detections
from vit_deploy.runtime.answers.choice import ImageOutputs
from vit_deploy.runtime.model import Model
from vit_deploy.serving.options import ImageOptions, options_of
from vit_deploy.serving.replies import NPY, advice, as_json, in_turn, reserve_reply
from vit_deploy.serving.service import Service
from vit_deploy.serving.uploads import is_form, read_images

MAX_MAP_PIXELS = 64_000_000  # 256 MB of float32
PNG = "image/png"

_BOX_BYTES = 500  # as objects and as text, less its label
_GIVES = {"detect": "boxes", "segment": "mask", "depth": "depth map"}


class MapOptions(ImageOptions):
    output: Annotated[str, Meta(description="The name of the output, if the model has several of this kind.")] = ""


class DetectOptions(MapOptions):
    threshold: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Meta(description="A number from 0 to 1: the score that a box must pass. By default, its library's."),
    ] = None


class Corners(Struct):
    xmin: int
    ymin: int
    xmax: int
    ymax: int


class Found(Struct):
    score: float
    label: str
    box: Corners


async def detect(service: Service, request: Request) -> Response:
    """Gives an image's boxes, best first, as transformers' pipeline does. A form gets such a list for each file."""
    options = options_of(request, DetectOptions)
    images = await read_images(request, service.require_room)
    with service.answering(len(images)) as model:
        spec, size = _spec(model, "detect", options.output), options.size_for(model)
        most = max(spec.shape[0], (spec.decoding and spec.decoding.top_k) or 0)
        reserve_reply(request, len(images) * most * (_BOX_BYTES + max(map(len, spec.labels), default=0)))
        found = await model.adetect(images, options.threshold, output=spec.name, size=size)
    return await in_turn(_boxes_json, found, is_form(request))


async def segment(service: Service, request: Request) -> Response:
    """Gives one image's mask, as a grey PNG of class ids at the image's size. /info has the classes' names."""
    return await _map(service, request, "segment")


async def depth(service: Service, request: Request) -> Response:
    """Gives one image's depth map, as float32 .npy bytes at the image's size."""
    return await _map(service, request, "depth")


async def _map(service: Service, request: Request, method: str) -> Response:
    """A small upload can stand for a huge photograph, so the reply is counted before it is brought to that size."""
    options = options_of(request, MapOptions)
    images = await read_images(request, service.require_room)
    with service.answering(len(images)) as model:
        spec, size = _spec(model, method, options.output), options.size_for(model)
        if len(images) > 1:
            raise HTTPException(413, f"/{method} takes one image. Send the others beside it, and they share batches.")
        (image,) = await model.calls.aanswer(images, "rgb", lambda image: image, size)
        if (pixels := math.prod(image.size)) > MAX_MAP_PIXELS:
            raise HTTPException(
                413,
                f"The reply would have {pixels:,} pixels, and the limit is {MAX_MAP_PIXELS:,}. Scale the image down.",
            )
        waiting = sum(values.nbytes for values in image.outputs.values())
        reserve_reply(request, waiting + pixels * (4 if method == "depth" else mask_type(spec).itemsize))
        return await in_turn(_map_file, model, spec, image)


def _spec(model: Model, method: str, output: str) -> OutputSpec:
    """The runtime's own messages name the server's files."""
    fitting = model.answers.outputs_for(method)
    if not fitting:
        raise HTTPException(404, f"This model gives no {_GIVES[method]}. {advice(model)}")
    if output not in fitting and (output or len(fitting) > 1):
        raise HTTPException(404 if output else 422, f"For /{method}, set output to {' or '.join(fitting)}.")
    return model.answers.spec(method, output or None)


def _map_file(model: Model, spec: OutputSpec, image: ImageOutputs) -> Response:
    if spec.kind == "depth":
        return Response(npy(model.answers.depth(spec.name)(image)), media_type=NPY)
    return Response(mask_png(model.answers.segment(spec.name)(image), spec), media_type=PNG)


def _boxes_json(images: list[Detections], nested: bool) -> Response:
    lists = [
        [
            Found(score, label, Corners(*map(int, corners)))  # the pipeline cuts off the fractions too
            for score, label, corners in zip(found.confidence.tolist(), found.labels, found.xyxy.tolist(), strict=True)
        ]
        for found in images
    ]
    return as_json(lists if nested else lists[0])
