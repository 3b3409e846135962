"""Images to rows of the model's input: on the host, or left for the GPU to decode and resize."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.spec import Preprocessing, TensorSpec
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.errors import BadInput, BadInputImage
from vit_deploy.images import fast, read_pixels, to_model_input
from vit_deploy.images.batches import each_image, is_listed, map_all
from vit_deploy.runtime.gpu import jpeg as gpu_jpeg
from vit_deploy.runtime.gpu.images import GpuImages, GpuRows, Row
from vit_deploy.runtime.gpu.interchange import DeviceArray, is_on_gpu
from vit_deploy.runtime.gpu.resize import Frame
from vit_deploy.runtime.guard import Guard
from vit_deploy.system.cpus import available_cpus

Batch = NDArray[Any] | GpuRows

_LIBRARIES = {"exact": lambda: None, "fast": fast.require_libraries, "gpu": gpu_jpeg.require_library}
_ORDERS = ("rgb", "bgr")


def require_decoder(decode: str) -> None:
    if decode not in tuple(_LIBRARIES):
        raise BadInput(f"`decode` is one of {', '.join(_LIBRARIES)}, not {decode!r}.")
    _LIBRARIES[decode]()


class Item(NamedTuple):
    image: Any
    position: int
    bgr: bool


class Feed:
    def __init__(
        self, guard: Guard, preprocessing: Preprocessing, input: TensorSpec, size: int, threads: int | None, decode: str
    ) -> None:
        self.size = size  # of a batch, in bulk
        self.threads = threads or available_cpus()
        self.decode = decode
        self._guard = guard
        self._preprocessing = preprocessing
        self._input = input
        self._ready = input.shape if input.dtype == "uint8" and preprocessing.size == preprocessing.resize_to else None

    def start_gpu_decoder(self) -> None:
        with self._guard as backend:
            if not TARGETS[backend.name].on_gpu:
                raise BadInput(f"`decode='gpu'` needs a GPU backend, and this is {backend.name}. Use `decode='fast'`.")
            backend.images(self._preprocessing).start_decoder()

    def take(self, images: Any, order: str) -> list[Item] | Iterator[Item]:
        """A list, unless they come lazily. Use the caller's thread: only there is its CUDA stream the current one."""
        if order not in _ORDERS:
            raise BadInput(f"order is {' or '.join(map(repr, _ORDERS))}, not {order!r}.")
        bgr, listed = order == "bgr", is_listed(images)
        if is_on_gpu(images):
            with self._guard:
                frames = self._gpu().frames(images, bgr=bgr)
            return [Item(frame, position, bgr) for position, frame in enumerate(frames)]
        items = (
            Item(self._from_gpu(image, position, bgr, copy=not listed) if is_on_gpu(image) else image, position, bgr)
            for position, image in enumerate(each_image(images))
        )
        return list(items) if listed else items

    def prepare(self, item: Item) -> Row:
        """The host's share of the work, for any thread."""
        image = item.image
        if isinstance(image, Frame | DeviceArray):
            return image
        if type(image) is np.ndarray and image.shape == self._ready and image.dtype == np.uint8 and not item.bgr:
            return image
        if self.decode == "gpu" and (jpeg := gpu_jpeg.whole_jpeg(image, item.position)):
            return jpeg
        pixels = read_pixels(image, self._preprocessing, item.position, fast=self.decode == "fast", bgr=item.bgr)
        return to_model_input(pixels[None], self._preprocessing, self._input)[0]

    def batch(self, rows: Sequence[Any]) -> Batch:
        if not all(isinstance(row, np.ndarray) for row in rows):
            return GpuRows(self._gpu(), rows)
        if len(rows) == 1:
            return rows[0][None]
        return np.stack(rows) if rows else np.empty((0, *self._input.shape), self._input.dtype)

    def preprocess(self, items: Iterable[Item]) -> Any:
        rows: list[Any] = map_all(self.prepare, list(items), self.threads)
        if all(isinstance(row, np.ndarray) for row in rows):
            return np.stack(rows) if rows else self.batch(rows)  # a copy, even of one that needed no work
        with self._guard:
            stays = any(isinstance(row, Frame | DeviceArray) for row in rows)
            return self._gpu().to_device(rows) if stays else self._gpu().to_host(rows)

    def _gpu(self) -> GpuImages:
        with self._guard.helping() as backend:
            return backend.images(self._preprocessing)

    def _from_gpu(self, tensor: object, position: int, bgr: bool, *, copy: bool) -> Any:
        with self._guard:
            try:
                frames = self._gpu().frames(tensor, bgr=bgr, position=position)
            except BadInputImage as error:  # raised when its turn comes
                return error
            # A generator, such as a video decoder, may refill the tensor as soon as the next one is asked for.
            return self._gpu().to_device(frames) if copy else frames[0]
