"""Resize and centre-crop, to the same pixels as the Pillow transforms of transformers, torchvision and timm."""

import math
from typing import NamedTuple

import PIL
from PIL import Image

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.images.decode import Decoded, Transposition

_MOST_WASTE = 32  # an image is resized whole, as the sources do, while that gives at most so many crops' area
_WIDEST_FILTER = 3  # Lanczos reads this many pixels either side
_SYMMETRIC_FILTERS = ("bilinear", "bicubic", "lanczos")  # the others break ties to one side
_WORTH_TURNING_LATE = 1_000_000  # pixels
_PILLOW = int(PIL.__version__.partition(".")[0])

# Each turn as: reverse the rows, reverse the columns, and then swap the two.
STEPS: dict[Transposition, tuple[bool, bool, bool]] = {
    None: (False, False, False),
    Image.Transpose.FLIP_LEFT_RIGHT: (False, True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (True, False, False),
    Image.Transpose.ROTATE_180: (True, True, False),
    Image.Transpose.TRANSPOSE: (False, False, True),
    Image.Transpose.ROTATE_90: (False, True, True),
    Image.Transpose.ROTATE_270: (True, False, True),
    Image.Transpose.TRANSVERSE: (True, True, True),
}


class Axis(NamedTuple):
    """`length` pixels are resized to `resized`, of which `kept` are kept from `start`. Beyond the ends is black."""

    length: int
    resized: int
    start: int
    kept: int

    @property
    def visible(self) -> range:
        return range(max(self.start, 0), min(self.start + self.kept, self.resized))

    def mirrored(self) -> "Axis":
        return self._replace(start=self.resized - self.start - self.kept)

    def source_span(self) -> tuple[int, int, float, float]:
        """The source pixels that the filter reads, and where the visible part starts and ends among them."""
        start, end = (position * self.length / self.resized for position in (self.visible.start, self.visible.stop))
        reach = _WIDEST_FILTER * max(self.length / self.resized, 1) + 1
        first, last = max(math.floor(start - reach), 0), min(math.ceil(end + reach), self.length)
        return first, last, start - first, end - first


def axes(height: int, width: int, preprocessing: Preprocessing) -> tuple[Axis, Axis]:
    """The rows and the columns of an upright image."""
    sizes = zip((height, width), _resized_size(height, width, preprocessing), preprocessing.size, strict=True)
    rows, columns = (Axis(length, to, _offset(to, kept, preprocessing), kept) for length, to, kept in sizes)
    return rows, columns


def stored_axes(size: tuple[int, int], turn: Transposition, preprocessing: Preprocessing) -> tuple[Axis, Axis]:
    """The rows and the columns, for resizing first and turning afterwards."""
    width, height = size
    reverse_rows, reverse_columns, swap = STEPS[turn]
    rows, columns = axes(width, height, preprocessing)[::-1] if swap else axes(height, width, preprocessing)
    return rows.mirrored() if reverse_rows else rows, columns.mirrored() if reverse_columns else columns


def rows_go_first(rows: Axis, columns: Axis) -> bool:
    """The order of Pillow's two passes, which rounds between them."""
    shrinking = rows.length - rows.resized
    if _PILLOW < 13:
        return shrinking > 0 and rows.length > 100 * columns.length
    return shrinking > max(0, 2 * (columns.length - columns.resized))


def fit(image: Decoded, preprocessing: Preprocessing) -> Image.Image:
    picture, swap = image.picture, STEPS[image.turn][2]
    rows, columns = axes(*(picture.size if swap else picture.size[::-1]), preprocessing)
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    strip = rows.resized * columns.resized > _MOST_WASTE * math.prod(preprocessing.resize_to)
    if image.turn is not None:
        large = picture.width * picture.height >= _WORTH_TURNING_LATE
        if large and not strip and preprocessing.interpolation in _SYMMETRIC_FILTERS:
            return _turned_late(image, preprocessing, resample, rows_first=rows_go_first(rows, columns) != swap)
        picture = picture.transpose(image.turn)
    if strip:
        return cropped(_resize_part(picture, rows, columns, resample), rows, columns, only_visible=True)
    if picture.size != (columns.resized, rows.resized):
        picture = picture.resize((columns.resized, rows.resized), resample)
    return cropped(picture, rows, columns)


def cropped(
    picture: Image.Image, rows: Axis, columns: Axis, turn: Transposition = None, *, only_visible: bool = False
) -> Image.Image:
    """Upright RGB from the resized picture, or from its visible part."""
    if picture.size != (columns.kept, rows.kept):
        left, top = (min(axis.start, 0) if only_visible else axis.start for axis in (columns, rows))
        picture = picture.crop((left, top, left + columns.kept, top + rows.kept))  # black beyond the edges
    picture = picture if turn is None else picture.transpose(turn)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _turned_late(
    image: Decoded, preprocessing: Preprocessing, resample: Image.Resampling, *, rows_first: bool
) -> Image.Image:
    """Turning a phone's photograph costs as much as resizing it. The same passes in the same order need no turn."""
    rows, columns = stored_axes(image.size, image.turn, preprocessing)
    half_way = (columns.length, rows.resized) if rows_first else (columns.resized, rows.length)
    picture = image.picture.resize(half_way, resample).resize((columns.resized, rows.resized), resample)
    return cropped(picture, rows, columns, image.turn)


def _resized_size(height: int, width: int, preprocessing: Preprocessing) -> tuple[int, int]:
    to_height, to_width = preprocessing.resize_to
    if not preprocessing.keep_aspect:
        return to_height, to_width
    if to_height != to_width:
        shrink = min(height / to_height, width / to_width)
        return round(height / shrink), round(width / shrink)
    if height <= width:
        return to_height, int(to_height * width / height)
    return int(to_width * height / width), to_width


def _offset(length: int, crop: int, preprocessing: Preprocessing) -> int:
    """Where the crop starts; negative where it is larger than the image."""
    margin = length - crop
    if preprocessing.crop_rounding == "floor":
        return margin // 2
    return round(margin / 2) if margin >= 0 else -(-margin // 2)


def _resize_part(picture: Image.Image, rows: Axis, columns: Axis, resample: Image.Resampling) -> Image.Image:
    """The visible part of the resized image, without making the rest: a thin strip would grow to gigabytes."""
    left, right, x0, x1 = columns.source_span()
    top, bottom, y0, y1 = rows.source_span()
    # Cutting first keeps the box's coordinates small, and Pillow holds them in single precision.
    size = len(columns.visible), len(rows.visible)
    return picture.crop((left, top, right, bottom)).resize(size, resample, box=(x0, y0, x1, y1))
