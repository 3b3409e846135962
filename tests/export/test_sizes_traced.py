"""Tiny models with traced parts, from files of several shapes, against a fresh copy of their library's own."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import vit_deploy
from tests.reference.tiny import randomise
from vit_deploy.artefact.metrics import relative_errors
from vit_deploy.errors import BadInput
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint

RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "layer_type": "basic"}
HEADS = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
CAPPED, SQUARE = {"shortest_edge": 128, "longest_edge": 256}, {"height": 64, "width": 64}


def depth_anything():
    tower = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
    config = hf.DepthAnythingConfig(
        backbone_config=hf.Dinov2Config(**tower, out_indices=[1, 2, 3, 4], reshape_hidden_states=False),
        reassemble_hidden_size=32,
        neck_hidden_sizes=[8, 8, 16, 16],
        fusion_hidden_size=8,
        head_hidden_size=8,
        depth_estimation_type="metric",
    )
    rule = {"size": {"height": 56, "width": 56}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
    return hf.DepthAnythingForDepthEstimation(config), hf.DPTImageProcessorPil(**rule)


def segformer():
    stages = {"depths": [1] * 4, "hidden_sizes": [16, 16, 32, 32], "num_attention_heads": [1, 1, 2, 2]}
    config = hf.SegformerConfig(**stages, decoder_hidden_size=16, num_labels=4)
    return hf.SegformerForSemanticSegmentation(config), hf.SegformerImageProcessorPil(size=SQUARE)


def yolos():
    blocks = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = hf.YolosConfig(**blocks, image_size=[64, 96], patch_size=16, num_detection_tokens=8, num_labels=3)
    return hf.YolosForObjectDetection(config), hf.YolosImageProcessorPil(size=CAPPED)


def swin():
    config = hf.SwinConfig(image_size=64, embed_dim=16, depths=[2, 2], num_heads=[1, 2], window_size=4, num_labels=20)
    return hf.SwinForImageClassification(config), hf.ViTImageProcessorPil(size=SQUARE)


def detr():
    backbone, layers = hf.ResNetConfig(**RESNET, out_features=["stage4"]), {"encoder_layers": 1, "decoder_layers": 1}
    config = hf.DetrConfig(backbone_config=backbone, **HEADS, **layers, d_model=32, num_queries=6, num_labels=3)
    return hf.DetrForObjectDetection(config), hf.DetrImageProcessorPil(size=CAPPED)


def real_time(name):
    config = getattr(hf, f"{name}Config")(
        backbone_config=hf.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4]),
        **HEADS,
        encoder_in_channels=[16] * 3,
        decoder_in_channels=[16] * 3,
        encoder_hidden_dim=16,
        d_model=16,
        decoder_layers=2,
        num_queries=6,
        num_labels=4,
    )
    return getattr(hf, f"{name}ForObjectDetection")(config), hf.RTDetrImageProcessorPil(size=SQUARE)


def saved(parts, folder):
    model, processor = parts
    for part in randomise(model), processor:
        part.save_pretrained(folder)
    return str(folder)


def library_outputs(kind, folder, pixel_values):
    """A model is loaded for each size, as Swin remembers a small one."""
    with torch.no_grad():
        return kind.from_pretrained(folder)(pixel_values=pixel_values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "size"), [(depth_anything, None), (yolos, None), (detr, None), (segformer, "64..192"), (swin, "40..128")]
)
def test_a_traced_model_follows_its_library_at_each_shape(make, size, tmp_path):
    source, processor = parts = make()
    folder = saved(parts, tmp_path / "source")
    with vit_deploy.load(vit_deploy.export(folder, tmp_path / "vit", target="cpu", size=size).onnx) as model:
        for photo, shape in zip(PHOTOS, [(300, 110), (97, 211), (64, 64), (150, 101)], strict=False):
            image = Image.open(photo).convert("RGB").resize(shape)
            pixels = model.preprocess(image)
            asked = {"size": dict(zip(("height", "width"), pixels.shape[1:3], strict=True))} if size else {}
            expected = library_outputs(
                type(source), folder, processor(image, return_tensors="pt", **asked).pixel_values
            )
            for name, values in model.run(pixels).items():
                if name == "embedding":  # which transformers' classifiers do not return
                    continue
                assert values.shape == expected[name].shape
                assert relative_errors(values, expected[name].numpy()).max() < 1e-3


@pytest.mark.slow
def test_swin_is_refused_where_an_image_fits_in_one_window(tmp_path):
    with pytest.raises(BadInput, match="another path through its code at 32x32"):
        load_checkpoint(saved(swin(), tmp_path), sizes=((32, 32), (160, 160)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RTDetr", "RTDetrV2", "DFine"])
def test_rt_detr_and_its_relatives_have_a_free_batch(name, tmp_path):
    source, processor = parts = real_time(name)
    folder, images = saved(parts, tmp_path / "source"), [Image.open(photo).convert("RGB") for photo in PHOTOS[:5]]
    expected = library_outputs(type(source), folder, processor(images, return_tensors="pt").pixel_values).pred_boxes
    with vit_deploy.load(vit_deploy.export(folder, tmp_path / "vit", target="cpu").onnx) as model:
        boxes = model.run(model.preprocess(images))["pred_boxes"]
    assert relative_errors(np.sort(boxes, axis=1), np.sort(expected, axis=1)).max() < 1e-3
