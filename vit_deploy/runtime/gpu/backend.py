"""What the GPU backends share: moving a batch in, running it on a lane, and moving the answers out."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

from vit_deploy.engine.cuda import Cuda
from vit_deploy.engine.gpus import Gpu
from vit_deploy.errors import BadInput
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.backend import Arrays, Backend, Timing
from vit_deploy.runtime.gpu.interchange import Borrowed, DeviceArray, DeviceMemory, borrow
from vit_deploy.runtime.gpu.lanes import Executor, Lane, LanePool
from vit_deploy.runtime.shapes import Shape, most_values

_ALIGNMENT = 256


class GpuBackend(Backend):
    """A subclass describes its tensors, then calls `_open_lanes` with the GPU selected."""

    min_batch = 1  # a shorter batch runs with leftover rows behind it, whose answers are dropped
    at_once = 2  # one computes while the other is copied

    def __init__(self, gpu: Gpu) -> None:
        self.device_name = gpu.name
        self.gpu = gpu
        self.cuda = Cuda()

    @abstractmethod
    def _executor(self, lane: Lane) -> Executor: ...

    @abstractmethod
    def _release(self) -> None:
        """Free what the lanes shared."""

    def _open_lanes(self, shapes_at: Callable[[Size], list[Shape]]) -> None:
        """`shapes_at` gives the shapes of the outputs' rows for an image's size. Buffers are sized once, for all."""
        most = most_values(self.input, self.outputs, self.sizes, shapes_at)
        tensors = dict(zip((self.input, *self.outputs), most, strict=True))
        self._lanes = LanePool(lambda: Lane(self.cuda, tensors, self.max_batch, self._executor))

    @contextmanager
    def lane(self, shape: Shape | None = None) -> Iterator[Lane]:
        """`shape` is that of the input's rows."""
        with self.cuda.on(self.gpu.index), self._lanes.borrow() as lane:
            if shape and shape != lane.input.shape:
                lane.input.reshape(shape)
            yield lane

    def run(self, batch: NDArray[Any]) -> Arrays:
        with self.lane(batch.shape[1:]) as lane:
            lane.input.host[: len(batch)] = batch
            self._copy_in(lane, len(batch))
            return self.run_lane(lane, len(batch))

    def run_lane(self, lane: Lane, rows: int) -> Arrays:
        """Run what its stream puts into its input buffer."""
        lane.executor.enqueue(max(rows, self.min_batch))
        self._copy_out(lane, rows)
        return self._collect(lane, rows)

    def time(self, batch: NDArray[Any]) -> Timing:
        start = perf_counter()
        with self.lane(batch.shape[1:]) as lane:
            marks = iter(lane.events)

            def mark() -> None:
                self.cuda.call("cudaEventRecord", next(marks), lane.stream)

            lane.input.host[: len(batch)] = batch
            mark()
            self._copy_in(lane, len(batch))
            mark()
            launching = perf_counter()
            lane.executor.enqueue(max(len(batch), self.min_batch))
            enqueue_ms = 1000 * (perf_counter() - launching)
            mark()
            self._copy_out(lane, len(batch))
            mark()
            self._collect(lane, len(batch))
            total_ms = 1000 * (perf_counter() - start)
            copy_in, compute, copy_out = (
                self.cuda.call("cudaEventElapsedTime", *interval) for interval in pairwise(lane.events)
            )
        return Timing(total_ms, compute, copy_in, copy_out, enqueue_ms)

    def run_on_device(self, tensor: object) -> dict[str, Any]:
        with self.lane() as lane:
            batch = borrow(tensor, int(lane.stream))
            self._check(batch)
            if batch.wait_for is not None:
                lane.wait_for(batch.wait_for)
            total, results = batch.shape[0], None
            if total:
                lane.input.reshape(batch.shape[1:])
            # Copying within the GPU frees the caller's tensor from TensorRT's alignment, and keeps CUDA graphs valid.
            for start in range(0, total, self.max_batch):
                rows = min(self.max_batch, total - start)
                lane.copy(lane.input.device, batch.address + start * lane.input.row_bytes, rows * lane.input.row_bytes)
                lane.executor.enqueue(max(rows, self.min_batch))
                results = results or self._results(lane, total)  # only now are the outputs' shapes known
                for output, result in zip(lane.outputs, results.values(), strict=True):
                    lane.copy(result.address + start * output.row_bytes, output.device, rows * output.row_bytes)
                self._finish(lane, rows)
            return results or self._results(lane, 0)

    def _results(self, lane: Lane, rows: int) -> dict[str, DeviceArray]:
        offsets = [0]
        for output in lane.outputs:
            offsets.append(offsets[-1] + -(-rows * output.row_bytes // _ALIGNMENT) * _ALIGNMENT)
        memory = DeviceMemory(self.cuda, self.gpu.index, offsets.pop())
        return {
            output.tensor.name: DeviceArray(memory, offset, (rows, *output.shape), output.tensor.dtype)
            for output, offset in zip(lane.outputs, offsets, strict=True)
        }

    def close(self) -> None:
        with self.cuda.on(self.gpu.index, cleaning_up=True):
            self._lanes.close()
            self._release()

    def _copy_in(self, lane: Lane, rows: int) -> None:
        lane.copy(lane.input.device, lane.input.pinned, rows * lane.input.row_bytes)

    def _copy_out(self, lane: Lane, rows: int) -> None:
        for output in lane.outputs:
            lane.copy(output.pinned, output.device, rows * output.row_bytes)

    def _collect(self, lane: Lane, rows: int) -> Arrays:
        self._finish(lane, rows)
        return {output.tensor.name: output.host[:rows].copy() for output in lane.outputs}

    def _finish(self, lane: Lane, rows: int) -> None:
        lane.synchronize()
        lane.executor.finished(max(rows, self.min_batch))

    def _check(self, batch: Borrowed) -> None:
        self.require_input(batch.dtype, batch.shape)
        if not batch.contiguous:
            raise BadInput("The batch on the GPU is not contiguous. Call .contiguous() or ascontiguousarray first.")
        self.require_same_gpu(batch)

    def require_same_gpu(self, batch: Borrowed) -> None:
        device = batch.device
        if device is None and 0 not in batch.shape:
            device = self.cuda.call("cudaPointerGetAttributes", batch.address).device
        if device not in (None, self.gpu.index):
            raise BadInput(f"The batch is on GPU {device}, and the model on GPU {self.gpu.index}. Move one of them.")
