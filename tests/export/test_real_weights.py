"""The main job on real weights, from image files, against transformers and its own preprocessing."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import vit_deploy
from tests.export.helpers import COMPILED, HAS_RTX, cosines
from vit_deploy.photos import PHOTOS

pytestmark = pytest.mark.weights


def test_dinov2_s_to_a_plan(tmp_path):
    """Its 257 tokens at the processor's size, and a batch of 2, keep this short enough for CI."""
    name = "facebook/dinov2-small"
    result = vit_deploy.export(name, tmp_path / "vit", target=COMPILED, precision="fp16", max_batch=2)
    if HAS_RTX:
        assert result.plan.stat().st_size > 2 * 21e6 and result.layers.fused_blocks == tuple(range(12))
        assert set(result.layers.linear_precisions.values()) == {"fp16"}

    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    with torch.no_grad(), Image.open(PHOTOS[0]) as photo:
        source = transformers.AutoModel.from_pretrained(name)
        expected = source(**processor(photo.convert("RGB"), return_tensors="pt")).pooler_output.numpy()
    with vit_deploy.load(result.onnx, backend="cpu") as model:
        assert cosines(model.embed(PHOTOS[0]), expected).min() > 0.9999


@pytest.mark.slow
def test_dinov2_s_in_int8_keeps_the_patches_of_an_object_on_white(photos, tmp_path):
    """With every layer in 8 bits, their cosine is about 0.9."""
    name, image = "facebook/dinov2-small", Image.new("RGB", (224, 224), "white")
    image.paste(Image.open(PHOTOS[3]).convert("RGB").resize((100, 130)), (30, 70))
    options = {"target": "cpu", "precision": "int8", "calibration": photos, "outputs": "tokens", "max_batch": 1}
    result = vit_deploy.export(name, tmp_path / "vit", **options)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    with torch.no_grad(), vit_deploy.load(result.onnx) as model:
        values = processor(image, do_resize=False, return_tensors="pt")
        expected = transformers.AutoModel.from_pretrained(name)(**values).last_hidden_state[0, 1:].numpy()
        assert cosines(model.patches(image)[0].reshape(256, -1), expected).mean() > 0.98
    assert "blocks.0.mlp.fc2" in result.quantization.kept_float and result.quantization.quantized_share > 0.7


@pytest.mark.slow
def test_b16_in_fp16(cli, tmp_path):
    options = "--target", COMPILED, "--precision", "fp16", "--max-batch", "4", "--out", tmp_path / "vit", "--json"
    report = json.loads(cli("export", "--model", "b16", *options).stdout)
    assert report["simplified"] and all("norm" in layer for layer in report["fp32_layers"])
    assert not HAS_RTX or (tmp_path / "vit.plan").stat().st_size > 2 * 85e6

    name = "google/vit-base-patch16-224"
    source = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    with torch.no_grad():
        expected = source(
            **processor([Image.open(p).convert("RGB") for p in PHOTOS], return_tensors="pt")
        ).logits.numpy()
    with vit_deploy.load(tmp_path / "vit.onnx") as model:
        logits = model.run(model.preprocess(PHOTOS))["logits"]
        (cat,), (coffee,) = model.classify(PHOTOS[:2], top_k=1)
    assert cosines(logits, expected).min() > 0.9999 and np.array_equal(logits.argmax(1), expected.argmax(1))
    assert "cat" in cat.label and coffee.label == "espresso"
