"""The one suite that every backend passes: ONNX Runtime, the simulated device, real CUDA and real TensorRT."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from tests.artefacts import make_graph, random_pixels, write_artefact
from tests.runtime.rigs import assert_right, in_a_thread
from vit_deploy import VitDeployError
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.runtime.timing import timed_run


def test_every_batch_size_gets_its_own_rows(rig):
    model = rig.load(check=True)
    assert (model.backend, model.max_batch) == (rig.backend, 8)
    assert model.device_name
    for seed, count in enumerate([1, 8, 3, 0, 9, 21, 1, 1, 1, 3, 8, 8, 3, 1]):  # recurring sizes become CUDA graphs
        pixels = random_pixels(count, seed=seed)
        assert_right(model.run(pixels), pixels)


def test_results_belong_to_the_caller(rig):
    model = rig.load()
    batches = [random_pixels(2, seed=seed) for seed in range(4)]
    results = [model.run(batch) for batch in batches]
    results[0]["logits"][:] = 0
    model.close()
    for batch, outputs in zip(batches[1:], results[1:], strict=True):
        assert_right(outputs, batch)
        assert all(values.flags.owndata for values in outputs.values())


def test_any_strides(rig):
    model = rig.load()
    pixels = random_pixels(6)
    pixels.flags.writeable = False
    for view in (pixels[::2], pixels[..., ::-1], pixels.transpose(0, 2, 1, 3), np.asfortranarray(pixels)):
        assert_right(model.run(view), view)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.02), ("int8", 0.15), ("fp8", 0.6)])
def test_reduced_precisions(rig, tmp_path, precision, tolerance):
    graph = write_artefact(tmp_path / precision, precision=precision, target="tensorrt")
    try:
        model = rig.load(graph, check=True)
    except VitDeployError as error:
        if "has no" not in str(error) or rig.device or rig.backend == "cpu":
            raise
        pytest.skip(str(error))  # a real GPU without this precision
    pixels = random_pixels(3)
    assert_right(model.run(pixels), pixels, tolerance)


def test_external_weights_in_a_moved_folder(rig, tmp_path):
    write_artefact(tmp_path / "before", external_data=True)
    model = rig.load((tmp_path / "before").rename(tmp_path / "after") / "vit.onnx", check=True)
    assert_right(model.run(random_pixels(3)), random_pixels(3))


@pytest.mark.parametrize("batch", ["open", 4])
def test_a_graph_from_another_tool(rig, tmp_path, batch):
    onnx.save(make_graph(batch=batch), tmp_path / "other.onnx")
    model = rig.load(tmp_path / "other.onnx", check=False)
    assert (model.manifest, model.max_batch) == (None, 32 if batch == "open" else 4)
    for count in (1, 4, 7, 0):
        assert_right(model.run(random_pixels(count)), random_pixels(count))
    with pytest.raises(BadInput, match=r"other\.(onnx|plan)\.json is missing"):
        model.classify(random_pixels(1))


def test_output_that_is_not_finite_raises(rig, tmp_path):
    graph = make_graph()
    head = next(tensor for tensor in graph.graph.initializer if tensor.name == "second")
    head.raw_data = np.full(head.dims, 3e38, np.float32).tobytes()
    onnx.save(graph, tmp_path / "overflowing.onnx")
    with pytest.raises(CheckFailed, match="NaN or infinity in 'logits'"):
        rig.load(tmp_path / "overflowing.onnx", check=False).run(random_pixels(8))


def test_timing(rig):
    model = rig.load()
    for _ in range(4):
        timing = timed_run(model, random_pixels(4))
        parts = timing.copy_in_ms, timing.compute_ms, timing.copy_out_ms
        if rig.backend in ("cpu", "openvino"):
            assert timing.total_ms > 0 and parts == (None, None, None)
        else:
            assert min(parts) >= 0 and 0 < sum(parts) <= timing.total_ms
        assert (timing.enqueue_ms is None) == (rig.backend in ("cpu", "openvino", "cuda"))
    with pytest.raises(BadInput, match="1 to 8"):
        timed_run(model, random_pixels(9))


def test_sixteen_threads_each_get_their_own_answers(rig):
    model = rig.load()
    start = threading.Barrier(16)

    def work(seed):
        pixels = random_pixels(200, seed=seed)
        start.wait()
        step = 1 + seed % 3
        answers = [model.run(pixels[first : first + step]) for first in range(0, 200, step)]
        assert_right({name: np.concatenate([each[name] for each in answers]) for name in answers[0]}, pixels)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


def test_close_while_other_threads_run(rig):
    model = rig.load()
    running = threading.Barrier(7)

    def work(seed):
        pixels = random_pixels(3, seed=seed)
        model.run(pixels)
        running.wait()
        with pytest.raises(BadInput, match="closed"):
            while True:
                assert_right(model.run(pixels), pixels)

    with ThreadPoolExecutor(6) as pool:
        results = pool.map(work, range(6))
        running.wait(timeout=60)
        model.close()
        assert not (rig.device and rig.device.allocations)
        list(results)
    model.close()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_the_parent_unharmed(rig):
    model = rig.load(threads=2)
    pixels = random_pixels(2)
    model.run(pixels)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            model.run(pixels)
        except BadInput as error:
            model.close()
            os._exit(0 if "after the fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_right(model.run(pixels), pixels)


def test_gpu_tensors_in_and_out(gpu_rig):
    model = gpu_rig.load()
    batches = [random_pixels(count, seed=seed) for seed, count in enumerate([1, 8, 19, 0, 1, 1])]
    before = gpu_rig.device and gpu_rig.device.copied.copy()
    results = [model.run(gpu_rig.to_gpu(batch)) for batch in batches]
    if gpu_rig.device:
        assert set(gpu_rig.device.copied - before) == {"within"}
    model.close()  # the results outlive it
    for batch, outputs in zip(batches, results, strict=True):
        assert_right({name: gpu_rig.to_host(array) for name, array in outputs.items()}, batch)


def test_the_array_interface_is_waited_for(gpu_rig):
    model = gpu_rig.load()
    for seed, default_stream in enumerate([False, True] * 2):
        pixels = random_pixels(3, seed=seed)
        outputs = model.run(gpu_rig.to_interface(pixels, default_stream=default_stream))
        assert_right({name: gpu_rig.to_host(array) for name, array in outputs.items()}, pixels)


def test_a_consumer_keeps_an_output_alive(gpu_rig):
    model, pixels = gpu_rig.load(), random_pixels(3)
    readers = {name: gpu_rig.consume(array) for name, array in model.run(gpu_rig.to_gpu(pixels)).items()}
    gc.collect()
    others = [model.run(gpu_rig.to_gpu(random_pixels(3, seed=seed))) for seed in (1, 2)]  # would take freed memory
    assert_right({name: read() for name, read in readers.items()}, pixels)
    assert_right({name: gpu_rig.to_host(array) for name, array in others[1].items()}, random_pixels(3, seed=2))


def test_threads_pass_gpu_tensors_while_graphs_are_captured(gpu_rig):
    """Each dropped output is a cudaFree, which waits for the whole device."""
    model = gpu_rig.load()

    def work(seed):
        for count in range(1, 9):
            pixels = random_pixels(count, seed=seed)
            outputs = model.run(gpu_rig.to_gpu(pixels))
            assert_right({name: gpu_rig.to_host(array) for name, array in outputs.items()}, pixels)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))


def test_each_kind_of_call_works_from_a_fresh_thread(gpu_rig):
    model, pixels = in_a_thread(gpu_rig.load), random_pixels(2)
    assert_right(in_a_thread(model.run, pixels), pixels)
    assert in_a_thread(timed_run, model, pixels).compute_ms > 0
    outputs = in_a_thread(model.run, gpu_rig.to_gpu(pixels))
    assert_right({name: gpu_rig.to_host(array) for name, array in outputs.items()}, pixels)
    in_a_thread(outputs.clear)
    in_a_thread(model.close)


def test_a_full_gpu_leaves_the_model_usable(gpu_rig):
    model, tensor = gpu_rig.load(), gpu_rig.to_gpu(random_pixels(2))
    batches = [random_pixels(2, seed=seed) for seed in range(64)]
    model.run(batches[0])
    with gpu_rig.full_memory():
        with pytest.raises(MachineLacks, match="Free some GPU memory"):
            model.run(tensor)
        with pytest.raises(MachineLacks, match="Free some GPU memory"):
            gpu_rig.load()
        with ThreadPoolExecutor(8) as pool:  # there is no room for a second lane, so they share the first
            for batch, outputs in zip(batches, pool.map(model.run, batches), strict=True):
                assert_right(outputs, batch)
    assert_right({name: gpu_rig.to_host(array) for name, array in model.run(tensor).items()}, random_pixels(2))


def test_unfit_gpu_tensors_are_refused(gpu_rig):
    model = gpu_rig.load()
    with pytest.raises(BadInput, match=r"must be uint8 \[batch, 16, 16, 3\], not float32"):
        model.run(gpu_rig.to_gpu(random_pixels(2).astype(np.float32)))
    with pytest.raises(BadInput, match="not contiguous"):
        model.run(gpu_rig.to_gpu(np.asfortranarray(random_pixels(2))))
    assert_right(model.run(random_pixels(2)), random_pixels(2))
