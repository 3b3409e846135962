"""The part of TensorRT and TensorRT-RTX that the product calls. A plan is a header and the ONNX graph.

Classes, methods and arguments are named as in the real bindings, and a test holds them to that.
"""

import json
import weakref
from enum import IntEnum
from types import SimpleNamespace

import onnx

from tests.runtime.simulator import engine
from tests.runtime.simulator.engine import MAGIC, Base, Severity, TensorIOMode

NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED", start=0)
BuilderFlag = IntEnum("BuilderFlag", "TF32")
ProfilingVerbosity = IntEnum("ProfilingVerbosity", "LAYER_NAMES_ONLY DETAILED")
ComputeCapability = IntEnum("ComputeCapability", {f"SM{number}": number for number in (75, 80, 86, 89, 120, 121)})

_ONNX_RUNTIME_ONLY = ("QLinear", "DynamicQuantize", "MatMulInteger", "ConvInteger")


def library_names(device, version, *, rtx):
    """The contents of the `tensorrt` or `tensorrt_rtx` module."""
    library = SimpleNamespace(device=device, version=version, rtx=rtx)
    names = {
        "__version__": version,
        "Builder": lambda logger: Builder(library, logger),
        "Runtime": lambda logger: (engine.RtxRuntime if rtx else engine.Runtime)(library, logger),
    }
    shared = [ILogger, IProgressMonitor, OnnxParser, NetworkDefinitionCreationFlag, BuilderFlag, ProfilingVerbosity]
    shared += [TensorIOMode, engine.LayerInformationFormat, engine.ExecutionContextAllocationStrategy]
    rtx_only = [ComputeCapability, engine.EngineValidity, engine.EngineInvalidityDiagnostics, engine.CudaGraphStrategy]
    rtx_only += [IStreamWriter, engine.DynamicShapesKernelSpecializationStrategy]
    return names | {each.__name__: each for each in shared + rtx_only * rtx}


class ILogger:
    Severity = Severity


class IStreamWriter:
    def write(self, data):
        raise NotImplementedError


class IProgressMonitor:
    pass


class ParserError:
    def __init__(self, name, operator, text):
        self._fields = name, operator, text

    def node_name(self):
        return self._fields[0]

    def node_operator(self):
        return self._fields[1]

    def desc(self):
        return self._fields[2]


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, model):
        try:
            graph = onnx.load(model)
            onnx.checker.check_model(graph)
        except Exception as error:
            self._errors = [ParserError("", "", str(error))]
            return False
        foreign = [node for node in graph.graph.node if node.domain or node.op_type.startswith(_ONNX_RUNTIME_ONLY)]
        self._errors = [ParserError(node.name, node.op_type, "Plugin not found") for node in foreign]
        self._network._graph, self._network._parser = graph, weakref.ref(self)
        return not self._errors


class INetworkDefinition:
    _graph = _parser = None
    num_layers = 0  # only the real compiler's network has any to mend

    @property
    def num_inputs(self):
        return len(self._graph.graph.input)

    def get_input(self, index):
        tensor = self._graph.graph.input[index]
        return SimpleNamespace(name=tensor.name, shape=engine.declared_shape(tensor))


class IOptimizationProfile:
    def set_shape(self, input, min, opt, max):
        if not all(0 <= low <= usual <= high for low, usual, high in zip(min, opt, max, strict=True)):
            raise RuntimeError("Shape provided for opt is inconsistent with other shapes.")
        self._shapes = [list(min), list(opt), list(max)]


class ITimingCache:
    def __init__(self, content):
        self._entries = set(bytes(content).split())

    def combine(self, input_cache, ignore_mismatch):
        self._entries |= input_cache._entries
        return True

    def serialize(self):
        return memoryview(b" ".join(sorted(self._entries)))


class IBuilderConfig(Base):
    __slots__ = ("_capabilities", "_flags", "_profile", "_timings", "profiling_verbosity", "progress_monitor")

    def __init__(self, library, logger):
        super().__init__(library, logger)
        self._flags, self._profile, self._timings, self._capabilities = {BuilderFlag.TF32}, None, None, []
        self.profiling_verbosity, self.progress_monitor = ProfilingVerbosity.LAYER_NAMES_ONLY, None

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def add_optimization_profile(self, profile):
        if self._fails("add_optimization_profile"):
            return -1
        self._profile = profile._shapes
        return 0

    def create_timing_cache(self, serialized_timing_cache):
        self._device.require(not self._library.rtx, "TensorRT-RTX has no use for a timing cache")
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        if self._fails("set_timing_cache"):
            return False
        self._timings = cache
        return True


class RtxBuilderConfig(IBuilderConfig):
    __slots__ = ("num_compute_capabilities",)

    def set_compute_capability(self, compute_capability, index):
        if self._fails("set_compute_capability") or index >= self.num_compute_capabilities:
            return False
        self._capabilities.append(f"{compute_capability // 10}.{compute_capability % 10}")
        return True


class Builder(Base):
    def create_network(self, flags):
        strongly_typed = flags & 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        self._device.require(strongly_typed, "TensorRT 10 would choose precisions for itself")
        return None if self._fails("create_network") else INetworkDefinition()

    def create_builder_config(self):
        kind = RtxBuilderConfig if self._library.rtx else IBuilderConfig
        return None if self._fails("create_builder_config") else kind(self._library, self._logger)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        device, library = self._device, self._library
        device.require(network._parser() is not None, "the parser, which owns the weights, is gone")
        device.require(library.rtx or device.current is not None, "this thread has selected no GPU")
        if self._fails("build_serialized_network") or not self._report_progress(config.progress_monitor):
            return None
        if config._profile is None:
            return self._refuse("Network has dynamic or shape inputs, but no optimization profile has been defined.")
        if device.miscompile:
            device.miscompile(network._graph)
        graph = network._graph.SerializeToString()
        header = {
            "rtx": library.rtx,
            "version": library.version,
            "capabilities": config._capabilities if library.rtx else [device.gpus[device.current][1]],
            "profile": config._profile,
            "detailed": config.profiling_verbosity == ProfilingVerbosity.DETAILED,
            "tf32": BuilderFlag.TF32 in config._flags,
            "size": len(graph),
        }
        timings = config._timings._entries if config._timings else set()
        device.builds.append(header | {"known_timings": len(timings)})
        timings.add(f"batch{config._profile[1][0]}".encode())
        return memoryview(MAGIC + json.dumps(header).encode() + b"\n" + graph)

    def build_serialized_network_to_stream(self, network, config, writer):
        plan = self.build_serialized_network(network, config)
        return plan is not None and all(writer.write(bytes(part)) == len(part) for part in (plan[:64], plan[64:]))

    def _report_progress(self, monitor):
        if monitor is None:
            return True
        monitor.phase_start("Building engine", None, 2)
        for step in range(2):
            monitor.phase_start("Timing kernels", "Building engine", 3)
            going = all(monitor.step_complete("Timing kernels", inner) is True for inner in range(3))
            monitor.phase_finish("Timing kernels")
            if not going or monitor.step_complete("Building engine", step) is not True:
                return False
        monitor.phase_finish("Building engine")
        return True
