"""What only a real driver can show. The rest of `-m cuda` runs on the simulated device too."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.artefacts import random_pixels
from tests.runtime.rigs import STANDIN, assert_right, open_rig
from vit_deploy.engine.cuda import Cuda

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.cuda


@pytest.fixture
def rig(graph):
    with open_rig(STANDIN, graph) as opened:
        yield opened


@pytest.fixture
def calls(monkeypatch):
    """The CUDA calls that succeeded."""
    made, call = [], Cuda.call

    def recorded(self, function, *arguments):
        result = call(self, function, *arguments)
        made.append(function)
        return result

    monkeypatch.setattr(Cuda, "call", recorded)
    return made


def test_recurring_sizes_really_replay_a_graph(rig, calls):
    model = rig.load(check=False)
    for seed in range(5):
        assert_right(model.run(random_pixels(3, seed=seed)), random_pixels(3, seed=seed))
    assert (calls.count("cudaGraphInstantiate"), calls.count("cudaGraphLaunch")) == (1, 3)


def test_everything_is_given_back(rig, calls):
    with rig.load() as model, ThreadPoolExecutor(6) as pool:
        list(pool.map(model.run, [random_pixels(2)] * 60 + [rig.to_gpu(random_pixels(2))] * 30))
    gc.collect()
    assert calls.count("cudaStreamCreateWithFlags") > 1
    for made, freed in {
        "cudaMalloc": "cudaFree",
        "cudaMallocHost": "cudaFreeHost",
        "cudaStreamCreateWithFlags": "cudaStreamDestroy",
        "cudaEventCreate": "cudaEventDestroy",
        "cudaGraphInstantiate": "cudaGraphExecDestroy",
    }.items():
        assert calls.count(made) == calls.count(freed) > 0, made


def test_a_tensor_on_a_side_stream_and_an_unaligned_slice(rig):
    model, pixels = rig.load(), random_pixels(5)
    with torch.cuda.stream(torch.cuda.Stream()):
        padded = rig.to_gpu(pixels.reshape(-1)[[0, *range(pixels.size)]])
        outputs = model.run(padded[1:].view(pixels.shape))
    assert_right({name: rig.to_host(array) for name, array in outputs.items()}, pixels)


def test_cupy_in_and_out(rig):
    cupy = pytest.importorskip("cupy")
    model, pixels = rig.load(), random_pixels(3)
    with cupy.cuda.Stream(non_blocking=True):
        outputs = model.run(cupy.asarray(pixels))
    for take in (cupy.asarray, cupy.from_dlpack):
        assert_right({name: take(array).get() for name, array in outputs.items()}, pixels)


def test_a_capture_that_another_thread_spoils_is_survived(rig):
    """CUDA lets nobody wait for the whole device while a stream is captured, and fails both sides."""
    model, done = rig.load(), threading.Event()

    def synchronise():
        while not done.is_set():
            with suppress(RuntimeError):
                torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(synchronise)
        try:
            for count in [*range(1, 9)] * 3:
                assert_right(model.run(random_pixels(count)), random_pixels(count))
        finally:
            done.set()
        other.result()


EXIT_WITH_A_MODEL_OPEN = """
import sys, vit_deploy
from tests.artefacts import random_pixels
from tests.runtime import standin
with standin.standin_tensorrt():
    model = vit_deploy.load(sys.argv[1], backend="tensorrt")
    outputs = [model.run(standin.unfinished_tensor(random_pixels(2))) for _ in range(3)]
"""


def test_a_process_may_exit_with_a_model_and_its_outputs_alive(rig):
    done = subprocess.run([sys.executable, "-c", EXIT_WITH_A_MODEL_OPEN, rig.graph], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
