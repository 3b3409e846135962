"""One model for a range of sizes, on every backend."""

import asyncio
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vit_deploy
from tests.artefacts import random_pixels
from tests.gate import Gate, wait_until
from tests.runtime.colours import PATCH, SIZES, scene, with_self_check, write_colours
from tests.runtime.rigs import open_rig
from tests.runtime.test_answers import as_a_phone_stores_it, assert_finds_the_box
from tests.runtime.test_gpu_images import decode_on_the_cpu
from vit_deploy.artefact.manifest import read_manifest, write_manifest
from vit_deploy.artefact.spec import SizeRange
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.images import read_pixels
from vit_deploy.images.sizes import corners
from vit_deploy.runtime.backends import openvino, tensorrt
from vit_deploy.runtime.backends.ort import CpuBackend
from vit_deploy.runtime.shapes import covering_sizes
from vit_deploy.runtime.timing import timed_run

WIDE, TALL, SQUARE = (16, 32), (32, 16), (24, 24)


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    return with_self_check(write_colours(tmp_path_factory.mktemp("ranged"), sizes=SIZES))


@pytest.fixture
def graph(ranged, tmp_path):
    return shutil.copytree(ranged.parent, tmp_path / "model") / ranged.name


@pytest.fixture
def model(graph):
    with vit_deploy.load(graph, backend="cpu", check=False) as loaded:
        yield loaded


def images_of(sizes):
    return [random_pixels(1, size, seed)[0] for seed, size in enumerate(sizes)]


def assert_right(outputs, images):
    """For images that need no resizing."""
    for index, pixels in enumerate(images):
        pooled = pixels.reshape(len(pixels) // PATCH, PATCH, -1, PATCH, 3).mean((1, 3)) / 255
        np.testing.assert_allclose(outputs["mask"][index], pooled.transpose(2, 0, 1), atol=1e-3)
        np.testing.assert_allclose(outputs["tokens"][index], pooled.reshape(-1, 3), atol=1e-3)
        np.testing.assert_allclose(outputs["embedding"][index], pooled.mean((0, 1)), atol=1e-3)
    assert len(outputs["mask"]) == len(outputs["embedding"]) == len(images)


def assert_embeds(vectors, images):
    np.testing.assert_allclose(vectors, [pixels.mean((0, 1)) / 255 for pixels in images], atol=1e-3)


def test_every_backend_takes_the_whole_range(rig):
    model = rig.load()
    for size in [*corners(SIZES), (76, 80)]:
        for count in (1, model.max_batch + 1):
            assert_right(model.run(pixels := random_pixels(count, size)), pixels)
    images = images_of([WIDE, TALL, WIDE, SQUARE] * 5)
    assert_embeds(model.embed(images), images)
    assert_embeds(asyncio.run(model.aembed(images[:5])), images[:5])
    assert timed_run(model, random_pixels(2, TALL)).total_ms >= 0


def test_rows_of_several_sizes_go_from_preprocess_to_run_as_a_list(model):
    images = images_of([WIDE, TALL, WIDE])
    outputs = model.run(model.preprocess(images))
    assert_right(outputs, images)
    assert outputs["embedding"].shape == (3, 3) and isinstance(outputs["mask"], list)
    assert model.preprocess(images, size=(20, 40)).shape == (3, 20, 40, 3)
    assert model.run(model.preprocess([]))["mask"].shape == (0, 3, 0, 0)
    assert [row["depth"].shape for row in model.stream(images, size=24)] == [(6, 12), (12, 6), (6, 12)]


def test_a_size_outside_the_range_is_refused_by_name(model):
    for size in ((12, 16), (100, 16), (18, 16), (96, 96)):
        with pytest.raises(BadInput, match=rf"are {size[0]}x{size[1]}, and the model takes sizes from 16x16 to 96x96"):
            model.run(random_pixels(1, size))
        with pytest.raises(BadInput, match=f"cannot be {size[0]}x{size[1]}"):
            model.embed(b"never read", size=size)
    with pytest.raises(BadInput, match=r"uint8 \[batch, any, any, 3\].*Add the batch axis"):
        model.run(random_pixels(1)[0])
    images = images_of([WIDE, (10, 200), TALL])
    with pytest.raises(BadInput, match="index 1: it is 200 wide and 10 high"):
        model.classify(images)
    assert ["error" in row for row in model.stream(images, skip_bad=True)] == [False, True, False]


def test_an_export_of_one_size_takes_no_other(tmp_path):
    with vit_deploy.load(write_colours(tmp_path), backend="cpu", check=False) as model:
        assert len(model.embed(random_pixels(1), size=64)) == 1
        with pytest.raises(BadInput, match="one size, 64x64"):
            model.detect(random_pixels(1), size=32)


@pytest.mark.parametrize("seed", range(12))
def test_equal_sizes_share_batches_and_the_oldest_call_is_never_passed_over(graph, monkeypatch, seed):
    chance, gate, ran = random.Random(seed), Gate(monkeypatch), []
    sizes = [[chance.choice([WIDE] * 4 + [TALL, SQUARE]) for _ in range(chance.randint(1, 3))] for _ in range(10)]
    numbers = iter(range(2, 200))  # each image is flat, and its level tells when it came
    calls = [[np.full((*size, 3), next(numbers), np.uint8) for size in call] for call in sizes]
    run = CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda self, batch: ran.append(batch[:, 0, 0, 0]) or run(self, batch))

    async def main():
        tasks = []
        for index, call in enumerate([[np.ones((16, 16, 3), np.uint8)], *calls]):
            tasks.append(asyncio.create_task(model.aembed(call)))
            queued = sum(map(len, calls[:index]))
            await asyncio.to_thread(wait_until, lambda n=queued: gate.sizes and model.scheduler.queued_rows == n)
        gate.open.set()
        return await asyncio.gather(*tasks)

    with vit_deploy.load(graph, backend="cpu") as model:
        answers = asyncio.run(main())
    for vectors, call in zip(answers[1:], calls, strict=True):
        assert_embeds(vectors, call)
    waiting = {int(image[0, 0, 0]): image.shape for call in calls for image in call}
    for batch in ran[1:]:
        alike = [number for number, shape in waiting.items() if shape == waiting[min(waiting)]]
        assert batch.tolist() == alike[: len(batch)]
        assert len(batch) == len(alike) or len(batch) > model.max_batch - 3  # no further call had room
        waiting = {number: shape for number, shape in waiting.items() if number not in batch}
    assert not waiting


def test_a_call_of_several_sizes_fails_and_is_cancelled_as_one(graph, monkeypatch):
    gate, images = Gate(monkeypatch), images_of([WIDE, TALL, SQUARE])
    overflowing = [images[0], np.full((*TALL, 3), 255, np.uint8)]

    async def main():
        first = asyncio.create_task(model.aembed(images[0]))
        await asyncio.to_thread(wait_until, lambda: gate.sizes)
        tasks = [asyncio.create_task(model.aembed(call)) for call in (images, overflowing, images[:2])]
        await asyncio.to_thread(wait_until, lambda: model.scheduler.queued_rows == 7)
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        gate.open.set()
        return await asyncio.gather(first, *tasks[1:], return_exceptions=True)

    with vit_deploy.load(graph, backend="cpu") as model:
        _, failure, vectors = asyncio.run(main())
    assert isinstance(failure, CheckFailed) and gate.sizes == [1, 2, 2]
    assert_embeds(vectors, images[:2])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 16), st.lists(st.integers(1, 40), min_size=4, max_size=4), st.floats(0, 1))
def test_every_size_of_a_range_fits_inside_one_that_buffers_are_sized_for(step, sides, share):
    (low, high), (narrow, wide) = (sorted(step * side for side in pair) for pair in (sides[:2], sides[2:]))
    area = max(round(share * high * wide), low * narrow)
    sizes = SizeRange(smallest=(low, narrow), largest=(high, wide), multiple=step, most_pixels=area)
    covers = covering_sizes(sizes)
    assert all(replace(sizes, most_pixels=None).holds(size) for size in covers)
    for height in range(low, high + 1, step):
        for width in range(narrow, min(wide, area // height) + 1, step):
            assert any(height <= rows and width <= columns for rows, columns in covers)


def test_tensors_on_the_gpu_get_sizes_of_their_own(gpu_rig, tmp_path):
    floats = gpu_rig.backend == "cuda"  # so that both layouts of the input are resized into
    model = gpu_rig.load(write_colours(tmp_path, sizes=SIZES, floats=True) if floats else None, check=False)
    scenes = [scene(120, 200), scene(200, 130), scene(120, 200)]
    images = [pixels for pixels, _ in scenes]
    assert_finds_the_box(model, [gpu_rig.to_gpu(pixels) for pixels in images], scenes)
    streamed = model.stream(map(gpu_rig.to_gpu, [*images, np.zeros((10, 200, 3), np.uint8)]), method="depth")
    for expected in model.depth(images):
        np.testing.assert_allclose(next(streamed), expected, atol=1e-5)
    with pytest.raises(BadInput, match="index 3: it is 200 wide and 10 high"):
        next(streamed)
    with pytest.raises(BadInput, match="2 different sizes"):
        model.preprocess(list(map(gpu_rig.to_gpu, images)))
    batch = model.preprocess(list(map(gpu_rig.to_gpu, images * 3)), size=TALL)
    np.testing.assert_array_equal(gpu_rig.to_host(batch), model.preprocess(images * 3, size=TALL))
    resized = [read_pixels(pixels, model.manifest.preprocessing.at(TALL)) for pixels in images * 3]
    assert_right({name: gpu_rig.to_host(values) for name, values in model.run(batch).items()}, resized)


@pytest.mark.parametrize("changes", [{"sizes": SIZES}, {"keep_aspect": True}], ids=["ranged", "cropped"])
def test_jpegs_that_the_gpu_decodes_are_answered_upright(tmp_path, monkeypatch, changes):
    scenes = [scene(120, 200), scene(200, 130)]
    files = [as_a_phone_stores_it(pixels) for pixels, _ in scenes]
    with open_rig("simulated-cuda", write_colours(tmp_path, **changes)) as rig:
        decoding = decode_on_the_cpu(rig, monkeypatch)
        model = rig.load(check=False, decode="gpu")
        assert_finds_the_box(model, files, scenes)
        assert sum(decoding.batches) == 1 + 3 * len(files)
        decoding.refused.add((130, 200, 3))  # so Pillow reads that one
        for row, file in zip(model.preprocess(files), files, strict=True):
            np.testing.assert_array_equal(row, read_pixels(file, model.manifest.preprocessing))


def test_many_sizes_take_no_more_memory_and_few_graphs_or_kernels(simulated_rig, monkeypatch):
    monkeypatch.setattr(tensorrt, "RUNS_IN_A_RANGE", 2)
    model, device = simulated_rig.load(check=False), simulated_rig.device
    sizes, loaded = [(height, width) for height in range(16, 36, 4) for width in range(16, 36, 4)], device.calls.copy()
    for size in sizes:
        model.run(random_pixels(1, size))
    assert not {"cudaGraphInstantiate", "kernel compilation"} & set(device.calls - loaded)
    for size in sizes * 3:
        assert_right(model.run(pixels := random_pixels(1, size)), pixels)
    model.run(random_pixels(2, model.manifest.preprocessing.size))  # the typical size always has kernels of its own
    calls = device.calls - loaded
    assert not {"cudaMalloc", "cudaMallocHost"} & set(calls)
    assert calls["cudaGraphInstantiate"] == (tensorrt.MAX_GRAPHS if model.backend == "tensorrt" else 0)
    assert calls["kernel compilation"] == (tensorrt.MAX_SPECIALIZED + 1 if model.backend == "rtx" else 0)
    assert max(len(content) for content, _ in device.allocations.values()) == model.max_batch * SIZES.most_pixels * 3


@pytest.fixture
def compilations(monkeypatch):
    """Whether each model that OpenVINO compiles has free axes."""

    def recording(core, model, *settings):
        found.append(model.is_dynamic())
        return compile_model(core, model, *settings)

    core, found = openvino.require_openvino().Core, []
    compile_model = core.compile_model
    monkeypatch.setattr(core, "compile_model", recording)
    return found


def test_openvino_compiles_a_traced_model_for_one_image_until_a_batch_comes(tmp_path, compilations):
    manifest = read_manifest(graph := write_colours(tmp_path))
    write_manifest(graph, replace(manifest, architecture=replace(manifest.architecture, depth=0)))
    with vit_deploy.load(graph, backend="openvino", check=False) as model:
        for batch, expected in [(1, [False]), (3, [False, True]), (1, [False, True]), (2, [False, True])]:
            assert_right(model.run(pixels := random_pixels(batch, manifest.preprocessing.size)), pixels)
            assert compilations == expected


def test_openvino_is_compiled_anew_before_its_kernels_pile_up(graph, compilations, monkeypatch):
    monkeypatch.setattr(openvino, "MAX_SHAPES", 2)
    with vit_deploy.load(graph, backend="openvino", check=False) as model:
        for size, expected in [(WIDE, 1), (TALL, 1), (WIDE, 1), (SQUARE, 2), (WIDE, 2), (TALL, 3)]:
            assert_right(model.run(pixels := random_pixels(1, size)), pixels)
            assert len(compilations) == expected


def test_a_gpu_finds_whole_batches_among_mixed_sizes(simulated_rig):
    model, images, batches = simulated_rig.load(check=False), images_of([WIDE, TALL] * 8), []
    model.scheduler.on_batch = batches.append
    assert_embeds(model.embed(images), images)
    assert batches == [8, 8]


def test_a_manifest_that_misdescribes_its_plan_never_overruns_a_buffer(graph):
    with open_rig("simulated-tensorrt", graph):
        manifest = read_manifest(plan := vit_deploy.build(graph).plan)
        fixed = [replace(each, shape=(4, 4)) if each.name == "depth" else each for each in manifest.output_tensors]
        write_manifest(plan, replace(manifest, output_tensors=tuple(fixed)))
        with (
            vit_deploy.load(plan, check=False) as model,
            pytest.raises(BadInput, match=r"'depth' has the shape \[4, 8"),
        ):
            model.run(random_pixels(1, WIDE))
        wider = replace(manifest.preprocessing, sizes=replace(SIZES, largest=(96, 128)))
        write_manifest(plan, replace(manifest, preprocessing=wider))
        with pytest.raises(BadInput, match="not built for the sizes from 16x16 to 96x128"):
            vit_deploy.load(plan, check=False)
