"""Images to batches of pixels, decoded in parallel. Pillow releases the GIL while it decodes and resizes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from vit_deploy.cpus import available_cpus
from vit_deploy.errors import BadInput
from vit_deploy.images.decode import ImageLike, decoded, naming_failures
from vit_deploy.images.resize import fit
from vit_deploy.spec import Preprocessing, TensorSpec

T = TypeVar("T")
R = TypeVar("R")


def read_pixels(image: ImageLike, preprocessing: Preprocessing, called: int | str | None = None) -> np.ndarray:
    """uint8 [height, width, 3], which the caller owns. `called` is the image's index or name, for errors."""
    with decoded(image, called) as picture:
        return np.array(fit(picture, preprocessing))


def read_batch(
    images: ImageLike | Iterable[ImageLike], preprocessing: Preprocessing, threads: int | None = None
) -> np.ndarray:
    """uint8 [n, height, width, 3] for one image, many or none."""
    listed = as_image_list(images)
    batch = np.empty((len(listed), *preprocessing.size, 3), np.uint8)

    def fill(position: int) -> None:
        with decoded(listed[position], position) as picture:
            batch[position] = np.asarray(fit(picture, preprocessing))

    threads = 1 if len(listed) < 2 else min(threads or available_cpus(), len(listed))
    positions = range(len(listed))
    deque(map(fill, positions) if threads == 1 else map_ahead(fill, positions, threads, 4 * threads), maxlen=0)
    return batch


def stream_batches(
    images: ImageLike | Iterable[ImageLike], preprocessing: Preprocessing, batch_size: int, threads: int | None = None
) -> Iterator[np.ndarray]:
    """Batches in order, the last one perhaps short. The next is decoded while the caller works on this one."""
    if batch_size < 1:
        raise BadInput(f"The batch size must be at least 1, not {batch_size}.")
    threads = threads or available_cpus()

    def read(numbered: tuple[int, ImageLike]) -> np.ndarray:
        return read_pixels(numbered[1], preprocessing, numbered[0])

    with closing(map_ahead(read, enumerate(_each_image(images)), threads, batch_size + threads)) as pixels:
        for batch in batched(pixels, batch_size):
            yield np.stack(batch)


def as_image_list(images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    return list(_each_image(images))


def to_model_input(pixels: np.ndarray, preprocessing: Preprocessing, input: TensorSpec) -> np.ndarray:
    """The pixels themselves, or normalised float32 [n, 3, height, width] for a graph that takes floats."""
    if input.dtype == "uint8":
        return pixels
    values = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    values /= np.float32(255)
    values -= np.array(preprocessing.mean, np.float32)[:, None, None]
    values /= np.array(preprocessing.std, np.float32)[:, None, None]
    return values


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int) -> Generator[R, None, None]:
    """`map` on threads, in order, never more than `ahead` items ahead of the caller."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="vit-deploy-decode")  # one per call, so a fork finds none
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
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def _each_image(images: Any) -> Iterator[ImageLike]:
    if _is_one(images):
        yield images
    elif isinstance(images, list | tuple | np.ndarray):
        yield from images
    else:
        for position, image in enumerate(images):
            yield _snapshot(image, position)


def _is_one(images: object) -> bool:
    """Whatever is neither an image nor a collection counts as one, so that reading it says what is wrong."""
    if isinstance(images, np.ndarray):
        return images.ndim != 4 and not (images.ndim == 1 and images.dtype.kind in "OU")
    if isinstance(images, str | bytes | bytearray | memoryview | Mapping):
        return True
    return not isinstance(images, Iterable) or hasattr(images, "read") or hasattr(images, "__dlpack__")


def _snapshot(image: ImageLike, position: int) -> ImageLike:
    """A generator may refill or close what it yielded (a video frame, a GIF's frames) before that is decoded."""
    if isinstance(image, Image.Image):
        with decoded(image, position) as picture:
            copy = picture.copy() if picture is image else picture
        copy.info = {}  # it is upright already
        return copy
    with naming_failures(image, position):
        if isinstance(image, Mapping):
            return dict(image)
        if isinstance(image, np.ndarray):
            return image.copy()
        return bytes(image) if isinstance(image, bytearray | memoryview) else image
