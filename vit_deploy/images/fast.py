"""decode="fast": JPEGs at a reduced scale, and Pillow's filters in SIMD arithmetic."""

import threading
from types import ModuleType

from PIL import Image

from vit_deploy.errors import require
from vit_deploy.images.decode import Stored
from vit_deploy.images.resize import Axis, cropped, stored_axes
from vit_deploy.spec import Preprocessing

FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}  # it has no match for the others
_LEAST_SCALE = 2  # times the resized image: below that, JPEG's own scaling shows through the filter

_thread = threading.local()  # a resizer keeps its buffers between calls, and takes one call at a time


def require_library() -> ModuleType:
    return require("cykooz_resizer", "fast")


def least_size(preprocessing: Preprocessing, header: Stored) -> tuple[int, int]:
    rows, columns = stored_axes(header, preprocessing)
    return _LEAST_SCALE * columns.resized, _LEAST_SCALE * rows.resized


def fit(image: Stored, preprocessing: Preprocessing) -> Image.Image:
    """Only what the crop keeps is computed, and it is turned upright when it is small."""
    library = require_library()
    rows, columns = stored_axes(image, preprocessing)
    (left, width), (top, height) = _source(columns, image.reduction), _source(rows, image.reduction)
    algorithm = library.ResizeAlg.convolution(library.FilterType[FILTERS[preprocessing.interpolation]])
    options = library.ResizeOptions(algorithm, crop_box=library.CropBox(left, top, width, height))
    if not hasattr(_thread, "resizer"):
        _thread.resizer = library.Resizer()
    small = Image.new(image.picture.mode, (len(columns.visible), len(rows.visible)), None)
    _thread.resizer.resize_pil(image.picture, small, options)
    return cropped(small, rows, columns, image.turn, only_visible=True)


def _source(axis: Axis, reduction: float) -> tuple[float, float]:
    """Where the visible part starts, and its length. A reduced image's last pixel is only partly inside the image."""
    start, end = (edge * axis.length / axis.resized / reduction for edge in (axis.visible.start, axis.visible.stop))
    start, end = (round(edge * 2**24) / 2**24 for edge in (start, end))  # so that adding them up cannot pass the edge
    return start, end - start
