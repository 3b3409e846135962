"""decode="fast": JPEGs at a reduced scale, and Pillow's filters in SIMD arithmetic."""

import os
import threading
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.images.decode import Decoded, Named, Transposition, naming_failures, open_file
from vit_deploy.images.formats import JPEG_START
from vit_deploy.images.resize import Axis, cropped, flattened, stored_axes
from vit_deploy.system.packages import require

FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}  # it has no match for the others
_LEAST_SCALE = 2  # times the resized image: below that, JPEG's own scaling shows through the filter
_SMALL_BYTES, _SMALL_PIXELS = 1 << 20, 2_000_000

_thread = threading.local()  # a resizer keeps its buffers between calls, and takes one call at a time


class _Plan(NamedTuple):
    rows: Axis
    columns: Axis
    visible: tuple[int, int]  # width and height
    options: Any


def require_libraries() -> tuple[ModuleType, ModuleType]:
    return require("cykooz_resizer", "fast"), require("simplejpeg", "fast")


def can_do(preprocessing: Preprocessing) -> bool:
    return preprocessing.interpolation in FILTERS and preprocessing.pad != "before"


def least_size(preprocessing: Preprocessing, header: Decoded) -> tuple[int, int]:
    plan = _plan(header.size, header.turn, 1, preprocessing)
    return _LEAST_SCALE * plan.columns.resized, _LEAST_SCALE * plan.rows.resized


def fit(image: Decoded, preprocessing: Preprocessing) -> Image.Image:
    """Only what the crop keeps is computed, and it is turned upright when it is small."""
    plan = _plan(image.size, image.turn, image.reduction, preprocessing)
    picture = flattened(image.picture, preprocessing)
    small = Image.new(picture.mode, plan.visible, None)
    _tools().resizer.resize_pil(picture, small, plan.options)
    return cropped(small, plan.rows, plan.columns, preprocessing.fill, image.turn, only_visible=True)


def plain_jpeg(
    image: object, called: int | str | None, preprocessing: Preprocessing
) -> tuple[np.ndarray, tuple[int, int]] | None:
    """For a small file, Pillow's own work is a tenth of the whole. So the commonest kind goes around it.

    None unless it is a sound JPEG in colour that needs no turning, reducing or padding: Pillow judges all the rest.
    """
    content, tools = _small_file(image, called), _tools()
    if not content.startswith(JPEG_START) or b"Exif\0" in content or b"Orientation" in content:
        return None
    try:
        height, width, colours, _ = tools.jpeg.decode_jpeg_header(content)
        if colours != "YCbCr" or preprocessing.grey or height * width > _SMALL_PIXELS:
            return None
        plan = _plan((width, height), None, 1, preprocessing)
        reducible = min(height / plan.rows.resized, width / plan.columns.resized) >= 2 * _LEAST_SCALE
        if reducible or plan.visible != (plan.columns.kept, plan.rows.kept):
            return None
        pixels = tools.jpeg.decode_jpeg(content, buffer=tools.buffer)
    except ValueError:  # which it raises for the least flaw
        return None
    make, kind = tools.library.ImageData, tools.library.PixelType.U8x3
    small = make(*plan.visible, kind)
    tools.resizer.resize(make(width, height, kind, pixels.tobytes()), small, plan.options)
    return np.frombuffer(bytearray(small.get_buffer()), np.uint8).reshape(*plan.visible[::-1], 3), (height, width)


def _small_file(image: object, called: int | str | None) -> bytes:
    source = image.image if isinstance(image, Named) else image
    if isinstance(source, str | os.PathLike):
        with naming_failures(image, called), open_file(source) as file:
            size = os.fstat(file.fileno()).st_size
            return file.read(size) if size <= _SMALL_BYTES else b""
    return source if isinstance(source, bytes) and len(source) <= _SMALL_BYTES else b""


def _tools() -> threading.local:
    if not hasattr(_thread, "resizer"):
        _thread.library, _thread.jpeg = require_libraries()
        _thread.buffer = np.empty(3 * _SMALL_PIXELS, np.uint8)
        _thread.resizer = _thread.library.Resizer()
    return _thread


@lru_cache(maxsize=1024)
def _plan(size: tuple[int, int], turn: Transposition, reduction: float, preprocessing: Preprocessing) -> _Plan:
    library = _tools().library
    rows, columns = stored_axes(size, turn, preprocessing)
    (left, width), (top, height) = _source(columns, reduction), _source(rows, reduction)
    algorithm = library.ResizeAlg.convolution(library.FilterType[FILTERS[preprocessing.interpolation]])
    options = library.ResizeOptions(algorithm, crop_box=library.CropBox(left, top, width, height))
    return _Plan(rows, columns, (len(columns.visible), len(rows.visible)), options)


def _source(axis: Axis, reduction: float) -> tuple[float, float]:
    """Where the visible part starts, and its length. A reduced image's last pixel is only partly inside the image."""
    start, end = (edge * axis.length / axis.resized / reduction for edge in (axis.visible.start, axis.visible.stop))
    start, end = (round(edge * 2**24) / 2**24 for edge in (start, end))  # so that adding them up cannot pass the edge
    return start, end - start
