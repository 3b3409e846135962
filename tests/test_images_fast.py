"""decode="fast", and the short cuts of "exact", against plain Pillow."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.images import fast, read_pixels, resize
from vit_deploy.photos import PHOTOS

pytest.importorskip("cykooz_resizer")
pytest.importorskip("simplejpeg")

with Image.open(PHOTOS[0]) as _photo:
    PHOTO = _photo.convert("RGB")


def recipe(size=(32, 32), resize_to=(32, 32), **options):
    return Preprocessing(size=size, resize_to=resize_to, mean=(0.5,) * 3, std=(0.5,) * 3, **options)


def saved(image, format="JPEG", orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(file := io.BytesIO(), format, exif=exif if orientation else b"", **options)
    return file.getvalue()


def distance(content, preprocessing):
    return np.abs(read_pixels(content, preprocessing, fast=True).astype(int) - read_pixels(content, preprocessing))


recipes = st.builds(
    recipe,
    size=st.tuples(st.integers(8, 40), st.integers(8, 40)),
    resize_to=st.sampled_from([(32, 32), (37, 37), (25, 44)]),
    keep_aspect=st.booleans(),
    crop_rounding=st.sampled_from(["floor", "round"]),
    interpolation=st.sampled_from(list(fast.FILTERS)),
)
shapes = st.tuples(st.integers(9, 200), st.integers(9, 200))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(recipes, shapes, st.integers(1, 8), st.sampled_from(["RGB", "L"]))
def test_any_crop_padding_and_orientation_is_within_rounding(preprocessing, shape, orientation, mode):
    muted = PHOTO.resize(shape).convert(mode).point(lambda level: 48 + level * 5 // 8)  # so that no pass clips
    assert distance(saved(muted, "PNG", orientation, compress_level=0), preprocessing).max() <= 2


@settings(max_examples=60, deadline=None, derandomize=True)
@given(recipes, shapes, st.sampled_from(["RGB", "L", "CMYK"]), st.sampled_from([0, 2]))
def test_going_around_pillow_changes_no_pixel(preprocessing, shape, mode, subsampling):
    image = PHOTO.resize(shape).convert(mode)
    plain, with_exif = (saved(image, orientation=orientation, subsampling=subsampling) for orientation in (None, 1))
    np.testing.assert_array_equal(*(read_pixels(each, preprocessing, fast=True) for each in (plain, with_exif)))


def test_which_files_go_around_pillow(tmp_path):
    small = PHOTO.resize((100, 70))
    (tmp_path / "a.jpg").write_bytes(saved(small, orientation=None))
    pixels, size = fast.plain_jpeg(tmp_path / "a.jpg", 0, recipe())
    assert pixels.flags.writeable and size == (70, 100)
    for content in (saved(small), saved(small, orientation=None, xmp=b'<a tiff:Orientation="6"/>')):
        assert fast.plain_jpeg(content, 0, recipe()) is None


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 255)), max_size=3), st.integers(0, 3))
def test_damage_gets_the_same_verdict(changes, cut):
    content = bytearray(saved(PHOTO.resize((40, 24)), orientation=None))
    for position, value in changes:
        content[position % len(content)] = value

    def verdict(is_fast):
        try:
            return read_pixels(bytes(content[: len(content) - cut]), recipe(), fast=is_fast).shape
        except BadInput as error:
            return str(error)

    assert verdict(True) == verdict(False)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_jpeg_keeps_its_place(orientation):
    """Its sides are not multiples of the reduction, so its last row and column are only partly there."""
    content = saved(PHOTO.resize((1801, 1305)), orientation=orientation, quality=95)
    found = distance(content, recipe((64, 64), (73, 73), keep_aspect=True))
    assert found.max() <= 4 and found.mean() < 0.4


@pytest.mark.parametrize(
    ("size", "orientation", "decoded"),
    [((127, 900), 1, (127, 900)), ((128, 64), 1, (64, 32)), ((128, 64), 6, (128, 64)), ((2000, 500), 1, (250, 63))],
)
def test_jpegs_are_reduced_to_no_less_than_twice_the_target(size, orientation, decoded, monkeypatch):
    seen, fit = [], fast.fit
    monkeypatch.setattr(fast, "fit", lambda image, *rest: seen.append(image.picture.size) or fit(image, *rest))
    read_pixels(saved(PHOTO.resize(size), orientation=orientation), recipe((16, 32), (16, 32)), fast=True)
    assert seen == [decoded]


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("L", "JPEG"), ("RGBA", "PNG"), ("P", "PNG")])
def test_other_modes(mode, format):
    assert distance(saved(PHOTO.resize((400, 300)).convert(mode), format), recipe()).mean() < 1


@pytest.mark.parametrize("interpolation", ["nearest", "box", "hamming"])
def test_other_filters_stay_exact(interpolation):
    assert not distance(saved(PHOTO), recipe(interpolation=interpolation)).any()


def test_the_callers_unloaded_image_is_not_reduced():
    image = Image.open(io.BytesIO(saved(PHOTO)))
    read_pixels(image, recipe(), fast=True)
    assert image.size == PHOTO.size


@pytest.mark.parametrize("shape", [(1, 1), (1, 1_000_000), (1_000_000, 1)])
def test_the_extreme_shapes(shape):
    assert (read_pixels(np.full(shape, 200, np.uint8), recipe(keep_aspect=True), fast=True) == 200).all()


def test_errors_are_the_same():
    whole = saved(PHOTO)
    at = whole.index(b"\xff\xc0") + 5
    for content in (whole[:-300], whole[:100], whole[:at] + b"\xea\x60" * 2 + whole[at + 4 :], b"", b"<html>"):
        messages = []
        for is_fast in (False, True):
            with pytest.raises(BadInput) as caught:
                read_pixels(content, recipe(), fast=is_fast)
            messages.append(str(caught.value))
        assert messages[0] == messages[1]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(recipes, shapes, st.integers(2, 8))
def test_turning_after_the_resize_changes_no_pixel(preprocessing, shape, orientation):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    content = saved(noise, "PNG", orientation, compress_level=0)
    expected = read_pixels(np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content)))), preprocessing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resize, "_WORTH_TURNING_LATE", 0)
        np.testing.assert_array_equal(read_pixels(content, preprocessing), expected)


@pytest.mark.parametrize("size", [(32, 32), (50, 41)])
def test_bgr_is_for_arrays_alone(size):
    rgba = np.random.default_rng(0).integers(0, 256, (*size, 4), np.uint8)
    for array in (rgba, rgba[..., :3]):
        swapped = array[..., [2, 1, 0, 3][: array.shape[2]]]
        before, expected = swapped.copy(), read_pixels(Image.fromarray(array), recipe())
        np.testing.assert_array_equal(read_pixels(swapped, recipe(), bgr=True), expected)
        np.testing.assert_array_equal(read_pixels({"image": swapped}, recipe(), bgr=True), expected)
        np.testing.assert_array_equal(read_pixels(saved(Image.fromarray(array), "PNG"), recipe(), bgr=True), expected)
        np.testing.assert_array_equal(swapped, before)
    np.testing.assert_array_equal(read_pixels(swapped[..., ::-1], recipe()), expected)
    np.testing.assert_array_equal(read_pixels(array[..., ::-1], recipe(), bgr=True), expected)
