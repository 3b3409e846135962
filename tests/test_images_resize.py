"""Our pixels against the Pillow transforms of transformers, torchvision and timm, on non-square photographs."""

from importlib.resources import files

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform
from torchvision import transforms
from transformers import CLIPImageProcessorPil, ViTImageProcessorPil

from vit_deploy.artefact.spec import Preprocessing, TensorSpec
from vit_deploy.images import read_batch, read_pixels, to_model_input

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHAPES = [(500, 375), (333, 500), (301, 226), (97, 411), (224, 224), (40, 31), (1, 1)]


def recipe(size, resize_to, **options):
    return Preprocessing(size=size, resize_to=resize_to, mean=MEAN, std=STD, **options)


def photograph(shape):
    with Image.open(files("vit_deploy.photos") / "astronaut.png") as image:
        return image.convert("RGB").resize(shape)


def by_transformers(processor, image):
    pixels = processor(image, do_rescale=False, do_normalize=False, input_data_format="channels_first")
    return np.asarray(pixels["pixel_values"][0]).transpose(1, 2, 0)


@pytest.mark.parametrize("shape", SHAPES)
def test_squashing_matches_transformers(shape):
    image = photograph(shape)
    expected = by_transformers(ViTImageProcessorPil(size={"height": 224, "width": 160}), image)
    np.testing.assert_array_equal(read_pixels(image, recipe((224, 160), (224, 160))), expected)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("shortest", [224, 255, 199], ids=["equal", "cropped", "padded"])
def test_cropping_matches_transformers(shape, shortest):
    image = photograph(shape)
    processor = CLIPImageProcessorPil(size={"shortest_edge": shortest}, crop_size={"height": 224, "width": 224})
    ours = recipe((224, 224), (shortest, shortest), keep_aspect=True, interpolation="bicubic")
    np.testing.assert_array_equal(read_pixels(image, ours), by_transformers(processor, image))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.integers(9, 200), st.integers(9, 200)),
    shortest=st.integers(8, 64),
    crop=st.tuples(st.integers(4, 70), st.integers(4, 70)),
    interpolation=st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]),
)
def test_any_size_and_filter_matches_torchvision(shape, shortest, crop, interpolation):
    image = photograph(shape)
    resized = transforms.Resize(shortest, transforms.InterpolationMode(interpolation))(image)
    ours = recipe(crop, (shortest, shortest), keep_aspect=True, crop_rounding="round", interpolation=interpolation)
    np.testing.assert_array_equal(read_pixels(image, ours), transforms.CenterCrop(crop)(resized))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("size", "resize_to"), [((224, 224), (248, 248)), ((224, 336), (248, 373))])
def test_normalised_values_match_timm(shape, size, resize_to):
    image = photograph(shape)
    expected = create_transform((3, *size), crop_pct=0.9, interpolation="bicubic", mean=MEAN, std=STD)(image)
    ours = recipe(size, resize_to, keep_aspect=True, crop_rounding="round", interpolation="bicubic")
    values = to_model_input(read_batch(image, ours), ours, TensorSpec("pixel_values", "float32", (3, *size)))
    assert values.dtype == np.float32
    assert values.flags.c_contiguous
    np.testing.assert_allclose(values[0], expected.numpy(), atol=1e-6)


def test_a_large_jpeg_gives_the_pixels_of_a_full_decode(tmp_path):
    photograph((2000, 1500)).save(tmp_path / "large.jpg")
    with Image.open(tmp_path / "large.jpg") as image:
        expected = transforms.Resize((64, 64))(image)
    np.testing.assert_array_equal(read_pixels(tmp_path / "large.jpg", recipe((64, 64), (64, 64))), expected)


def test_grey_gives_the_pixels_of_converting_first():
    grey = photograph((300, 200)).convert("L")
    expected = transforms.Resize((64, 64))(grey.convert("RGB"))
    np.testing.assert_array_equal(read_pixels(grey, recipe((64, 64), (64, 64))), expected)


@pytest.mark.parametrize("shape", [(4000, 20), (50, 3001), (9000, 150), (1, 900)])
@pytest.mark.parametrize("shortest", [64, 41], ids=["cropped", "padded"])
def test_a_thin_strip_matches_resizing_it_whole_to_within_rounding(shape, shortest):
    image = Image.fromarray(np.random.default_rng(0).integers(64, 192, (shape[1], shape[0], 3), np.uint8))
    resized = transforms.Resize(shortest, transforms.InterpolationMode.BICUBIC)(image)
    ours = recipe((56, 56), (shortest, shortest), keep_aspect=True, crop_rounding="round", interpolation="bicubic")
    np.testing.assert_allclose(read_pixels(image, ours).astype(int), transforms.CenterCrop(56)(resized), atol=1)


@pytest.mark.parametrize("shape", [(1, 1_000_000), (1_000_000, 1)])
def test_the_thinnest_strip_is_read_though_resizing_it_whole_would_take_200_gigabytes(shape):
    strip = np.zeros(1_000_000, np.uint8)
    strip[499_990:500_010] = 200
    assert (read_pixels(strip.reshape(shape), recipe((224, 224), (224, 224), keep_aspect=True)) == 200).all()
