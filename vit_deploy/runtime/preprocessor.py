"""Images to rows of the model's input: on the host, or left for the GPU to decode and resize."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput, BadInputImage
from vit_deploy.images import fast, read_image, to_model_input
from vit_deploy.images.batches import each_image, is_listed, map_all
from vit_deploy.images.decode import image_in_row, naming_failures
from vit_deploy.images.sizes import Size, for_image, with_size
from vit_deploy.runtime.backend import Arrays, Backend, no_rows
from vit_deploy.runtime.gpu import jpeg as gpu_jpeg
from vit_deploy.runtime.gpu.backend import GpuBackend
from vit_deploy.runtime.gpu.images import GpuImages, Row
from vit_deploy.runtime.gpu.interchange import DeviceArray, is_on_gpu
from vit_deploy.runtime.gpu.resize import Frame
from vit_deploy.runtime.guard import Guard, interruptible
from vit_deploy.runtime.shapes import stacked_if_alike
from vit_deploy.system.cpus import available_cpus

_LIBRARIES = {"exact": lambda: None, "fast": fast.require_libraries, "gpu": gpu_jpeg.require_library}
_ORDERS = ("rgb", "bgr")
_BATCHES_SORTED = 4


def require_decoder(decode: str) -> None:
    if decode not in tuple(_LIBRARIES):
        raise BadInput(f"`decode` is one of {', '.join(_LIBRARIES)}, not {decode!r}.")
    _LIBRARIES[decode]()


class Item(NamedTuple):
    """One image of a call, not yet decoded."""

    image: Any
    position: int
    bgr: bool
    preprocessing: Preprocessing  # at the call's size


class Sizes(NamedTuple):
    own: Size  # of the upright photograph
    input: Size


class OnGpu(NamedTuple):
    """A finished row, made from a tensor that its source may since have refilled."""

    row: DeviceArray
    sizes: Sizes


class Preprocessor:
    def __init__(self, guard: Guard, backend: Backend, manifest: Manifest, threads: int | None, decode: str) -> None:
        preprocessing, input = manifest.preprocessing, backend.input
        self.batch_size = min(manifest.bulk_batch(backend.name), backend.max_batch)  # for work in bulk
        # A GPU gains from full batches, and it takes more images to find enough of one size.
        self.window = self.batch_size * (_BATCHES_SORTED if backend.sizes and isinstance(backend, GpuBackend) else 1)
        self.threads = threads or available_cpus()
        self.decode = decode
        self._guard, self._preprocessing, self._input = guard, preprocessing, input
        is_plain = input.dtype == "uint8" and preprocessing.size == preprocessing.resize_to and not preprocessing.sizes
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
            if self._preprocessing.is_deep:
                raise BadInput(
                    "`decode='gpu'` gives 8-bit photographs, and this model takes deeper images. Leave it out."
                )
            self._gpu().start_decoder()

    def items(self, images: Any, order: str, size: object = None) -> list[Item] | Iterator[Item]:
        """Returns a list, unless the images come lazily. Only on the caller's thread is its CUDA stream current."""
        if not isinstance(order, str) or order not in _ORDERS:
            raise BadInput(f"order is {' or '.join(map(repr, _ORDERS))}, not {order!r}.")
        bgr, listed, preprocessing = order == "bgr", is_listed(images), with_size(self._preprocessing, size)
        if is_on_gpu(images):
            return [Item(frame, at, bgr, preprocessing) for at, frame in enumerate(self._frames(images, bgr))]
        given = (Item(image, at, bgr, preprocessing) for at, image in enumerate(each_image(images, preprocessing)))
        items = (self._from_gpu(item, copy=not listed) if is_on_gpu(item.image) else item for item in given)
        return list(items) if listed else items

    def row(self, item: Item) -> tuple[Row, Sizes]:
        """Does the host's share of the work for one image, on any thread."""
        image, preprocessing = item.image, item.preprocessing
        if isinstance(image, OnGpu):
            return image
        if isinstance(image, Frame):
            return image, _sizes(item, image.size)
        if type(image) is np.ndarray and image.shape == self._ready and image.dtype == np.uint8 and not item.bgr:
            return image, Sizes(preprocessing.size, preprocessing.size)
        if self.decode == "gpu" and (jpeg := gpu_jpeg.whole_jpeg(image, item.position)):
            return jpeg, _sizes(item, jpeg.size)
        pixels, own = read_image(image, preprocessing, item.position, fast=self.decode == "fast", bgr=item.bgr)
        return to_model_input(pixels[None], preprocessing, self._input)[0], Sizes(own, pixels.shape[:2])

    @interruptible
    def batch(self, images: Any, order: str, size: object) -> NDArray[Any] | list[NDArray[Any]] | DeviceArray:
        """Returns the model's input, which is on the GPU if any image was. Rows of several sizes come as a list."""
        prepared = map_all(self.row, list(self.items(images, order, size)), self.threads)
        rows: list[Any] = [row for row, _ in prepared]
        if all(isinstance(row, np.ndarray) for row in rows):
            return stacked_if_alike(rows) if rows else no_rows(self._input)
        sizes = [each.input for _, each in prepared]
        stays, different = any(isinstance(row, Frame | DeviceArray) for row in rows), len(set(sizes))
        if stays and different > 1:
            raise BadInput(
                f"These images get {different} different sizes, and a batch on the GPU has one.\n"
                "Pass a height and a width as `size`, or give the images to the other methods as they are."
            )
        with self._guard:
            if different > 1:
                return [self._gpu().to_host([row], size)[0] for row, size in zip(rows, sizes, strict=True)]
            return self._gpu().to_device(rows, sizes[0]) if stays else self._gpu().to_host(rows, sizes[0])

    def run_on_gpu(self, rows: Sequence[Row], size: Size | None) -> Arrays:
        """Finishes the rows on the GPU, and runs them there without a copy to the host."""
        return self._gpu().run(rows, size or self._preprocessing.size)

    def _gpu(self) -> GpuImages:
        with self._guard.continuing() as backend, self._opening:
            if not isinstance(backend, GpuBackend):
                raise backend.no_gpu()
            if self._preprocessing.is_deep:
                raise BadInput(
                    "Only 8-bit photographs are resized on the GPU, and this model takes deeper images.\n"
                    "Copy them to the host, or prepare the batch yourself and call run."
                )
            self._gpu_images = self._gpu_images or GpuImages(backend, self._preprocessing)
            return self._gpu_images

    @interruptible
    def _frames(self, tensor: object, bgr: bool) -> Sequence[Frame]:
        with self._guard:
            return self._gpu().frames(tensor, bgr=bgr)

    @interruptible
    def _from_gpu(self, item: Item, *, copy: bool) -> Item:
        with self._guard:
            try:
                (frame,) = self._gpu().frames(item.image, bgr=item.bgr, position=item.position)
                sizes = _sizes(item, frame.size)
            except BadInputImage as error:  # raised when its turn comes
                return item._replace(image=error)
            # A generator, such as a video decoder, may refill the tensor as soon as the next one is asked for.
            return item._replace(image=OnGpu(self._gpu().to_device([frame], sizes.input), sizes) if copy else frame)

    def _close(self) -> None:
        if self._gpu_images:
            self._gpu_images.close()
            self._gpu_images = None


def _sizes(item: Item, own: Size) -> Sizes:
    with naming_failures(image_in_row(item.image), item.position):
        return Sizes(own, for_image(*own, item.preprocessing).size)
