"""Images of more than 8 bits, or of any number of channels, through a model's methods."""

import asyncio
import io

import numpy as np
import pytest
from PIL import Image

import vit_deploy
from tests.runtime.colours import SIZES, scene, write_colours
from tests.runtime.rigs import open_rig
from tests.runtime.test_answers import GEOMETRIES, assert_finds_the_box
from vit_deploy.errors import BadInput
from vit_deploy.images import find_images

tifffile = pytest.importorskip("tifffile")

TWELVE_BITS = {"range": (0, 4095)}


@pytest.fixture
def load(tmp_path):
    return lambda **changes: vit_deploy.load(write_colours(tmp_path, **changes), backend="cpu", check=False)


def samples(*shape):
    return np.random.default_rng(0).integers(0, 4096, shape, np.uint16)


def written(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


@pytest.mark.parametrize("sizes", [None, SIZES])
def test_six_bands_come_as_arrays_npy_files_and_tiffs(load, tmp_path, sizes):
    bands = samples(64, 64, 6)
    planes = bands.transpose(2, 0, 1)
    np.save(tmp_path / "a.npy", bands)
    images = [
        bands,
        planes,
        bands.astype(np.float64),
        bands.astype(">u2"),
        tmp_path / "a.npy",
        written(np.save, planes),
    ]
    images.append(written(tifffile.imwrite, bands, photometric="minisblack", planarconfig="contig"))
    images.append(written(tifffile.imwrite, planes, photometric="minisblack", planarconfig="separate"))
    pooled = bands.reshape(16, 4, 16, 4, 6).mean((1, 3)) / 4095
    with load(channels=6, sizes=sizes, **TWELVE_BITS) as model:
        for grids in (model.patches(images), asyncio.run(model.apatches(images))):
            np.testing.assert_allclose(grids, [pooled] * len(images), atol=1e-5)
        for vectors in (model.embed(iter(images)), model.run(model.preprocess(images))["embedding"]):
            np.testing.assert_allclose(vectors, [pooled.mean((0, 1))] * len(images), atol=1e-5)
        assert [row[0].index for row in model.classify(np.stack([bands] * 2))] == [pooled.mean((0, 1)).argmax()] * 2


def test_twelve_bit_grey_loses_no_bit_however_it_comes(load):
    grey = samples(64, 64)
    png, tiff = written(Image.fromarray(grey).save, "PNG"), written(tifffile.imwrite, grey)
    with load(channels=1, **TWELVE_BITS) as model:
        for container in (list, iter):
            images = [grey, png, tiff, Image.fromarray(grey), *(Image.open(io.BytesIO(each)) for each in (png, tiff))]
            np.testing.assert_allclose(model.preprocess(container(images)), [[grey / 4095]] * 6, atol=1e-6)


@pytest.mark.parametrize("geometry", [*GEOMETRIES.values(), {"keep_aspect": True, "pad": "before"}], ids=str)
def test_answers_lie_on_a_deep_image(load, geometry):
    scenes = [scene(120, 200), scene(200, 130)]
    deep = [pixels.astype(np.uint16) * 16 for pixels, _ in scenes]
    turned = [written(tifffile.imwrite, np.rot90(each), extratags=[(274, "H", 1, 6)]) for each in deep]
    with load(**geometry, **TWELVE_BITS) as model:
        assert_finds_the_box(model, deep + turned, scenes * 2)
        reversed_planes = [each.transpose(2, 0, 1)[::-1] for each in deep]
        assert_finds_the_box(model, reversed_planes, scenes, order="bgr")


def test_a_png_may_hold_a_fourth_band_in_its_alpha(load):
    bands = (samples(64, 64, 4) >> 4).astype(np.uint8)
    with load(channels=4) as model:
        (row,) = model.preprocess(written(Image.fromarray(bands).save, "PNG"))
    np.testing.assert_allclose(row, bands.transpose(2, 0, 1) / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "image", "message"),
    [
        ({}, samples(8, 8, 3), '"range"'),
        ({}, written(Image.fromarray(samples(8, 8)).save, "PNG"), '"range"'),
        ({"channels": 6}, samples(8, 8, 6), '"range"'),
        ({"channels": 6}, samples(8, 8, 6) / 4095, "no fixed range"),
        ({"channels": 6, **TWELVE_BITS}, samples(8, 8, 5), r"takes \[height, width, 6\]"),
        ({"channels": 6, **TWELVE_BITS}, np.full((8, 8, 6), np.nan), "NaN"),
        ({"channels": 1, **TWELVE_BITS}, samples(3, 8, 8), "several images as a list"),
        (TWELVE_BITS, Image.open(io.BytesIO(written(tifffile.imwrite, samples(8, 8, 3)))), "only 8 of its bits"),
    ],
    ids=range(8),
)
def test_what_would_reach_the_model_wrong_is_refused(load, changes, image, message):
    with load(**changes) as model, pytest.raises(BadInput, match=message) as caught:
        model.embed(image)
    assert "astype" not in str(caught.value)


def test_a_gpu_takes_deep_images_from_the_host_only(tmp_path):
    bands = samples(32, 16, 6)
    with open_rig("simulated-cuda", write_colours(tmp_path, channels=6, sizes=SIZES, **TWELVE_BITS)) as rig:
        model = rig.load(check=False)
        np.testing.assert_allclose(model.embed(bands), [bands.mean((0, 1)) / 4095], atol=1e-5)
        with pytest.raises(BadInput, match="Copy them to the host"):
            model.embed(rig.to_gpu(np.zeros((16, 16, 3), np.uint8)))
        with pytest.raises(BadInput, match="6 bands have no BGR order"):
            model.embed(bands, order="bgr")


def test_folders_list_arrays_only_for_such_models(tmp_path):
    np.save(tmp_path / "a.npy", samples(8, 8))
    tifffile.imwrite(tmp_path / "b.tif", samples(8, 8))
    assert [path.name for path in find_images(tmp_path)] == ["b.tif"]
    assert [path.name for path in find_images(tmp_path, arrays=True)] == ["a.npy", "b.tif"]
