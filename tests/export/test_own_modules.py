"""Modules as people write them around a backbone. Each is held to its own answers."""

import copy
import json
import sys
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vit_deploy
from tests.export.helpers import cosines, export, layers, needs_rtx
from tests.reference.conftest import assert_network_matches, network_for
from tests.reference.tiny import LABELS, MEAN, STD, WIDTH, randomise
from vit_deploy.accuracy.check import in_torch
from vit_deploy.errors import BadInput
from vit_deploy.images import read_batch
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.sources.pixels import normalise


class Wrapped(nn.Module):
    def __init__(self, source, forward, **parts):
        super().__init__()
        self.backbone, self.answer = copy.deepcopy(source.model), forward
        self.parts = randomise(nn.ModuleDict(parts))
        self.eval()

    def forward(self, images):
        return self.answer(self.backbone, self.parts, images)


def mlp(inputs, outputs=5):
    return nn.Sequential(nn.Linear(inputs, 24), nn.GELU(), nn.Dropout(0.5), nn.Linear(24, outputs))


def everything(backbone, parts, images):
    with torch.no_grad():
        result = backbone(pixel_values=images, output_hidden_states=True)
    tokens = result.last_hidden_state
    joined = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)
    grid = result.hidden_states[1][:, 1:].transpose(1, 2).reshape(images.shape[0], -1, 4, 4)
    return {
        "logits": parts["head"](joined),
        "mean": F.normalize(joined, dim=-1),
        "age": parts["age"](joined).squeeze(-1),
        "masks": F.interpolate(parts["dense"](grid), scale_factor=2, mode="bilinear"),
        "loss": None,
    }


@pytest.fixture(scope="module")
def many_heads(tiny):
    parts = {"head": mlp(2 * WIDTH), "age": nn.Linear(2 * WIDTH, 1), "dense": nn.Conv2d(WIDTH, 3, 3, padding=1)}
    return Wrapped(tiny("dinov2"), everything, **parts)


def own_answers(module, preprocessing, files=PHOTOS):
    with torch.no_grad():
        return module(normalise(torch.from_numpy(read_batch(files, preprocessing)), preprocessing))


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"precision": "fp32"}, 0.999999),
        pytest.param({"precision": "int8", "merge_tokens": 2, "min_cosine": 0.8}, 0.9, marks=needs_rtx),
    ],
)
@pytest.mark.slow(after=1)
def test_several_heads_of_every_kind(many_heads, options, least, photos, tmp_path):
    images = {"calibration": photos} if "merge_tokens" in options else {}
    target = {"target": "rtx"} if images else {"target": "cpu"}
    result = vit_deploy.export(
        many_heads,
        tmp_path / "vit",
        class_names=LABELS,
        preprocessing="backbone",
        max_batch=4,
        **options | images | target,
    )
    assert "Wrapped itself" in result.source_check.library and "pixels" in result.source_check.compared
    with vit_deploy.load(result.onnx, backend="cpu") as model:
        actual, expected = model.run(model.preprocess(PHOTOS)), own_answers(many_heads, model.manifest.preprocessing)
        assert model.classify(PHOTOS[0])[0][0].label in LABELS
    assert {name: value.shape[1:] for name, value in actual.items()} == {
        "logits": (5,),
        "mean": (2 * WIDTH,),
        "age": (1,),
        "masks": (3, 8, 8),
    }
    for name in ("logits", "mean", "masks"):
        assert least < cosines(actual[name], expected[name].numpy()).mean()
    assert vit_deploy.verify(result.onnx, model=many_heads, backend="cpu", per_block=bool(images))


class Pair(NamedTuple):
    colour: torch.Tensor
    shape: torch.Tensor


@pytest.mark.parametrize(
    ("family", "forward", "reads"),
    [
        ("dinov3", lambda b, p, x: p["head"](b(x).pooler_output), ((1,), True, False, ("logits",))),
        ("timm", lambda b, p, x: b.forward_features(x)[:, 1:].amax(1), ((1,), False, True, ("embedding",))),
        (
            "timm-eva02",
            lambda b, p, x: b.forward_intermediates(x, [0], stop_early=True, intermediates_only=True),
            ((0,), False, True, ("output_0",)),
        ),
        ("vit", lambda b, p, x: b(x).logits, ((1,), True, False, ("logits",))),
        (
            "clip",
            lambda b, p, x: Pair(*b.get_image_features(x).pooler_output.chunk(2, 1)),
            ((1,), True, False, Pair._fields),
        ),
        ("siglip", lambda b, p, x: p["head"](b.vision_model(x).pooler_output), ((1,), False, True, ("logits",))),
        ("open_clip", lambda b, p, x: b.encode_image(x, normalize=True), ((1,), True, False, ("embedding",))),
        ("torchvision", lambda b, p, x: b(x).softmax(1), ((1,), True, False, ("logits",))),
    ],
)
@pytest.mark.slow(after=3)
def test_any_way_to_reach_the_backbone(tiny, family, forward, reads):
    module = Wrapped(tiny(family), forward, head=mlp(WIDTH))
    given = {"size": 32, "mean": MEAN, "std": STD} if family == "torchvision" else "backbone"
    checkpoint = load_checkpoint(module, preprocessing=given)
    network = network_for(checkpoint)
    assert astuple(network.outputs.module)[:3] == reads[:3] and network.outputs.names[: len(reads[3])] == reads[3]
    actual = in_torch(network.with_stream_divided(4))(read_batch(PHOTOS, checkpoint.preprocessing))
    expected = own_answers(module, checkpoint.preprocessing)
    for name, value in zip(reads[3], [expected] if torch.is_tensor(expected) else expected, strict=True):
        np.testing.assert_allclose(actual[name], value, atol=1e-4)


@pytest.mark.slow
def test_a_library_model_with_a_new_head_left_in_training_mode(tiny, tmp_path):
    model = copy.deepcopy(tiny("timm").model)
    model.head = randomise(mlp(WIDTH, 20))
    result = vit_deploy.export(model.train(), tmp_path / "vit", target="cpu", precision="fp16", max_batch=2)
    assert model.training and any("evaluation mode" in note for note in result.notes)
    assert "blocks.1.attn.query" in layers(result.onnx, "MatMul") + layers(result.onnx, "Gemm")
    assert not any("own.module.head.0" in layer for layer in result.fp32_layers)
    with vit_deploy.load(result.onnx) as engine:
        expected = own_answers(model.eval(), engine.manifest.preprocessing)
        assert cosines(engine.run(engine.preprocess(PHOTOS))["logits"], expected.numpy()).min() > 0.9999


def branches(backbone, parts, images):
    embedding = backbone(images).pooler_output
    return embedding if embedding.sum() > -1e9 else -embedding


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (branches, r"cannot be traced at test_own_modules\.py:\d+, return embedding if"),
        (lambda b, p, x: F.dropout(b(x).pooler_output), "answers at random"),
        (lambda b, p, x: b(x).pooler_output.softmax(0), "not one row for each image"),
        (lambda b, p, x: b(x).logits, "cannot run on images .* has no attribute 'logits'"),
    ],
)
def test_what_cannot_be_exported_is_named(tiny, forward, message):
    with pytest.raises(BadInput, match=message):
        load_checkpoint(Wrapped(tiny("dinov2"), forward), preprocessing="backbone")


@pytest.mark.parametrize(
    "forward",
    [
        lambda b, p, x: b(x * 2 - 1).pooler_output,
        lambda b, p, x: b(x).pooler_output + b(x.flip(3)).pooler_output,
    ],
    ids=["normalises inside", "runs twice"],
)
def test_what_comes_before_the_blocks_is_kept(tiny, forward):
    module = Wrapped(tiny("dinov2"), forward)
    assert_network_matches(load_checkpoint(module, preprocessing="backbone"), module)


def test_preprocessing_is_never_guessed():
    with pytest.raises(BadInput, match="does not say how images are prepared"):
        load_checkpoint(nn.Sequential(nn.Conv2d(3, 3, 1)))


def test_a_backbone_with_an_adapter(tiny):
    peft = pytest.importorskip("peft")
    module = Wrapped(tiny("timm"), lambda b, p, x: b(x))
    config = peft.LoraConfig(r=2, target_modules=["qkv"], init_lora_weights=False)
    module.backbone = peft.get_peft_model(module.backbone, config)
    adapted, plain = (
        load_checkpoint(module.eval(), preprocessing="backbone").model,
        load_checkpoint(tiny("timm").model).model,
    )
    assert not adapted.blocks[0].attn.qkv.weight.equal(plain.blocks[0].attn.qkv.weight)


PROJECT = """
import pathlib, torch, transformers
pathlib.Path("ran").touch()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained({folder!r})
        self.head = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.ReLU(), torch.nn.Linear(8, 5))

    def forward(self, x):
        return self.head(self.encoder(x).pooler_output)
"""


def test_module_colon_name_is_the_only_way_that_code_runs(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "their_net.py").write_text(PROJECT.format(folder=tiny("dinov2").load_args["model"]))
    trained = Wrapped(tiny("dinov2"), lambda b, p, x: p["head"](b(x).pooler_output))
    trained.parts["head"] = randomise(nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 5)))
    state = trained.backbone.state_dict(prefix="net.encoder.") | trained.parts.state_dict(prefix="net.")
    torch.save({"state_dict": state, "epoch": 3}, "last.ckpt")
    own = "--model", "their_net:Net", "--weights", "last.ckpt"
    settings = '{"size": 32, "resize_to": 32, "keep_aspect": false, "interpolation": "box", "mean": 0.4, "std": 0.3}'
    done = cli("export", *own, "--preprocessing", settings, "--target", "cpu", "--max-batch", 2)
    assert done.exit_code == 0, done.stderr
    with vit_deploy.load("vit.onnx") as model:
        assert model.manifest.preprocessing.mean == (0.4,) * 3
        expected = own_answers(trained, model.manifest.preprocessing)
        np.testing.assert_allclose(model.run(model.preprocess(PHOTOS))["logits"], expected, atol=1e-4)

    monkeypatch.delitem(sys.modules, "their_net")
    (tmp_path / "ran").unlink()
    (tmp_path / "preset.toml").write_text('source = "their_net:Net"')
    assert cli("export", "--model", "preset.toml", "--target", "cpu").exit_code == 2
    unasked = json.loads(cli("verify", "--engine", "vit.onnx", "--json").stdout)
    assert "--model their_net:Net" in unasked["parity_not_measured"] and not (tmp_path / "ran").exists()
    assert json.loads(cli("verify", "--engine", "vit.onnx", "--model", "their_net:Net", "--json").stdout)["parity"]
    assert "gives no model: AttributeError" in cli("export", "--model", "their_net:Missing", "--target", "cpu").stderr
    torch.save({key: value for key, value in state.items() if "head.2" not in key}, "last.ckpt")
    assert "unfilled: head.2.weight" in cli("export", *own, "--target", "cpu").stderr


def test_preprocessing_that_is_not_implemented_is_refused(tiny, tmp_path):
    with pytest.raises(BadInput, match="unknown field `flip`"):
        export(tiny("vit"), tmp_path, preprocessing={"flip": True})
