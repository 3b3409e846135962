"""Any answer as a picture, alone or beside others for the same image."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from vit_deploy.errors import BadInput
from vit_deploy.images.decode import ImageLike
from vit_deploy.pictures.boxes import draw_boxes
from vit_deploy.pictures.classes import draw_classes
from vit_deploy.pictures.fields import draw_depth, draw_patches
from vit_deploy.pictures.lettering import line_of
from vit_deploy.pictures.marks import INK, PAPER
from vit_deploy.pictures.masks import draw_mask
from vit_deploy.pictures.photo import Photo, open_photo
from vit_deploy.runtime.answers.boxes import Detections
from vit_deploy.runtime.answers.classes import Prediction
from vit_deploy.runtime.answers.maps import Segmentation
from vit_deploy.system.arguments import checked_arguments

Drawable: TypeAlias = Detections | Segmentation | NDArray[Any] | Sequence[Prediction]


@checked_arguments
def plot(image: ImageLike, answer: Any, *, order: str = "rgb") -> Image.Image:
    """Draws what `detect`, `segment`, `depth`, `patches` or `classify` gave for one image, and returns an RGB picture.

    The picture is upright, and the image's longer side is brought to between 640 and 2048 pixels.
    `order="bgr"` is for OpenCV's arrays.
    """
    if order not in ("rgb", "bgr"):
        raise BadInput(f"order is 'rgb' or 'bgr', not {order!r}.")
    one = _of_one_image(answer)
    return draw(open_photo(image, bgr=order == "bgr"), one)


def side_by_side(image: ImageLike, answers: Mapping[str, Drawable]) -> Image.Image:
    """Draws each answer under its title. Depths and patch features are all coloured as the first one's are."""
    photo, each = open_photo(image), [_of_one_image(answer) for answer in answers.values()]
    return in_a_row(photo, {title: draw(photo, one, each[0]) for title, one in zip(answers, each, strict=True)})


def in_a_row(photo: Photo, titled: Mapping[str, Image.Image]) -> Image.Image:
    pictures = titled.values()
    size = photo.text_size
    top, step = 2 * size, max(picture.width for picture in pictures) + size
    page = Image.new("RGB", (len(pictures) * step - size, top + max(picture.height for picture in pictures)), PAPER)
    for index, (title, picture) in enumerate(titled.items()):
        page.paste(picture, (index * step, top))
        line_of(title, size, step - 2 * size).draw(ImageDraw.Draw(page), index * step + size / 2, top / 2, INK)
    return page


def draw(photo: Photo, answer: Drawable, like: Drawable | None = None) -> Image.Image:
    if isinstance(answer, Detections):
        return draw_boxes(photo, answer)
    if isinstance(answer, Segmentation):
        return draw_mask(photo, answer)
    if not isinstance(answer, np.ndarray):
        return draw_classes(photo, answer)
    if answer.dtype.kind != "f":
        return draw_mask(photo, Segmentation(answer.astype(np.int32), ()))
    scale = like if isinstance(like, np.ndarray) and like.shape == answer.shape else answer
    return (draw_depth if answer.ndim == 2 else draw_patches)(photo, answer, scale)


def _of_one_image(answer: Any) -> Drawable:
    """A model's methods give a list even for one image."""
    if isinstance(answer, Detections | Segmentation):
        return answer
    if isinstance(answer, np.ndarray) and answer.size:
        if (answer.ndim == 2 and answer.dtype.kind in "fiub") or (answer.ndim == 3 and answer.dtype.kind == "f"):
            return answer
    elif isinstance(answer, list | tuple) and answer:
        if all(isinstance(each, Prediction) for each in answer):
            return answer
        if len(answer) > 1:
            raise BadInput(f"These are {len(answer):,} answers, and a picture shows one. Pass that of this image.")
        return _of_one_image(answer[0])
    given = f"an array of shape {list(answer.shape)}" if isinstance(answer, np.ndarray) else type(answer).__name__
    raise BadInput(f"Cannot draw {given}. Pass what detect, segment, depth, patches or classify gave for the image.")
