"""Images to batches of pixels, decoded in parallel. Pillow releases the GIL while it decodes and resizes."""

import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from vit_deploy.artefact.spec import Preprocessing, TensorSpec
from vit_deploy.errors import BadInput, BadInputImage, VitDeployError
from vit_deploy.images import fast as simd
from vit_deploy.images.bands import read_bands, read_samples
from vit_deploy.images.decode import ImageLike, decoded, image_in_row, naming_failures
from vit_deploy.images.resize import STEPS, fit
from vit_deploy.system.cpus import available_cpus
from vit_deploy.system.threads import ThreadPool

T = TypeVar("T")
R = TypeVar("R")

_SIGNS_OF_ONE = ("read", "__dlpack__", "__cuda_array_interface__")


class Prepared(NamedTuple):
    pixels: np.ndarray  # uint8 [height, width, 3]; for deep images, float32 [height, width, channels] from 0 to 255
    size: tuple[int, int]  # the upright image's own height and width, which answers are put back on


def read_image(
    image: ImageLike | BadInputImage,
    preprocessing: Preprocessing,
    called: int | str | None = None,
    *,
    fast: bool = False,
    bgr: bool = False,
) -> Prepared:
    """The caller owns the pixels. `called` is the image's index or name, for errors."""
    if isinstance(image, BadInputImage):  # found while it was copied
        raise image
    try:
        return _prepared(image_in_row(image), preprocessing, called, fast=fast, bgr=bgr)
    except VitDeployError as error:  # it may be kept for long, and its frames hold what was decoded so far
        for failure in filter(None, (error, error.__cause__)):
            traceback.clear_frames(failure.__traceback__)
        raise


def read_pixels(
    image: ImageLike | BadInputImage, preprocessing: Preprocessing, called: int | str | None = None, **options: bool
) -> np.ndarray:
    return read_image(image, preprocessing, called, **options).pixels


def _prepared(image: Any, preprocessing: Preprocessing, called: int | str | None, *, fast: bool, bgr: bool) -> Prepared:
    if preprocessing.is_deep:
        return Prepared(*read_bands(image, preprocessing, called, bgr=bgr))
    if isinstance(image, np.ndarray) and image.ndim == 3:
        if image.shape[2] == 3 and image.strides[2] < 0:  # frame[..., ::-1], which is slow to copy
            return _prepared(image[..., ::-1], preprocessing, called, fast=fast, bgr=not bgr)
        if bgr and not _treats_colours_alike(preprocessing):
            image = image[..., [2, 1, 0, *range(3, image.shape[2])]] if image.shape[2] in (3, 4) else image
        elif bgr:  # channels are resized apart, so they are swapped when they are small
            pixels, size = _prepared(image, preprocessing, called, fast=fast, bgr=False)
            return Prepared(_swapped(pixels), size)
    fast = fast and simd.can_do(preprocessing)
    if fast and (plain := simd.plain_jpeg(image, called, preprocessing)) is not None:
        return Prepared(*plain)
    with decoded(image, called, partial(simd.least_size, preprocessing) if fast else None) as stored:
        width, height = stored.size[::-1] if STEPS[stored.turn][2] else stored.size
        return Prepared(np.array((simd.fit if fast else fit)(stored, preprocessing)), (height, width))


def _treats_colours_alike(preprocessing: Preprocessing) -> bool:
    colours = preprocessing.fill, preprocessing.background or (0, 0, 0)
    return not preprocessing.grey and all(colour[0] == colour[2] for colour in colours)


def _swapped(pixels: np.ndarray) -> np.ndarray:
    pixels[..., 0], pixels[..., 2] = pixels[..., 2], pixels[..., 0].copy()
    return pixels


def read_batch(
    images: ImageLike | Iterable[ImageLike], preprocessing: Preprocessing, threads: int | None = None
) -> np.ndarray:
    """Returns [n, height, width, channels] for one image, many or none."""
    listed = list(each_image(images, preprocessing))
    if preprocessing.sizes and listed:
        rows = map_all(
            lambda at: read_pixels(listed[at], preprocessing, at), range(len(listed)), threads or available_cpus()
        )
        if len(sizes := {row.shape[:2] for row in rows}) > 1:
            raise BadInput(f"These images get {len(sizes)} different sizes, and a batch has one. Pass `size`.")
        return np.stack(rows)
    shape = len(listed), *preprocessing.size, preprocessing.input_channels
    batch = np.empty(shape, np.float32 if preprocessing.is_deep else np.uint8)

    def fill(position: int) -> None:
        batch[position] = read_pixels(listed[position], preprocessing, position)

    map_all(fill, range(len(listed)), threads or available_cpus())
    return batch


def stream_batches(
    images: ImageLike | Iterable[ImageLike], preprocessing: Preprocessing, batch_size: int, threads: int | None = None
) -> Iterator[np.ndarray]:
    """Yields batches in order, the last one perhaps short. The next is decoded while the caller works on this one."""
    if batch_size < 1:
        raise BadInput(f"The batch size must be at least 1, not {batch_size}.")
    threads = threads or available_cpus()

    def read(numbered: tuple[int, ImageLike]) -> np.ndarray:
        return read_pixels(numbered[1], preprocessing, numbered[0])

    with closing(
        map_ahead(read, enumerate(each_image(images, preprocessing)), threads, batch_size + threads)
    ) as pixels:
        for batch in batched(pixels, batch_size):
            yield np.stack(batch)


def to_model_input(pixels: np.ndarray, preprocessing: Preprocessing, input: TensorSpec) -> np.ndarray:
    """Returns the pixels themselves, or normalised float32 [n, 3, height, width] for a graph that takes floats."""
    if input.dtype == "uint8":
        return pixels
    values = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    values /= np.float32(255)
    values -= np.array(preprocessing.mean, np.float32)[:, None, None]
    values /= np.array(preprocessing.std, np.float32)[:, None, None]
    return values


def map_all(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    threads = min(threads, len(items))
    return list(map(function, items) if threads < 2 else map_ahead(function, items, threads, 4 * threads))


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Generator[R, None, None]:
    """Maps on threads, in order, never more than `ahead` items ahead of the caller."""
    pool = ThreadPool(threads, thread_name_prefix="vit-deploy-decode")  # one per call, so a fork finds none
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields lists of `size` items. If the source fails, what it gave before that comes first."""
    batch: list[T] = []
    try:
        for item in items:
            batch.append(item)
            if len(batch) == size:
                yield batch
                batch = []
    except Exception:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


def each_image(images: Any, preprocessing: Preprocessing) -> Iterator[Any]:
    if is_one(images):
        yield images
    elif is_listed(images):
        yield from images
    else:
        for position, image in enumerate(images):
            try:
                image = _snapshot(image, position, preprocessing)
            except BadInputImage as error:  # raised when its turn comes
                image = error
            yield image


def is_listed(images: object) -> bool:
    """Whether they are all in memory already, so that going through them takes no time and changes nothing."""
    return isinstance(images, list | tuple | np.ndarray) or is_one(images)


def is_one(images: object) -> bool:
    """Tells one image from many. What is neither counts as one, so that reading it says what is wrong."""
    if isinstance(images, np.ndarray):
        return images.ndim != 4 and not (images.ndim == 1 and images.dtype.kind in "OU")
    if isinstance(images, str | bytes | bytearray | memoryview | Mapping):
        return True
    return not isinstance(images, Iterable) or any(hasattr(images, name) for name in _SIGNS_OF_ONE)


def _snapshot(image: ImageLike, position: int, preprocessing: Preprocessing) -> ImageLike:
    """Copies what a generator has yielded, which it may refill or close before that is decoded."""
    with naming_failures(image, position):
        image = image_in_row(image)  # the row's other cells are never read
    if isinstance(image, Image.Image) and preprocessing.is_deep:
        samples = read_samples(image, position, preprocessing)
        return Image.fromarray(samples.copy())  # still a picture, which no BGR order concerns
    if isinstance(image, Image.Image):
        with decoded(image, position) as (picture, turn, *_):
            copy = picture.transpose(turn) if turn is not None else picture.copy() if picture is image else picture
        copy.info = {}  # it is upright already
        return copy
    with naming_failures(image, position):
        if isinstance(image, Mapping):
            return dict(image)
        if isinstance(image, np.ndarray):
            return image.copy()
        return bytes(image) if isinstance(image, bytearray | memoryview) else image
