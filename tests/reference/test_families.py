"""Every family against its source library."""

import copy
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from tests.reference.conftest import assert_matches, network_for, random_pixels, run
from tests.reference.tiny import FAMILIES, LABELS, run_timm, run_torchvision
from vit_deploy.accuracy.check import in_torch
from vit_deploy.errors import BadInput
from vit_deploy.images import read_batch, read_pixels
from vit_deploy.network.tensorrt import arrange_for_tensorrt
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.pixels import normalise

SIZES = [(40, 24), (16, 64)]  # the last has as many patches as 32x32


def photographs():
    photo = Image.open(PHOTOS[0]).convert("RGB")
    return [photo.resize(size) for size in ((201, 133), (97, 180), (150, 149), (20, 27))]


def assert_preprocesses_like(checkpoint, transform):
    """transformers resizes DINOv3's pixels as floats, and ours are rounded to a level in each direction."""
    level = 1 / 255 / min(checkpoint.preprocessing.std) if checkpoint.origin.family == "dinov3" else 0
    for photo in photographs():
        pixels = torch.tensor(read_pixels(photo, checkpoint.preprocessing))
        ours = normalise(pixels[None], checkpoint.preprocessing)[0]
        torch.testing.assert_close(ours, transform(photo), atol=1e-5 + level, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow(after=10)
def test_outputs_match_the_source(tiny, loaded, family):
    source, checkpoint = tiny(family), loaded(family)
    for batch in (1, 3):
        assert_matches(checkpoint, source.expected, batch)
        pixel_values = random_pixels(checkpoint, batch)
        for block in (0, 1):
            ours, theirs = run(checkpoint, pixel_values, block), source.expected(pixel_values, block)
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert checkpoint.source_check.compared[:2] == ("pixels", "blocks")
    assert checkpoint.labels == (LABELS if "logits" in theirs else ())
    assert not checkpoint.model.training
    assert all(p.dtype == torch.float32 and not p.requires_grad for p in checkpoint.model.parameters())
    assert_preprocesses_like(checkpoint, source.preprocess)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rewritten_network_matches_its_source(tiny, loaded, family):
    network = arrange_for_tensorrt(network_for(loaded(family)).with_stream_divided(8))
    pixels = read_batch(PHOTOS, network.preprocessing)
    expected = tiny(family).expected(normalise(torch.from_numpy(pixels), network.preprocessing))
    for name, values in in_torch(network)(pixels).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_models_tell_photographs_apart(tiny, family):
    source = tiny(family)
    pixel_values = torch.stack([source.preprocess(Image.open(path).convert("RGB")) for path in PHOTOS])
    for output in source.expected(pixel_values).values():
        rows = output.flatten(1)
        assert torch.pdist(rows).min() > 0.05 * rows.norm(dim=1).mean()


@pytest.mark.parametrize("family", ["vit", "dinov2-swiglu", "clip", "siglip", "timm", "timm-eva02", "open_clip"])
def test_a_loaded_model_is_copied_and_left_unchanged(tiny, loaded, family):
    source = tiny(family)
    model = copy.deepcopy(source.model).train()
    checkpoint, from_files = load_checkpoint(model), loaded(family)
    assert_matches(checkpoint, source.expected)
    assert checkpoint.origin.model is None
    assert checkpoint.origin.weight_hash == from_files.origin.weight_hash
    assert checkpoint.preprocessing == from_files.preprocessing

    for parameter in checkpoint.model.parameters():
        parameter.zero_()
    torch.testing.assert_close(model.state_dict(), source.model.state_dict(), atol=0, rtol=0)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("family", ["vit", "deit-distilled", "dinov2-registers", "clip", "siglip", "dinov3"])
@pytest.mark.slow(after=1)
def test_positions_are_resized_as_in_transformers(tiny, family):
    source = tiny(family)
    for size in SIZES:
        checkpoint = load_checkpoint(**source.load_args, size=size)
        assert checkpoint.model.arch.image_size == checkpoint.preprocessing.size == size
        assert_matches(checkpoint, source.expected)


@pytest.mark.parametrize("family", ["timm", "timm-registers", "timm-dinov3", "timm-eva02", "timm-perception"])
@pytest.mark.slow(after=1)
def test_positions_and_preprocessing_are_resized_as_in_timm(tiny, family):
    source = tiny(family)
    for size in SIZES:
        resized = copy.deepcopy(source.model)
        resized.set_input_size(size)
        checkpoint = load_checkpoint(**source.load_args, size=size)
        assert_matches(checkpoint, partial(run_timm, resized))
        data = timm.data.resolve_model_data_config(source.model) | {"input_size": (3, *size)}
        assert_preprocesses_like(checkpoint, timm.data.create_transform(**data))


def test_flexivit_positions_are_resized_as_when_timm_loads_them(tmp_path):
    source = FAMILIES["timm"](tmp_path, name="flexivit_small")
    resized = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=48).eval()
    assert_matches(load_checkpoint(**source.load_args, size=(48, 48)), partial(run_timm, resized))


def test_positions_are_resized_as_in_torchvision(tiny):
    source = tiny("torchvision")
    resized = torchvision.models.VisionTransformer(48, 8, 2, 2, 32, 64, num_classes=5).eval()
    resized.load_state_dict(
        torchvision.models.vision_transformer.interpolate_embeddings(48, 8, source.model.state_dict())
    )
    assert_matches(load_checkpoint(**source.load_args, size=(48, 48)), partial(run_torchvision, resized))


def test_the_crop_keeps_its_share_at_another_size(tiny):
    cropped = load_checkpoint(**tiny("dinov2").load_args, size=(64, 96)).preprocessing
    assert (cropped.resize_to, cropped.keep_aspect) == ((74, 111), True)
    squashed = load_checkpoint(**tiny("siglip").load_args, size=(64, 96)).preprocessing
    assert (squashed.resize_to, squashed.keep_aspect) == ((64, 96), False)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((30, 32), "not a multiple of the 8-pixel patch. Try 24x32 or 32x32"),
        ((0, 32), "Try 8x32"),
        ((-8, -8), "Try 8x8"),
        ((80_000, 80_000), "the limit is"),
        ((8, 8, 8), "a height and a width"),
    ],
)
def test_bad_sizes_are_refused(tiny, size, message):
    with pytest.raises(BadInput, match=message):
        load_checkpoint(**tiny("vit").load_args, size=size)


def test_the_weight_hash_ignores_the_size_but_no_weight(tiny):
    source = tiny("vit")
    original = load_checkpoint(**source.load_args).origin.weight_hash
    assert load_checkpoint(**source.load_args, size=(48, 48)).origin.weight_hash == original
    changed = copy.deepcopy(source.model)
    changed.vit.layernorm.bias.data[0] += 1e-6
    assert load_checkpoint(changed).origin.weight_hash != original
