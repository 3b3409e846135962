"""The part of the backend suite that only a simulated device allows: failing calls, counted calls, several GPUs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

import vit_deploy
from tests.artefacts import random_pixels, write_artefact
from tests.runtime.rigs import assert_right, simulator
from vit_deploy import VitDeployError
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.runtime.backends.tensorrt import MAX_GRAPHS
from vit_deploy.runtime.gpu.lanes import MAX_LANES
from vit_deploy.runtime.timing import timed_run

pytestmark = pytest.mark.cuda

# When these fail the runtime does without a CUDA graph, or without a stored cache.
CAPTURE_CALLS = {"cudaStreamBeginCapture", "cudaStreamEndCapture", "cudaGraphInstantiate"}
CONTEXT_CALLS = {"create_execution_context", "set_tensor_address", "execute_async_v3"}


def live_through(rig):
    """A model's whole life. Each step reports an injected failure by its cause, and then works when repeated."""
    device = rig.device

    def attempt(step, optional=()):
        earlier = len(device.failures)
        try:
            result = step()
        except VitDeployError as error:
            (failed,) = device.failures[earlier:]
            assert failed in str(error) or "Failed to allocate" in str(error), f"the cause is not named: {error}"
            busy = [stream for stream in device.streams.values() if stream.queue]
            assert not busy or step is on_gpu, "work is left in flight"  # or it is the caller's own
        else:
            assert set(device.failures[earlier:]) <= set(optional), "a failure went unreported"
            return result
        return step()

    def on_gpu():
        return model.run(rig.to_gpu(random_pixels(5)))

    with attempt(partial(rig.load, check=False), {"deserialize"}) as model:
        for seed, count in enumerate([2, 2, 2, 3]):
            pixels = random_pixels(count, seed=seed)
            capturing = seed == 1 and rig.backend == "tensorrt"
            assert_right(
                attempt(partial(model.run, pixels), CAPTURE_CALLS | CONTEXT_CALLS if capturing else ()), pixels
            )
        assert attempt(partial(timed_run, model, random_pixels(4))).compute_ms >= 0
        outputs = attempt(on_gpu)
        assert_right({name: rig.to_host(array) for name, array in outputs.items()}, random_pixels(5))
    del outputs
    simulator().assert_all_freed(device)


def test_every_failed_call_is_reported_and_survived(simulated_rig):
    device = simulated_rig.device
    live_through(simulated_rig)  # builds the plan and fills the caches
    before = device.calls.copy()
    live_through(simulated_rig)
    for function, count in (device.calls - before).items():
        cleaning_up = 2 if function == "cudaSetDevice" else 0  # freeing the outputs, and closing: neither may raise
        for position in range(count - cleaning_up):
            device.fail(function, after=position)
            live_through(simulated_rig)
            assert device.failures.pop() == function


def test_an_exported_copy_is_held_until_it_has_been_read(simulated_rig):
    """A producer may hand over a copy, which then lives only as long as the capsule."""
    pixels = random_pixels(3)
    copying = SimpleNamespace(
        __dlpack_device__=lambda: (2, 0),
        __dlpack__=lambda stream: simulated_rig.to_gpu(pixels).__dlpack__(stream=stream),
    )
    outputs = simulated_rig.load().run(copying)
    assert_right({name: simulated_rig.to_host(array) for name, array in outputs.items()}, pixels)


def test_overlapping_calls_share_one_engine_and_a_bounded_pool(simulated_gpu, graph):
    with simulated_gpu() as device, vit_deploy.load(graph, backend="tensorrt") as model:
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(model.run, [random_pixels(1)] * 300))
        assert device.calls["deserialize_cuda_engine"] == 2  # one of them by the build, to list its kernels
        assert 1 < device.calls["cudaStreamCreateWithFlags"] <= MAX_LANES


def test_buffers_are_reused_and_recurring_sizes_replay_a_graph(simulated_gpu, tmp_path):
    graph = write_artefact(tmp_path, max_batch=MAX_GRAPHS + 3)
    with simulated_gpu() as device, vit_deploy.load(graph, backend="tensorrt") as model:
        loaded = device.calls.copy()
        for _ in range(3):
            warm = device.calls.copy()
            for count in range(1, model.max_batch + 1):
                assert_right(model.run(random_pixels(count)), random_pixels(count))
        assert not {"cudaMalloc", "cudaMallocHost"} & set(device.calls - loaded)
        last_round = device.calls - warm
        assert (last_round["cudaGraphLaunch"], last_round["execute_async_v3"]) == (MAX_GRAPHS, 3)


def test_graphs_can_be_turned_off(simulated_gpu, graph, monkeypatch):
    monkeypatch.setenv("VIT_DEPLOY_CUDA_GRAPHS", "0")
    with simulated_gpu() as device, vit_deploy.load(graph, backend="tensorrt") as model:
        for _ in range(4):
            assert_right(model.run(random_pixels(1)), random_pixels(1))
        assert not device.calls["cudaStreamBeginCapture"]


def test_a_second_gpu(simulated_gpu, graph):
    from tests.runtime.simulator.tensors import DlpackTensor, InterfaceTensor, read_back

    pixels = random_pixels(2)
    with simulated_gpu(gpus=[("First", "8.6"), ("Second", "9.0")]) as device:
        device.current = 0
        with vit_deploy.load(graph, backend="tensorrt", device=1) as model:
            assert model.device_name == "Second" and device.builds[0]["capabilities"] == ["9.0"]
            outputs = model.run(DlpackTensor(device, pixels, gpu=1))
            assert_right({name: read_back(device, array) for name, array in outputs.items()}, pixels)
            for kind in (DlpackTensor, InterfaceTensor):
                with pytest.raises(BadInput, match="on GPU 0, and the model on GPU 1"):
                    model.run(kind(device, pixels, gpu=0))
        assert device.current == 0  # the caller's own choice
        device.current = None
        vit_deploy.load(graph, backend="tensorrt", device=1).close()
        assert device.current in (None, 0)
        with pytest.raises(MachineLacks, match=r"no GPU 2\. The GPUs here are 0: First; 1: Second"):
            vit_deploy.load(graph, backend="tensorrt", device=2)


def test_a_forgotten_model_is_freed(simulated_gpu, graph):
    with simulated_gpu() as device:
        vit_deploy.load(graph, backend="tensorrt").run(random_pixels(1))
        simulator().assert_all_freed(device)
