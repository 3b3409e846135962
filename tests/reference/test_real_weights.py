import pytest
import torch
import transformers
from PIL import Image

from tests.reference.conftest import run
from tests.reference.tiny import run_transformers
from vit_deploy.images import read_batch
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.pixels import normalise
from vit_deploy.sources.presets import built_in_presets, read_preset


@pytest.mark.weights
@pytest.mark.parametrize(("name", "kind"), [("b16", "AutoModelForImageClassification"), ("dinov2-s14", "AutoModel")])
@torch.no_grad()
@pytest.mark.slow(after=1)
def test_a_preset_matches_transformers_from_the_image_files(name, kind):
    preset, checkpoint, photos = read_preset(built_in_presets()[name]), load_checkpoint(name), PHOTOS[:2]
    model = getattr(transformers, kind).from_pretrained(preset.source)
    processor = transformers.AutoImageProcessor.from_pretrained(preset.source, backend="pil")
    their_pixels = processor([Image.open(path).convert("RGB") for path in photos], return_tensors="pt").pixel_values
    our_pixels = normalise(torch.tensor(read_batch(photos, checkpoint.preprocessing)), checkpoint.preprocessing)
    torch.testing.assert_close(our_pixels, their_pixels, atol=1e-5, rtol=0)

    ours, theirs = run(checkpoint, their_pixels), run_transformers(model, 1, their_pixels)
    torch.testing.assert_close(ours, {output: theirs[output] for output in preset.outputs}, atol=1e-4, rtol=0)
    if "logits" in ours:
        assert checkpoint.labels == tuple(model.config.id2label[index] for index in range(1000))
        assert "cat" in checkpoint.labels[ours["logits"][0].argmax()]
    assert checkpoint.preprocessing.size == (preset.resolution, preset.resolution)
    assert sum(p.numel() for p in checkpoint.model.parameters()) == pytest.approx(preset.parameters, rel=0.005)


@pytest.mark.weights
@pytest.mark.parametrize(
    ("model", "last"),
    [("b16", "head"), ("dinov2-s14", "pooling"), ("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "head")],
)
@pytest.mark.slow
def test_real_models_agree_with_their_libraries(model, last):
    checkpoint = load_checkpoint(model)
    assert checkpoint.source_check.compared[-1] == last
    assert checkpoint.labels[:1] == (() if model == "dinov2-s14" else ("tench, Tinca tinca",))
