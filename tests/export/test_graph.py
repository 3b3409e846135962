"""The shape of an exported graph, and what happens when onnxsim misbehaves."""

import sys

import numpy as np
import onnx
import pytest
from torch.utils.flop_counter import FlopCounterMode

from tests.export.helpers import answers, cosines, export, layers, nodes
from tests.reference.conftest import network_for
from vit_deploy.accuracy.check import in_torch
from vit_deploy.artefact.spec import Architecture
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.graph import simplify
from vit_deploy.graph.storage import Scratch
from vit_deploy.graph.trace import trace
from vit_deploy.network.work import layer_work, stock_work
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)


def network_of(source, schedule=()):
    return network_for(load_checkpoint(**source.load_args)).merged(schedule)


def test_only_the_batch_is_dynamic_and_nothing_computes_shapes(fp16):
    model = onnx.load(fp16.onnx)
    onnx.checker.check_model(model, full_check=True)
    described = {
        value.name: (
            value.type.tensor_type.elem_type,
            [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim],
        )
        for value in (*model.graph.input, *model.graph.output)
    }
    assert described == {
        "pixels": (onnx.TensorProto.UINT8, ["batch", 32, 32, 3]),
        "logits": (onnx.TensorProto.FLOAT, ["batch", 5]),
        "embedding": (onnx.TensorProto.FLOAT, ["batch", 32]),
    }
    assert {(opset.domain, opset.version) for opset in model.opset_import} == {("", 21)}
    assert not {"Shape", "Expand", "Range", "If", "Pow", "Erf"} & {node.op_type for node in model.graph.node}


def test_each_norm_is_one_node_and_attention_is_matmul_softmax_matmul(fp16):
    norms = ["blocks.0.norm1", "blocks.0.norm2", "blocks.1.norm1", "blocks.1.norm2", "norm"]
    assert list(dict.fromkeys(layers(fp16.onnx, "LayerNormalization"))) == norms == list(fp16.fp32_layers)
    graph = nodes(fp16.onnx)
    softmaxes = [node for node in graph if node.op_type == "Softmax"]
    assert len(softmaxes) == 2
    for softmax in softmaxes:
        assert [node.op_type for node in graph if softmax.input[0] in node.output] == ["MatMul"]
        assert [node.op_type for node in graph if softmax.output[0] in node.input] == ["MatMul"]


@pytest.mark.slow
def test_the_same_inputs_give_the_same_graph(tiny, fp16, tmp_path):
    again = export(tiny("vit"), tmp_path, precision="fp16").onnx.read_bytes()
    assert again == fp16.onnx.read_bytes()
    assert b"site-packages" not in again and b"block.py" not in again


@pytest.mark.parametrize(
    ("family", "schedule"), [("vit", ()), ("vit", (6,)), ("siglip", (4, 3)), ("dinov2-swiglu", ()), ("clip", ())]
)
@pytest.mark.slow(after=2)
def test_counted_work_agrees_with_pytorchs_counter(tiny, family, schedule):
    network = network_of(tiny(family), schedule)
    with FlopCounterMode(display=False) as counter:
        in_torch(network)(PIXELS[:1])
    counted = sum(layer_work(network.arch, network.outputs, schedule).values())
    assert counted == pytest.approx(counter.get_total_flops() / 2, rel=0.01 if schedule else 1e-9)


def test_stock_work_of_b16_is_the_published_17_56_g():
    b16 = Architecture(
        image_size=(224, 224), patch_size=16, width=768, depth=12, heads=12, mlp_width=3072, classes=1000
    )
    assert round(stock_work(b16) / 1e9, 2) == 17.56


SWAP_AN_ADD = """
import onnx, sys
model = onnx.load(sys.argv[1])
[node for node in model.graph.node if "residual/Add" in node.name][0].op_type = "Sub"
onnx.save(model, sys.argv[2])
"""


@pytest.fixture(scope="module")
def traced(tiny):
    return trace(network_of(tiny("vit")))


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("import os; os.abort()", "crashed"),
        ("import time; time.sleep(60)", "did not finish"),
        ("pass", "no readable graph"),
        (SWAP_AN_ADD, "changed logits"),
    ],
    ids=["crash", "hang", "no file", "wrong answers"],
)
def test_a_failing_onnxsim_leaves_the_graph_as_it_was(traced, program, reason, tmp_path, monkeypatch, notes):
    monkeypatch.setattr(simplify, "COMMAND", [sys.executable, "-c", program])
    monkeypatch.setattr(simplify, "TIME_LIMIT_S", 1 if "sleep" in program else 60)
    assert simplify.simplify(traced, PIXELS, Scratch(tmp_path)) == (traced, False)
    assert reason in notes[0] and "keeping the unsimplified graph" in notes[0]


@pytest.mark.slow
def test_an_unsimplified_graph_still_exports_and_compiles(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(simplify, "COMMAND", [sys.executable, "-c", "raise SystemExit(1)"])
    result = export(tiny("vit"), tmp_path, precision="fp16")
    actual, expected = answers(result.onnx, tiny("vit"), PHOTOS)
    assert not result.simplified
    assert cosines(actual["embedding"], expected["embedding"]).min() > 0.9999


def test_a_register_is_not_taken_for_a_class_token(tiny, tmp_path):
    with pytest.raises(BadInput, match="no class token"):
        export(tiny("timm-registers"), tmp_path, pool="cls")


def test_a_tracer_that_names_no_layers_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("vit_deploy.graph.trace._SCOPES", "renamed in a later release")
    with pytest.raises(MachineLacks, match=r"which nodes belong to blocks\.0\.norm1"):
        trace(network_of(tiny("vit")))
