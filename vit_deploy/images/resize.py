"""Resizes, crops and pads, to the same pixels as the Pillow transforms of transformers, torchvision and timm."""

import math
from typing import NamedTuple

import numpy as np
import PIL
from PIL import Image

from vit_deploy.artefact.spec import Colour, Interpolation, Preprocessing
from vit_deploy.images import linear
from vit_deploy.images.decode import MAX_PIXELS, Decoded, Transposition
from vit_deploy.images.sizes import for_image

_MOST_WASTE = 32  # an image is resized whole, as the sources do, while that gives at most so many crops' area
_WIDEST_FILTER = 3  # Lanczos reads this many pixels either side
_SYMMETRIC_FILTERS = ("bilinear", "bicubic", "lanczos")  # the others break ties to one side
_WORTH_TURNING_LATE = 1_000_000  # pixels
_LARGE_CANVAS = 16_000_000  # pixels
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
    """`length` pixels are resized to `resized`, of which `kept` are kept from `start`. Beyond the ends is padding."""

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
    """The rows and the columns of an upright image, with any padding that comes before resizing."""
    preprocessing = for_image(height, width, preprocessing)
    height, width = padded_size(height, width, preprocessing)
    sizes = zip((height, width), _resized_size(height, width, preprocessing), preprocessing.size, strict=True)
    rows, columns = (Axis(length, to, _offset(to, kept, preprocessing), kept) for length, to, kept in sizes)
    return rows, columns


def padded_size(height: int, width: int, preprocessing: Preprocessing) -> tuple[int, int]:
    if preprocessing.pad != "before":
        return height, width
    rows, columns = preprocessing.resize_to
    return max(height, -(-width * rows // columns)), max(width, -(-height * columns // rows))


def leading_padding(length: int, padded: int, preprocessing: Preprocessing) -> int:
    """How much of the padding that comes before resizing lies above the image, or to its left."""
    return (padded - length) // 2 if preprocessing.anchor == "centre" else 0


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


def flattened(picture: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Returns the picture in RGB or in grey, with no transparency."""
    if picture.mode == "RGBA" and preprocessing.background:
        layer, picture = picture, Image.new("RGB", picture.size, preprocessing.background)
        picture.paste(layer, mask=layer)
    mode = "L" if preprocessing.grey or picture.mode == "L" else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)


def fit(image: Decoded, preprocessing: Preprocessing) -> Image.Image:
    image = image._replace(picture=flattened(image.picture, preprocessing))
    if preprocessing.pad == "before":
        return _padded_first(image, preprocessing)
    picture, swap = image.picture, STEPS[image.turn][2]
    rows, columns = axes(*(picture.size if swap else picture.size[::-1]), preprocessing)
    resample = preprocessing.interpolation
    strip = not preprocessing.sizes and rows.resized * columns.resized > _MOST_WASTE * math.prod(
        preprocessing.resize_to
    )
    if image.turn is not None:
        large = picture.width * picture.height >= _WORTH_TURNING_LATE
        if large and not strip and preprocessing.interpolation in _SYMMETRIC_FILTERS:
            return _turned_late(image, preprocessing, resample, rows_first=rows_go_first(rows, columns) != swap)
        picture = picture.transpose(image.turn)
    if strip:
        visible = resize_part(picture, rows, columns, resample)
        return cropped(visible, rows, columns, preprocessing.fill, only_visible=True)
    if picture.size != (columns.resized, rows.resized):
        picture = _resize(picture, (columns.resized, rows.resized), resample)
    return cropped(picture, rows, columns, preprocessing.fill)


def cropped(
    picture: Image.Image,
    rows: Axis,
    columns: Axis,
    fill: Colour,
    turn: Transposition = None,
    *,
    only_visible: bool = False,
) -> Image.Image:
    """Upright RGB from the resized picture, or from its visible part."""
    if picture.size != (columns.kept, rows.kept):
        left, top = (min(axis.start, 0) if only_visible else axis.start for axis in (columns, rows))
        if any(fill):
            picture = _placed(picture, (columns.kept, rows.kept), (-left, -top), fill)
        else:
            picture = picture.crop((left, top, left + columns.kept, top + rows.kept))  # black beyond the edges
    picture = picture if turn is None else picture.transpose(turn)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _turned_late(
    image: Decoded, preprocessing: Preprocessing, resample: Interpolation, *, rows_first: bool
) -> Image.Image:
    """Turning a phone's photograph costs as much as resizing it. The same passes in the same order need no turn."""
    rows, columns = stored_axes(image.size, image.turn, preprocessing)
    half_way = (columns.length, rows.resized) if rows_first else (columns.resized, rows.length)
    picture = _resize(_resize(image.picture, half_way, resample), (columns.resized, rows.resized), resample)
    return cropped(picture, rows, columns, preprocessing.fill, image.turn)


def _padded_first(image: Decoded, preprocessing: Preprocessing) -> Image.Image:
    picture = image.picture if image.turn is None else image.picture.transpose(image.turn)
    rows, columns = axes(picture.height, picture.width, preprocessing)
    resample = preprocessing.interpolation
    top = leading_padding(picture.height, rows.length, preprocessing)
    left = leading_padding(picture.width, columns.length, preprocessing)
    size = columns.length, rows.length
    if math.prod(size) > max(4 * picture.width * picture.height, _LARGE_CANVAS):
        # A thin strip would be padded to gigabytes, so its long side, which gets no padding, is resized first.
        is_wide = picture.width == columns.length
        size = (columns.resized, rows.length) if is_wide else (columns.length, rows.resized)
        if math.prod(size) > MAX_PIXELS:
            raise ValueError(f"it is {picture.width}x{picture.height}, which is too long to pad. Scale it down first")
        picture = _resize(picture, (size[0], picture.height) if is_wide else (picture.width, size[1]), resample)
    picture = _placed(picture, size, (left, top), preprocessing.fill)
    return cropped(_resize(picture, (columns.resized, rows.resized), resample), rows, columns, preprocessing.fill)


def _placed(picture: Image.Image, size: tuple[int, int], corner: tuple[int, int], fill: Colour) -> Image.Image:
    canvas = Image.new("RGB", size, fill)
    canvas.paste(picture, corner)
    return canvas


def _resized_size(height: int, width: int, preprocessing: Preprocessing) -> tuple[int, int]:
    """Each rounding is worked out as the libraries that use it do, since the order of the steps decides ties."""
    to_height, to_width = preprocessing.resize_to
    if not preprocessing.keep_aspect or preprocessing.pad == "before":
        return to_height, to_width
    fits = preprocessing.pad is not None
    by_height = (height * to_width <= width * to_height) != fits
    side, to = (height, to_height) if by_height else (width, to_width)
    rounding = preprocessing.size_rounding or ("round" if fits or to_height != to_width else "floor")

    def resized(length: int) -> int:
        match rounding:
            case "floor":
                return to * length // side
            case "ceil":
                return -(-to * length // side)
            case "round":
                return round(length / (side / to))
            case "half_up":
                return int(length * (to / side) + 0.5)
        return int(length * (to / side))

    return max(resized(height), 1), max(resized(width), 1)


def _offset(length: int, crop: int, preprocessing: Preprocessing) -> int:
    """Where the crop starts; negative where it is larger than the image."""
    margin = length - crop
    if preprocessing.anchor == "corner":
        return 0
    if preprocessing.crop_rounding == "floor":
        return margin // 2
    return round(margin / 2) if margin >= 0 and preprocessing.crop_rounding == "round" else -(-margin // 2)


def _resize(picture: Image.Image, size: tuple[int, int], resample: Interpolation) -> Image.Image:
    if resample != "linear":
        return picture.resize(size, Image.Resampling[resample.upper()])
    columns, rows = (Axis(length, to, 0, to) for length, to in zip(picture.size, size, strict=True))
    return resize_part(picture, rows, columns, resample)


def resize_part(picture: Image.Image, rows: Axis, columns: Axis, resample: Interpolation) -> Image.Image:
    """The visible part of the resized image, without making the rest: a thin strip would grow to gigabytes."""
    if resample == "linear":
        values = np.asarray(picture)
        for axis, each in ((0, rows), (1, columns))[:: 1 if rows_go_first(rows, columns) else -1]:
            values = linear.along(values, axis, each.resized, each.visible)
        return Image.fromarray(values)
    left, right, x0, x1 = columns.source_span()
    top, bottom, y0, y1 = rows.source_span()
    # Cutting first keeps the box's coordinates small, and Pillow holds them in single precision.
    size = len(columns.visible), len(rows.visible)
    return picture.crop((left, top, right, bottom)).resize(
        size, Image.Resampling[resample.upper()], box=(x0, y0, x1, y1)
    )
