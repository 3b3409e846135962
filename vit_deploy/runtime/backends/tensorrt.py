"""The TensorRT and TensorRT-RTX backends: one engine, shared by a pool of contexts."""

import os
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from vit_deploy.artefact.manifest import PlanInfo
from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.artefact.targets import Target
from vit_deploy.engine.cache import KernelCache
from vit_deploy.engine.gpus import Gpu, gpu_status, library_mismatch
from vit_deploy.engine.library import Library, load_library
from vit_deploy.engine.plans import deserialize
from vit_deploy.engine.shapes import require_one_input
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.runtime.gpu.backend import GpuBackend
from vit_deploy.runtime.gpu.lanes import Executor, Lane
from vit_deploy.system.files import sha256_of

MAX_GRAPHS = 8  # per lane; other batch sizes are enqueued kernel by kernel
RUNS_BEFORE_CAPTURE = 2  # a size seen once, as in the self-check, is not worth a graph

_DTYPES = {"FLOAT": "float32", "HALF": "float16"} | {
    name.upper(): name for name in ("uint8", "int8", "int32", "int64", "bool")
}


class TensorRtBackend(GpuBackend):
    @staticmethod
    def require(target: Target) -> None:
        library, gpus = load_library(target), gpu_status().gpus
        if gpus and (unfit := library_mismatch(library, gpus[0])):
            raise MachineLacks(unfit)

    def __init__(
        self, path: Path, library: Library, gpu: Gpu, info: PlanInfo | None, graph_hash: str | None = None
    ) -> None:
        super().__init__(gpu)
        self.name = library.name
        self.library = library
        self.kernels: _CompiledKernels | None = None
        self.engine: Any = None
        self._runtime: Any = None
        self._creating = threading.Lock()
        self.uses_graphs = os.environ.get("VIT_DEPLOY_CUDA_GRAPHS") != "0"
        with self.cuda.on(gpu.index):
            try:
                self._runtime, self.engine = deserialize(path, library, gpu, info)
                if library.is_rtx:
                    identity = graph_hash or (info.graph_hash if info else sha256_of(path))
                    stored = KernelCache("kernels", library, gpu, identity)
                    self.kernels = _CompiledKernels(library, self.engine, stored, self.uses_graphs)
                self._describe(path)
                self._open_lanes()
            except BaseException:
                self.kernels = self.engine = self._runtime = None  # a traceback would keep them on the GPU
                raise

    def create_context(self) -> Any:
        """On TensorRT it comes without scratch memory, which the contexts of one lane share."""
        user_managed = self.library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with self._creating:
            context = self.engine.create_execution_context(self.kernels.config if self.kernels else user_managed)
        return self.library.checked(context, "create an execution context")

    def set_batch(self, context: Any, rows: int) -> None:
        self.library.checked(context.set_input_shape(self.input.name, (rows, *self.input.shape)), f"take {rows} rows")

    def _executor(self, lane: Lane) -> Executor:
        return _RtxExecutor(self, lane) if self.kernels else _GraphExecutor(self, lane)

    def _release(self) -> None:
        if self.kernels:
            self.kernels.save()
        self.kernels = None  # each before what it depends on
        self.engine = None
        self._runtime = None

    def _describe(self, path: Path) -> None:
        engine, trt = self.engine, self.library.trt
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        require_one_input(path, inputs)
        smallest = usual = largest = tuple(engine.get_tensor_shape(inputs[0]))
        if len(usual) < 2:
            raise BadInput(
                f"The input {inputs[0]!r} of {path} has shape {list(usual)}, which is not a batch of images."
            )
        if min(usual) < 0:
            smallest, usual, largest = (tuple(dims) for dims in engine.get_tensor_profile_shape(inputs[0], 0))
        self.min_batch, self.max_batch = max(smallest[0], 1), largest[0]
        self.input = TensorSpec(inputs[0], self._dtype(path, inputs[0]), usual[1:])
        context = self.create_context()
        self.set_batch(context, self.max_batch)
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in names if name not in inputs}
        for name, shape in shapes.items():
            if shape[:1] != (self.max_batch,) or min(shape) < 0:
                raise BadInput(f"The output {name!r} of {path} does not have one row of a fixed size per image.")
        self.outputs = tuple(TensorSpec(name, self._dtype(path, name), shape[1:]) for name, shape in shapes.items())

    def _dtype(self, path: Path, name: str) -> str:
        dtype, layout = self.engine.get_tensor_dtype(name).name, self.engine.get_tensor_format(name).name
        if dtype not in _DTYPES or layout != "LINEAR":
            raise BadInput(
                f"{name!r} of {path} is {dtype} in {layout} layout, which NumPy cannot hold. Use plain FP32."
            )
        return _DTYPES[dtype]


class _Context:
    """An execution context, bound to one lane's buffers."""

    def __init__(self, backend: TensorRtBackend, lane: Lane, scratch: tuple[int, int] | None = None) -> None:
        self._backend = backend
        self._stream = int(lane.stream)
        self._rows = 0
        self._context = backend.create_context()
        if scratch:
            self._context.set_device_memory(*scratch)
        for buffer in (lane.input, *lane.outputs):
            name = buffer.tensor.name
            backend.library.checked(self._context.set_tensor_address(name, buffer.device), f"bind {name!r}")

    def enqueue(self, rows: int) -> None:
        if rows != self._rows:
            self._backend.set_batch(self._context, rows)
            self._rows = rows
        library = self._backend.library
        logged = library.errors_logged()
        library.checked(self._context.execute_async_v3(self._stream), f"run a batch of {rows}")
        if library.errors_logged() > logged:  # TensorRT-RTX may skip a kernel, and still report success
            raise library.failure(f"run a batch of {rows}")

    def close(self) -> None:
        self._context = None


class _GraphExecutor:
    """Replays a CUDA graph for each batch size that recurs. A graph freezes its context, so each has its own."""

    def __init__(self, backend: TensorRtBackend, lane: Lane) -> None:
        self._backend = backend
        self._lane = lane
        size = backend.engine.device_memory_size_v2
        self._scratch = lane.allocate(size), size
        self._context = _Context(backend, lane, self._scratch)
        self._graphs: dict[int, tuple[Any, _Context]] = {}
        self._runs: Counter[int] = Counter()

    def enqueue(self, rows: int) -> None:
        if rows in self._graphs:
            self._lane.cuda.call("cudaGraphLaunch", self._graphs[rows][0], self._lane.stream)
        else:
            self._context.enqueue(rows)

    def finished(self, rows: int) -> None:
        self._runs[rows] += 1
        if self._backend.uses_graphs and self._runs[rows] == RUNS_BEFORE_CAPTURE and len(self._graphs) < MAX_GRAPHS:
            try:
                successor = _Context(self._backend, self._lane, self._scratch)
                self._graphs[rows] = self._capture(rows), self._context
            except MachineLacks:  # some engines cannot be captured; the same kernels then launch one by one
                self._backend.library.take_errors()
            else:
                self._context = successor

    def close(self) -> None:
        for graph, context in self._graphs.values():
            self._lane.cuda.release("cudaGraphExecDestroy", graph)
            context.close()
        self._context.close()

    def _capture(self, rows: int) -> Any:
        """The context has just run at this size, as a capture needs."""
        cuda, stream = self._lane.cuda, self._lane.stream
        cuda.call("cudaStreamBeginCapture", stream, cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        graph = None
        try:
            try:
                self._context.enqueue(rows)
            finally:
                graph = cuda.call("cudaStreamEndCapture", stream)
            return cuda.call("cudaGraphInstantiate", graph, 0)
        finally:
            if graph is not None:
                cuda.release("cudaGraphDestroy", graph)


class _RtxExecutor(_Context):
    """TensorRT-RTX captures its own CUDA graphs, and compiles kernels for each new batch size."""

    def finished(self, rows: int) -> None:
        if self._backend.kernels:
            self._backend.kernels.ran(rows)


class _CompiledKernels:
    """TensorRT-RTX's runtime configuration with its kernel cache; neither is kept alive by the contexts."""

    def __init__(self, library: Library, engine: Any, stored: KernelCache, uses_graphs: bool) -> None:
        trt = library.trt
        self._stored = stored
        self._sizes: set[int] = set()
        self.config = library.checked(engine.create_runtime_config(), "configure its runtime")
        strategies = trt.CudaGraphStrategy
        self.config.cuda_graph_strategy = strategies.WHOLE_GRAPH_CAPTURE if uses_graphs else strategies.DISABLED
        # The default starts on fallback kernels, and then the self-check would not prove those that serve.
        self.config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._cache = library.checked(self.config.create_runtime_cache(), "create a kernel cache")
        if (earlier := stored.read()) and not self._cache.deserialize(earlier):
            library.take_errors()  # from an older driver, say; the kernels are compiled again
        library.checked(self.config.set_runtime_cache(self._cache), "use its kernel cache")

    def ran(self, rows: int) -> None:
        if rows not in self._sizes:  # saved now, because servers are more often killed than closed
            self._sizes.add(rows)
            self.save()

    def save(self) -> None:
        self._stored.update(lambda latest: self._cache.serialize())
