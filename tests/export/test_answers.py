"""Detectors and models for masks and depth give their library's answers, from the image file on."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import ExifTags, Image, ImageOps

import vit_deploy
from tests.export.test_any_model import NECK, SQUARE, VIT, depth_anything, saved, segformer
from tests.export.test_from_files import miswritten
from vit_deploy.accuracy.boxes import matched
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export import steps
from vit_deploy.runtime.answers.placement import Placement

CLASSES = {"id2label": dict(enumerate(["cat", "cup", "rocket"]))}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "layer_type": "basic"}
LAYERS = {
    f"{part}_{key}": value
    for part in ("encoder", "decoder")
    for key, value in (("layers", 1), ("ffn_dim", 32), ("attention_heads", 2))
}
DETECTOR = LAYERS | CLASSES | {"d_model": 32, "num_queries": 8}
TWO_LAYERS = {"decoder_layers": 2}  # which these tie their heads across
REAL_TIME = DETECTOR | {"encoder_in_channels": [16, 16, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
SHORTER_SIDE = {"size": {"shortest_edge": 64, "longest_edge": 128}}
FIXED = {"size": {"height": 64, "width": 96}}


def resnet(*stages):
    return {"backbone_config": hf.ResNetConfig(**STAGES, out_indices=list(stages))}


def rt_detr():
    config = hf.RTDetrConfig(backbone_config=hf.RTDetrResNetConfig(**STAGES, out_indices=[2, 3, 4]), **REAL_TIME)
    return hf.RTDetrForObjectDetection(config), hf.RTDetrImageProcessorPil(**FIXED)


def d_fine():
    stages = {"stage_in_channels": [8, 8, 16, 16], "stage_mid_channels": [8] * 4, "stage_out_channels": [8, 16, 16, 32]}
    stages |= {"stem_channels": [3, 8, 8], "hidden_sizes": [8, 16, 16, 32], "stage_num_blocks": [1] * 4}
    backbone = hf.HGNetV2Config(**stages, stage_numb_of_layers=[1] * 4, out_indices=[2, 3, 4])
    config = hf.DFineConfig(backbone_config=backbone, **REAL_TIME | TWO_LAYERS)
    return hf.DFineForObjectDetection(config), hf.RTDetrImageProcessorPil(**FIXED)


def rf_detr():
    """Every patch is a query, or one grey level would reshuffle a random model's boxes."""
    backbone = hf.RfDetrDinov2Config(**VIT, out_indices=[1, 2], num_windows=2)
    decoder = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2, "decoder_ffn_dim": 32}
    config = hf.RfDetrConfig(
        backbone_config=backbone, d_model=32, num_queries=16, decoder_layers=1, group_detr=1, **decoder, **CLASSES
    )
    return hf.RfDetrForObjectDetection(config), hf.RfDetrImageProcessor(**SQUARE)


def mask2former():
    widths = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "encoder_feedforward_dim": 32}
    layers = {"encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 2, "dim_feedforward": 32}
    config = hf.Mask2FormerConfig(**resnet(1, 2, 3, 4), **widths, **layers, num_queries=6, **CLASSES)
    return hf.Mask2FormerForUniversalSegmentation(config), hf.Mask2FormerImageProcessorPil(**FIXED)


def dpt(model, **settings):
    config = hf.DPTConfig(**VIT, **NECK, backbone_out_indices=[0, 1], use_auxiliary_head=False, **settings)
    return model(config), hf.DPTImageProcessorPil(**SQUARE)


def beit():
    config = hf.BeitConfig(
        **VIT | {"num_hidden_layers": 4}, out_indices=[1, 2, 3, 4], use_auxiliary_head=False, add_fpn=True, **CLASSES
    )
    return hf.BeitForSemanticSegmentation(config), hf.BeitImageProcessorPil(**SQUARE, do_center_crop=False)


def yolos():
    config = hf.YolosConfig(**VIT | {"image_size": [32, 48]}, num_detection_tokens=8, **CLASSES)
    return hf.YolosForObjectDetection(config), hf.YolosImageProcessorPil(size={"height": 32, "width": 48}, do_pad=False)


FAMILIES = {
    "YOLOS": (yolos, "detr"),
    "SegFormer": (segformer, "segmentation"),
    "DPT for depth": (lambda: dpt(hf.DPTForDepthEstimation), "depth"),
    "DETR": (
        lambda: (
            hf.DetrForObjectDetection(hf.DetrConfig(**resnet(4), **DETECTOR)),
            hf.DetrImageProcessorPil(**SHORTER_SIDE),
        ),
        "detr",
    ),
    "RT-DETR": (rt_detr, "detr-sigmoid"),
    "D-FINE": (d_fine, "detr-sigmoid"),
    "Deformable DETR": (
        lambda: (
            hf.DeformableDetrForObjectDetection(
                hf.DeformableDetrConfig(**resnet(3, 4), **DETECTOR | TWO_LAYERS, num_feature_levels=2)
            ),
            hf.DeformableDetrImageProcessorPil(**FIXED),
        ),
        "detr-sigmoid",
    ),
    "RF-DETR": (rf_detr, "detr-sigmoid"),
    "DPT for masks": (lambda: dpt(hf.DPTForSemanticSegmentation, **CLASSES), "segmentation"),
    "BEiT": (beit, "segmentation"),
    "Mask2Former": (mask2former, "segmentation"),
    "Depth Anything": (depth_anything, "depth"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A wide photograph, a tall one, and one that its EXIF turns."""
    folder, turned = tmp_path_factory.mktemp("shapes"), Image.Exif()
    turned[ExifTags.Base.Orientation] = 8
    for photo, name, size in zip(
        PHOTOS, ("wide", "tall", "turned"), ((230, 140), (120, 190), (170, 130)), strict=False
    ):
        Image.open(photo).convert("RGB").resize(size).save(
            folder / f"{name}.jpg", exif=turned if name == "turned" else b""
        )
    return sorted(folder.iterdir())


def export(family, folder, **options):
    source, processor = saved(folder / "source", *FAMILIES[family][0]())
    return source, processor, vit_deploy.export(folder / "source", folder / "vit", target="cpu", max_batch=2, **options)


def assert_same_boxes(ours, theirs, names, *, is_exact):
    """Where the source resizes in floats, its pixels are rounded for ours."""
    wanted = vit_deploy.Detections(
        *(theirs[key].numpy() for key in ("boxes", "scores", "labels")), ("",) * len(theirs["scores"])
    )
    scores, found, overlaps = matched(ours, wanted).T
    assert ours.labels == tuple(names[index] for index in ours.class_id)
    assert list(ours.confidence) == sorted(ours.confidence, reverse=True)
    is_kept = (np.abs(scores - found) < (2e-3 if is_exact else 2e-2)) & (overlaps > (0.99 if is_exact else 0.9))
    is_last = np.maximum(scores, found) < wanted.confidence.min(initial=1) + 2e-2  # rounding decides those
    assert (is_kept if is_exact else is_kept | is_last).all() and (is_exact or is_kept.sum() > len(wanted) / 2)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow(after=2)
@torch.no_grad()
def test_it_answers_as_its_library_does(family, files, tmp_path):
    source, processor, result = export(family, tmp_path)
    kind, found = FAMILIES[family][1], 0
    assert {"boxes", "masks", "depths"} & set(result.source_check.compared)
    with vit_deploy.load(result.onnx) as model:
        assert kind in model.manifest.outputs.kinds.values()
        for file in files:
            image = ImageOps.exif_transpose(Image.open(file))
            outputs, sizes = (
                source(processor(image, return_tensors="pt").pixel_values),
                {"target_sizes": [image.size[::-1]]},
            )
            if kind == "depth":
                (theirs,) = processor.post_process_depth_estimation(outputs, **sizes)
                np.testing.assert_allclose(model.depth(file)[0], theirs["predicted_depth"], atol=1e-3)
            elif kind == "segmentation":
                (theirs,), (ours,) = processor.post_process_semantic_segmentation(outputs, **sizes), model.segment(file)
                assert (ours.class_id == theirs.numpy()).mean() > 0.998
                assert ours.labels == tuple(source.config.id2label.values())
            else:
                for given in ({}, {"threshold": 0.3}):
                    (theirs,), (ours,) = (
                        processor.post_process_object_detection(outputs, **sizes, **given),
                        model.detect(file, **given),
                    )
                    assert_same_boxes(ours, theirs, source.config.id2label, is_exact=family != "RF-DETR")
                    found += len(ours)
    assert found or not kind.startswith("detr")


def swap_the_sides(monkeypatch):
    usual = Placement.of
    monkeypatch.setattr(Placement, "of", lambda height, width, preprocessing: usual(width, height, preprocessing))


def shift_the_names(monkeypatch):
    miswritten(monkeypatch, lambda usual: {"labels": usual.labels[1:] + usual.labels[:1]})


def lose_a_class(monkeypatch):
    """Class 0 never wins, and no score changes more than it must."""

    def without_it(network, inputs, outputs):
        (logits,) = outputs
        return (torch.cat([logits[:, :1].minimum(logits[:, 1:].amax(1, keepdim=True) - 1e-3), logits[:, 1:]], 1),)

    def rewrite(job):
        (network := usual(job)).register_forward_hook(without_it)
        return network

    usual = steps.rewrite
    monkeypatch.setattr(steps, "rewrite", rewrite)


@pytest.mark.parametrize(
    ("family", "plant", "message"),
    [
        ("SegFormer", lose_a_class, r"(?s)of the class 'LABEL_\d' wrong.*\.jpg shows both"),
        ("YOLOS", swap_the_sides, "the boxes of a wide cut"),
        ("YOLOS", shift_the_names, "the class names of logits"),
        ("SegFormer", swap_the_sides, "the masks of a wide cut"),
        ("SegFormer", shift_the_names, "the class names of logits"),
        ("DPT for depth", swap_the_sides, "the depths of a wide cut"),
    ],
)
@pytest.mark.slow(after=1)
def test_a_planted_fault_fails_the_export(family, plant, message, tmp_path, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(CheckFailed, match=message):
        export(family, tmp_path, min_cosine=0.99)
    assert not (tmp_path / "vit.onnx").exists()


@pytest.mark.slow
@torch.no_grad()
def test_a_detector_that_finds_nothing_is_not_proved(tmp_path):
    source, _ = saved(tmp_path / "source", *yolos())
    source.class_labels_classifier.layers[-1].bias[-1] = 30
    source.save_pretrained(tmp_path / "source")
    with pytest.raises(BadInput, match="finds nothing"):
        vit_deploy.export(tmp_path / "source", tmp_path / "vit", target="cpu", max_batch=1)
