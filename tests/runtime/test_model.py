import asyncio
import itertools
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import vit_deploy
from tests.artefacts import expected_outputs, make_graph, random_pixels, write_artefact
from tests.runtime.rigs import assert_right
from vit_deploy.artefact.manifest import read_manifest, write_manifest
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.images import batches
from vit_deploy.runtime import preprocessor, selfcheck
from vit_deploy.runtime.answers.classes import top_predictions
from vit_deploy.runtime.backends import ort
from vit_deploy.runtime.gpu import interchange


@pytest.fixture(scope="module")
def model(_original):
    with vit_deploy.load(_original, backend="cpu") as loaded:
        yield loaded


@settings(derandomize=True, deadline=None, max_examples=30)
@given(count=st.integers(0, 30), container=st.sampled_from([list, tuple, iter, np.asarray]))
def test_one_row_for_each_image_in_order(model, count, container):
    pixels = random_pixels(count, seed=count)
    expected = expected_outputs(pixels)
    assert_right(model.run(batch := model.preprocess(container(pixels))), pixels)
    assert not np.shares_memory(batch, pixels)
    np.testing.assert_allclose(model.embed(container(pixels)), expected["embedding"], atol=1e-5)
    assert [row[0].index for row in model.classify(container(pixels))] == expected["logits"].argmax(1).tolist()
    streamed = [outputs["logits"] for outputs in model.stream(container(pixels))]
    np.testing.assert_allclose(np.reshape(streamed, (count, 20)), expected["logits"], atol=1e-4)


def test_classify_agrees_with_torch(model, tmp_path):
    torch = pytest.importorskip("torch")
    pixels = random_pixels(1)
    Image.fromarray(pixels[0]).save(tmp_path / "image.png")
    scores, indices = torch.tensor(expected_outputs(pixels)["logits"][0]).softmax(0).topk(3)
    for image in (
        tmp_path / "image.png",
        str(tmp_path / "image.png"),
        (tmp_path / "image.png").read_bytes(),
        pixels[0],
    ):
        (best,) = model.classify(image, top_k=3)
        assert [(each.index, each.label) for each in best] == [(index, f"class {index}") for index in indices.tolist()]
        assert [each.score for each in best] == pytest.approx(scores.tolist(), abs=1e-5)
    assert len(model.classify(pixels, top_k=1000)[0]) == 20
    assert_right(model.run(torch.from_numpy(pixels)), pixels)
    with pytest.raises(BadInput, match="top_k"):
        model.classify(pixels, top_k=0)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(-2, 2), min_size=20, max_size=20), st.integers(1, 25))
def test_equal_classes_are_ranked_by_index(model, logits, top_k):
    (best,) = top_predictions(np.array([logits], np.float32), model.manifest.specs["logits"], top_k)
    assert [each.index for each in best] == sorted(range(20), key=lambda index: -logits[index])[:top_k]


def test_a_single_logit_is_scored_by_its_sigmoid(tmp_path):
    pixels = random_pixels(1)
    with vit_deploy.load(write_artefact(tmp_path, classes=1, labels=()), backend="cpu") as model:
        ((only,),) = model.classify(pixels)
    logit = expected_outputs(pixels, classes=1)["logits"].item()
    assert (only.label, only.score) == ("0", pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-5))


def test_a_model_without_a_head_only_embeds(tmp_path):
    with vit_deploy.load(write_artefact(tmp_path, classes=None), backend="cpu") as model:
        vectors = model.embed(random_pixels(3), normalize=True)
        assert vectors.dtype == np.float32 and np.linalg.norm(vectors, axis=1) == pytest.approx(1)
        with pytest.raises(BadInput, match="no classifier; use embed"):
            model.classify(random_pixels(1))


def test_each_head_has_its_own_classes(tmp_path):
    """The embedding stands for a second head."""
    graph, pixels, names = write_artefact(tmp_path), random_pixels(3), tuple(f"species {n}" for n in range(24))
    manifest = read_manifest(graph)
    manifest = replace(manifest, outputs=replace(manifest.outputs, kinds={"embedding": "classes"}))
    write_manifest(graph, replace(manifest, output_labels={"embedding": names}))
    best = expected_outputs(pixels)["embedding"].argmax(1)
    with vit_deploy.load(graph, backend="cpu") as model:
        for found in (
            model.classify(pixels, output="embedding"),
            asyncio.run(model.aclassify(pixels, output="embedding")),
        ):
            assert [row[0].label for row in found] == [names[index] for index in best]
        assert model.classify(pixels)[0][0].label.startswith("class")
        with pytest.raises(BadInput, match=r"no 'genus' output, only logits, embedding.* Pass output='logits'"):
            model.classify(pixels, output="genus")
    for wrong in ({"embedding": names[1:]}, {"genus": names}, {"logits": manifest.labels}):
        write_manifest(graph, replace(manifest, output_labels=wrong))
        with pytest.raises(BadInput, match="labels"):
            read_manifest(graph)


def test_a_thread_may_go_on_after_the_main_one_has_returned(graph):
    code = f"""
import asyncio, threading, vit_deploy
from vit_deploy.photos import PHOTOS

def work():
    threading.main_thread().join()
    for model in (early, vit_deploy.load({str(graph)!r}, backend="cpu", check=True, threads=2)):
        for images in (PHOTOS[:2], PHOTOS * 2):
            found = model.embed(images), model.preprocess(images), list(model.stream(images))
            print(*map(len, found), len(asyncio.run(model.aclassify(images))))

early = vit_deploy.load({str(graph)!r}, backend="cpu")
unfinished = early.stream(PHOTOS * 9)
next(unfinished)
threading.Thread(target=work).start()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr, result.returncode) == ("2 2 2 2\n12 12 12 12\n" * 2, "", 0)


def test_a_float_input(tmp_path):
    pixels = random_pixels(9, size=(8, 24))
    with vit_deploy.load(write_artefact(tmp_path, size=(8, 24), float_input=True), backend="cpu", check=True) as model:
        values = model.preprocess(pixels)
        assert_right(model.run(values), pixels)
        np.testing.assert_allclose(model.embed(pixels), expected_outputs(pixels)["embedding"], atol=1e-5)
        values[4, 0, 0, 0] = np.nan
        with pytest.raises(BadInput, match="Row 4 of the input"):
            model.run(values)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (random_pixels(1)[0], "Add the batch axis"),
        (random_pixels(1).astype(np.float32), "not float32"),
        (random_pixels(1).transpose(0, 3, 1, 2), r"not uint8 \[1, 3, 16, 16\]"),
        ("cat.jpg", "preprocess"),
        (None, "preprocess"),
        ([np.zeros(1), np.zeros(2)], "not an array"),
    ],
)
def test_run_says_what_it_takes(model, batch, message):
    with pytest.raises(BadInput, match=message):
        model.run(batch)


def test_streaming_reads_a_bounded_distance_ahead(model):
    taken = itertools.count()

    class Endless:
        def __iter__(self):
            return (random_pixels(1, seed=seed)[0] for seed in taken)

    assert len(list(itertools.islice(model.stream(Endless()), 50))) == 50
    assert next(taken) <= 50 + 2 * model.max_batch + batches.available_cpus()


def test_decoding_overlaps_inference(graph, monkeypatch):
    """The first batch's inference waits for an image of the second to be decoded, which nothing serial survives."""
    second_batch, read_image, run = threading.Event(), preprocessor.read_image, ort.CpuBackend.run

    def reading(image, preprocessing, position, **options):
        if position >= 4:
            second_batch.set()
        return read_image(image, preprocessing, position, **options)

    monkeypatch.setattr(preprocessor, "read_image", reading)
    monkeypatch.setattr(ort.CpuBackend, "run", lambda *arguments: second_batch.wait(30) and run(*arguments))
    with vit_deploy.load(graph, backend="cpu", check=False) as model:
        assert len(model.embed(list(random_pixels(12, (20, 20))))) == 12


def test_running_out_of_memory_leaves_the_model_usable(model):
    with pytest.raises(MachineLacks, match="Too little memory"):
        model.run(np.broadcast_to(random_pixels(1), (2**48, 16, 16, 3)))
    assert_right(model.run(random_pixels(1)), random_pixels(1))


def test_closing_from_within_a_call_does_not_hang(graph, monkeypatch):
    """As a signal handler does."""
    model, run = vit_deploy.load(graph, backend="cpu"), ort.CpuBackend.run
    monkeypatch.setattr(ort.CpuBackend, "run", lambda *arguments: model.close() or run(*arguments))
    assert_right(model.run(random_pixels(1)), random_pixels(1))
    with pytest.raises(BadInput, match="closed"):
        model.classify([])


def test_a_model_is_not_pickled(model):
    with pytest.raises(BadInput, match="load it in each process"):
        pickle.dumps(model)


def test_a_gpu_tensor_on_the_cpu_backend(model):
    with pytest.raises(BadInput, match="runs on the cpu backend"):
        model.run(type("Tensor", (), {"__cuda_array_interface__": {}})())


def test_capsules_are_read_as_torch_writes_them():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("cuda.core")
    whole = torch.zeros(4, 6, 5, 3, dtype=torch.uint8)
    for tensor in (whole, whole[1:], whole[::2], whole[:1, :, :, :], whole.permute(0, 3, 1, 2), whole.half()):
        found = interchange.borrow(tensor, -1)
        assert (found.address, found.shape) == (tensor.data_ptr(), tuple(tensor.shape))
        assert (f"torch.{found.dtype}", found.contiguous) == (str(tensor.dtype), tensor.is_contiguous())


@pytest.mark.parametrize(("largest", "sizes"), [(1, (1,)), (2, (1, 2)), (4, (1, 3, 4)), (5, (1, 5)), (32, (1, 5, 32))])
def test_checked_batch_sizes(largest, sizes):
    assert selfcheck.batch_sizes(largest) == sizes


@pytest.mark.parametrize("call", ["classify", "embed"])
def test_close_lets_a_call_finish_all_its_batches(graph, call):
    model, closing = vit_deploy.load(graph, backend="cpu"), []

    def images():
        closing.append(pool.submit(model.close))
        while not model.scheduler.guard.refusal:
            time.sleep(0.001)
        yield from random_pixels(20)

    with ThreadPoolExecutor(1) as pool:
        assert len(getattr(model, call)(images())) == 20
        closing[0].result(timeout=30)
    with pytest.raises(BadInput, match="closed"):
        model.run(random_pixels(1))


def test_a_graph_that_declares_its_size_open_and_has_one_runs_at_that(tmp_path, notes):
    model = make_graph(size=(384, 384), float_input=True)
    for size, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        size.dim_param = name
    onnx.save(model, tmp_path / "other.onnx")
    with vit_deploy.load(tmp_path / "other.onnx", backend="cpu", check=False) as opened:
        assert opened.input.shape == (3, 384, 384) and "[3, 384, 384]" in notes[-1]
        assert opened.run(np.zeros((2, 3, 384, 384), np.float32))["logits"].shape == (2, 20)
