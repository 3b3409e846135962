"""The rewrites that take the place of a kernel which is wrong or missing, against PyTorch and the real compiler."""

from itertools import product

import numpy as np
import onnx_ir as ir
import pytest
import torch

import vit_deploy
from tests.export.helpers import export, needs_rtx
from tests.export.test_zero_shot import LABELS, with_tokenizer
from vit_deploy.errors import BadInput
from vit_deploy.graph.gathers import gather_samples
from vit_deploy.graph.products import spell_out_fp32_products
from vit_deploy.graph.storage import Scratch
from vit_deploy.pipeline.export import steps

FLOAT = ir.DataType.FLOAT


def constant(name, values):
    return ir.val(name, ir.tensor(values).dtype, values.shape, const_value=ir.tensor(values))


def model_of(given, nodes):
    constants = {value for node in nodes for value in node.inputs if value.const_value is not None}
    graph = ir.Graph([given], nodes[-1].outputs, nodes=nodes, initializers=constants, opset_imports={"": 21}, name="g")
    return ir.Model(graph, ir_version=10)


def sampling(mode, padding, aligned):
    """Each image is sampled where its first two channels say."""
    image, result = ir.val("image", FLOAT, ["batch", 3, 5, 7]), ir.val("result", FLOAT, ["batch", 3, 5, 7])
    channels = ir.node("Gather", [image, constant("xy", np.array([0, 1]))], {"axis": 1}, name="grid/Gather_0")
    grid = ir.node("Transpose", channels.outputs, {"perm": [0, 2, 3, 1]}, name="grid/Transpose_0")
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    sample = ir.node("GridSample", [image, *grid.outputs], options, outputs=[result], name="warp/GridSample_0")
    model = model_of(image, [channels, grid, sample])
    gather_samples(model, ["warp"])
    return model


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"),
    list(product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1])),
)
def test_gathers_sample_as_pytorch_does(mode, padding, aligned, tmp_path):
    image = 1.5 * torch.randn(8, 3, 5, 7, generator=torch.Generator().manual_seed(0))  # many places are far outside
    named = mode if mode == "nearest" else f"bi{mode}"
    expected = torch.nn.functional.grid_sample(image, image[:, :2].permute(0, 2, 3, 1), named, padding, bool(aligned))
    model = sampling(mode, padding, aligned)
    assert "GridSample" not in {node.op_type for node in model.graph}
    np.testing.assert_allclose(Scratch(tmp_path).open(model)(image.numpy())["result"], expected, atol=1e-4)


@needs_rtx
def test_the_real_compiler_takes_the_gathers(tmp_path):
    ir.save(sampling("linear", "reflection", 0), tmp_path / "warp.onnx")
    kernels = vit_deploy.build(tmp_path / "warp.onnx", target="rtx").info.kernels
    assert any("Gath" in kernel.name for kernel in kernels) and not any("Grid" in kernel.name for kernel in kernels)


def head(classes):
    random = np.random.default_rng(0)
    weight, bias = (random.normal(size=shape).astype(np.float32) for shape in ((classes, 768), (classes,)))
    features, logits = ir.val("features", FLOAT, ["batch", 768]), ir.val("logits", FLOAT, ["batch", classes])
    inputs = [features, constant("weight", weight), constant("bias", bias)]
    return model_of(features, [ir.node("Gemm", inputs, {"transB": 1, "beta": 0.5}, outputs=[logits], name="head/")])


@needs_rtx
def test_a_t4_gets_a_small_fp32_product_without_a_matrix_kernel(tmp_path):
    model, scratch = head(100), Scratch(tmp_path)
    features = np.random.default_rng(1).normal(size=(3, 768)).astype(np.float32)
    expected = scratch.open(model)(features)["logits"]
    ir.save(model, tmp_path / "head.onnx")
    with pytest.raises(BadInput, match=r"(?s)FP32 GEMM.*export the model again with `compute_capability='7.5'`"):
        vit_deploy.build(tmp_path / "head.onnx", compute_capability="7.5")

    assert not spell_out_fp32_products(model)
    np.testing.assert_allclose(scratch.open(model)(features)["logits"], expected, atol=1e-3)
    ir.save(model, tmp_path / "head.onnx")
    kernels = vit_deploy.build(tmp_path / "head.onnx", compute_capability="7.5").info.kernels
    assert {(kernel.kind, kernel.precision) for kernel in kernels} == {("other", "fp32")}
    assert spell_out_fp32_products(head(11_000)) == ["head"]


@needs_rtx
def test_a_large_fp32_product_for_a_t4_is_refused_before_tracing(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "SMALL_PRODUCT", 1000)
    monkeypatch.delattr(steps, "trace")
    with pytest.raises(BadInput, match=r"(?s)blocks.0.mlp.fc1, blocks.0.mlp.fc2 must run in FP32.*target='tensorrt'"):
        export(tiny("vit"), tmp_path, keep_fp32="blocks.0.mlp", compute_capability="7.5")


@needs_rtx
@pytest.mark.slow
def test_zero_shot_merging_and_keep_fp32_compile_for_a_t4(tmp_path):
    source = with_tokenizer("clip", tmp_path / "clip")
    options = {"zero_shot": LABELS, "merge_tokens": 2, "keep_fp32": "blocks.0.attn", "min_cosine": 0.9}
    result = export(source, tmp_path, compute_capability="7.5", **options)
    assert "head" in result.fp32_layers and result.plan_info.compute_capabilities == ("7.5",)
