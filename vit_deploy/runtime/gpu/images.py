"""Batches that are made on the GPU: from tensors of any size, JPEG files and rows that the host has prepared."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.images import read_pixels, to_model_input
from vit_deploy.images.decode import check_array, naming_failures
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.gpu.backend import GpuBackend
from vit_deploy.runtime.gpu.interchange import DeviceArray, DeviceMemory, borrow
from vit_deploy.runtime.gpu.jpeg import Decoder, Jpeg
from vit_deploy.runtime.gpu.lanes import Lane
from vit_deploy.runtime.gpu.resize import Frame, Resizer
from vit_deploy.runtime.shapes import shape_at

Row = NDArray[Any] | DeviceArray | Frame | Jpeg  # the two arrays are finished rows of the input

_DECODED_AT_ONCE = 128_000_000  # pixels


class GpuImages:
    def __init__(self, backend: GpuBackend, preprocessing: Preprocessing) -> None:
        self._backend, self._preprocessing, cuda = backend, preprocessing, backend.cuda
        self._decoder: Decoder | None = None
        self._taking = threading.Lock()
        with cuda.on(backend.gpu.index), ExitStack() as stack:
            self._resizer = Resizer(backend.input, backend.gpu.compute_capability)
            stack.callback(self._resizer.close)
            # Which lane will read a tensor is not known when it is taken. So this stream waits for its producer.
            self._intake = cuda.call("cudaStreamCreateWithFlags", cuda.api.cudaStreamNonBlocking)
            stack.callback(cuda.release, "cudaStreamDestroy", self._intake)
            stack.callback(cuda.release, "cudaStreamSynchronize", self._intake)
            self._event = cuda.call("cudaEventCreate")
            stack.callback(cuda.release, "cudaEventDestroy", self._event)
            self._cleanup = stack.pop_all()

    def start_decoder(self) -> None:
        with self._backend.lane() as lane:
            self._decoder = Decoder(self._backend.gpu.index)
            self._cleanup.callback(self._decoder.close)
            self._decoder.prove(lane)

    def frames(self, tensor: object, *, bgr: bool, position: int | None = None) -> list[Frame]:
        """One image; or a batch of them, if it has no `position` in a list."""
        cuda = self._backend.cuda
        with cuda.on(self._backend.gpu.index):
            found = borrow(tensor, int(self._intake))
            self._backend.require_same_gpu(found)
            if found.wait_for is not None:
                with self._taking:
                    cuda.call("cudaEventRecord", self._event, found.wait_for)
                    cuda.call("cudaStreamWaitEvent", self._intake, self._event, 0)
        many = position is None and len(found.shape) == 4
        shape, strides = found.shape[many:], found.strides[many:]
        with naming_failures(None, position or 0):
            check_array(found.dtype, shape)
        addresses = (found.address + row * found.strides[0] for row in range(found.shape[0] if many else 1))
        return [Frame.of(address, shape, strides, found.owner, bgr=bgr) for address in addresses]

    def run(self, rows: Sequence[Row], size: Size) -> Arrays:
        """`size`, here and below, is the height and the width that all the rows get."""
        with self._backend.lane(shape_at(self._backend.input, size)) as lane:
            self._fill(lane, rows, size)
            return self._backend.run_lane(lane, len(rows))

    def to_device(self, rows: Sequence[Row], size: Size) -> DeviceArray:
        backend, shape = self._backend, shape_at(self._backend.input, size)
        with backend.lane(shape) as lane:
            step = lane.input.row_bytes
            memory = DeviceMemory(backend.cuda, backend.gpu.index, len(rows) * step)
            for start, count in self._pieces(lane, rows, size):
                lane.copy(memory.address + start * step, lane.input.device, count * step)
                lane.synchronize()
        return DeviceArray(memory, 0, (len(rows), *shape), backend.input.dtype)

    def to_host(self, rows: Sequence[Row], size: Size) -> NDArray[Any]:
        shape = shape_at(self._backend.input, size)
        batch = np.empty((len(rows), *shape), self._backend.input.dtype)
        with self._backend.lane(shape) as lane:
            for start, count in self._pieces(lane, rows, size):
                lane.copy(lane.input.pinned, lane.input.device, count * lane.input.row_bytes)
                lane.synchronize()
                batch[start : start + count] = lane.input.host[:count]
        return batch

    def close(self) -> None:
        with self._backend.cuda.on(self._backend.gpu.index, cleaning_up=True):
            self._cleanup.close()

    def _pieces(self, lane: Lane, rows: Sequence[Row], size: Size) -> Iterator[tuple[int, int]]:
        for start in range(0, len(rows), self._backend.max_batch):
            piece = rows[start : start + self._backend.max_batch]
            self._fill(lane, piece, size)
            yield start, len(piece)

    def _fill(self, lane: Lane, rows: Sequence[Row], size: Size) -> None:
        preprocessing = self._preprocessing.at(size) if self._preprocessing.sizes else self._preprocessing
        frames: dict[int, Frame] = {}
        groups: list[dict[int, Jpeg]] = []
        pixels = _DECODED_AT_ONCE
        for index, row in enumerate(rows):
            if isinstance(row, Frame):
                frames[index] = row
            elif isinstance(row, Jpeg):
                if (pixels := pixels + row.pixels) > _DECODED_AT_ONCE:
                    groups.append({})
                    pixels = row.pixels
                groups[-1][index] = row
            else:
                self._put(lane, index, row)
        for group in groups:
            self._decode(lane, group, preprocessing)
        if frames:
            lane.wait_for(self._intake)
            self._resizer.enqueue(lane, frames, preprocessing)

    def _put(self, lane: Lane, index: int, row: NDArray[Any] | DeviceArray) -> None:
        buffer, offset = lane.input, index * lane.input.row_bytes
        if isinstance(row, np.ndarray):
            buffer.host[index] = row
        source = row.address if isinstance(row, DeviceArray) else buffer.pinned + offset
        lane.copy(buffer.device + offset, source, buffer.row_bytes)

    def _decode(self, lane: Lane, jpegs: dict[int, Jpeg], preprocessing: Preprocessing) -> None:
        assert self._decoder
        with self._decoder.decoded([jpeg.content for jpeg in jpegs.values()], lane) as images:
            frames = {
                index: Frame.of(image.address, image.shape, image.strides, None, bgr=False).turned(jpeg.turn)
                for (index, jpeg), image in zip(jpegs.items(), images, strict=True)
                if image
            }
            if frames:
                self._resizer.enqueue(lane, frames, preprocessing)
        for index, jpeg in jpegs.items():
            if index not in frames:  # Pillow reads some that nvJPEG does not, and says what is wrong with the rest
                pixels = read_pixels(jpeg.content, preprocessing, jpeg.name)
                self._put(lane, index, to_model_input(pixels[None], preprocessing, self._backend.input)[0])
