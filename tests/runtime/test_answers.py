"""Boxes, masks, depths and patches, in the photograph's own pixels."""

import asyncio
import io
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

import vit_deploy
from tests.runtime.colours import BLUE, KINDS, PATCH, SIZES, scene, write_colours
from vit_deploy.artefact.manifest import read_manifest, write_manifest
from vit_deploy.artefact.spec import Architecture
from vit_deploy.errors import BadInput
from vit_deploy.runtime.answers import maps
from vit_deploy.runtime.answers.patches import grid_of

GEOMETRIES = {
    "stretched": {},
    "cropped": {"keep_aspect": True},
    "padded": {"keep_aspect": True, "pad": "after", "fill": BLUE},
    "padded first": {"keep_aspect": True, "pad": "before", "anchor": "corner", "fill": BLUE},
    "ranged": {"sizes": SIZES},
}
METHODS = ("detect", "segment", "depth", "patches")


@pytest.fixture
def load(tmp_path):
    return lambda **changes: vit_deploy.load(write_colours(tmp_path, **changes), backend="cpu", check=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_colours(tmp_path_factory.mktemp("colours"), sizes=SIZES)
    with vit_deploy.load(path, backend="cpu", check=False) as loaded:
        yield loaded


def as_a_phone_stores_it(pixels):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(file, "JPEG", exif=exif, quality=95, subsampling=0)
    return file.getvalue()


def assert_finds_the_box(model, images, scenes, **options):
    answers = zip(*(getattr(model, method)(images, **options) for method in METHODS[:3]), scenes, strict=True)
    for found, mask, depth, (pixels, box) in answers:
        assert found.labels == ("red box",) and mask.labels == ("red", "green", "blue")
        np.testing.assert_allclose(found.xyxy, [box], atol=max(pixels.shape) / 48)
        assert mask.class_id.shape == depth.shape == pixels.shape[:2] and depth.dtype == np.float32
        is_red = pixels[..., 0] > 0
        for marked in (mask.class_id == 0, depth > 0.5):
            assert (marked & is_red).sum() > 0.75 * (marked | is_red).sum()


def values_of(answer):
    return getattr(answer, "xyxy", getattr(answer, "class_id", answer))


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_answers_lie_on_the_upright_photograph_however_it_comes(load, tmp_path, geometry):
    scenes, images = [], []
    for pixels, box in (scene(120, 200), scene(200, 130)):
        (file := tmp_path / f"{len(pixels)}.jpg").write_bytes(content := as_a_phone_stores_it(pixels))
        images += [pixels, file, content, Image.open(io.BytesIO(content))]
        scenes += [(pixels, box)] * 4
    with load(**GEOMETRIES[geometry]) as model:
        assert_finds_the_box(model, images, scenes)
        assert_finds_the_box(model, scenes[0][0][..., ::-1].copy(), scenes[:1], order="bgr")


def test_a_calls_size_changes_what_the_model_sees_and_not_the_answers_pixels(model):
    pixels, box = scene(120, 200)
    assert_finds_the_box(model, [pixels], [(pixels, box)], size=(96, 64))
    grids = [model.patches(pixels, size)[0].shape for size in (None, 24, (96, 64))]
    assert grids == [(14, 24, 3), (6, 10, 3), (24, 16, 3)]


def test_patches_are_a_grid_over_the_whole_photograph(model, load):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
    expected = pixels.reshape(8, PATCH, 16, PATCH, 3).mean((1, 3)) / 255
    np.testing.assert_allclose(model.patches(pixels)[0], expected, atol=1e-5)
    for changes in (GEOMETRIES["padded"], GEOMETRIES["padded first"], {"sizes": SIZES, "kinds": {"mask": "tokens"}}):
        with load(**changes) as other:
            np.testing.assert_allclose(other.patches(pixels)[0], expected, atol=1e-5)


def test_tokens_that_are_no_grid_over_the_photograph_are_refused(load, tmp_path):
    with load(keep_aspect=True) as model, pytest.raises(BadInput, match=r"(?s)crops each image.*224\.\.896"):
        model.patches([])
    with load(kinds={"boxes": "tokens"}) as model, pytest.raises(BadInput, match="merged or pooled"):
        model.patches([])
    path = write_colours(tmp_path)
    write_manifest(path, replace(read_manifest(path), merge_schedule=(8,)))
    with vit_deploy.load(path, backend="cpu", check=False) as model, pytest.raises(BadInput, match="merges its tokens"):
        model.patches([])


@pytest.mark.parametrize(
    ("count", "size", "patch", "grid"),
    [(6 + 5, (28, 42), 14, (2, 3)), (729, (384, 384), 14, (27, 27)), (8 * 10, (228, 300), 0, (8, 10))],
)
def test_the_grid_of_a_module_with_registers_a_remainder_or_no_known_patch(count, size, patch, grid):
    arch = Architecture(image_size=size, patch_size=patch, width=1, depth=1, heads=1, mlp_width=1, prefix_tokens=5)
    assert grid_of("tokens", count, size, arch) == grid


def test_the_threshold(model):
    pixels = scene(40, 40)[0]
    assert [len(model.detect(pixels, threshold)[0]) for threshold in (None, 0, 0.8, 0.9)] == [1, 1, 1, 0]
    assert model.detect(pixels[..., ::-1])[0].xyxy.shape == (1, 4) and not model.detect(pixels * 0)[0]
    for wrong in (50, -0.1, "0.5", True, float("nan")):
        with pytest.raises(BadInput, match="from 0 to 1"):
            model.detect(pixels, wrong)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [0, 3, 11])
def test_awaiting_and_streaming_give_what_calling_gives(model, method, count):
    images = [scene(30 + 10 * (index % 3), 50 + index)[0] for index in range(count)]
    called = getattr(model, method)(images)
    for answers in (asyncio.run(getattr(model, f"a{method}")(images)), list(model.stream(iter(images), method=method))):
        assert len(answers) == count
        for answer, expected in zip(answers, called, strict=True):
            np.testing.assert_allclose(values_of(answer), values_of(expected), atol=1e-5)


@pytest.mark.parametrize("count", [2, 11])
def test_answers_are_made_on_neither_the_engines_thread_nor_the_loops(model, monkeypatch, count):
    threads, images = [], [scene(40, 40)[0]] * count
    monkeypatch.setattr(maps, "depth", lambda *_: threads.append(threading.current_thread()))
    model.depth(images)
    assert threads == [threading.current_thread()] * count
    threads.clear()
    asyncio.run(model.adepth(images))
    assert len(threads) == count
    assert not {thread.name for thread in threads} & {"vit-deploy-batch", threading.current_thread().name}


@pytest.mark.parametrize(
    ("outputs", "call", "cure"),
    [
        (["found", "boxes"], "classify", "use detect"),
        (["found", "boxes"], "embed", "use detect"),
        (["found", "boxes"], "segment", "Use detect"),
        (["mask"], "depth", "Use segment"),
        (["depth"], "detect", "Use depth"),
        (["logits", "embedding"], "detect", "Use classify or embed"),
        (["embedding"], "patches", "--outputs tokens"),
        (["boxes"], "detect", "NAME=detr"),
    ],
)
def test_the_wrong_method_names_the_right_one(load, outputs, call, cure):
    with load(kinds={name: KINDS[name] for name in outputs}) as model, pytest.raises(BadInput, match=cure):
        getattr(model, call)(b"never read")


def test_one_of_several_outputs_must_be_chosen(load):
    pixels = scene(40, 40)[0]
    with load(kinds={"mask": "segmentation", "depth": "segmentation", "tokens": "tokens"}) as model:
        assert [model.segment(pixels, output=name)[0].class_id[0, 0] for name in ("mask", "depth")] == [2, 0]
        for output, message in ((None, "several outputs"), ("tokens", "is features"), ("masks", "no 'masks' output")):
            with pytest.raises(BadInput, match=message):
                model.segment(pixels, output=output)
        with pytest.raises(BadInput, match="Use segment"):
            model.classify(pixels, output="mask")
