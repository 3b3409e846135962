"""Heads of a few classes, for several labels, and for regression."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import vit_deploy
from tests.export.helpers import export
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime import selfcheck


def saved_as(source, model, folder):
    shutil.copytree(source.load_args["model"], folder)
    model.save_pretrained(folder)
    return replace(source, load_args={"model": str(folder)}, model=model)


@pytest.mark.parametrize(
    ("problem_type", "function"), [(None, None), ("multi_label_classification", None), ("regression", "none")]
)
@pytest.mark.slow
def test_scores_are_those_of_the_transformers_pipeline(tiny, problem_type, function, tmp_path):
    model = copy.deepcopy(tiny("vit").model)
    model.config.problem_type = problem_type
    source = saved_as(tiny("vit"), model, tmp_path / "model")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model", backend="pil")
    pipeline = transformers.pipeline("image-classification", model=model, image_processor=processor, device="cpu")
    expected = pipeline(Image.open(PHOTOS[0]), function_to_apply=function)
    with vit_deploy.load(export(source, tmp_path, target="cpu").onnx) as exported:
        actual = exported.classify(PHOTOS[0])[0]
    assert [guess.label for guess in actual] == [guess["label"] for guess in expected]
    assert [guess.score for guess in actual] == pytest.approx([guess["score"] for guess in expected], abs=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_a_logit_near_zero_does_not_loosen_the_self_check(tiny, tmp_path):
    source = tiny("vit")
    model = copy.deepcopy(source.model)
    model.config.id2label, model.classifier = {0: "defect"}, torch.nn.Linear(model.config.hidden_size, 1)
    model.classifier.weight.copy_(source.model.classifier.weight[:1])
    model.classifier.bias -= model(source.preprocess(Image.open(PHOTOS[0]))[None]).logits[0]
    result = export(saved_as(source, model, tmp_path / "model"), tmp_path, precision="fp16", target="cpu")
    with vit_deploy.load(result.onnx) as exported:
        assert exported.manifest.self_check.tolerance < 0.06
        logits = exported.manifest.specs["logits"]
    assert selfcheck.errors(logits, np.array([[1e-3], [4.0]]), np.array([[1e-6], [2.0]])) == pytest.approx(
        [1e-3, 1], rel=0.01
    )


@torch.no_grad()
@pytest.mark.slow
def test_plain_verify_passes_a_head_that_cannot_tell_the_built_in_photographs_apart(tiny, photos, tmp_path):
    source = tiny("vit")
    model = copy.deepcopy(source.model)
    pixels = torch.stack([source.preprocess(Image.open(photo).convert("RGB")) for photo in PHOTOS])
    embeddings = source.expected(pixels)["embedding"]
    differences = torch.linalg.qr((embeddings[1:] - embeddings[0]).T).Q
    model.classifier.weight -= 0.999 * model.classifier.weight @ differences @ differences.T
    result = export(saved_as(source, model, tmp_path / "model"), tmp_path, precision="fp16", images=photos)
    assert vit_deploy.verify(result.onnx).failures == ()
