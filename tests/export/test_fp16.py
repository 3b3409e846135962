"""Models that overflow FP16 are right in true FP16 arithmetic, and would not be without the layers kept in FP32."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx_ir.passes.common import ShapeInferencePass
from safetensors.torch import load_file, save_file
from transformers import ViTForImageClassification

import vit_deploy
from tests.export.helpers import HAS_RTX, answers, cosines, export, in_true_fp16, needs_rtx
from tests.reference.tiny import FAMILIES
from tests.torch_graph import TorchGraph
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.precisions import BFLOAT16, FLOAT16
from vit_deploy.errors import CheckFailed, MachineLacks
from vit_deploy.graph import lower, storage
from vit_deploy.graph.narrow import with_rounding
from vit_deploy.images import read_batch
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.sources.pixels import normalise


def huge_residual(weights):
    """As in real ViTs: an MLP writes one huge channel, and the norms after it scale the others back up."""
    weights["vit.encoder.layer.0.output.dense.bias"][3] = 2e5
    for name in ("encoder.layer.1.layernorm_before", "encoder.layer.1.layernorm_after", "layernorm"):
        gain = weights[f"vit.{name}.weight"]
        gain *= 2e5 / 32**0.5
        gain[3] = 0
        weights[f"vit.{name}.bias"] += gain / 31**0.5


def huge_scores(weights):
    for name in ("query", "key"):
        weights[f"vit.encoder.layer.0.attention.attention.{name}.weight"] *= 400


def huge_sums(weights):
    """V fits FP16 with room to spare, but even attention adds it up once for each token before it divides."""
    weights["vit.encoder.layer.0.attention.attention.value.bias"][0] = 8000
    weights["vit.encoder.layer.0.attention.output.dense.weight"][:, 0] = 0
    for part in ("weight", "bias"):
        weights[f"vit.encoder.layer.0.attention.attention.query.{part}"] *= 0.01


def changed(change, folder):
    source = FAMILIES["vit"](folder)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    source.model.load_state_dict(ViTForImageClassification.from_pretrained(folder).state_dict())
    return source


def with_simulated_rounding(path, pixels, float_type=FLOAT16):
    with storage.reopened(path) as (graph, scratch):
        return scratch.open(with_rounding(graph, float_type))(pixels)


def pixels_of(graph):
    with vit_deploy.load(graph, backend="cpu") as model:
        return model.preprocess(PHOTOS)


@pytest.mark.parametrize(
    ("change", "kept", "narrow"),
    [
        (huge_scores, {"blocks.0.attn.qkv", "blocks.0.attn.scores"}, "blocks.1.attn.scores"),
        (huge_sums, {"blocks.0.attn.scores"}, "blocks.1.attn.scores"),
    ],
)
@pytest.mark.slow(after=1)
def test_overflowing_layers_are_kept_in_fp32_and_named(change, kept, narrow, tmp_path, notes, monkeypatch):
    source = changed(change, tmp_path / "source")
    result = export(source, tmp_path, precision="fp16")
    assert kept <= set(result.fp32_layers) and narrow not in result.fp32_layers
    assert any(all(layer in note for layer in kept) for note in notes)
    _, expected = answers(result.onnx, source, PHOTOS)
    actual = in_true_fp16(result.onnx, pixels_of(result.onnx))
    assert cosines(actual["embedding"], expected["embedding"]).min() > 0.9999
    assert not HAS_RTX or result.layers.unfused_blocks == ((0,) if "blocks.0.attn.scores" in kept else ())
    assert cosines(expected["embedding"][:1], expected["embedding"][1:]).max() < 0.99

    monkeypatch.setattr(lower, "layers_over", lambda ranges, limit: frozenset())
    with pytest.raises(CheckFailed, match="NaN or infinity"):
        export(source, tmp_path, precision="fp16")


@pytest.mark.slow
def test_a_residual_of_200_000_needs_no_block_in_fp32(tmp_path, monkeypatch):
    source = changed(huge_residual, tmp_path / "source")
    result = export(source, tmp_path, precision="fp16", outputs="embedding,tokens", token_block=0)
    assert all("norm" in layer or layer == "restore" for layer in result.fp32_layers)
    assert read_manifest(result.onnx).stream_scale == 32
    _, expected = answers(result.onnx, source, PHOTOS, token_block=0)
    actual = in_true_fp16(result.onnx, pixels_of(result.onnx))
    assert cosines(actual["embedding"], expected["embedding"]).min() > 0.9999
    assert cosines(expected["embedding"][:1], expected["embedding"][1:]).max() < 0.99
    np.testing.assert_allclose(actual["tokens"], expected["tokens"], rtol=2e-3, atol=0.02)
    assert vit_deploy.verify(result.onnx, per_block=True).blocks[0].relative_error < 1e-3

    monkeypatch.setattr(ExportJob, "stream_scale", 1)  # as if only the user's images reached so far
    assert "blocks.0.residual" in export(source, tmp_path, precision="fp16").fp32_layers


def test_the_scores_really_pass_fp16s_range(tmp_path):
    source = changed(huge_scores, tmp_path)
    weights, vit = load_file(tmp_path / "model.safetensors"), source.model.vit
    with torch.no_grad():
        x = vit.embeddings(torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)))[0]
    x = torch.nn.functional.layer_norm(x, (32,))
    q, k = (x @ weights[f"vit.encoder.layer.0.attention.attention.{n}.weight"][:16].T for n in ("query", "key"))
    assert (q @ k.T / 4).abs().max() > 65504


def test_simulated_rounding_is_as_coarse_as_numpys_float16(tiny, fp16, tmp_path):
    pixels = pixels_of(fp16.onnx)
    _, expected = answers(fp16.onnx, tiny("vit"), PHOTOS)
    simulated = with_simulated_rounding(fp16.onnx, pixels)
    ours, numpys = (
        np.linalg.norm(o["embedding"] - expected["embedding"]) for o in (simulated, in_true_fp16(fp16.onnx, pixels))
    )
    assert 0.5 < ours / numpys < 2
    assert np.array_equal(simulated["logits"], simulated["logits"].astype(np.float16))


def attention_graph(tokens, head):
    """Q, K transposed and V, stacked, to their attention in FP16."""
    return ir.from_onnx_text(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        attention (float[3, {tokens}, {head}] x) => (float[1, {tokens}, {head}] y) {{
            half = Cast <to = 10> (x)
            q, k, v = Split <num_outputs = 3> (half)
            keys = Transpose <perm = [0, 2, 1]> (k)
            ["blocks.0.attn.scores/MatMul_0"] scores = MatMul (q, keys)
            ["blocks.0.attn.scores/Softmax_0"] weights = Softmax (scores)
            ["blocks.0.attn.scores/MatMul_1"] mixed = MatMul (weights, v)
            y = Cast <to = 1> (mixed)
        }}""")


def simulated_attention(stacked, folder):
    graph = ShapeInferencePass()(attention_graph(*stacked.shape[1:])).model
    return storage.Scratch(folder).open(with_rounding(graph, FLOAT16))(stacked)["y"][0]


def test_simulated_attention_accumulates_in_fp16(tmp_path):
    stacked = np.zeros((3, 160, 16), np.float32)  # even attention
    stacked[2, 0], stacked[2, 16:] = 4096, 1 / 16  # each later step adds 1, which FP16 loses beside 4,096
    assert (simulated_attention(stacked, tmp_path) == np.float16(4096 / 160)).all()
    assert np.float16(stacked[2].mean()) != np.float16(4096 / 160)


@pytest.mark.parametrize("product", ["MatMul (half, weight)", "Gemm <transB = 1> (half, weight)"])
@pytest.mark.parametrize("depth", [40, 768, 3072])
def test_simulated_linear_layers_lose_as_much_as_sums_in_fp16(product, depth, tmp_path):
    generator = np.random.default_rng(0)
    x, weight = (generator.normal(size=shape).astype(np.float16) for shape in ((64, depth), (depth, 64)))
    graph = ir.from_onnx_text(
        f"""<ir_version: 10, opset_import: ["" : 21]>
        linear (float[64, {depth}] x) => (float[64, 64] y) {{
            half = Cast <to = 10> (x)
            product = {product}
            y = Cast <to = 1> (product)
        }}""",
        [ir.tensor(weight.T.copy() if "Gemm" in product else weight, name="weight")],
    )
    run = storage.Scratch(tmp_path).open(with_rounding(ShapeInferencePass()(graph).model, FLOAT16))
    x, weight, on_a_gpu = x.astype(np.float32), weight.astype(np.float32), np.float16(0)
    for start in range(0, depth, 16):
        on_a_gpu = (on_a_gpu + x[:, start : start + 16] @ weight[start : start + 16]).astype(np.float16)
    assert 1 < np.linalg.norm(run(x)["y"] - x @ weight) / np.linalg.norm(on_a_gpu - x @ weight) < 1.5
    if depth > 512:  # a sum that passes FP16's range on its way to zero
        x[0, :256], x[0, 256:512], x[0, 512:] = 1000 * np.sign(weight[:256, 0]), -1000 * np.sign(weight[256:512, 0]), 0
        assert abs(x[0] @ weight[:, 0]) < 65504 and not np.isfinite(run(x)["y"][0, 0])


@needs_rtx
@pytest.mark.slow
def test_bf16_needs_no_fp32_layers_for_range_and_is_simulated_as_pytorch_rounds(tmp_path):
    source = changed(huge_residual, tmp_path / "source")
    result = export(source, tmp_path, precision="bf16", min_cosine=0.99)
    assert all("norm" in layer for layer in result.fp32_layers) and result.parity[0].simulated_fp16
    with pytest.raises(MachineLacks, match="BF16"):
        vit_deploy.load(result.onnx, backend="cpu")
    assert vit_deploy.verify(result.onnx)

    manifest = read_manifest(result.onnx)
    pixels = read_batch(PHOTOS, manifest.preprocessing)
    expected = source.expected(normalise(torch.from_numpy(pixels), manifest.preprocessing))["embedding"].numpy()
    simulated = with_simulated_rounding(result.onnx, pixels, BFLOAT16)["embedding"]
    real = TorchGraph(onnx.load(result.onnx), "cpu")(torch.from_numpy(pixels))["embedding"].numpy()
    assert 0.5 < np.linalg.norm(simulated - expected) / np.linalg.norm(real - expected) < 2


@pytest.mark.slow
def test_keep_fp32_takes_names_and_wildcards(tiny, tmp_path):
    result = export(tiny("vit"), tmp_path, precision="fp16", keep_fp32="blocks.*.attn.scores, blocks.1.mlp")
    asked = {"blocks.0.attn.scores", "blocks.1.attn.scores", "blocks.1.mlp.fc1", "blocks.1.mlp.act", "blocks.1.mlp.fc2"}
    assert {layer for layer in result.fp32_layers if "norm" not in layer} == asked
    types = {tensor.name: tensor.data_type for tensor in onnx.load(result.onnx).graph.initializer}
    assert types["blocks.1.mlp.fc1.weight"] == onnx.TensorProto.FLOAT
    assert types["blocks.0.mlp.fc1.weight.fp16"] == onnx.TensorProto.FLOAT16
