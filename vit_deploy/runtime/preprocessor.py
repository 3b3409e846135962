"""Images to rows of the model's input: on the host, or left for the GPU to decode and resize."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.errors import BadInput, BadInputImage
from vit_deploy.images import fast, read_pixels, to_model_input
from vit_deploy.images.batches import each_image, is_listed, map_all
from vit_deploy.runtime.backend import Arrays, Backend
from vit_deploy.runtime.gpu import jpeg as gpu_jpeg
from vit_deploy.runtime.gpu.backend import GpuBackend
from vit_deploy.runtime.gpu.images import GpuImages, Row
from vit_deploy.runtime.gpu.interchange import DeviceArray, is_on_gpu
from vit_deploy.runtime.gpu.resize import Frame
from vit_deploy.runtime.guard import Guard, interruptible
from vit_deploy.system.cpus import available_cpus

_LIBRARIES = {"exact": lambda: None, "fast": fast.require_libraries, "gpu": gpu_jpeg.require_library}
_ORDERS = ("rgb", "bgr")


def require_decoder(decode: str) -> None:
    if decode not in tuple(_LIBRARIES):
        raise BadInput(f"`decode` is one of {', '.join(_LIBRARIES)}, not {decode!r}.")
    _LIBRARIES[decode]()


class Item(NamedTuple):
    """One image of a call, not yet decoded."""

    image: Any
    position: int
    bgr: bool


class Preprocessor:
    def __init__(self, guard: Guard, backend: Backend, manifest: Manifest, threads: int | None, decode: str) -> None:
        preprocessing, input = manifest.preprocessing, backend.input
        self.batch_size = min(manifest.bulk_batch(backend.name), backend.max_batch)  # for work in bulk
        self.threads = threads or available_cpus()
        self.decode = decode
        self._guard, self._preprocessing, self._input = guard, preprocessing, input
        is_plain = input.dtype == "uint8" and preprocessing.size == preprocessing.resize_to
        changes_all = preprocessing.grey or preprocessing.size_rounding == "truncate"
        self._ready = input.shape if is_plain and not changes_all else None  # the shape of an array that needs no work
        self._gpu_images: GpuImages | None = None
        self._opening = threading.Lock()
        guard.on_close.append(self._close)

    @interruptible
    def start_gpu_decoder(self) -> None:
        with self._guard as backend:
            if not isinstance(backend, GpuBackend):
                raise BadInput(f"`decode='gpu'` needs a GPU backend, and this is {backend.name}. Use `decode='fast'`.")
            self._gpu().start_decoder()

    def items(self, images: Any, order: str) -> list[Item] | Iterator[Item]:
        """Returns a list, unless the images come lazily. Only on the caller's thread is its CUDA stream current."""
        if order not in _ORDERS:
            raise BadInput(f"order is {' or '.join(map(repr, _ORDERS))}, not {order!r}.")
        bgr, listed = order == "bgr", is_listed(images)
        if is_on_gpu(images):
            return [Item(frame, position, bgr) for position, frame in enumerate(self._frames(images, bgr))]
        items = (
            Item(self._from_gpu(image, position, bgr, copy=not listed) if is_on_gpu(image) else image, position, bgr)
            for position, image in enumerate(each_image(images))
        )
        return list(items) if listed else items

    def row(self, item: Item) -> Row:
        """Does the host's share of the work for one image, on any thread."""
        image = item.image
        if isinstance(image, Frame | DeviceArray):
            return image
        if type(image) is np.ndarray and image.shape == self._ready and image.dtype == np.uint8 and not item.bgr:
            return image
        if self.decode == "gpu" and (jpeg := gpu_jpeg.whole_jpeg(image, item.position)):
            return jpeg
        pixels = read_pixels(image, self._preprocessing, item.position, fast=self.decode == "fast", bgr=item.bgr)
        return to_model_input(pixels[None], self._preprocessing, self._input)[0]

    @interruptible
    def batch(self, images: Any, order: str) -> NDArray[Any] | DeviceArray:
        """Returns the model's input for these images. It is on the GPU if any of them was."""
        rows: list[Any] = map_all(self.row, list(self.items(images, order)), self.threads)
        if all(isinstance(row, np.ndarray) for row in rows):
            return np.stack(rows) if rows else np.empty((0, *self._input.shape), self._input.dtype)
        with self._guard:
            stays = any(isinstance(row, Frame | DeviceArray) for row in rows)
            return self._gpu().to_device(rows) if stays else self._gpu().to_host(rows)

    def run_on_gpu(self, rows: Sequence[Row]) -> Arrays:
        """Finishes the rows on the GPU, and runs them there without a copy to the host."""
        return self._gpu().run(rows)

    def _gpu(self) -> GpuImages:
        with self._guard.continuing() as backend, self._opening:
            if not isinstance(backend, GpuBackend):
                raise backend.no_gpu()
            self._gpu_images = self._gpu_images or GpuImages(backend, self._preprocessing)
            return self._gpu_images

    @interruptible
    def _frames(self, tensor: object, bgr: bool) -> Sequence[Frame]:
        with self._guard:
            return self._gpu().frames(tensor, bgr=bgr)

    @interruptible
    def _from_gpu(self, tensor: object, position: int, bgr: bool, *, copy: bool) -> Any:
        with self._guard:
            try:
                frames = self._gpu().frames(tensor, bgr=bgr, position=position)
            except BadInputImage as error:  # raised when its turn comes
                return error
            # A generator, such as a video decoder, may refill the tensor as soon as the next one is asked for.
            return self._gpu().to_device(frames) if copy else frames[0]

    def _close(self) -> None:
        if self._gpu_images:
            self._gpu_images.close()
            self._gpu_images = None
