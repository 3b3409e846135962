"""Images that are resized or decoded on the GPU, against Pillow."""

import asyncio
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import vit_deploy
from tests.artefacts import expected_outputs, random_pixels, write_artefact
from tests.runtime.rigs import STANDIN, in_a_thread, open_rig, simulator
from vit_deploy.artefact.manifest import read_manifest, write_manifest
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.images import read_batch, to_model_input
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.gpu import images as gpu_images
from vit_deploy.runtime.gpu import jpeg as gpu_jpeg
from vit_deploy.runtime.gpu import kernels as gpu_kernels
from vit_deploy.runtime.loading import open_model

pytestmark = pytest.mark.cuda

SIZES = [(375, 500), (333, 120), (16, 16), (9, 40), (1, 1), (17, 16), (720, 1280)]


@pytest.fixture(params=["simulated-tensorrt", STANDIN, pytest.param("real-tensorrt", marks=pytest.mark.gpu)])
def rig(request, graph):
    with open_rig(request.param, graph) as opened:
        yield opened


@pytest.fixture
def simulated(graph):
    with open_rig("simulated-tensorrt", graph) as opened:
        yield opened


def photograph(size, index=0):
    with Image.open(PHOTOS[index % len(PHOTOS)]) as image:
        return np.array(image.convert("RGB").resize(size[::-1]))


def with_recipe(graph, **changes):
    manifest = read_manifest(graph)
    manifest = replace(manifest, preprocessing=replace(manifest.preprocessing, **changes))
    with open_model(graph, manifest, backend="cpu", threads=1) as model:
        proof = selfcheck.record(model.run(model.preprocess(PHOTOS)), 0.02)
    write_manifest(graph, replace(manifest, self_check=proof))
    return manifest.preprocessing


def by_pillow(model, images):
    return read_batch(images, model.manifest.preprocessing)


def assert_embeds(vectors, model, images):
    np.testing.assert_allclose(vectors, expected_outputs(by_pillow(model, images))["embedding"], atol=1e-3)


def viewed(rig, values, take):
    """`take(values)` as a view of a tensor on the GPU."""
    tensor, view = rig.to_interface(values, default_stream=False), take(values)
    interface = tensor.__cuda_array_interface__
    data = interface["data"][0] + view.ctypes.data - values.ctypes.data, False
    changes = {"data": data, "shape": view.shape, "strides": view.strides}
    return SimpleNamespace(__cuda_array_interface__=interface | changes, owner=tensor)


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"interpolation": "bicubic", "keep_aspect": True, "resize_to": (19, 19), "crop_rounding": "round"},
        {"interpolation": "linear"},
        {"interpolation": "lanczos", "keep_aspect": True, "resize_to": (11, 11)},  # padded
        {"interpolation": "nearest", "resize_to": (18, 40)},
        {"interpolation": "box", "keep_aspect": True, "resize_to": (24, 20)},
        {"interpolation": "hamming", "resize_to": (33, 12)},
        {"pad": "after", "keep_aspect": True, "anchor": "corner", "fill": (124, 116, 104)},
        {"pad": "before", "keep_aspect": True, "interpolation": "bicubic", "fill": (9, 200, 77), "grey": True},
    ],
    ids=lambda recipe: recipe.get("pad") or recipe.get("interpolation", "bilinear"),
)
def test_tensors_of_any_size_get_pillows_pixels(rig, recipe):
    with_recipe(rig.graph, **recipe)
    model, sizes = rig.load(), np.random.default_rng(0).integers(8, 90, (12, 2))
    images = [photograph(size, index) for index, size in enumerate(SIZES)]
    images += [random_pixels(1, size, seed)[0] for seed, size in enumerate(sizes)]
    batch = model.preprocess([rig.to_gpu(image) for image in images])
    np.testing.assert_array_equal(rig.to_host(batch), by_pillow(model, images))


def test_a_full_size_float_input(rig, tmp_path):
    graph = write_artefact(tmp_path / "floats", size=(136, 160), float_input=True, max_batch=2)
    recipe = with_recipe(graph, resize_to=(150, 177), keep_aspect=True, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    model, images = rig.load(graph), [photograph(size) for size in SIZES[:3]]
    values = rig.to_host(model.preprocess([rig.to_gpu(images[0]), images[1], rig.to_gpu(images[2])]))
    np.testing.assert_array_equal(values, to_model_input(by_pillow(model, images), recipe, model.input))


@pytest.mark.parametrize("recipe", [{}, {"background": None}, {"background": (10, 90, 250), "grey": True}], ids=str)
def test_views_channel_orders_grey_and_transparency(rig, recipe):
    with_recipe(rig.graph, **recipe)
    model = rig.load()
    rgba = np.random.default_rng(0).integers(0, 256, (45, 70, 4), np.uint8)
    unused = rgba * np.uint8([1, 1, 1, 0])  # but for one pixel
    unused[-1, -1, 3] = 1
    planes = np.ascontiguousarray(rgba.transpose(2, 0, 1))
    for values, take in [
        (rgba, lambda a: a),
        (unused, lambda a: a),
        (unused, lambda a: a[:-1]),
        (rgba, lambda a: a[5:40:2, ::-1, :3]),
        (rgba, lambda a: a[..., 1]),
        (rgba, lambda a: a[..., 2:3]),
        (planes, lambda a: a[:3].transpose(1, 2, 0)),
    ]:
        for order in ("rgb", "bgr"):
            found = rig.to_host(model.preprocess(viewed(rig, values, take), order=order))
            np.testing.assert_array_equal(found, model.preprocess(take(values), order=order))


def test_frames_go_from_the_callers_tensor_to_the_engine_without_touching_the_host(rig):
    model, frames = rig.load(), random_pixels(11, (48, 64))
    before = rig.device and rig.device.copied.copy()
    assert_embeds(model.embed(rig.to_gpu(frames)), model, frames)
    if rig.device:
        assert (rig.device.copied - before)["out"] == 11 * 4 * (20 + 24)  # the answers alone
    assert_embeds(rig.to_host(model.run(model.preprocess(rig.to_gpu(frames)))["embedding"]), model, frames)
    assert model.embed(rig.to_gpu(frames[:0])).shape == (0, 24)


def test_threads_and_tasks_mix_tensors_with_files(rig):
    model = rig.load()
    images = [random_pixels(1, (20 + seed, 50 - seed), seed)[0] for seed in range(24)]

    def given(seed):
        return rig.to_gpu(images[seed]) if seed % 3 else images[seed]

    async def together():
        return await asyncio.gather(*(model.aembed(given(seed)) for seed in range(24)))

    with ThreadPoolExecutor(8) as pool:
        assert_embeds(np.concatenate(list(pool.map(lambda seed: model.embed(given(seed)), range(24)))), model, images)
    assert_embeds(np.concatenate(asyncio.run(together())), model, images)


def test_a_generator_may_refill_its_tensor(simulated):
    model, frames = simulated.load(), random_pixels(9, (30, 20))
    tensor = simulated.to_interface(frames[0], default_stream=False)

    def decoder():
        for frame in frames:
            tensor._stream.run_until()
            simulated.device.array(tensor.__cuda_array_interface__["data"][0], frame.shape, np.uint8)[:] = frame
            yield tensor

    assert_embeds([outputs["embedding"] for outputs in model.stream(decoder())], model, frames)


def test_unfit_tensors_are_named(rig):
    model, good = rig.load(), random_pixels(1, (20, 30))[0]
    with pytest.raises(BadInput, match="index 1: it is a float32 array"):
        model.embed([rig.to_gpu(good), rig.to_gpu(good.astype(np.float32))])
    with pytest.raises(BadInput, match="channel-first"):
        model.embed(rig.to_gpu(np.zeros((2, 3, 20, 30), np.uint8)))
    bad, answered = model.stream([rig.to_gpu(good[None]), rig.to_gpu(good)], skip_bad=True)
    assert "shape [1, 20, 30, 3]" in bad["error"]
    assert_embeds([answered["embedding"]], model, good)


def test_every_failed_call_is_reported_and_survived(simulated):
    device, frames = simulated.device, random_pixels(2, (20, 30))
    for function in ("cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel", "cudaEventCreate", "cudaMalloc"):
        with simulated.load() as model:
            device.fail(function, after=function not in ("cuModuleLoadData", "cudaEventCreate"))
            with pytest.raises(MachineLacks, match=function):
                model.embed(simulated.to_gpu(frames))
            assert_embeds(model.embed(simulated.to_gpu(frames)), model, frames)
        simulator().assert_all_freed(device)


@pytest.mark.parametrize("compute_capability", ["7.5", "12.0"])
def test_the_real_compiler_takes_the_kernels(compute_capability):
    simulator()
    assert gpu_kernels.compiled("resize.cu", compute_capability).startswith(b"\x7fELF")
    with pytest.raises(MachineLacks, match=r"cannot compile resize\.cu for this GPU: .*architecture"):
        gpu_kernels.compiled("resize.cu", "1.0")


def test_the_real_driver_bindings_accept_every_call_as_it_is_made(graph):
    driver = pytest.importorskip("cuda.bindings.driver")
    if vit_deploy.system.driver.driver_cuda():
        pytest.skip("with a driver, the calls would really run, on simulated addresses")
    with open_rig("simulated-tensorrt", graph) as rig:
        rig.device.trace = trace = []
        rig.load().embed(rig.to_gpu(random_pixels(1)))
    calls = [call for call in trace if not call[0].startswith("cuda")]
    assert {name for name, *_ in calls} == {
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuLaunchKernel",
        "cuModuleUnload",
    }
    for name, arguments, _ in calls:
        with pytest.raises(
            RuntimeError,
        ):  # that there is no driver; a wrong argument is a TypeError
            getattr(driver, name)(*arguments)


def jpeg(pixels, mode="RGB", orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", exif=exif, **options)
    return file.getvalue()


@pytest.fixture
def decoding(simulated, monkeypatch):
    return decode_on_the_cpu(simulated, monkeypatch)


def decode_on_the_cpu(simulated, monkeypatch):
    """The real nvImageCodec on its CPU backend, with each image then put on the simulated GPU."""
    try:
        library = gpu_jpeg.require_library()
    except MachineLacks:
        pytest.skip("needs nvImageCodec")
    real, seen = library.Decoder, SimpleNamespace(batches=[], refused=set(), rig=simulated)

    class Decoder:
        def __init__(self, device, threads, backends, options):
            assert device == 0 and library.CPU_ONLY not in [backend.backend_kind for backend in backends]
            self.real = real(library.NVIMGCODEC_DEVICE_CPU_ONLY, threads, [library.Backend(library.CPU_ONLY)], options)

        def __enter__(self):
            self.real = self.real.__enter__()
            return self

        def __exit__(self, *exception):
            self.real.__exit__(*exception)

        def decode(self, sources, *, params, cuda_stream):
            seen.batches.append(len(sources))
            images = [
                None if image is None or image.shape in seen.refused else simulated.to_gpu(np.array(image))
                for image in self.real.decode(sources, params=params)
            ]
            for image in filter(None, images):
                simulated.device.stream(cuda_stream).submit(image._stream.run_until)
                simulated.device.free_on_stream(image, cuda_stream)
            return images

    monkeypatch.setattr(library, "Decoder", Decoder)
    return seen


def test_jpegs_are_decoded_in_batches_and_turned_on_the_gpu(decoding, tmp_path):
    with_recipe(decoding.rig.graph, interpolation="bicubic", keep_aspect=True, resize_to=(19, 19))
    model, photo = decoding.rig.load(decode="gpu"), photograph((75, 110))
    (tmp_path / "a.jpg").write_bytes(jpeg(photo, progressive=True) + b"what a phone appends")
    files = [*(jpeg(photo, orientation=turn) for turn in range(1, 9)), jpeg(photo, "L"), tmp_path / "a.jpg"]
    others = [jpeg(photo, "CMYK"), PHOTOS[0], photo]
    decoding.batches.clear()
    np.testing.assert_array_equal(model.preprocess(files + others), by_pillow(model, files + others))
    assert decoding.batches == [8, 2]
    assert_embeds(model.embed(others + files), model, others + files)


def test_decoded_images_take_bounded_memory(decoding, monkeypatch):
    model, files = decoding.rig.load(decode="gpu"), [jpeg(photograph((40, 50), index)) for index in range(4)]
    monkeypatch.setattr(gpu_images, "_DECODED_AT_ONCE", 3 * 40 * 50)
    assert_embeds(model.embed(files), model, files)
    assert decoding.batches[-2:] == [3, 1]


def test_bad_jpegs_get_the_hosts_errors_and_cost_nobody_else(decoding):
    model, good, odd = decoding.rig.load(decode="gpu"), jpeg(photograph((60, 60))), jpeg(photograph((30, 31)))
    decoding.refused.add((30, 31, 3))
    files = [good, good[:-200], odd, good.replace(b"\xff\xda\x00\x0c\x03\x01", b"\xff\xda\x00\x0c\x03\x09"), good]
    rows = list(model.stream(files, skip_bad=True))
    assert "index 1: image file is truncated" in rows[1]["error"] and "index 3: broken data" in rows[3]["error"]
    assert_embeds([row["embedding"] for row in rows[::2]], model, files[::2])


@pytest.mark.parametrize("failure", ["a corrupt file", "cuLaunchKernel", "cudaStreamSynchronize"])
def test_a_kept_error_keeps_no_decoded_image_beyond_its_stream(decoding, failure):
    model, good = decoding.rig.load(decode="gpu"), jpeg(photograph((60, 60)))
    corrupt = good.replace(b"\xff\xda\x00\x0c\x03\x01", b"\xff\xda\x00\x0c\x03\x09")
    decoding.rig.device.fail(failure)
    with pytest.raises((BadInput, MachineLacks)) as kept:
        model.preprocess([good, corrupt if failure == "a corrupt file" else good])
    model.close()
    assert kept.value and not decoding.rig.device.violations


def test_importing_nvimagecodec_prints_nothing(decoding):
    code = "import sys, vit_deploy.runtime.gpu.jpeg as jpeg; jpeg.require_library(); print('ours', file=sys.stderr)"
    environment = {name: value for name, value in os.environ.items() if name != "PYNVIMGCODEC_VERBOSITY"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("", "ours\n")


def test_gpu_decoding_runs_or_raises(decoding):
    with pytest.raises(BadInput, match="needs a GPU backend"):
        vit_deploy.load(decoding.rig.graph, backend="cpu", decode="gpu")
    decoding.refused.add((64, 64, 3))
    with pytest.raises(MachineLacks, match="cannot use the GPU"):
        decoding.rig.load(decode="gpu")


def test_each_kind_of_call_works_from_a_fresh_thread(decoding):
    rig, frames, file = decoding.rig, random_pixels(9, (20, 30)), jpeg(photograph((20, 30)))
    model = rig.load(check=False)
    for make in (rig.to_gpu, lambda values: rig.to_interface(values, default_stream=False)):
        tensor = make(frames)
        np.testing.assert_array_equal(rig.to_host(in_a_thread(model.preprocess, tensor)), by_pillow(model, frames))
    unused = rig.to_gpu(frames[0].astype(np.float32))  # its producer is waited for, and nothing reads it
    with pytest.raises(BadInput):
        model.embed(unused)
    in_a_thread(model.close)
    model = rig.load(decode="gpu", check=False)
    np.testing.assert_array_equal(in_a_thread(model.preprocess, file), by_pillow(model, file))


@pytest.fixture
def really_decoding(graph):
    pytest.importorskip("nvidia.nvimgcodec")
    with open_rig(STANDIN, graph) as rig:
        yield rig.load(decode="gpu")


def test_nvimagecodec_on_a_real_gpu(really_decoding):
    model, photo = really_decoding, photograph((75, 110))
    files = [jpeg(photograph((375, 500), turn), orientation=turn) for turn in range(1, 9)]
    files += [jpeg(photo, progressive=True), jpeg(photo, "L"), jpeg(photo, subsampling=0), jpeg(photo, "CMYK")]
    np.testing.assert_allclose(model.preprocess(files).astype(int), by_pillow(model, files), atol=2)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda good: good[:-200],
        lambda good: good.replace(b"\xff\xda\x00\x0c\x03\x01", b"\xff\xda\x00\x0c\x03\x09"),
        lambda good: good[:2000] + good[-2:],
        lambda good: good[:2000] + bytes(range(255)) + good[2255:],
        lambda good: good[:2000] + b"\xff\xc4" + good[2002:],
    ],
    ids=["cut short", "an unknown component", "cut short and closed", "overwritten", "a stray marker"],
)
def test_a_corrupt_jpeg_among_good_ones_fares_on_a_real_gpu_as_on_the_host(really_decoding, graph, spoil):
    good = [jpeg(photograph((200, 260), index)) for index in range(4)]
    files = [*good[:2], spoil(good[0]), *good[2:]]
    with vit_deploy.load(graph, backend="cpu") as on_the_host:
        expected = list(on_the_host.stream(files, skip_bad=True))
    for row, wanted in zip(really_decoding.stream(files, skip_bad=True), expected, strict=True):
        assert row.get("error") == wanted.get("error")
        np.testing.assert_allclose(row.get("embedding", 0), wanted.get("embedding", 0), atol=0.03)
