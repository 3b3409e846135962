"""Masks, depth maps and pictures as the bytes of a file."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.errors import BadInput
from vit_deploy.runtime.answers.maps import UNSEEN, Segmentation


def mask_type(spec: OutputSpec) -> np.dtype[Any]:
    """All of a model's masks have one type, whose largest value marks the pixels that the model did not see."""
    classes = spec.classes or len(spec.labels)
    return np.dtype(np.uint8 if 0 < classes <= 255 else np.uint16)


def mask_png(mask: Segmentation, spec: OutputSpec) -> bytes:
    """The PNG is grey, because OpenCV would read a palette's colours in place of the ids."""
    unseen = np.iinfo(mask_type(spec)).max
    if not UNSEEN <= mask.class_id.min() <= mask.class_id.max() <= unseen:
        raise BadInput(
            f"The mask {spec.name!r} holds class ids outside 0 to {unseen:,}, which its PNG cannot hold.\n"
            "Read it in Python with Model.segment."
        )
    ids = mask.class_id.astype(mask_type(spec))  # UNSEEN wraps round to the largest value
    Image.fromarray(ids).save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()


def npy(values: NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def jpeg(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)  # or thin lines would lose their colour
    return file.getvalue()
