"""One fault at a time is planted in our side, anywhere from the image file to the answer. Each must fail the export."""

import random
from dataclasses import replace

import pytest
import torch
from torch import nn

import vit_deploy
from tests.export.helpers import contents, export
from tests.reference.tiny import randomise
from vit_deploy.errors import CheckFailed
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export import steps
from vit_deploy.sources.transforms import choice

PLAIN = {"size": 16, "mean": 0.5, "std": 0.25}


def misread(monkeypatch, change):
    """The graph, the manifest and the judge of the tensors are then all given the same wrong preprocessing."""

    def read_transform(transform):
        reading = usual(transform)
        return replace(reading, preprocessing=replace(reading.preprocessing, **change(reading.preprocessing)))

    usual = choice.read_transform
    monkeypatch.setattr(choice, "read_transform", read_transform)


def miswritten(monkeypatch, change):
    def save(*arguments):
        saved = usual(*arguments)
        return replace(saved, manifest=replace(saved.manifest, **change(saved.manifest)))

    usual = steps.save
    monkeypatch.setattr(steps, "save", save)


def wrong_filter(monkeypatch, rng):
    others = ["nearest", "bilinear", "lanczos", "box", "hamming"]
    misread(monkeypatch, lambda _: {"interpolation": rng.choice(others)})


def wrong_crop(monkeypatch, rng):
    margin = rng.choice([-2, -1, 1, 2])
    misread(monkeypatch, lambda usual: {"resize_to": tuple(side + margin for side in usual.resize_to)})


def wrong_channel_order(monkeypatch, rng):
    misread(monkeypatch, lambda _: {"order": "bgr"})


def wrong_mean(monkeypatch, rng):
    channel, shift = rng.randrange(3), rng.choice([-0.01, 0.01])
    misread(monkeypatch, lambda usual: {"mean": tuple(m + shift * (i == channel) for i, m in enumerate(usual.mean))})


def wrong_head_input(monkeypatch, rng):
    def rewrite(job):
        job.checkpoint.model.arch = replace(job.checkpoint.model.arch, head_pools=("mean",))
        return usual(job)

    usual = steps.rewrite
    monkeypatch.setattr(steps, "rewrite", rewrite)


def wrong_scoring(monkeypatch, rng):
    kinds = {"logits": rng.choice(["multi-label", "scores"])}
    miswritten(monkeypatch, lambda usual: {"outputs": replace(usual.outputs, kinds=usual.outputs.kinds | kinds)})


def wrong_class_order(monkeypatch, rng):
    first, second = rng.sample(range(5), 2)
    swapped = {first: second, second: first}

    def labels(usual):
        return {"labels": tuple(usual.labels[swapped.get(index, index)] for index in range(len(usual.labels)))}

    miswritten(monkeypatch, labels)


FAULTS = {
    wrong_filter: "the pixels of",
    wrong_crop: "the pixels of",
    wrong_channel_order: "the pixels of|logits has",
    wrong_mean: "the pixels of",
    wrong_head_input: "logits has",
    wrong_scoring: "the scores of logits",
    wrong_class_order: "the class names of logits",
}


@pytest.mark.parametrize("plant", FAULTS, ids=lambda plant: plant.__name__)
@pytest.mark.parametrize(("seed", "options"), [(0, {}), (1, {"size": 24}), (2, {"precision": "fp16"})])
@pytest.mark.slow(after=len(FAULTS))
def test_a_planted_fault_fails_the_export(tiny, plant, seed, options, tmp_path, monkeypatch):
    plant(monkeypatch, random.Random(seed))
    model = tiny("timm").load_args
    if not options and plant is not wrong_head_input:  # a net with no blocks is traced much sooner
        net = randomise(nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 20)))
        model = {"model": net, "preprocessing": tiny("timm").preprocess, "class_names": list("abcdefghijklmnopqrst")}
    with pytest.raises(CheckFailed, match=FAULTS[plant]):
        vit_deploy.export(**model, out=tmp_path / "vit", target="cpu", max_batch=1, **options)
    assert not contents(tmp_path)


@pytest.mark.slow
def test_the_summary_says_what_a_change_of_preprocessing_costs(tiny, cli, tmp_path):
    model = tiny("timm").load_args["model"]
    options = "--preprocessing", '{"mean": 0.1}', "--target", "cpu", "--max-batch", 1, "--out", tmp_path / "vit"
    printed = " ".join(cli("export", "--model", model, *options).stdout.split())
    assert "logits keeps a cosine of 0." in printed and "scored by a softmax" in printed and "crop" in printed


def test_merging_is_not_proved_on_the_built_in_photographs(tiny, tmp_path):
    with pytest.raises(vit_deploy.BadInput, match="Add `images`"):
        export(tiny("vit"), tmp_path, merge_tokens=2)


class Barcodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 24))
        self.register_buffer("codes", 2_000_000_011 - 7 * torch.arange(24))

    def forward(self, images):
        logits = self.net(images)
        return {"logits": logits, "code": self.codes[logits.argmax(1)]}


@pytest.mark.slow
def test_integers_that_a_float_would_round_pass_the_self_check(tmp_path):
    module = randomise(Barcodes())
    graph = vit_deploy.export(module, tmp_path / "vit", target="cpu", max_batch=2, preprocessing=PLAIN).onnx
    with vit_deploy.load(graph) as model:
        outputs = model.run(model.preprocess(PHOTOS))
    assert outputs["code"].ravel().tolist() == module.codes[outputs["logits"].argmax(1)].tolist()
    assert vit_deploy.verify(graph, model=module).verdict == "passed"
