"""TensorRT's runtime classes, with the rules that the real ones leave to the caller."""

import json
import weakref
from enum import IntEnum

import numpy as np
import onnx

from vit_deploy.runtime.backends import ort

MAGIC = b"simulated plan\n"
SCRATCH_BYTES = 4096

Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)
TensorIOMode = IntEnum("TensorIOMode", "INPUT OUTPUT")
TensorFormat = IntEnum("TensorFormat", "LINEAR")
DataType = IntEnum("DataType", {"FLOAT": 1, "UINT8": 2, "INT64": 7, "HALF": 10, "BF16": 16})  # ONNX's numbers
LayerInformationFormat = IntEnum("LayerInformationFormat", "JSON")
ExecutionContextAllocationStrategy = IntEnum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
EngineValidity = IntEnum("EngineValidity", "VALID SUBOPTIMAL INVALID")
CudaGraphStrategy = IntEnum("CudaGraphStrategy", "DISABLED WHOLE_GRAPH_CAPTURE")
DynamicShapesKernelSpecializationStrategy = IntEnum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER NONE")
_DIAGNOSES = "VERSION_MISMATCH UNSUPPORTED_CC OLD_CUDA_DRIVER OLD_CUDA_RUNTIME INSUFFICIENT_GPU_MEMORY MALFORMED_ENGINE"
EngineInvalidityDiagnostics = IntEnum(
    "EngineInvalidityDiagnostics", {name: 1 << bit for bit, name in enumerate([*_DIAGNOSES.split(), "CUDA_ERROR"])}
)


def declared_shape(tensor):
    return tuple(size.dim_value if size.HasField("dim_value") else -1 for size in tensor.type.tensor_type.shape.dim)


class Base:
    __slots__ = ("__weakref__", "_device", "_library", "_logger")

    def __init__(self, library, logger):
        self._library, self._device, self._logger = library, library.device, logger

    def _refuse(self, reason):
        self._logger.log(Severity.ERROR, reason)

    def _fails(self, method):
        if failing := self._device.fails(method):
            self._refuse(f"{method}: simulated failure")
        return failing


class IExecutionContext(Base):
    def __init__(self, engine, setting):
        super().__init__(engine._library, engine._logger)
        self._engine = engine
        self._config = weakref.ref(setting) if isinstance(setting, IRuntimeConfig) else None
        allocation = setting._allocation if self._config else setting
        self._needs_scratch = allocation is ExecutionContextAllocationStrategy.USER_MANAGED
        self._scratch = self._shape = self._last_run = self._stream = None
        self._addresses = {}
        self._device.objects.add(self)

    def set_device_memory(self, memory, size):
        self._device.require(size >= SCRATCH_BYTES, "the scratch memory is too small")
        self._scratch = memory

    def set_input_shape(self, name, shape):
        smallest, _, largest = self._engine._header["profile"]
        if not all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True)):
            return bool(self._refuse(f"{shape} does not satisfy any optimization profile"))
        if self._fails("set_input_shape"):
            return False
        self._shape = tuple(shape)
        return True

    def get_tensor_shape(self, name):
        engine, declared = self._engine, self._engine._shapes[name]
        if self._shape is None:
            return declared
        if min(declared[1:], default=0) >= 0 and declared[:1] == (-1,):
            return (self._shape[0], *declared[1:])
        return engine._compute(np.zeros(self._shape, engine._dtype(engine._input)))[name].shape

    def set_tensor_address(self, name, memory):
        self._device.require(memory % 256 == 0, "a tensor's address is not aligned to 256 bytes")
        if self._fails("set_tensor_address"):
            return False
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        device, engine = self._device, self._engine
        with device.lock:
            device.require(stream_handle > 2, "the default stream makes TensorRT synchronise the whole device")
            stream = device.stream(stream_handle)
            device.require(device.current == stream.gpu == engine._gpu, "engine, stream and thread disagree on the GPU")
            device.require(self._shape and set(self._addresses) == set(engine._types), "a shape or address is not set")
            device.require(self._scratch or not self._needs_scratch, "the context has no scratch memory")
            busy = self._stream is not None and self._stream is not stream and self._stream.queue
            device.require(not busy, "one context runs on two streams at once")
            if stream.capture is not None:
                device.require(not self._library.rtx, "a manual capture may freeze TensorRT-RTX's fallback kernels")
                device.require(self._last_run == self._shape, "a shape is captured before it has run once")
            if self._config:
                device.require(self._config() and self._config()._cache(), "the runtime config or its cache is gone")
                specialization = self._config().dynamic_shapes_kernel_specialization_strategy
                if specialization is not DynamicShapesKernelSpecializationStrategy.NONE:
                    self._config()._cache()._compile(str(self._shape))
            if self._fails("execute_async_v3"):
                return False
            if device.logged_by_enqueue:
                self._refuse(device.logged_by_enqueue)
                return True
            self._stream, self._last_run = stream, self._shape
            stream.submit(self._work(frozen=stream.capture is not None))
            return True

    def _work(self, frozen):
        device, alive = self._device, weakref.ref(self)
        shape, addresses, scratch = self._shape, dict(self._addresses), self._scratch

        def work():
            context = alive()
            device.require(context is not None, "a context is destroyed before its work has run")
            changed = (context._shape, context._addresses) != (shape, addresses)
            device.require(not (frozen and changed), "a context is changed after its capture")
            if scratch:
                device.locate(scratch, SCRATCH_BYTES)
            engine = context._engine
            batch = device.array(addresses[engine._input], shape, engine._dtype(engine._input))
            for name, values in engine._compute(batch).items():
                device.array(addresses[name], values.shape, values.dtype)[...] = values

        return work


class ICudaEngine(Base):
    device_memory_size_v2 = SCRATCH_BYTES
    _context_class = IExecutionContext

    def __init__(self, runtime, header, graph):
        super().__init__(runtime._library, runtime._logger)
        self._runtime, self._header, self._gpu = runtime, header, self._device.current
        parsed = onnx.load_from_string(graph).graph
        self._input = parsed.input[0].name
        self._outputs = [tensor.name for tensor in parsed.output]
        self._types = {tensor.name: tensor.type.tensor_type.elem_type for tensor in (*parsed.input, *parsed.output)}
        self._shapes = {tensor.name: declared_shape(tensor) for tensor in (*parsed.input, *parsed.output)}
        self._nodes = [node.name for node in parsed.node]
        self._session = ort.session(graph, threads=1)
        self._device.objects.add(self)

    @property
    def num_io_tensors(self):
        return len(self._types)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == self._input else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DataType(self._types[name])

    def get_tensor_format(self, name):
        return TensorFormat.LINEAR

    def get_tensor_shape(self, name):
        return self._shapes[name]

    def get_tensor_profile_shape(self, name, profile_index):
        return self._header["profile"]

    def create_execution_context(self, strategy=ExecutionContextAllocationStrategy.STATIC):
        self._device.require(self._device.current == self._gpu, "a context is created with another GPU selected")
        return None if self._fails("create_execution_context") else self._context_class(self, strategy)

    def create_engine_inspector(self):
        return None if self._fails("create_engine_inspector") else EngineInspector(self)

    def _dtype(self, name):
        return onnx.helper.tensor_dtype_to_np_dtype(self._types[name])

    def _compute(self, batch):
        outputs = dict(zip(self._outputs, self._session.run(None, {self._input: batch}), strict=True))
        return self._device.distort(outputs) if self._device.distort else outputs


class RtxEngine(ICudaEngine):
    def create_runtime_config(self):
        return None if self._fails("create_runtime_config") else IRuntimeConfig(self._library, self._logger)


class EngineInspector:
    def __init__(self, engine):
        self._engine = engine

    def get_engine_information(self, format):
        engine = self._engine
        detailed = [{"Name": name, "LayerType": "kgen", "Inputs": [{"Datatype": "Float"}]} for name in engine._nodes]
        layers = engine._device.inspector_layers or detailed
        return json.dumps({"Layers": layers if engine._header["detailed"] else [layer["Name"] for layer in layers]})


class IRuntimeConfig(Base):
    __slots__ = ("_allocation", "_cache", "cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def __init__(self, library, logger):
        super().__init__(library, logger)
        self._allocation = ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy

    def create_runtime_cache(self):
        return None if self._fails("create_runtime_cache") else IRuntimeCache(self._library, self._logger)

    def set_runtime_cache(self, cache):
        if self._fails("set_runtime_cache"):
            return False
        self._cache = weakref.ref(cache)
        return True


class IRuntimeCache(Base):
    def __init__(self, library, logger):
        super().__init__(library, logger)
        self._sizes = set()

    def deserialize(self, blob):
        if self._fails("deserialize"):
            return False
        self._sizes |= set(json.loads(bytes(blob)))
        return True

    def serialize(self):
        with self._device.lock:
            return memoryview(json.dumps(sorted(self._sizes)).encode())

    def _compile(self, shape):
        self._device.calls["kernel compilation"] += shape not in self._sizes
        self._sizes.add(shape)


class Runtime(Base):
    _engine_class = ICudaEngine

    def deserialize_cuda_engine(self, serialized_engine):
        self._device.require(self._device.current is not None, "this thread has selected no GPU")
        header, graph, problem = self._read(serialized_engine)
        if problem:
            return self._refuse(f"Serialization assertion failed: {problem.name}")
        return None if self._fails("deserialize_cuda_engine") else self._engine_class(self, header, graph)

    def _read(self, plan):
        problems = EngineInvalidityDiagnostics
        if not bytes(plan).startswith(MAGIC):
            return None, None, problems.MALFORMED_ENGINE
        line, _, graph = bytes(plan)[len(MAGIC) :].partition(b"\n")
        header = json.loads(line)
        capability = self._device.gpus[self._device.current][1]
        if header["size"] != len(graph) or header["rtx"] != self._library.rtx:
            return None, None, problems.MALFORMED_ENGINE
        if header["version"] != self._library.version:
            return None, None, problems.VERSION_MISMATCH
        if capability not in (header["capabilities"] or ("8.6", "8.9", "12.0", "12.1")):
            return None, None, problems.UNSUPPORTED_CC
        return header, graph, None


class RtxRuntime(Runtime):
    _engine_class = RtxEngine

    def get_engine_validity(self, buffer):
        problem = self._read(buffer)[2]
        return (EngineValidity.INVALID, int(problem)) if problem else (EngineValidity.VALID, 0)
