"""Holds the simulator to the real bindings, so that passing on it means calling them rightly."""

import inspect
import json
import re
import subprocess
import sys
from enum import IntEnum
from importlib.util import find_spec

import numpy as np
import pytest

real_runtime = pytest.importorskip("cuda.bindings.runtime")

from cuda.bindings import driver as real_driver  # noqa: E402

import vit_deploy  # noqa: E402
from tests.artefacts import random_pixels  # noqa: E402
from tests.runtime import test_backends, test_faults  # noqa: E402
from tests.runtime.rigs import open_rig  # noqa: E402
from tests.runtime.simulator import cuda, engine, ort_cuda, tensorrt  # noqa: E402
from tests.runtime.simulator.device import Violation  # noqa: E402
from vit_deploy.engine.cuda import Cuda  # noqa: E402
from vit_deploy.runtime.backends.ort import require_onnxruntime  # noqa: E402

RUNTIME_CLASSES = {name: getattr(engine, name) for name in ("Runtime", "ICudaEngine", "IExecutionContext")}
BUILDER_CLASSES = {
    "EngineInspector": engine.EngineInspector,
    **{
        name: getattr(tensorrt, name)
        for name in (
            "Builder",
            "INetworkDefinition",
            "IOptimizationProfile",
            "ITimingCache",
            "OnnxParser",
            "ParserError",
        )
    },
}
RTX_CLASSES = {
    "Runtime": engine.RtxRuntime,
    "ICudaEngine": engine.RtxEngine,
    "IBuilderConfig": tensorrt.RtxBuilderConfig,
    "IRuntimeConfig": engine.IRuntimeConfig,
    "IRuntimeCache": engine.IRuntimeCache,
}
# In a process of its own, because two of these libraries cannot be imported together.
DESCRIBE = """
import importlib, json, sys
module = importlib.import_module(sys.argv[1])
classes = {name: value for name, value in vars(module).items() if isinstance(value, type)}
classes["Severity"] = module.ILogger.Severity
print(json.dumps({
    "docs": {name: {key: str(getattr(kind, key, 0).__doc__) for key in dir(kind)} for name, kind in classes.items()},
    "severities": {name: int(value) for name, value in module.ILogger.Severity.__members__.items()},
}))
"""


def public(kind):
    return [name for name in dir(kind) if not name.startswith("_")]


@pytest.mark.parametrize("library", ["tensorrt_rtx", "tensorrt_lean", "tensorrt"])
def test_tensorrt_names_and_signatures(library):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    real = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE, library]))
    docs, rtx = real["docs"], library == "tensorrt_rtx"
    classes = dict(RUNTIME_CLASSES)
    enums = [engine.DataType, engine.TensorIOMode, engine.ExecutionContextAllocationStrategy]
    if library != "tensorrt_lean":  # which only runs plans
        classes |= BUILDER_CLASSES | {"IBuilderConfig": tensorrt.IBuilderConfig} | (RTX_CLASSES if rtx else {})
        offered = tensorrt.library_names(None, "0", rtx=rtx)
        assert set(offered) - {"__version__"} <= set(docs)
        enums += [engine.TensorFormat, *(each for each in offered.values() if isinstance(each, type(IntEnum)))]
    for enum in enums:
        assert set(enum.__members__) <= set(docs[enum.__name__]), enum
    assert real["severities"] == {severity.name: severity.value for severity in engine.Severity}
    for name, kind in classes.items():
        for member in public(kind):
            assert member in docs[name], f"{name}.{member}"
            if inspect.isfunction(method := getattr(kind, member)):
                signatures = re.findall(rf"{member}\((self: .*)\) ->", docs[name][member])
                overloads = [re.findall(r"(?:^|, )(\w+): ", signature) for signature in signatures]
                assert list(inspect.signature(method).parameters) in overloads, f"{name}.{member}"


@pytest.mark.parametrize(("simulated", "real"), [(cuda.CudaRuntime, real_runtime), (cuda.CudaDriver, real_driver)])
def test_cuda_names_and_signatures(simulated, real):
    for name, function in simulated(None).names().items():
        if name not in cuda.REAL_NAMES:
            assert list(inspect.signature(function).parameters) == list(
                inspect.signature(getattr(real, name)).parameters
            )


def test_the_real_cuda_bindings_accept_every_call_as_it_is_made(graph):
    """Without a driver they convert the arguments, and then answer with an error and the right number of results."""
    if real_runtime.cudaDriverGetVersion()[1]:
        pytest.skip("with a driver, the calls would really run, on simulated addresses")
    with open_rig("simulated-tensorrt", graph) as rig:
        rig.device.trace = trace = []
        test_faults.live_through(rig)
        test_backends.test_the_array_interface_is_waited_for(rig)
    for name, arguments, results in trace:
        answer = getattr(real_runtime, name)(*arguments)
        assert isinstance(answer[0], real_runtime.cudaError_t) and len(answer) == 1 + results, name
    unused = {name for name in public(cuda.CudaRuntime) if name.startswith("cuda")} - {call[0] for call in trace}
    assert unused == {"cudaGetLastError", "cudaRuntimeGetVersion"}  # these take no arguments


@pytest.mark.parametrize("kind", [ort_cuda.IOBinding, ort_cuda.OrtValue])
def test_onnx_runtime_binding_signatures(kind):
    for name in public(kind):
        simulated, real = (
            inspect.signature(getattr(each, name)) for each in (kind, getattr(require_onnxruntime(), kind.__name__))
        )
        assert list(simulated.parameters) == list(real.parameters)


def test_work_waits_for_a_synchronisation_and_fresh_memory_is_poisoned(simulated_gpu):
    with simulated_gpu() as device, (api := Cuda()).on(0):
        stream = api.call("cudaStreamCreateWithFlags", api.api.cudaStreamNonBlocking)
        source, target = api.call("cudaMalloc", 16), api.call("cudaMalloc", 16)
        device.array(source, (4,), np.float32)[:] = 7
        api.call("cudaMemcpyAsync", target, source, 16, api.api.cudaMemcpyKind.cudaMemcpyDefault, stream)
        assert np.isnan(device.array(target, (4,), np.float32)).all()
        api.call("cudaStreamSynchronize", stream)
        assert (device.array(target, (4,), np.float32) == 7).all()
        assert device.leaks() == {"allocations": 2, "streams": 1}
        with pytest.raises(Violation, match="neither live"):
            device.array(target, (5,), np.float32)
        device.violations.clear()


def test_tensorrt_10_3_suffices_and_older_is_refused(simulated_gpu, graph):
    with simulated_gpu(tensorrt="10.3.0"), vit_deploy.load(graph, backend="tensorrt") as model:
        assert model.run(random_pixels(1))["logits"].shape == (1, 20)
    with simulated_gpu(tensorrt="8.6.1"), pytest.raises(vit_deploy.VitDeployError, match=r"8\.6\.1 is too old"):
        vit_deploy.load(graph, backend="tensorrt")
