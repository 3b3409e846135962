"""Convolutions in 8 bits, before and after recognised blocks and in models that are traced whole."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import vit_deploy
from tests.export import test_answers
from tests.export.helpers import cosines, layers, needs_rtx
from tests.export.test_own_modules import own_answers
from tests.reference.conftest import network_for
from tests.reference.tiny import MEAN, STD, randomise
from vit_deploy.accuracy.check import in_torch
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.graph import storage
from vit_deploy.graph.dequantize import dequantize
from vit_deploy.graph.float_twin import to_float
from vit_deploy.images import read_batch
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export import backends, gain
from vit_deploy.quantize.calibration import calibrate, quantized
from vit_deploy.quantize.formats import CPU_INT8
from vit_deploy.reference.loading import load_checkpoint
from vit_deploy.runtime.backends import ort
from vit_deploy.runtime.backends.openvino import require_openvino
from vit_deploy.runtime.timing import Timing

PREPROCESSING = {"size": [32, 32], "mean": MEAN, "std": STD}
PROVED = []  # by the export for the CPU
TIME_AGAINST_FLOAT = gain._time_against_float  # which the other tests do without


def conv_and_norm(inputs, outputs, kernel=3, **settings):
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(std=0.2), norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **settings), norm)


class Residual(nn.Module):
    def __init__(self, width, *, projects):
        super().__init__()
        self.shortcut = conv_and_norm(width, width, 1) if projects else nn.Identity()
        self.first, self.second = conv_and_norm(width, width), conv_and_norm(width, width)

    def forward(self, x):
        shortcut, y = self.shortcut(x), self.second(self.first(x).relu_())
        y += shortcut
        return y.relu_()


class Hybrid(nn.Module):
    """A ResNet, then a ViT's block unless it is to be traced whole, and a head for masks."""

    def __init__(self, blocks=1, answer=lambda scores: scores):
        super().__init__()
        torch.manual_seed(0)
        residuals = Residual(32, projects=True), Residual(32, projects=False)
        self.stem = nn.Sequential(conv_and_norm(3, 32), nn.ReLU(), nn.MaxPool2d(2), *residuals, nn.Conv2d(32, 32, 2, 2))
        settings = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, **settings) for _ in range(blocks)))
        self.head = nn.Sequential(
            conv_and_norm(32, 32), nn.ReLU(), conv_and_norm(32, 32), nn.SiLU(), nn.Conv2d(32, 20, 1)
        )
        self.answer = answer
        randomise(self)

    def forward(self, images):
        tokens = self.blocks(self.stem(images).flatten(2).transpose(1, 2))
        return {"scores": self.answer(self.head(tokens.transpose(1, 2).unflatten(2, (8, 8))))}


def export(module, folder, photos, **options):
    options = {"precision": "int8", "calibration": photos, "max_batch": 4, "kind": {"scores": "raw"}} | options
    return vit_deploy.export(module, folder / "vit", preprocessing=PREPROCESSING, **options)


def network_of(module):
    return network_for(load_checkpoint(module, preprocessing=PREPROCESSING, kind={"scores": "raw"}))


def assert_answers_as(module, run, preprocessing, least=0.995):
    expected = own_answers(module, preprocessing)["scores"].numpy()
    assert cosines(run(read_batch(PHOTOS, preprocessing))["scores"], expected).mean() > least


@pytest.fixture(scope="module")
def hybrid():
    return Hybrid()


@pytest.fixture(scope="module")
def for_cpu(hybrid, photos, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gain, "note_if_no_faster", PROVED.append)
        return export(hybrid, tmp_path_factory.mktemp("cpu"), photos, target="cpu")


def test_onnx_runtime_keeps_8_bits_from_one_convolution_to_the_next(for_cpu, hybrid, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    onnxruntime.InferenceSession(for_cpu.onnx, options, providers=["CPUExecutionProvider"])
    kinds = Counter(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["Relu"], kinds["BatchNormalization"]) == (8, 2, 0, 0)
    assert kinds["DequantizeLinear"] == 2  # once for the block, and once for the head's SiLU
    with vit_deploy.load(for_cpu.onnx, backend="cpu") as model:
        assert_answers_as(hybrid, model.run, for_cpu.preprocessing)


def test_openvino_runs_them_in_8_bits(for_cpu, hybrid):
    with vit_deploy.load(for_cpu.onnx, backend="openvino") as model:
        assert_answers_as(hybrid, model.run, for_cpu.preprocessing)
    kernels = require_openvino().Core().compile_model(for_cpu.onnx, "CPU").get_runtime_model().get_ops()
    found = [{key: kernel.rt_info[key].astype(str) for key in ("layerType", "runtimePrecision")} for kernel in kernels]
    assert found.count({"layerType": "Convolution", "runtimePrecision": "u8"}) == 8


def test_the_share_in_8_bits_is_of_all_the_multiply_adds(for_cpu, hybrid):
    with FlopCounterMode(display=False) as counter:
        hybrid.stem(torch.zeros(1, 3, 32, 32)), hybrid.head(torch.zeros(1, 32, 8, 8))
    linears, attention = 64 * (4 * 32 * 32 + 2 * 32 * 64), 2 * 64 * 64 * 32
    first, last = 32 * 32 * 32 * 27, 64 * 32 * 20
    total = counter.get_total_flops() // 2 + linears + attention
    assert for_cpu.multiply_adds == for_cpu.stock_multiply_adds == total
    assert for_cpu.quantization.quantized_share == pytest.approx(1 - (attention + first + last) / total)
    assert re.search(r"Quantized +\d\d\.\d% of the multiply-adds", repr(for_cpu))


@pytest.mark.parametrize("float_ms", [1.05, 2])
def test_an_export_that_is_no_faster_than_float_says_so(for_cpu, float_ms, tmp_path, monkeypatch, notes, brief_timing):
    def timed(model, batch):
        model.run(batch)
        return Timing(1 if model.manifest.quantization else float_ms)

    monkeypatch.setattr(backends, "timed_run", timed)
    monkeypatch.setattr(gain, "_time_against_float", TIME_AGAINST_FLOAT)
    gain.note_if_no_faster(
        replace(
            PROVED[0],
            saved=replace(PROVED[0].saved, path=for_cpu.onnx, job=replace(PROVED[0].saved.job, folder=tmp_path)),
        )
    )
    said = [note for note in notes if "gains little" in note]
    assert len(said) == (float_ms < 1.1)
    assert all(re.search(r"takes 1 ms, and FP32 takes 1.05 ms.* export .*--precision fp32", note) for note in said)


def test_the_float_twin_that_is_timed_computes_the_same(for_cpu, hybrid):
    with storage.reopened(for_cpu.onnx) as (graph, scratch):
        to_float(graph)
        assert not [node for node in graph.graph if re.search("Quantize|Dequantize|Integer", node.op_type)]
        assert_answers_as(hybrid, scratch.open(graph), for_cpu.preprocessing, 0.999)


@needs_rtx
@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.slow(after=1)
def test_tensorrt_fuses_them_and_leaves_the_first_in_float(hybrid, precision, photos, tmp_path):
    options = {"target": "rtx", "compute_capability": "8.9", "min_cosine": 0.98}
    result = export(hybrid, tmp_path, photos, precision=precision, **options)
    asked, convolutions = read_manifest(result.onnx).layer_precisions, layers(result.onnx, "Conv")
    real = [result.layers.linear_precisions[name] for name in convolutions]
    assert real == [asked[name] for name in convolutions] == ["fp16", *[precision] * 8, "fp16"]
    # Whatever lies between two convolutions is one kernel: the scales, the bias, a residual sum, ReLU and the rounding.
    between = [
        k.nodes for k in result.plan_info.kernels if k.kind == "other" and re.search(r"stem\.[34]", str(k.nodes))
    ]
    ends = [nodes for nodes in between if "/Relu" in str(nodes)]
    assert len(ends) == 4 >= len(between) - 1 and all("/Quantize" in str(nodes) for nodes in ends)

    with storage.reopened(result.onnx) as (graph, scratch):  # as a repair would
        dequantize(graph, [name for name in asked if "stem" in name or name.startswith("own")], {}, {})
        assert all(node.name.startswith("blocks") for node in graph.graph if node.op_type == "DequantizeLinear")
        assert_answers_as(hybrid, scratch.open(graph), result.preprocessing, 0.99)


def test_onnx_runtime_keeps_a_relu_ahead_of_an_fp8_quantizer():
    graph = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        g (float[2] x) => (float[2] y) <float step = {1}, float8e4m3fn zero = {0}> {
            rectified = Relu(x)
            codes = QuantizeLinear(rectified, step, zero)
            y = DequantizeLinear(codes, step, zero)
        }"""
    )
    assert ort.session(graph.SerializeToString()).run(None, {"x": np.float32([-1, 1])})[0].tolist() == [0, 1]


@torch.no_grad()
def test_uneven_channels_are_equalised_across_residual_sums_and_no_float_answer_changes(photos):
    module, factors = Hybrid(blocks=0), 4.0 ** -torch.linspace(0, 2, 32)
    even = own_answers(module, (preprocessing := network_of(module).preprocessing))["scores"].numpy()
    first, second = module.stem[3:5]
    for norm in (first.shortcut[1], first.second[1], second.second[1]):
        norm.weight *= factors
        norm.bias *= factors
    for reader in (second.first[0], module.stem[5]):
        reader.weight /= factors[:, None, None]
    calibration, pixels = (
        calibrate(network_of(module), sorted(photos.iterdir())[:16], CPU_INT8),
        read_batch(PHOTOS, preprocessing),
    )
    np.testing.assert_allclose(in_torch(calibration.network)(pixels)["scores"], even, atol=1e-3)
    assert cosines(in_torch(quantized(calibration, ()))(pixels)["scores"], even).mean() > 0.998


def test_an_argmax_is_calibrated_by_the_scores_that_it_is_taken_of(photos):
    network = network_of(Hybrid(blocks=0, answer=lambda scores: scores.argmax(1)))
    expected = in_torch(network)(pixels := read_batch(PHOTOS, network.preprocessing))["scores"]
    calibration = calibrate(network, sorted(photos.iterdir())[:16], CPU_INT8)
    assert len(calibration.convolutions) == 8
    assert (in_torch(quantized(calibration, ()))(pixels)["scores"] == expected).mean() > 0.9


class AfterAConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = randomise(nn.ModuleList(nn.Conv2d(3, 32, 1) for _ in range(5)))
        self.register_buffer("by_column", torch.linspace(1, 2, 32))
        self.register_buffer("by_channel", self.by_column[:, None, None].clone())

    def forward(self, images):
        a, b, c, d, e = (convolution(images) for convolution in self.convolutions)
        view = e[:, :1]
        e.relu_()  # which the view sees too
        parts = (self.by_channel - a) / 3, b * self.by_column, self.by_channel / F.softplus(c), d * self.by_channel + d
        return {"scores": torch.cat([*parts, view], dim=1)}


def test_only_a_factor_and_an_offset_for_each_channel_are_folded():
    network = network_of(module := AfterAConvolution().eval())
    expected = own_answers(module, network.preprocessing)["scores"].numpy()
    np.testing.assert_allclose(
        in_torch(network)(read_batch(PHOTOS, network.preprocessing))["scores"], expected, 1e-4, 1e-5
    )


@pytest.mark.parametrize("family", ["RT-DETR", "DETR", "SegFormer", "Depth Anything"])
@pytest.mark.parametrize("target", ["cpu", pytest.param("rtx", marks=needs_rtx)])
@pytest.mark.slow
def test_detectors_and_heads_export_in_8_bits(family, target, photos, tmp_path):
    test_answers.saved(tmp_path / "source", *test_answers.FAMILIES[family][0]())
    options = {"precision": "int8", "calibration": photos, "min_cosine": 0.8, "max_batch": 2}
    result = vit_deploy.export(tmp_path / "source", tmp_path / "vit", target=target, **options)
    assert result.quantization.quantized_share > 0 and vit_deploy.verify(result.onnx, backend="cpu", images=photos)
