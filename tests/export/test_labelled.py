"""Labelled folders, through export, verify and tune."""

import json
import shutil

import pytest
import torch
from PIL import Image

import vit_deploy
from tests.export.helpers import answers
from tests.reference.test_heads import own
from tests.reference.tiny import WIDTH
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.errors import BadInput


@pytest.fixture(scope="module")
def labelled(tiny, fp16, photos, tmp_path_factory):
    """Each photograph in the folder of the class that transformers gives it."""
    root, images = tmp_path_factory.mktemp("labelled"), sorted(photos.iterdir())
    names = tiny("vit").model.config.id2label
    for image, index in zip(images, answers(fp16.onnx, tiny("vit"), images)[1]["logits"].argmax(1), strict=True):
        (root / names[index]).mkdir(exist_ok=True)
        shutil.copy(image, root / names[index])
    return root


@pytest.mark.slow
def test_a_wrong_guess_shows_as_lost_accuracy(tiny, photos, tmp_path, cli):
    source, head, images = tiny("dinov2"), torch.nn.Linear(WIDTH, 8), sorted(photos.iterdir())
    weights = own(source.model, head)
    with torch.no_grad():
        pixels = torch.stack([source.preprocess(Image.open(image).convert("RGB")) for image in images])
        features = source.model(pixels).last_hidden_state[:, 1:].mean(1)
        head.bias.copy_(-head.weight @ features.mean(0))
        for image, index in zip(images, head(features).argmax(1).tolist(), strict=True):
            (tmp_path / f"classes/{index}").mkdir(parents=True, exist_ok=True)
            shutil.copy(image, tmp_path / f"classes/{index}")
    options = source.load_args | {"weights": weights, "labels": tmp_path / "classes", "target": "cpu", "max_batch": 2}
    guessed = vit_deploy.export(**options, out=tmp_path / "guessed")
    assert guessed.parity[0].accuracy < 0.5 and any("right on only" in note for note in guessed.notes)
    told = vit_deploy.export(**options, out=tmp_path / "told", head_input="mean")
    assert (told.parity[0].accuracy, told.parity[0].images) == (1, 48)
    assert "in memory" in vit_deploy.verify(told.onnx).parity_not_measured
    assert vit_deploy.verify(told.onnx, weights=weights, labels=tmp_path / "classes").parity[0].accuracy == 1


def test_verify_takes_the_images_from_the_folder(fp16, labelled, photos, cli):
    report = json.loads(cli("verify", "--engine", fp16.onnx, "--labels", labelled, "--backend", "cpu", "--json").stdout)
    assert (report["parity"][0]["images"], report["parity"][0]["reference_accuracy"]) == (48, 1)
    with pytest.raises(BadInput, match="in no subfolder"):
        vit_deploy.verify(fp16.onnx, images=photos, labels=labelled)


@pytest.mark.slow
def test_tune_reports_accuracy_on_the_images_that_it_held_out(tiny, labelled, tmp_path, monkeypatch, brief_timing):
    monkeypatch.setattr("vit_deploy.pipeline.tune.command._precisions", lambda *_: [PRECISIONS["fp32"]])
    monkeypatch.setattr("vit_deploy.pipeline.tune.candidates.merging_obstacle", lambda arch, target: "It takes long.")
    result = vit_deploy.tune(**tiny("vit").load_args, labels=labelled, out=tmp_path / "vit", target="cpu")
    parity = result.exported.parity
    assert result.choice.top1 == 1 and "Top-1" in result.report.read_text() and f"--labels {labelled}" in result.command
    assert (parity[0].images, parity[0].accuracy) == (16, 1)
