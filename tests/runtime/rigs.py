"""One way to load the test artefact on each backend, real or simulated."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import vit_deploy
from tests.artefacts import expected_outputs
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.engine.library import is_installed
from vit_deploy.runtime.backends.ort import installed_packages

SIMULATED = {
    "simulated-tensorrt": {},
    "simulated-rtx": {"tensorrt": None, "rtx": "1.7.1.116"},
    "simulated-cuda": {"tensorrt": None, "cuda_provider": True},
}
REAL = ("real-tensorrt", "real-rtx", "real-cuda")
STANDIN = "standin-tensorrt"  # real CUDA, with PyTorch as the engine
CUDA_RIGS = [pytest.param(name, marks=pytest.mark.cuda) for name in (*SIMULATED, STANDIN)]
GPU_RIGS = [*CUDA_RIGS, *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL)]


def assert_right(outputs, pixels, tolerance=1e-3):
    expected = expected_outputs(pixels)
    assert list(outputs) == list(expected)
    for name, values in outputs.items():
        assert values.dtype == np.float32
        np.testing.assert_allclose(values, expected[name], atol=tolerance, rtol=tolerance)


def in_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def simulator():
    pytest.importorskip("cuda.bindings.runtime", reason="the simulator takes its enums from cuda-bindings")
    return importlib.import_module("tests.runtime.simulator")


def standin():
    pytest.importorskip("torch")
    simulator()
    return importlib.import_module("tests.runtime.standin")


class Rig:
    """`device` is the simulated one, or None."""

    def __init__(self, backend, graph, device):
        self.backend, self.graph, self.device = backend, graph, device
        self.models = ExitStack()
        self._files = {}

    def load(self, graph=None, **options):
        graph = graph or self.graph
        if graph not in self._files:
            needs_plan = self.backend in ("tensorrt", "rtx")
            self._files[graph] = vit_deploy.build(graph, target=self.backend).plan if needs_plan else graph
        return self.models.enter_context(vit_deploy.load(self._files[graph], backend=self.backend, **options))

    def to_gpu(self, values):
        """A tensor that its producer has not finished writing."""
        if self.device:
            return importlib.import_module("tests.runtime.simulator.tensors").DlpackTensor(self.device, values)
        return standin().unfinished_tensor(values)

    def to_interface(self, values, *, default_stream):
        """The same, through the CUDA array interface."""
        if self.device:
            kind = importlib.import_module("tests.runtime.simulator.tensors").InterfaceTensor
            return kind(self.device, values, default_stream=default_stream)
        return standin().unfinished_interface(values, default_stream=default_stream)

    def full_memory(self):
        return self.device.full_memory() if self.device else standin().full_memory()

    def consume(self, array):
        """Take an output through DLPack. Returns what copies it to the host, which does not hold `array`."""
        if self.device:
            return importlib.import_module("tests.runtime.simulator.tensors").consume(self.device, array)
        tensor = pytest.importorskip("torch").from_dlpack(array)
        return lambda: tensor.cpu().numpy()

    def to_host(self, array):
        return self.consume(array)()


@contextmanager
def open_rig(name, graph):
    backend = name.split("-")[-1]
    if name in REAL:
        installed = "onnxruntime-gpu" in installed_packages() if backend == "cuda" else is_installed(TARGETS[backend])
        if not installed or gpu_for(TARGETS[backend]) is None:
            pytest.skip(f"needs the {backend} backend and a GPU that it supports")
    with ExitStack() as stack:
        device = stack.enter_context(simulator().simulated_gpu(**SIMULATED[name])) if name in SIMULATED else None
        if name == STANDIN:
            stack.enter_context(standin().standin_tensorrt())
        rig = Rig(backend, graph, device)
        with rig.models:
            yield rig
        if device:
            simulator().assert_all_freed(device)
