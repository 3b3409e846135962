"""Any image, as an 8-bit RGB, RGBA or grey Pillow image. docs/images.md states the policy."""

import errno
import io
import os
import stat
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from vit_deploy.errors import BadInputImage, MachineLacks
from vit_deploy.images.formats import open_header


@dataclass(frozen=True)
class Named:
    """An image that errors call by this name, and not by its path or index."""

    image: str | bytes
    name: str


ImageLike: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray | Mapping[str, Any] | Named
)
Transposition: TypeAlias = Image.Transpose | None


class Decoded(NamedTuple):
    """An image as its file holds it, with the transposition that makes it upright."""

    picture: Image.Image
    turn: Transposition
    size: tuple[int, int]  # width and height at full scale
    reduction: float = 1  # of the picture against that


_ROW_KEYS = ("image", "img", "bytes", "path")

MAX_PIXELS = 178_000_000  # just under the size at which Pillow itself refuses
MAX_SIDE = 1_000_000  # the resizer's tables grow with the side, whatever the area
DECODED_ALONE = 64_000_000  # pixels; so that memory does not grow with the number of threads
_READ_AT_ONCE = 256 << 10  # bytes; each piece costs a wait for the GIL
_SIGNED = 2  # a TIFF's SampleFormat, which Pillow ignores at 8 bits
_MACHINE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _Locks:
    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.huge_image = threading.Lock()
        self.loading = [threading.Lock() for _ in range(61)]


_locks = _Locks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.renew)


def loading(image: Image.Image) -> threading.Lock:
    """Pillow loads lazily, and the caller may have handed the same object to several threads."""
    return _locks.loading[id(image) % len(_locks.loading)]


class HugeImage(BaseException):
    """An image must be decoded alone. This is no Exception, so that nothing takes it for damage to the image."""


_refusing_huge = ContextVar("refusing huge images", default=False)


@contextmanager
def refusing_huge_images() -> Iterator[None]:
    """Makes this thread raise `HugeImage` where it would wait for its turn to decode one."""
    token = _refusing_huge.set(True)
    try:
        yield
    finally:
        _refusing_huge.reset(token)


@contextmanager
def decoded(
    image: ImageLike, called: int | str | None = None, least: Callable[[Decoded], tuple[int, int]] | None = None
) -> Iterator[Decoded]:
    """Yields the image decoded, and never changes the caller's own object.

    `called` is its index or name, for errors, if it has no path.
    With `least`, a JPEG file may be decoded at a reduced scale, down to the size that it returns for the header.
    """
    image = image_in_row(image)
    with naming_failures(image, called), ExitStack() as stack:
        if isinstance(image, Image.Image):
            picture = image
        elif isinstance(image, np.ndarray):
            picture = _from_array(image)
        else:
            picture = open_header(stack.enter_context(open_file(image)))
        check_size(*picture.size)
        bits = 8 if picture is image else stored_bits(picture)
        if picture.width * picture.height > DECODED_ALONE:
            if _refusing_huge.get():
                raise HugeImage
            stack.enter_context(_locks.huge_image)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        if picture is not image and isinstance(picture, JpegImageFile):
            stored = Decoded(picture, exif_transposition(picture), picture.size)
            if least and (drafted := picture.draft(None, least(stored))):
                stored = stored._replace(reduction=stored.size[0] / drafted[1][2])
            picture.decodermaxblock = _READ_AT_ONCE
            picture.load()
        else:
            with loading(picture) if picture is image else ExitStack():
                picture.load()  # first, as some readers turn the image themselves
                stored = Decoded(picture, exif_transposition(picture), picture.size)
        if bits > 8 and picture.mode in ("RGB", "RGBA"):  # of which Pillow has kept the high byte
            require_full_scale(int(np.asarray(picture)[..., :3].max()) << 8, 16)
        yield stored._replace(picture=_in_8_bits(picture))


def stored_bits(header: Image.Image) -> int:
    """Returns how many bits a file has for each sample. Only its header has been read."""
    settings = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in getattr(header, "tile", ())[:1]]
    is_16 = header.format in ("PNG", "TIFF") and settings and ";16" in str(settings[0][0])
    return 16 if is_16 or (header.format == "PPM" and settings and settings[0][1:] > (255,)) else 8


def require_full_scale(largest: int, bits: int) -> None:
    """Cameras and scanners store 10, 12 or 14 bits in files of 16, and the file does not say so."""
    if bits == 16 and 0 < largest < 1 << 14:
        raise ValueError(
            f"its 16-bit values reach only {largest:,} of 65,535, so it probably holds fewer bits and would be nearly "
            'black. Export with the values for black and white in `preprocessing`, as in {"range": [0, 4095]}'
        )


def image_in_row(image: Any) -> Any:
    """Returns the image in a dataset's row. Hugging Face keeps its bytes and path in a column called image."""
    while isinstance(image, Mapping) and (keys := [key for key in _ROW_KEYS if image.get(key) is not None]):
        image = image[keys[0]]
    return image


@contextmanager
def naming_failures(image: object, called: int | str | None) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MachineLacks(f"The machine ran out of memory while reading {name_of(image, called)}.") from error
    except Exception as error:  # Pillow's readers raise almost any type for a damaged file
        reason = getattr(error, "strerror", None) or str(error) or "it is damaged or closed"
        kind = MachineLacks if getattr(error, "errno", None) in _MACHINE_ERRNOS else BadInputImage
        raise kind(f"Cannot read {name_of(image, called)}: {reason.strip().rstrip('.')}.") from error


def check_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise ValueError(f"it has no pixels ({width}x{height})")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(
            f"it is {width}x{height}, and the limit is {MAX_PIXELS // 10**6} megapixels "
            f"and {MAX_SIDE:,} pixels a side. Scale it down first"
        )


def name_of(image: object, called: int | str | None) -> str:
    path = getattr(image, "filename", "") if isinstance(image, Image.Image) else image
    path = path.name if isinstance(path, Named) else path
    if isinstance(path, str | os.PathLike) and (name := str(path)):
        return name if len(name) <= 1000 else f"{name[:100]}..."
    return f"the image at index {called}" if isinstance(called, int) else called or "the image"


def open_file(image: object) -> IO[bytes]:
    image = image.image if isinstance(image, Named) else image
    if isinstance(image, bytes | bytearray | memoryview):
        return io.BytesIO(bytes(image))
    if not isinstance(image, str | os.PathLike):
        hint = ". Pass file.read()" if hasattr(image, "read") else ""
        raise TypeError(f"it is of type {type(image).__name__}, not a path, bytes, a PIL image or a uint8 array{hint}")
    if isinstance(image, str) and image.startswith(("http://", "https://")):
        raise ValueError("addresses are not fetched. Download the image and pass its bytes or its path")
    mode = Path(image).stat().st_mode
    if not stat.S_ISREG(mode):  # opening a pipe could wait for ever
        raise ValueError("it is a folder. Pass the files in it" if stat.S_ISDIR(mode) else "it is not a regular file")
    return Path(image).open("rb")


def check_array(dtype: str, shape: tuple[int, ...]) -> None:
    wanted = "Pass uint8 [height, width, 3] RGB (or grey, or RGBA)"
    if dtype != "uint8":
        raise TypeError(
            f"it is a {dtype} array. {wanted}, from 0 to 255 and not normalised. To pass deeper images as they are, "
            'export with the values for black and white in `preprocessing`, as in {"range": [0, 4095]}'
        )
    if not (len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))):
        channel_first = len(shape) == 3 and shape[0] in (1, 3, 4)
        hint = ": this looks channel-first, so use array.transpose(1, 2, 0)" if channel_first else ""
        raise ValueError(f"it is an array of shape {list(shape)}. {wanted}{hint}")
    check_size(shape[1], shape[0])


def _from_array(array: np.ndarray) -> Image.Image:
    check_array(str(array.dtype), array.shape)
    return Image.fromarray(np.ascontiguousarray(array[..., 0] if array.shape[2:] == (1,) else array))


def exif_transposition(picture: Image.Image) -> Transposition:
    try:
        return _TO_UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged EXIF beside whole pixels: viewers show the image as stored
        return None


def _in_8_bits(picture: Image.Image) -> Image.Image:
    if picture.mode == "L" and _SIGNED in getattr(picture, "tag_v2", {}).get(ExifTags.Base.SampleFormat, ()):
        raise ValueError("its signed samples have no fixed range. Scale them to 8 or 16 unsigned bits")
    if picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format in ("PPM", "PNG")):
        return _from_16_bit_grey(picture)
    if picture.mode in ("I", "F"):
        kind = "floating-point" if picture.mode == "F" else "32-bit or signed"
        raise ValueError(f"its {kind} samples have no fixed range. Scale them to 8 or 16 unsigned bits")
    # BMPs and screen grabs leave their alpha channel at zero, without meaning it.
    alpha_is_unused = picture.mode in ("RGBA", "LA", "PA") and picture.getbbox(alpha_only=True) is None
    if picture.has_transparency_data and not alpha_is_unused:
        if picture.mode == "La":
            picture = picture.convert("LA")
        return picture if picture.mode == "RGBA" else picture.convert("RGBA")
    # Grey stays grey until it is small: the pixels are the same, for a third of the work.
    return picture if picture.mode in ("RGB", "L") else picture.convert("L" if picture.mode == "1" else "RGB")


def _from_16_bit_grey(picture: Image.Image) -> Image.Image:
    """Keeps the high byte, as Pillow does for 16-bit colour. Its own conversion of grey clips to white."""
    samples = np.asarray(picture)
    tags = getattr(picture, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]  # TIFF also has 12
    require_full_scale(int(samples.max()), bits)
    grey = (samples >> (bits - 8)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white, which Pillow heeds only up to 8 bits
        grey = 255 - grey
    if isinstance(clear := picture.info.get("transparency"), int):
        return Image.fromarray(np.dstack([grey, grey, grey, np.where(samples == clear, 0, 255).astype(np.uint8)]))
    return Image.fromarray(grey)
