"""The TensorRT and TensorRT-RTX backends: one engine, shared by a pool of contexts."""

import os
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from vit_deploy.artefact.manifest import Manifest, PlanInfo
from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.artefact.targets import Target
from vit_deploy.engine.cache import KernelCache
from vit_deploy.engine.gpus import Gpu, gpu_status, library_mismatch
from vit_deploy.engine.library import Library, load_library
from vit_deploy.engine.plans import deserialize
from vit_deploy.engine.shapes import require_one_input
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.gpu.backend import GpuBackend
from vit_deploy.runtime.gpu.lanes import Executor, Lane
from vit_deploy.runtime.shapes import Shape, shape_at
from vit_deploy.system.files import sha256_of

MAX_GRAPHS = 8  # per lane; other shapes are enqueued kernel by kernel
RUNS_BEFORE_CAPTURE = 2  # a size seen once, as in the self-check, is not worth a graph
RUNS_IN_A_RANGE = 8  # where there are many shapes, the few places are kept for those that are common
MAX_SPECIALIZED = 16  # shapes in a range, beyond the typical size, for which TensorRT-RTX compiles kernels
_MOST_COUNTED = 256  # shapes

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
        self,
        path: Path,
        library: Library,
        gpu: Gpu,
        info: PlanInfo | None,
        graph_hash: str | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        super().__init__(gpu)
        self.name = library.name
        self.library = library
        self.sizes = manifest.preprocessing.sizes if manifest else None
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
                    typical = shape_at(manifest.input, manifest.preprocessing.size) if manifest and self.sizes else None
                    self.kernels = _CompiledKernels(library, self.engine, stored, self.uses_graphs, typical)
                self._describe(path, manifest)
                self._open_lanes(self._shapes_at)
            except BaseException:
                self.kernels = self.engine = self._runtime = None  # a traceback would keep them on the GPU
                raise

    def create_context(self, config: Any = None) -> Any:
        """On TensorRT it comes without scratch memory, which the contexts of one lane share."""
        user_managed = self.library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with self._creating:
            setting = config or (self.kernels.config if self.kernels else user_managed)
            context = self.engine.create_execution_context(setting)
        return self.library.checked(context, "create an execution context")

    def set_shape(self, context: Any, shape: Shape) -> None:
        self.library.checked(context.set_input_shape(self.input.name, shape), f"take a batch of shape {list(shape)}")

    def _shapes_at(self, size: Size) -> list[Shape]:
        context = self.create_context()
        self.set_shape(context, (self.max_batch, *shape_at(self.input, size)))
        return [tuple(context.get_tensor_shape(output.name))[1:] for output in self.outputs]

    def _executor(self, lane: Lane) -> Executor:
        return _RtxExecutor(self, lane, self.kernels) if self.kernels else _GraphExecutor(self, lane)

    def _release(self) -> None:
        if self.kernels:
            self.kernels.save()
        self.kernels = None  # each before what it depends on
        self.engine = None
        self._runtime = None

    def _describe(self, path: Path, manifest: Manifest | None) -> None:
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
        self.set_shape(context, (self.max_batch, *self.input.shape))
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in names if name not in inputs}
        for name, shape in shapes.items():
            if shape[:1] != (self.max_batch,) or min(shape) < 0:
                raise BadInput(f"The output {name!r} of {path} does not have one row of a fixed size per image.")
        self.outputs = tuple(TensorSpec(name, self._dtype(path, name), shape[1:]) for name, shape in shapes.items())
        if manifest and self.sizes:
            self.input, self.outputs = manifest.input, manifest.output_tensors
            low, high = (shape_at(self.input, size) for size in (self.sizes.smallest, self.sizes.largest))
            if (smallest[1:], largest[1:]) != (low, high):
                raise BadInput(f"{path} was not built for the {self.sizes} that its manifest names. Build it again.")

    def _dtype(self, path: Path, name: str) -> str:
        dtype, layout = self.engine.get_tensor_dtype(name).name, self.engine.get_tensor_format(name).name
        if dtype not in _DTYPES or layout != "LINEAR":
            raise BadInput(
                f"{name!r} of {path} is {dtype} in {layout} layout, which NumPy cannot hold. Use plain FP32."
            )
        return _DTYPES[dtype]


class _Context:
    """An execution context, bound to one lane's buffers."""

    def __init__(
        self, backend: TensorRtBackend, lane: Lane, scratch: tuple[int, int] | None = None, config: Any = None
    ) -> None:
        self._backend, self._lane = backend, lane
        self._stream = int(lane.stream)
        self._shape: Shape = ()
        self._output_shapes = {output: output.shape for output in lane.outputs if backend.sizes}
        self._context = backend.create_context(config)
        if scratch:
            self._context.set_device_memory(*scratch)
        for buffer in (lane.input, *lane.outputs):
            name = buffer.tensor.name
            backend.library.checked(self._context.set_tensor_address(name, buffer.device), f"bind {name!r}")

    def enqueue(self, rows: int) -> None:
        if (shape := _shape_of(self._lane, rows)) != self._shape:
            self._shape = ()
            self._backend.set_shape(self._context, shape)
            for output in self._output_shapes:
                self._output_shapes[output] = tuple(self._context.get_tensor_shape(output.tensor.name))[1:]
            self._shape = shape
        self.shape_outputs()  # first, as it refuses one that would overrun its buffer
        library = self._backend.library
        logged = library.errors_logged()
        started = self._context.execute_async_v3(self._stream)
        if not started or library.errors_logged() > logged:  # TensorRT-RTX may skip a kernel, and still report success
            raise library.failure(f"run a batch of {rows}")

    def shape_outputs(self) -> None:
        for output, shape in self._output_shapes.items():
            output.reshape(shape)

    def close(self) -> None:
        self._context = None


def _shape_of(lane: Lane, rows: int) -> Shape:
    return rows, *lane.input.shape


def _scratch_for(backend: TensorRtBackend, lane: Lane) -> tuple[int, int]:
    size = backend.engine.device_memory_size_v2
    return lane.allocate(size), size


def _counted(runs: Counter[Shape], shape: Shape) -> int:
    """Counts a run, and returns how many the shape has had lately."""
    if len(runs) >= _MOST_COUNTED:
        runs.clear()
    runs[shape] += 1
    return runs[shape]


class _GraphExecutor:
    """Replays a CUDA graph for each shape that recurs. A graph freezes its context, so each has its own."""

    def __init__(self, backend: TensorRtBackend, lane: Lane) -> None:
        self._backend = backend
        self._lane = lane
        self._scratch = _scratch_for(backend, lane)
        self._context = _Context(backend, lane, self._scratch)
        self._graphs: dict[Shape, tuple[Any, _Context]] = {}
        self._runs: Counter[Shape] = Counter()
        self._runs_needed = RUNS_IN_A_RANGE if backend.sizes else RUNS_BEFORE_CAPTURE

    def enqueue(self, rows: int) -> None:
        if captured := self._graphs.get(_shape_of(self._lane, rows)):
            graph, context = captured
            context.shape_outputs()
            self._lane.cuda.call("cudaGraphLaunch", graph, self._lane.stream)
        else:
            self._context.enqueue(rows)

    def finished(self, rows: int) -> None:
        shape = _shape_of(self._lane, rows)
        has_room = self._backend.uses_graphs and len(self._graphs) < MAX_GRAPHS and shape not in self._graphs
        if has_room and _counted(self._runs, shape) == self._runs_needed:
            try:
                successor = _Context(self._backend, self._lane, self._scratch)
                self._graphs[shape] = self._capture(rows), self._context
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


class _RtxExecutor:
    """TensorRT-RTX compiles kernels for each new shape, and captures its own CUDA graphs. It never drops either.

    So in a range, the shapes that are not common go to a second context, which has only the kernels for any shape.
    """

    def __init__(self, backend: TensorRtBackend, lane: Lane, kernels: "_CompiledKernels") -> None:
        self._backend, self._lane = backend, lane
        scratch = _scratch_for(backend, lane) if backend.sizes else None
        self._specialized = _Context(backend, lane, scratch)
        self._general = _Context(backend, lane, scratch, kernels.general) if backend.sizes else self._specialized

    def enqueue(self, rows: int) -> None:
        assert self._backend.kernels
        is_common = self._backend.kernels.specializes(_shape_of(self._lane, rows))
        (self._specialized if is_common else self._general).enqueue(rows)

    def finished(self, rows: int) -> None:
        if self._backend.kernels:
            self._backend.kernels.ran(_shape_of(self._lane, rows))

    def close(self) -> None:
        self._specialized.close()
        self._general.close()


class _CompiledKernels:
    """TensorRT-RTX's runtime configurations with their kernel cache; none is kept alive by the contexts."""

    def __init__(
        self, library: Library, engine: Any, stored: KernelCache, uses_graphs: bool, typical: Shape | None
    ) -> None:
        """`typical` is the shape of a row at the typical size, if there is a range."""
        self._library, self._stored, self._typical = library, stored, typical
        self._saved: set[Shape] = set()
        self._common: set[Shape] = set()
        self._runs: Counter[Shape] = Counter()
        self._choosing = threading.Lock()
        strategies = library.trt.DynamicShapesKernelSpecializationStrategy
        # The default starts on fallback kernels, and then the self-check would not prove those that serve.
        self.config = self._configured(engine, strategies.EAGER, uses_graphs)
        self.general = self._configured(engine, strategies.NONE, uses_graphs=False) if typical else None
        self._cache = library.checked(self.config.create_runtime_cache(), "create a kernel cache")
        if (earlier := stored.read()) and not self._cache.deserialize(earlier):
            library.take_errors()  # from an older driver, say; the kernels are compiled again
        for config in filter(None, (self.config, self.general)):
            library.checked(config.set_runtime_cache(self._cache), "use its kernel cache")

    def specializes(self, shape: Shape) -> bool:
        """Notes that a shape is about to run, and returns whether it gets kernels of its own."""
        if self._typical in (None, shape[1:]):
            return True
        with self._choosing:
            if len(self._common) < MAX_SPECIALIZED and _counted(self._runs, shape) > RUNS_IN_A_RANGE:
                self._common.add(shape)
            return shape in self._common

    def ran(self, shape: Shape) -> None:
        if shape not in self._saved and self._typical in (None, shape[1:]):
            self._saved.add(shape)
            self.save()  # now, because servers are more often killed than closed

    def save(self) -> None:
        if not self._common:  # or the file would grow with the shapes of every process that ever read it
            self._stored.update(lambda latest: self._cache.serialize())

    def _configured(self, engine: Any, specialization: Any, uses_graphs: bool) -> Any:
        trt = self._library.trt
        config = self._library.checked(engine.create_runtime_config(), "configure its runtime")
        strategies = trt.CudaGraphStrategy
        config.cuda_graph_strategy = strategies.WHOLE_GRAPH_CAPTURE if uses_graphs else strategies.DISABLED
        config.dynamic_shapes_kernel_specialization_strategy = specialization
        if self._typical:  # a lane's two contexts share its scratch memory
            config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        return config
