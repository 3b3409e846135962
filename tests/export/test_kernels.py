"""What the real compiler makes of our graphs. That a plan builds does not show that it is right or fast."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import vit_deploy
from tests.export.helpers import export, needs_rtx, nodes
from tests.reference.tiny import FAMILIES
from vit_deploy.artefact.manifest import Kernel, read_manifest
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine import builder
from vit_deploy.engine.faults import find_faults
from vit_deploy.engine.layers import summarize
from vit_deploy.engine.library import load_library
from vit_deploy.engine.scales import common_scale, split_channel_scales

pytestmark = needs_rtx

RELEASED = Path(__file__).parents[1] / "formats/1"
KINDS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")


def linears(depth):
    return [f"blocks.{block}.{kind}" for block in range(depth) for kind in KINDS]


def factors_of_8_bit_products(plan):
    """What each multiplies its sums by before it writes them. A plan describes its kernels in text."""
    text = plan.read_bytes().decode("latin1")
    narrow = set(re.findall(r'\bname="([^"]+)"[^\n]*? type=(?:int8|fp8|e4m3)', text))
    products = re.finditer(r'fully_connected=.*? input=\{"[^"]+" "(?P<weight>[^"]+)".*? alpha=(?P<factor>\w+)', text)
    factors = [int(found["factor"], 16) for found in products if found["weight"] in narrow]
    return np.array(factors, np.uint32).view(np.float32)


def assert_modelopts_pattern(graph, layer):
    """Q/DQ on Q, on K after its transpose, on V, after the softmax, and on the way into the projection."""
    everything = nodes(graph)
    writers = {output: node for node in everything for output in node.output}

    def before(node, index, steps):
        found = [writers[node.input[index]]]
        while len(found) < steps:
            found.append(writers[found[-1].input[0]])
        return [each.op_type for each in found]

    scoring, mixing = (node for node in everything if node.name.startswith(f"{layer}/MatMul"))
    pair = ["DequantizeLinear", "QuantizeLinear"]
    assert before(scoring, 0, 2) == before(mixing, 1, 2) == pair and before(scoring, 1, 3) == [*pair, "Transpose"]
    assert before(mixing, 0, 4) == [*pair, "Softmax", "MatMul"]
    projection = next(node for node in everything if node.name == layer.replace("scores", "proj/MatMul_0"))
    assert before(projection, 0, 5) == [*pair, "Reshape", "Transpose", "MatMul"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The MLP is wider than the residual stream, or fc2's two inputs could not be told apart."""
    return FAMILIES["vit"](tmp_path_factory.mktemp("deep"), num_hidden_layers=3, hidden_size=64, intermediate_size=128)


@pytest.mark.parametrize(
    ("precision", "merging"),
    [("fp16", None), ("int8", None), ("fp8", None), ("fp32", None), ("bf16", None), ("fp8", "17,0")],
)
@pytest.mark.slow(after=3)
def test_each_precision_gets_the_kernels_that_it_is_for(source, photos, precision, merging, tmp_path, cli):
    calibration = photos if "8" in precision else None
    options = {"calibration": calibration, "merge_tokens": merging, "min_cosine": 0.9, "size": 64}
    result = export(source, tmp_path, precision=precision, **options)
    layers, kernels = result.layers, result.plan_info.kernels
    in_float = {"blocks.2.attn.proj": "fp16"} if precision == "int8" else {}  # behind the class token's attention
    assert layers.linear_precisions == dict.fromkeys(linears(3), precision) | in_float
    assert not list(find_faults(read_manifest(result.plan), kernels, "rtx", result.plan_info.version))
    assert not any("did not fuse" in note or "another precision" in note for note in result.notes)
    assert ({0, 1} <= set(layers.unfused_blocks)) if precision == "fp32" else layers.fused_blocks == (0, 1, 2)
    for block in (0, 1):
        product, scores = (
            next(index for index, kernel in enumerate(kernels) if f"blocks.{block}.{node}" in kernel.nodes)
            for node in ("attn.qkv/MatMul_0", "attn.scores/MatMul_0")
        )
        assert scores - product - 1 <= (precision != "fp16" and precision != "bf16"), "copies before attention"
    if calibration:
        assert result.quantization.attention_blocks == (0, 1)
        assert list(layers.attention_precisions.values()) == [precision, precision, "fp16"]
        assert_modelopts_pattern(result.onnx, "blocks.0.attn.scores")
        assert any("likely to be no faster than FP16" in note for note in result.notes)
    work = builder.kernel_work(result.onnx, TARGETS["rtx"], PRECISIONS[precision], "8.9", 4)
    assert sum(work) == pytest.approx(4 * result.multiply_adds, rel=0.005)
    factors = factors_of_8_bit_products(result.plan)
    assert len(factors) == (12 - len(in_float) if calibration else 0) and (factors < 0.01).all()

    inspected = json.loads(cli("inspect", "--engine", result.plan, "--json").stdout)
    assert inspected["layers"]["linear_precisions"] == layers.linear_precisions
    assert re.search(rf"Layers run in {precision} +blocks\.\[0-2\]", cli("inspect", "--engine", result.plan).stdout)


@pytest.mark.slow
def test_a_merging_point_costs_at_most_12_kernels(source, tmp_path):
    plain, merged = (
        export(source, tmp_path, precision="fp16", size=64, merge_tokens=schedule, min_cosine=0.9).layers.count
        for schedule in (None, "17,16")
    )
    assert plain < merged <= plain + 2 * 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8", "size": 184}, "up to 512 tokens, not 530"),
        ({"precision": "fp8"}, "from 32 tokens up, not 17"),
        ({"precision": "int8", "target": "cpu"}, "only TensorRT"),
        ({"precision": "fp16", "calibration": None}, "FP16 has no 8-bit attention"),
        ({"precision": "bf16", "calibration": None, "compute_capability": "7.5"}, "no BF16, which needs 8.0"),
    ],
)
def test_what_cannot_fuse_or_run_is_refused_with_its_limit(source, photos, options, message, tmp_path):
    with pytest.raises(vit_deploy.BadInput, match=message):
        export(source, tmp_path, **{"attention": "quantized", "calibration": photos} | options)


def test_a_head_size_that_cannot_fuse_is_named(tiny, photos, tmp_path):
    with pytest.raises(vit_deploy.BadInput, match=r"head sizes 32, 48.*not 16"):
        export(tiny("vit"), tmp_path, precision="fp8", attention="quantized", calibration=photos, size=64)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_released_graph_is_mended_when_it_is_built(precision, tmp_path, monkeypatch, notes):
    graph = shutil.copytree(RELEASED, tmp_path / "old") / f"{precision}.onnx"
    monkeypatch.setattr(builder, "refuse_wrong_graph", lambda *_: None)  # TensorRT 10 still builds the one in INT8
    mended = vit_deploy.build(graph, target="rtx")
    assert mended.layers.linear_precisions == dict.fromkeys(linears(2), precision)
    factors = factors_of_8_bit_products(mended.plan)
    assert len(factors) == 8 and (factors < 0.01).all() and not notes

    monkeypatch.setattr(builder, "split_channel_scales", lambda library, network: [])
    as_written = vit_deploy.build(graph, target="rtx")
    assert (factors_of_8_bit_products(as_written.plan) == 1).sum() == 7
    assert as_written.layers.linear_precisions["blocks.0.attn.qkv"] == "fp16"
    assert "blocks.0.attn.qkv in fp16" in notes[0]


def test_mending_keeps_every_scale_exactly():
    library, graph = load_library(TARGETS["rtx"]), RELEASED / "int8.onnx"
    trt = library.trt
    maker = trt.Builder(library.logger)
    network, _parser = builder._parse(library, maker, graph)
    _held = split_channel_scales(library, network)
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    writers = {layer.get_output(0).name: layer for layer in layers}

    def source(layer, index):
        found = writers[layer.get_input(index).name]
        return source(found, 0) if found.type == trt.LayerType.SHUFFLE else found

    def values(layer):
        layer.__class__ = trt.IConstantLayer
        return np.array(layer.weights, np.float64)

    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(graph).graph.initializer}
    for name in linears(2):
        scaling = source(next(layer for layer in layers if layer.name == f"{name}/Add_0"), 0)
        product = source(scaling, 0)
        weight = source(product, 1)
        assert (product.name, source(weight, 0).name) == (f"{name}/MatMul_0", f"{name}.weight")
        assert (values(source(weight, 1)) * values(source(scaling, 1)) == stored[f"{name}.weight_scale.fp16"]).all()


@pytest.mark.parametrize("seed", range(20))
def test_ratios_to_the_common_scale_are_exact_in_fp16(seed):
    random = np.random.default_rng(seed)
    scales = (2.0 ** random.normal(random.uniform(-14, -4), 2, 64)).astype(np.float16).clip(2**-24, 1)
    scales[: random.integers(64)] = 2**-24  # dead channels
    common = common_scale(scales)
    ratios = (scales.astype(np.float64) / common).astype(np.float16)
    assert np.float16(common) == common and (ratios.astype(np.float64) * common == scales).all()


def test_a_shared_bias_does_not_give_a_block_the_precision_of_a_later_one():
    def attention(block, precision, *more):
        nodes = (f"blocks.{block}.attn.scores/Softmax_0", *more)
        return Kernel(name="_gemm_mha_v2", kind="attention", precision=precision, nodes=nodes)

    kernels = [attention(7, "int8"), attention(11, "fp16", "blocks.7.attn.scores/Reshape_1")]
    assert summarize(kernels).attention_precisions == {"blocks.7.attn.scores": "int8", "blocks.11.attn.scores": "fp16"}
