"""A lane is all that one call needs on the GPU: a stream, events, and pinned and device buffers that are reused."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np

from vit_deploy.artefact.spec import FREE, TensorSpec
from vit_deploy.engine.cuda import Cuda
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.runtime.shapes import Shape, has_shape

MAX_LANES = 4  # enough to keep copies and compute overlapping; each costs the engine's scratch memory


class Executor(Protocol):
    """Runs the network from a lane's input buffer to its output buffers."""

    def enqueue(self, rows: int) -> None:
        """Work that follows on the lane's stream must see the outputs. Those with free sides get their shapes."""

    def finished(self, rows: int) -> None:
        """Called when that run has succeeded and the stream is idle."""

    def close(self) -> None: ...


class Buffer:
    """Room for so many rows of up to so many values. `shape`, `row_bytes` and `host` are those of the latest batch."""

    def __init__(self, lane: "Lane", tensor: TensorSpec, rows: int, values: int) -> None:
        self.tensor, self.is_free, self._rows = tensor, FREE in tensor.shape, rows
        size = rows * values * np.dtype(tensor.dtype).itemsize
        self.device = lane.allocate(size)
        self.pinned = int(lane.acquire("cudaMallocHost", max(size, 1), release="cudaFreeHost"))
        self._values = np.frombuffer(memoryview((ctypes.c_char * size).from_address(self.pinned)), tensor.dtype)
        self.reshape(tuple(max(side, 0) for side in tensor.shape))

    def reshape(self, shape: Shape) -> None:
        values = math.prod(shape)
        if not has_shape(self.tensor, shape) or min(shape, default=0) < 0 or self._rows * values > len(self._values):
            raise BadInput(
                f"{self.tensor.name!r} has the shape {list(shape)} at this size, which the model's largest sizes left "
                "no room for.\nExport it with one `size`, or run it on a CPU."
            )
        self.shape, self.row_bytes = shape, values * self._values.itemsize
        self.host = self._values[: self._rows * values].reshape(self._rows, *shape)


class Lane:
    def __init__(
        self, cuda: Cuda, tensors: Mapping[TensorSpec, int], rows: int, executor: Callable[["Lane"], Executor]
    ) -> None:
        """`tensors` are the input and then the outputs, each with the most values in a row.

        A lane that cannot be completed leaves nothing behind.
        """
        self.cuda = cuda
        self._cleanup = ExitStack()
        self._scratch = self._scratch_size = 0
        try:
            flags = cuda.api.cudaStreamNonBlocking  # takes no part in the default stream's waiting
            self.stream = self.acquire("cudaStreamCreateWithFlags", flags, release="cudaStreamDestroy")
            self.events = [self.acquire("cudaEventCreate", release="cudaEventDestroy") for _ in range(4)]
            self.input, *self.outputs = [Buffer(self, tensor, rows, most) for tensor, most in tensors.items()]
            self.executor = executor(self)
            self._cleanup.callback(self.executor.close)
        except BaseException:
            self.close()
            raise

    def acquire(self, function: str, *arguments: object, release: str) -> Any:
        handle = self.cuda.call(function, *arguments)
        self._cleanup.callback(self.cuda.release, release, handle)
        return handle

    def allocate(self, size: int) -> int:
        """Device memory, aligned as TensorRT needs, for as long as the lane lives."""
        return int(self.acquire("cudaMalloc", max(size, 1), release="cudaFree"))

    def scratch(self, size: int) -> int:
        """Device memory that grows as needed. Ask while the stream is idle."""
        if size > self._scratch_size:
            self._free_scratch()
            size = 1 << size.bit_length()
            self._scratch, self._scratch_size = int(self.cuda.call("cudaMalloc", size)), size
        return self._scratch

    def wait_for(self, stream: object) -> None:
        """Order what follows after the work that another stream has now."""
        self.cuda.call("cudaEventRecord", self.events[0], stream)
        self.cuda.call("cudaStreamWaitEvent", self.stream, self.events[0], 0)

    def copy(self, destination: int, source: int, size: int) -> None:
        kind = self.cuda.api.cudaMemcpyKind.cudaMemcpyDefault  # the addresses tell the direction
        self.cuda.call("cudaMemcpyAsync", destination, source, size, kind, self.stream)

    def synchronize(self) -> None:
        self.cuda.call("cudaStreamSynchronize", self.stream)

    def close(self) -> None:
        self._free_scratch()
        self._cleanup.close()

    def _free_scratch(self) -> None:
        if self._scratch_size:
            self.cuda.release("cudaFree", self._scratch)
            self._scratch = self._scratch_size = 0


class LanePool:
    """Starts with one lane, and adds more only when calls overlap."""

    def __init__(self, create: Callable[[], Lane]) -> None:
        self._create = create
        self._idle = [create()]
        self._count = 1
        self._limit = MAX_LANES
        self._lock = threading.RLock()  # taken directly, as Ctrl-C can stop a Condition's `with` half way
        self._changed = threading.Condition(self._lock)

    @contextmanager
    def borrow(self) -> Iterator[Lane]:
        taken: list[Lane] = []  # filled by `_take`, so that no interrupt can come between taking and `try`
        try:
            self._take(taken)
            yield taken[0]
        except BaseException:
            for lane in taken:
                lane.cuda.release("cudaStreamSynchronize", lane.stream)  # queued work must not outlive its buffers
            raise
        finally:
            with self._lock:
                self._idle += taken
                self._changed.notify()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self, taken: list[Lane]) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._idle or self._count < self._limit)
                if self._idle:
                    taken += self._idle[-1:]  # the most recent, whose CUDA graphs are warm
                    del self._idle[-1]
                    return
                self._count += 1
            try:
                taken += [self._create()]
                return
            except BaseException as error:
                with self._lock:
                    self._count -= 1
                    if not isinstance(error, MachineLacks):
                        self._changed.notify()
                        raise
                    self._limit = self._count  # the GPU has no room for another, so share those that exist
