"""Files that Pillow alone refuses or misreads, and rows of datasets."""

import gc
import io

import numpy as np
import pytest
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.images import read_batch, stream_batches

AS_IT_IS = Preprocessing(size=(8, 8), resize_to=(8, 8), mean=(0,) * 3, std=(1,) * 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)


def saved(pixels, kind, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["profile", "add_text", "add_itxt"])
def test_a_png_with_megabytes_of_metadata_keeps_its_pixels_and_orientation(kind):
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    exif[0x0112] = 3
    if kind != "profile":
        getattr(text, kind)("history", "x" * 2**21, zip=True)
    png = saved(PIXELS, "PNG", pnginfo=text, exif=exif, icc_profile=bytes(2**21) if kind == "profile" else None)
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(png))
    assert (read_batch(png, AS_IT_IS)[0] == PIXELS[::-1, ::-1]).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_whose_zero_is_white(dtype):
    black_is_zero, white_is_zero = (bytes.fromhex(f"0601 0300 01000000 0{value}00") for value in (1, 0))
    tiff = saved(np.zeros((8, 8), dtype), "TIFF")
    assert black_is_zero in tiff and read_batch(tiff, AS_IT_IS).max() == 0
    assert read_batch(tiff.replace(black_is_zero, white_is_zero), AS_IT_IS).min() == 255


def test_rows_of_a_hugging_face_dataset(tmp_path):
    (tmp_path / "a.png").write_bytes(png := saved(PIXELS, "PNG"))
    rows = [
        {"bytes": png, "path": "not/here.png"},
        {"bytes": None, "path": str(tmp_path / "a.png")},
        {"image": {"bytes": png, "path": None}, "label": 3},
        {"image": Image.fromarray(PIXELS), "label": 3},
    ]
    for batch in (read_batch(rows, AS_IT_IS), read_batch(rows[0], AS_IT_IS), *stream_batches(iter(rows), AS_IT_IS, 4)):
        assert (batch == PIXELS).all()
    with pytest.raises(BadInput, match="of type dict"):
        read_batch({"label": 3}, AS_IT_IS)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", None])
def test_an_alpha_channel_that_is_zero_everywhere_is_unused(kind):
    def read(alpha):
        pixels = np.dstack([PIXELS, alpha])
        return read_batch(saved(pixels, kind) if kind else pixels, AS_IT_IS)[0]

    alpha = np.zeros((8, 8), np.uint8)
    assert (read(alpha) == PIXELS).all()
    alpha[0] = 255
    assert (read(alpha)[0] == PIXELS[0]).all() and (read(alpha)[1:] == 255).all()


def test_a_signed_8_bit_tiff_is_refused():
    with pytest.raises(BadInput, match="signed samples"):
        read_batch(saved(PIXELS[..., 0], "TIFF", tiffinfo={ExifTags.Base.SampleFormat: 2}), AS_IT_IS)


def test_an_error_that_is_kept_does_not_keep_the_pixels():
    def pictures():
        gc.collect()
        return sum(type(each) is JpegImagePlugin.JpegImageFile for each in gc.get_objects())

    before = pictures()
    with pytest.raises(BadInput, match="truncated") as kept:
        read_batch(saved(np.tile(PIXELS, (20, 20, 1)), "JPEG")[:-2000], AS_IT_IS)
    assert kept.value.__cause__ and pictures() == before
