"""Heads that users put on a backbone themselves, against what they computed in training."""

import pytest
import torch
from PIL import Image
from torch import nn

import vit_deploy
from tests.export.helpers import COMPILED, write_photos
from tests.reference.conftest import random_pixels, run
from tests.reference.tiny import WIDTH, randomise
from vit_deploy.errors import BadInput
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.pixels import normalise

READS = {
    "cls": lambda out, first: out.last_hidden_state[:, 0],
    "mean": lambda out, first: out.last_hidden_state[:, first:].mean(1),
    "cls+mean": lambda out, first: torch.cat([READS[part](out, first) for part in ("cls", "mean")], dim=1),
    "pooler": lambda out, first: out.pooler_output,
}


def own(backbone, head, names=("backbone", "head")):
    return nn.ModuleDict(dict(zip(names, (backbone, randomise(head)), strict=True))).state_dict()


@torch.no_grad()
def assert_logits(checkpoint, expected):
    pixels = random_pixels(checkpoint)
    torch.testing.assert_close(run(checkpoint, pixels)["logits"], expected(pixels), atol=1e-4, rtol=0)


@pytest.mark.parametrize("reads", READS)
@pytest.mark.parametrize("family", ["vit-headless", "dinov2", "clip-tower", "siglip"])
@pytest.mark.slow(after=3)
def test_what_a_head_reads_can_be_given(tiny, family, reads, notes):
    source, head = tiny(family), nn.Linear(WIDTH * (1 + ("+" in reads)), 3)
    backbone = getattr(source.model, "vision_model", source.model)
    options = source.load_args | {"weights": own(backbone, head), "head_input": reads}
    if family == "siglip" and "cls" in reads:
        with pytest.raises(BadInput, match="no class token"):
            load_checkpoint(**options)
        return
    checkpoint = load_checkpoint(**options)
    assert_logits(checkpoint, lambda pixels: head(READS[reads](backbone(pixels), family != "siglip")))
    assert not any("--head-input" in note for note in notes)


@pytest.mark.parametrize("names", [("vit", "classifier"), ("0", "1")])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(WIDTH, 3),
        lambda: nn.Linear(WIDTH, 3, bias=False),
        lambda: nn.Sequential(nn.Dropout(), nn.Linear(WIDTH, 3)),
    ],
)
def test_a_linear_head_is_found_whatever_it_is_called(tiny, names, make):
    source, head = tiny("vit-headless"), make()
    weights = {key: value for key, value in own(source.model, head, names).items() if "pooler" not in key}
    checkpoint = load_checkpoint(
        **source.load_args, weights=weights | {"criterion.weight": torch.ones(3)}, head_input="cls"
    )
    assert_logits(checkpoint, lambda pixels: head(source.model(pixels).last_hidden_state[:, 0]))


@pytest.mark.parametrize(("family", "width", "offered"), [("dinov2", 32, "cls.*mean"), ("clip", 24, "pooler")])
def test_what_a_head_reads_is_asked_for(tiny, family, width, offered):
    source = tiny(family)
    with pytest.raises(BadInput, match=f"do not record what a head reads.*\nPass `head_input='{offered}"):
        load_checkpoint(**source.load_args, weights=own(source.model, nn.Linear(width, 3)))


def test_a_probe_on_clips_embedding(tiny):
    clip, probe = tiny("clip"), nn.Linear(24, 3)
    checkpoint = load_checkpoint(**clip.load_args, weights=own(clip.model, probe), head_input="pooler")
    assert_logits(checkpoint, lambda pixels: probe(clip.run(pixels)["embedding"]))


@torch.no_grad()
@pytest.mark.parametrize("names", [("backbone", "head"), ("vit", "classifier")])
def test_labelled_images_choose_what_a_head_reads_or_refute_the_librarys_class(tiny, names, tmp_path):
    source, head = tiny("vit-headless"), nn.Linear(WIDTH, 20)
    weights = {key: value for key, value in own(source.model, head, names).items() if "pooler" not in key}
    paths = sorted(write_photos(tmp_path, 24).iterdir())
    means = READS["mean"](
        source.model(torch.stack([source.preprocess(Image.open(p).convert("RGB")) for p in paths])), 1
    )
    head.bias -= head(means).mean(0)  # so that the images differ in their classes
    classes = head(means).argmax(1).tolist()

    def load(count):
        return load_checkpoint(**source.load_args, weights=weights, labelled=lambda _: (paths[:count], classes[:count]))

    if names[0] == "vit":
        with pytest.raises(BadInput, match=r"mean is right on 24 of 24.*\nPass `head_input='mean'`"):
            load(24)
        return
    with pytest.raises(BadInput, match="leave it open"):
        load(3)
    checkpoint = load(24)
    assert checkpoint.origin.head_input == "mean"
    assert_logits(checkpoint, lambda pixels: head(READS["mean"](source.model(pixels), 1)))


def test_an_averaged_backbone_gets_the_averaged_head(tiny):
    source, raw, average = tiny("dinov2"), nn.Linear(WIDTH, 3), nn.Linear(WIDTH, 3)
    side_by_side = own(source.model, raw) | own(source.model, average, ("ema_backbone", "ema_head"))
    raw.weight.data += 1
    for weights in (side_by_side, {"model": own(source.model, raw), "ema": own(source.model, average)}):
        raw.weight.data += 1
        key = "ema" if "ema" in weights else "ema_backbone"
        checkpoint = load_checkpoint(**source.load_args, weights=weights, weights_key=key, head_input="cls")
        assert_logits(checkpoint, lambda pixels: average(source.model(pixels).pooler_output))


def test_a_head_of_several_layers_is_not_dropped(tiny):
    source, head = tiny("dinov2"), nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3))
    with pytest.raises(BadInput, match=r"(?s)no place for: .*head\.1\.weight.*module:name"):
        load_checkpoint(**source.load_args, weights=own(source.model, head))


@pytest.mark.parametrize(
    ("family", "head", "reads", "message"),
    [
        ("vit", None, "mean", "own class has its head read cls"),
        ("dinov2", None, "cls", "no linear head"),
        ("dinov2", nn.Linear(WIDTH, 3), "cls+mean", "takes 32 values"),
        ("dinov2", nn.Linear(WIDTH, 3), "max", "Choose from cls"),
        ("vit", "own", "pooler", "unfilled: pooler"),
    ],
)
def test_a_head_input_that_cannot_be_is_refused(tiny, family, head, reads, message):
    source = tiny(family)
    weights = head and (source.model.state_dict() if head == "own" else own(source.model, head))
    with pytest.raises(BadInput, match=message):
        load_checkpoint(**source.load_args, weights=weights, head_input=reads)


@pytest.mark.parametrize(("family", "reads"), [("vit-headless", "pooler"), ("clip-tower", "cls+mean")])
@pytest.mark.slow
def test_such_a_head_exports_and_verifies(tiny, family, reads, tmp_path, cli):
    source, head = tiny(family), nn.Linear(WIDTH * (1 + ("+" in reads)), 3)
    torch.save(own(source.model, head), tmp_path / "own.pt")
    options = "--head-input", reads, "--target", COMPILED, "--max-batch", 2, "--out", tmp_path / "vit"
    assert not cli("export", "--model", source.load_args["model"], "--weights", tmp_path / "own.pt", *options).exit_code
    with vit_deploy.load(tmp_path / "vit.onnx", backend="cpu") as model, torch.no_grad():
        pixels = model.preprocess(PHOTOS)
        expected = head(READS[reads](source.model(normalise(torch.tensor(pixels), model.manifest.preprocessing)), 1))
        torch.testing.assert_close(torch.tensor(model.run(pixels)["logits"]), expected, atol=0.02, rtol=0)
    assert vit_deploy.verify(tmp_path / "vit.onnx", backend="cpu")
