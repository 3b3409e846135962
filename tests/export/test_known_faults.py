"""The patterns that TensorRT gets wrong: new graphs have none, and old files that have one are refused."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import vit_deploy
from tests.artefacts import write_artefact
from tests.export.helpers import export, needs_rtx
from tests.export.test_any_model import saved, swin
from tests.export.test_graph import network_of
from tests.runtime.simulator import simulated_gpu
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.engine.faults import FAULTS, find_faults
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.network.traced import Traced
from vit_deploy.network.vit import Network
from vit_deploy.quantize.calibration import with_dependants
from vit_deploy.reference.loading import load_checkpoint

RELEASED = Path(__file__).parents[1] / "formats/1"
BEHIND_ATTENTION, GELU_IN_FP16, SHIFT = FAULTS


def faults_in_kernels(plan):
    """Without the manifest's own list of precisions, so that only the compiler's kernels speak."""
    manifest = read_manifest(plan)
    linears = {name: kind for name, kind in manifest.layer_precisions.items() if name.endswith("fc2")}
    return dict(find_faults(replace(manifest, layer_precisions=linears), manifest.plan.kernels, "rtx", "1.7"))


def test_layers_leave_int8_together(tiny):
    network = network_of(tiny("vit"))
    partners, quantizable = network.int8_partners(), {*network.linears(), "blocks.0.attn.scores"}
    assert with_dependants((), partners, quantizable) == {"blocks.1.attn.proj"}
    assert with_dependants({"blocks.0.attn.scores", "blocks.0.mlp.fc2", "blocks.1.mlp.fc1"}, partners, quantizable) == {
        *(f"blocks.0.{part}" for part in ("attn.scores", "attn.proj", "mlp.fc1", "mlp.fc2")),
        *("blocks.1.attn.proj", "blocks.1.mlp.fc1"),
    }


class SpeltOut(nn.Module):
    """No block that would be recognised, with attention and GELUs written as people write them."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 8, 8), nn.LayerNorm(16)
        for name in ("mix", "proj", "erf", "tanh", "normed", "relu", "last"):
            self.add_module(name, nn.Linear(16, 16))

    def forward(self, pixels):
        x = self.mix(self.stem(pixels).flatten(2).mT)[:, None]
        x = self.erf(self.proj(((x @ x.mT).softmax(-1) @ x).transpose(1, 2).flatten(2)))
        x = self.tanh(x * 0.5 * (1 + torch.erf(x / 2**0.5)))
        x = self.normed(0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3))))
        return self.last(self.relu(self.norm(nn.functional.gelu(x))).relu()).mean(1)


def test_a_traced_models_patterns_are_known_by_what_they_compute():
    checkpoint = load_checkpoint(SpeltOut().eval(), preprocessing={"size": 32, "mean": 0.5, "std": 0.5})
    capture = checkpoint.found.capture
    traced = Traced([capture.pixels], list(capture.outputs.values()), all_narrow=True)
    assert traced.int8_partners() == {"proj": None, "erf": "tanh", "tanh": "normed", "normed": None}


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"attention": "float"}, {"merge_tokens": "17,0"}, {"size": 184}, {"keep_float": "blocks.0.mlp.fc2"}],
    ids=lambda options: next(iter(options)),
)
def test_no_option_brings_a_pattern_into_the_kernels(tiny, photos, options, tmp_path):
    options = {"precision": "int8", "calibration": photos, "min_cosine": 0.9, "size": 64} | options
    result = export(tiny("vit"), tmp_path, **options)
    assert not faults_in_kernels(result.plan) and "int8" in result.layers.linear_precisions.values()


@needs_rtx
@pytest.mark.slow
def test_a_traced_model_has_no_pattern_and_its_kernels_would_show_one(photos, tmp_path, monkeypatch):
    saved(tmp_path / "swin", *swin())
    options = {"precision": "int8", "calibration": photos, "min_cosine": 0.9, "max_batch": 4, "target": "rtx"}
    result = vit_deploy.export(tmp_path / "swin", tmp_path / "vit", **options)
    assert not faults_in_kernels(result.plan)
    assert [name.rpartition(".")[2] for name in result.quantization.kept_float] == ["o_proj"] * 4

    monkeypatch.setattr(Network, "int8_partners", lambda network: {})
    with pytest.raises(CheckFailed, match=r"(?s)behind float attention.*keep_float='model.swin.*o_proj"):
        vit_deploy.export(tmp_path / "swin", tmp_path / "vit", **options)


@needs_rtx
@pytest.mark.slow
def test_the_kernels_show_a_gelu_that_is_read_in_fp16(tiny, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(Network, "int8_partners", lambda network: {})
    monkeypatch.setattr("vit_deploy.pipeline.export.steps.find_faults", lambda *_: ())
    result = export(tiny("vit"), tmp_path, precision="int8", calibration=photos, keep_float="blocks.0.mlp.fc2")
    assert faults_in_kernels(result.plan)[GELU_IN_FP16] == ["blocks.0.mlp.fc1"]


@needs_rtx
def test_the_kernels_of_a_released_graph_show_its_patterns(tmp_path, monkeypatch):
    graph = shutil.copytree(RELEASED, tmp_path / "old") / "int8.onnx"
    monkeypatch.setattr("vit_deploy.engine.builder.refuse_wrong_graph", lambda *_: None)
    found = faults_in_kernels(vit_deploy.build(graph, target="rtx").plan)
    assert found == {
        BEHIND_ATTENTION: ["blocks.0.attn.proj", "blocks.1.attn.proj"],
        SHIFT: ["blocks.0.mlp.fc2", "blocks.1.mlp.fc2"],
    }


def test_a_released_graph_and_its_plan_are_refused_where_they_are_known_to_be_wrong(tmp_path, cli):
    graph = shutil.copytree(RELEASED, tmp_path / "old") / "int8.onnx"
    refusal = r"(?s)behind float attention \(blocks.0.attn.proj\).*vit-deploy export --model .* --precision int8"
    with simulated_gpu(tensorrt="10.16.1"):
        built = vit_deploy.build(graph)
        vit_deploy.load(built.plan).close()
    built.manifest.write_text(built.manifest.read_text().replace("10.16.1", "11.4.0"))
    with simulated_gpu() as device:
        for attempt in (
            lambda: vit_deploy.build(graph),
            lambda: vit_deploy.load(graph, backend="tensorrt"),
            lambda: vit_deploy.load(built.plan, check=False),
        ):
            with pytest.raises(BadInput, match=refusal):
                attempt()
        inspected = cli("inspect", "--engine", built.plan)
    assert not device.builds and inspected.exit_code == 0 and "behind float attention" in inspected.stderr


def test_a_released_graph_whose_gelu_is_read_in_fp16_is_refused_on_tensorrt_10_too(tmp_path):
    graph = shutil.copytree(RELEASED, tmp_path / "old") / "int8.onnx"
    fields = json.loads((path := graph.with_name("int8.onnx.json")).read_text())
    fields["layer_precisions"]["blocks.1.mlp.fc2"] = "fp16"
    path.write_text(json.dumps(fields))
    with simulated_gpu(tensorrt="10.16.1"), pytest.raises(BadInput, match=r"read in FP16 \(blocks.1.mlp.fc1\)"):
        vit_deploy.build(graph)


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_plan_of_the_first_builder_is_refused_if_its_sums_overflow(precision, tmp_path, cli):
    with simulated_gpu():
        built = vit_deploy.build(write_artefact(tmp_path, precision=precision, target="tensorrt"))
        fields = json.loads(built.manifest.read_text())
        del fields["plan"]["builder_revision"], fields["plan"]["kernels"]
        built.manifest.write_text(json.dumps(fields))
        assert "earlier vit-deploy" in cli("inspect", "--engine", built.plan).stderr
        if precision == "fp16":
            vit_deploy.load(built.plan).close()
        else:
            with pytest.raises(BadInput, match=r"8-bit sums overflow FP16\. Build it again with: vit-deploy build"):
                vit_deploy.load(built.plan)
