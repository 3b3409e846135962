"""A simulated NVIDIA machine, on which the product's own GPU code runs unchanged.

    with simulated_gpu() as device:
        vit_deploy.load(vit_deploy.build("vit.onnx").plan).classify(...)

It proves call order, lifetimes and error handling. It says nothing about TensorRT's arithmetic or speed:
ONNX Runtime's CPU provider does the computing.
"""

import gc
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
from cuda.bindings import nvrtc  # noqa: F401 (it is the real one, which needs no GPU)
from cuda.core import utils  # noqa: F401 (loaded before its bindings are replaced)

from tests.runtime.simulator.cuda import CudaDriver, CudaRuntime
from tests.runtime.simulator.device import Device
from tests.runtime.simulator.ort_cuda import install_cuda_provider
from tests.runtime.simulator.tensorrt import library_names
from tests.runtime.simulator.tensors import buffers_on


@contextmanager
def simulated_gpu(*, tensorrt="11.4.0.106", rtx=None, cuda_provider=False, gpus=(("Simulated GPU", "8.9"),)):
    """`tensorrt` and `rtx` are the installed versions, or None. Fails on leaving if a rule was broken."""
    device = Device(gpus)
    modules = {
        "cuda.bindings.runtime": CudaRuntime(device).names(),
        "cuda.bindings.driver": CudaDriver(device).names(),
        "tensorrt": tensorrt and library_names(device, tensorrt, rtx=False),
        "tensorrt_rtx": rtx and library_names(device, rtx, rtx=True),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cuda.core.Buffer", buffers_on(device))
        for name, contents in modules.items():
            patch.setitem(sys.modules, name, as_module(name, contents) if contents else None)
        if cuda_provider:
            install_cuda_provider(device, patch)
        yield device
    assert not device.violations


def assert_all_freed(device):
    if device.leaks():
        gc.collect()
    assert not device.leaks()


def as_module(name, contents):
    module = ModuleType(name)
    module.__spec__ = ModuleSpec(name, None)
    vars(module).update(contents)
    return module
