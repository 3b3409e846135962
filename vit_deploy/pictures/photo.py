"""The photograph under a picture: upright, in 8-bit colour, and of a size at which labels can be read."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vit_deploy.errors import BadInput, BadInputImage
from vit_deploy.images.bands import read_samples
from vit_deploy.images.decode import ImageLike, check_size, decoded, image_in_row, naming_failures
from vit_deploy.images.resize import STEPS

SMALLEST, LARGEST = 640, 2048  # of a picture's longer side

_CONTRAST = (1, 99)  # the percentiles of a deep image that are shown as black and white


class Photo(NamedTuple):
    picture: Image.Image  # RGB, as it is shown
    size: tuple[int, int]  # the upright image's own height and width, which answers refer to

    @property
    def text_size(self) -> int:
        return round(max(self.picture.size) / 45)

    def shown(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns a map's nearest value for each pixel of the picture."""
        return _nearest(values, self.picture.size)


def open_photo(image: ImageLike, *, bgr: bool = False, deep: bool = False) -> Photo:
    """With `deep`, a fourth channel is one more band, and not transparency."""
    image = image_in_row(image)
    if bgr and isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[2] in (3, 4):
        image = image[..., [2, 1, 0, *range(3, image.shape[2])]]
    if deep:
        return _of_bands(image)
    try:
        return _of_photograph(image)
    except BadInputImage as error:
        try:
            return _of_bands(image)
        except BadInputImage:
            raise error from None


def require_same_size(photo: Photo, shape: tuple[int, ...], what: str) -> None:
    if shape != photo.size:
        sizes = (f"{width} wide and {height} high" for height, width in (shape, photo.size))
        raise BadInput("The {} is {}, and the image is {}.\nPass the image that it was made from.".format(what, *sizes))


def _of_photograph(image: ImageLike) -> Photo:
    with decoded(image) as (picture, turn, *_):
        size = picture.size if STEPS[turn][2] else picture.size[::-1]
        picture = picture.resize(_shown_size(*picture.size), Image.Resampling.BICUBIC, reducing_gap=2)
    if picture.mode == "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    picture = picture.convert("RGB") if turn is None else picture.convert("RGB").transpose(turn)
    picture.info = {}  # it is upright already
    return Photo(picture, size)


def _of_bands(image: ImageLike) -> Photo:
    """Shows the first three bands, or else the first, with their contrast stretched."""
    samples = read_samples(image, None)
    with naming_failures(image, None):
        samples = samples[..., None] if samples.ndim == 2 else samples
        if samples.ndim != 3:
            raise ValueError(f"it has the shape {list(samples.shape)}, which is not that of one image")
        if samples.shape[0] < min(samples.shape[1:]):
            samples = samples.transpose(1, 2, 0)
        height, width, bands = samples.shape
        check_size(width, height)
        values = _nearest(samples[..., :3] if bands >= 3 else samples[..., :1], _shown_size(width, height))
        if values.dtype != np.uint8:
            values = (255 * stretched(values, *np.nanpercentile(values, _CONTRAST))).astype(np.uint8)
    picture = Image.fromarray(values if bands >= 3 else values[..., 0])
    return Photo(picture.convert("RGB"), (height, width))


def stretched(values: NDArray[Any], low: Any, high: Any) -> NDArray[np.float32]:
    """Returns 0 for `low` and for NaN, and 1 for `high`."""
    shares = (values.astype(np.float32) - low) / np.where(high > low, high - low, 1)
    return np.nan_to_num(shares).clip(0, 1).astype(np.float32)


def _shown_size(width: int, height: int) -> tuple[int, int]:
    longer = max(width, height)
    scale = min(max(longer, SMALLEST), LARGEST) / longer
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _nearest(values: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    pairs = zip(values.shape[:2], size[::-1], strict=True)
    return values[np.ix_(*(((np.arange(shown) + 0.5) * length / shown).astype(np.intp) for length, shown in pairs))]
