"""Models that are no plain ViT classifier, against their own libraries, from the image file on."""

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image

import vit_deploy
from tests.export.helpers import COMPILED, cosines, needs_rtx
from tests.reference.tiny import MEAN, STD, randomise
from vit_deploy.errors import BadInput
from vit_deploy.photos import PHOTOS

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
VIT = SHAPE | {"image_size": 32, "patch_size": 8}
SQUARE = {"size": {"height": 32, "width": 32}}
NECK = {"neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1], "fusion_hidden_size": 8}
TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 8}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def swin():
    config = hf.SwinConfig(
        image_size=32, patch_size=2, embed_dim=16, depths=[2, 2], num_heads=[2, 2], window_size=4, num_labels=20
    )
    return hf.SwinForImageClassification(config), hf.ViTImageProcessorPil(**SQUARE)


def depth_anything():
    backbone = hf.Dinov2Config(**VIT, out_indices=[1, 2], reshape_hidden_states=False)
    config = hf.DepthAnythingConfig(backbone_config=backbone, patch_size=8, reassemble_hidden_size=32, **NECK)
    return hf.DepthAnythingForDepthEstimation(config), hf.DPTImageProcessorPil(**SQUARE)


def segformer():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32], "patch_sizes": [7, 3], "strides": [4, 2]}
    stages |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "num_encoder_blocks": 2}
    config = hf.SegformerConfig(**stages, decoder_hidden_size=16, num_labels=4)
    return hf.SegformerForSemanticSegmentation(config), hf.SegformerImageProcessorPil(**SQUARE)


def sam():
    config = hf.SamVisionConfig(
        **VIT, mlp_dim=64, output_channels=8, window_size=2, global_attn_indexes=[1], num_pos_feats=4
    )
    return hf.SamVisionModel(config), hf.ViTImageProcessorPil(**SQUARE)


# Each gives the model and its processor. Then come the blocks that are ours, and our outputs by the library's names.
KINDS = {
    "Swin": (swin, 0, {"logits": "logits"}),
    "BEiT": (
        lambda: (
            hf.BeitForImageClassification(hf.BeitConfig(**VIT, use_relative_position_bias=True, num_labels=20)),
            hf.BeitImageProcessorPil(**SQUARE, do_center_crop=False),
        ),
        0,
        {"logits": "logits"},
    ),
    "MobileViT": (
        lambda: (
            hf.MobileViTForImageClassification(
                hf.MobileViTConfig(image_size=64, hidden_sizes=[16] * 3, neck_hidden_sizes=[8] * 7, num_labels=20)
            ),
            hf.MobileViTImageProcessorPil(size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64}),
        ),
        0,
        {"logits": "logits"},
    ),
    "SAM": (sam, 0, {"features": "last_hidden_state"}),
    "DPT": (
        lambda: (
            hf.DPTForDepthEstimation(hf.DPTConfig(**VIT, **NECK, backbone_out_indices=[0, 1])),
            hf.DPTImageProcessorPil(**SQUARE),
        ),
        2,
        {"predicted_depth": "predicted_depth"},
    ),
    "Depth Anything": (depth_anything, 2, {"predicted_depth": "predicted_depth"}),
    "SegFormer": (segformer, 0, {"logits": "logits"}),
    "YOLOS": (
        lambda: (
            hf.YolosForObjectDetection(hf.YolosConfig(**VIT | {"image_size": [32, 32]}, num_detection_tokens=6)),
            hf.YolosImageProcessorPil(**SQUARE, do_pad=False),
        ),
        None,
        {"logits": "logits", "pred_boxes": "pred_boxes"},
    ),
}


def saved(folder, model, processor):
    randomise(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # or the image would fade from layer to layer
            layer.running_var.fill_(0.4)
        if name in ("head.head.4", "head.conv3"):  # or the last ReLU would blank the depth
            layer.bias.data.fill_(1)
        if name in ("model.reference_point_embed", "model.query_feat"):  # RF-DETR's queries then start alike
            layer.weight.data.zero_()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def photographs():
    return [Image.open(path).convert("RGB") for path in PHOTOS]


def answers(graph):
    with vit_deploy.load(graph, backend="cpu", check=True) as model:
        return model.run(model.preprocess(PHOTOS)), model.manifest


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_transformers(kind, tmp_path):
    make, depth, names = KINDS[kind]
    model, processor = saved(tmp_path, *make())
    actual, manifest = answers(vit_deploy.export(tmp_path, tmp_path / "out/vit", target="cpu", max_batch=4).onnx)
    expected = model(processor(photographs(), return_tensors="pt").pixel_values)
    for ours, theirs in names.items():
        assert expected[theirs].std(0).max() > 1e-3
        np.testing.assert_allclose(actual[ours], expected[theirs], atol=1e-4, rtol=1e-5)
    assert depth in (None, manifest.architecture.depth) and manifest.format_version > 1
    is_dense = kind in ("SAM", "DPT", "Depth Anything", "SegFormer")
    assert manifest.outputs.maps == (dict.fromkeys(names, "image") if is_dense else {})


@pytest.mark.slow
@torch.no_grad()
def test_timms_cait(tmp_path):
    settings = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 20}
    model = randomise(timm.create_model("cait_xxs24_224", **settings))
    actual, manifest = answers(vit_deploy.export(model, tmp_path / "vit", target="cpu", max_batch=4).onnx)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32)})
    np.testing.assert_allclose(actual["logits"], model(torch.stack([*map(transform, photographs())])), atol=1e-4)
    assert manifest.architecture.depth == 0


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16", "target": COMPILED},
        {"precision": "int8", "target": "cpu"},
        pytest.param({"precision": "fp8", "target": "rtx", "compute_capability": "8.9"}, marks=needs_rtx),
    ],
    ids=lambda options: options["precision"],
)
@pytest.mark.slow
def test_a_traced_model_takes_every_precision(options, photos, tmp_path):
    model, processor = saved(tmp_path, *swin())
    images = {} if options["precision"] == "fp16" else {"calibration": photos, "min_cosine": 0.99}
    result = vit_deploy.export(tmp_path, tmp_path / "out/vit", max_batch=4, **options | images)
    with torch.no_grad():
        expected = model(processor(photographs(), return_tensors="pt").pixel_values).logits.numpy()
    assert cosines(answers(result.onnx)[0]["logits"], expected).mean() > (0.98 if images else 0.9999)
    assert not images or result.quantization.quantized_share > 0.5
    assert not result.plan or options["precision"] in result.layers.linear_precisions.values()
    assert vit_deploy.verify(result.onnx, backend="cpu")


@pytest.mark.slow
def test_a_traced_model_refuses_merging(tmp_path):
    saved(tmp_path, *swin())
    with pytest.raises(BadInput, match="Leave out `merge_tokens`"):
        vit_deploy.export(tmp_path, tmp_path / "out/vit", target="cpu", merge_tokens=2)


def vision_language(kind):
    siglip = {"vision_config": VIT | {"vision_use_head": False}, "text_config": TEXT}
    if kind == "LLaVA":
        config = hf.LlavaConfig(vision_config=VIT | {"num_hidden_layers": 3}, text_config=TEXT, image_token_id=3)
        return hf.LlavaForConditionalGeneration(config)
    if kind == "PaliGemma":
        siglip["vision_config"] |= {"projection_dim": 16}
        return hf.PaliGemmaForConditionalGeneration(hf.PaliGemmaConfig(**siglip, projection_dim=16, hidden_size=16))
    if kind == "Gemma 3":
        return hf.Gemma3ForConditionalGeneration(hf.Gemma3Config(**siglip, mm_tokens_per_image=4))
    config = hf.Idefics3Config(vision_config=VIT, text_config=TEXT | {"pad_token_id": 0}, pad_token_id=0)
    return hf.Idefics3ForConditionalGeneration(config)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("kind", ["LLaVA", "PaliGemma", "Gemma 3", "Idefics3"])
def test_the_projector_gives_the_tokens_that_the_language_model_reads(kind, tmp_path):
    processor = hf.SiglipImageProcessorPil(**SQUARE, image_mean=MEAN, image_std=STD)
    model, _ = saved(tmp_path, vision_language(kind), processor)
    result = vit_deploy.export(tmp_path, tmp_path / "out/vit", target="cpu", max_batch=4, projector=True)
    pixels = processor(photographs(), return_tensors="pt").pixel_values
    expected = model.model.get_image_features(pixels[:, None] if kind == "Idefics3" else pixels).pooler_output
    actual, manifest = answers(result.onnx)
    np.testing.assert_allclose(actual["tokens"], torch.stack([*expected]), atol=1e-4, rtol=1e-5)
    assert manifest.architecture.depth == 2 and vit_deploy.verify(result.onnx)
