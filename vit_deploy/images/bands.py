"""Images that are not 8-bit photographs: more than 8 bits, or any number of channels. They stay in floats."""

import math
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from vit_deploy.artefact.spec import LUMA, Preprocessing
from vit_deploy.images.decode import (
    MAX_PIXELS,
    check_size,
    decoded,
    exif_transposition,
    loading,
    naming_failures,
    open_file,
    require_full_scale,
    stored_bits,
)
from vit_deploy.images.formats import ARRAY_START, is_tiff, open_header
from vit_deploy.images.resize import STEPS, axes, flattened, leading_padding, resize_part
from vit_deploy.photos import PHOTOS
from vit_deploy.system.packages import require

Levels = NDArray[np.float32]  # [height, width, channels], where 0 is black and 255 is white

_ZERO_IS_WHITE = "its zero is white, so the range would be read the wrong way round. Invert it first"
_TURNS = {2: (0, 1, 0), 3: (1, 1, 0), 4: (1, 0, 0), 5: (0, 0, 1), 6: (1, 0, 1), 7: (1, 1, 1), 8: (0, 1, 1)}


def read_bands(
    image: Any, preprocessing: Preprocessing, called: int | str | None, *, bgr: bool = False
) -> tuple[Levels, tuple[int, int]]:
    """Returns the image resized, and its own height and width. `bgr` concerns only arrays."""
    channels, swapped = preprocessing.channels, bgr and isinstance(image, np.ndarray)
    if channels not in (1, 3) and not isinstance(image, np.ndarray) and image in PHOTOS:
        image = _spread_over(channels, image)
    samples = read_samples(image, called, preprocessing)
    with naming_failures(image, called):
        samples = _channels_last(samples, channels)
        check_size(samples.shape[1], samples.shape[0])
        levels = _as_levels(_from_bgr(samples) if swapped else samples, preprocessing.range)
        levels = _with_channels(levels, 1) if preprocessing.grey and levels.shape[2] == 3 else levels
        return _resized(_with_channels(levels, channels), preprocessing), (samples.shape[0], samples.shape[1])


def _spread_over(channels: int, photograph: Any) -> NDArray[np.uint8]:
    """A built-in photograph with so many distinct channels, for the self-check. This is part of the artefact format."""
    colours = read_samples(photograph, None)
    return np.stack([np.roll(colours[..., index % 3], 16 * (index // 3), 1) for index in range(channels)], axis=2)


def read_samples(image: Any, called: int | str | None, preprocessing: Preprocessing | None = None) -> NDArray[Any]:
    """Returns the values as they are stored, and upright. `preprocessing` says what becomes of transparency."""
    if isinstance(image, np.ndarray):
        return image
    with naming_failures(image, called):
        if isinstance(image, Image.Image):
            samples = _from_open_picture(image)
        else:
            with open_file(image) as file:
                samples = _from_deep_file(file)
    if samples is not None:
        return samples
    with decoded(image, called) as (picture, turn, *_):
        if preprocessing is None:
            picture = picture.convert("RGB")
        elif (picture.mode, preprocessing.channels) != ("RGBA", 4):  # or its alpha is the fourth band
            picture = flattened(picture, preprocessing)
        return _turned(np.asarray(picture), *STEPS[turn])


def _from_open_picture(picture: Image.Image) -> NDArray[Any] | None:
    """Returns None for an ordinary image of 8 bits."""
    tags = getattr(picture, "tag_v2", {})
    if picture.mode[0] not in "IF":
        if max(stored_bits(picture), *tags.get(ExifTags.Base.BitsPerSample, (8,))) > 8:
            raise ValueError("Pillow keeps only 8 of its bits. Pass the file's path or its bytes")
        return None
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        raise ValueError(_ZERO_IS_WHITE)
    with loading(picture):
        return _from_deep_picture(picture)


def _from_deep_file(file: IO[bytes]) -> NDArray[Any] | None:
    """Returns None for an ordinary image of 8 bits."""
    start = file.read(8)
    file.seek(0)
    if start.startswith(ARRAY_START):
        return _from_npy(file)
    if is_tiff(start):
        return _from_tiff(file)
    picture = open_header(file)
    check_size(*picture.size)
    if picture.mode[0] in "IF":
        return _from_deep_picture(picture)
    if stored_bits(picture) <= 8:
        return None
    if picture.format != "PNG":
        raise ValueError(f"Pillow reads only 8 bits of a {picture.format} in colour. Save it as a TIFF or a PNG")
    steps = STEPS[exif_transposition(picture)]
    file.seek(0)
    return _turned(require("imagecodecs", "bands").png_decode(file.read()), *steps)  # Pillow would drop the low byte


def _from_deep_picture(picture: Image.Image) -> NDArray[Any]:
    picture.load()  # first, as some readers turn the image themselves
    return _turned(np.asarray(picture), *STEPS[exif_transposition(picture)])


def _from_npy(file: IO[bytes]) -> NDArray[Any]:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    _check_values(read_header(file)[0])
    file.seek(0)
    return np.load(file, allow_pickle=False)


def _from_tiff(file: IO[bytes]) -> NDArray[Any] | None:
    tifffile = require("tifffile", "bands")
    with tifffile.TiffFile(file) as tiff:
        series, page = tiff.series[0], tiff.pages.first
        if page.photometric in (tifffile.PHOTOMETRIC.PALETTE, tifffile.PHOTOMETRIC.SEPARATED) or page.bitspersample < 8:
            return None
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            raise ValueError(_ZERO_IS_WHITE)
        _check_values(series.shape)
        samples = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [0, 1])
        turn = _TURNS.get(page.tags.valueof("Orientation", 1), (0, 0, 0))
    return _turned(samples.reshape(*samples.shape[:2], -1), *map(bool, turn))


def _check_values(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_PIXELS:
        raise ValueError(f"it has {math.prod(shape):,} values, and the limit is {MAX_PIXELS:,}. Cut it into tiles")


def _turned(samples: NDArray[Any], reverse_rows: bool, reverse_columns: bool, swap: bool) -> NDArray[Any]:
    samples = samples[:: -1 if reverse_rows else 1, :: -1 if reverse_columns else 1]
    return samples.swapaxes(0, 1) if swap else samples


def _channels_last(samples: NDArray[Any], channels: int) -> NDArray[Any]:
    """A model for photographs also takes grey for colour and colour for grey."""
    samples = samples[..., None] if samples.ndim == 2 else samples
    allowed = (1, 3) if channels in (1, 3) else (channels,)
    # Three planes for a model of one channel are more likely three images than one in colour.
    if samples.ndim == 3 and samples.shape[2] not in allowed and samples.shape[0] in {channels, min(allowed)}:
        return samples.transpose(1, 2, 0)
    if samples.ndim != 3 or samples.shape[2] not in allowed:
        raise ValueError(
            f"it has the shape {list(samples.shape)}, and the model takes [height, width, {channels}]. "
            "Pass several images as a list"
        )
    return samples


def _from_bgr(samples: NDArray[Any]) -> NDArray[Any]:
    channels = samples.shape[2]
    if channels not in (1, 3, 4):
        raise ValueError(f"its {channels} bands have no BGR order. Pass them as the model takes them, without order")
    return samples if channels == 1 else samples[..., [2, 1, 0, *range(3, channels)]]


def _as_levels(samples: NDArray[Any], black_and_white: tuple[float, float] | None) -> Levels:
    """Values beyond the range are kept, as they are by the division that a model is trained with."""
    if samples.dtype.kind not in "uif":
        raise ValueError(f"it holds {samples.dtype} values, not numbers")
    if samples.dtype == np.uint8:
        return samples.astype(np.float32)
    if black_and_white is None and (samples.dtype.kind, samples.dtype.itemsize) != ("u", 2):
        raise ValueError(f"its {samples.dtype} values have no fixed range. Export with a range in `preprocessing`")
    if black_and_white is None:
        require_full_scale(int(samples.max()), 16)
    black, white = black_and_white or (0, 65535)
    levels = (samples.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    if not np.isfinite(levels).all():
        raise ValueError("it holds NaN or infinity. Fill in the missing values first")
    return levels


def _with_channels(levels: Levels, channels: int) -> Levels:
    if levels.shape[2] == channels:
        return levels
    return (
        np.broadcast_to(levels, (*levels.shape[:2], 3))
        if channels == 3
        else levels @ np.array(LUMA, np.float32)[:, None]
    )


def _resized(levels: Levels, preprocessing: Preprocessing) -> Levels:
    rows, columns = axes(levels.shape[0], levels.shape[1], preprocessing)
    fill = np.resize(preprocessing.fill, levels.shape[2])
    result = np.full((rows.kept, columns.kept, levels.shape[2]), fill, np.float32)
    top, left = max(-rows.start, 0), max(-columns.start, 0)
    visible = result[top : top + len(rows.visible), left : left + len(columns.visible)]
    for channel in range(levels.shape[2]):
        plane = Image.fromarray(np.ascontiguousarray(levels[..., channel]))
        if preprocessing.pad == "before":
            plane = _padded(plane, (columns.length, rows.length), float(fill[channel]), preprocessing)
        visible[..., channel] = np.asarray(resize_part(plane, rows, columns, preprocessing.interpolation))
    return result


def _padded(plane: Image.Image, size: tuple[int, int], fill: float, preprocessing: Preprocessing) -> Image.Image:
    if math.prod(size) > MAX_PIXELS:
        raise ValueError(f"it is {plane.width}x{plane.height}, which is too long to pad. Scale it down first")
    left, top = (leading_padding(own, padded, preprocessing) for own, padded in zip(plane.size, size, strict=True))
    canvas = Image.new("F", size, fill)
    canvas.paste(plane, (left, top))
    return canvas
