"""Exports on real CUDA, with PyTorch as the engine, and the CPU's simulation of FP16 against the real thing."""

import numpy as np
import onnx
import pytest
import torch

import vit_deploy
from tests.export import test_answers
from tests.export import test_fp16 as stress
from tests.export.helpers import answers, cosines, export
from tests.reference.tiny import FAMILIES
from tests.runtime.rigs import standin
from tests.torch_graph import TorchGraph
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.metrics import relative_errors
from vit_deploy.images import read_batch
from vit_deploy.measure.original import Original
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export import steps
from vit_deploy.reference.loading import load_checkpoint

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def gpu():
    standin().require_gpu()


@pytest.mark.parametrize("change", [dict, stress.huge_residual, stress.huge_scores, stress.huge_sums])
def test_real_fp16_is_no_worse_than_the_simulation_says(change, other_photos, tmp_path, record_property):
    source, images = stress.changed(change, tmp_path / "source"), sorted(other_photos.iterdir())
    graph = export(source, tmp_path, precision="fp16", target="cpu").onnx
    with vit_deploy.load(graph, backend="cpu") as model:
        pixels = model.preprocess(images)
    expected = answers(graph, source, images)[1]["embedding"]
    simulated = stress.with_simulated_rounding(graph, pixels)["embedding"]
    real = TorchGraph(onnx.load(graph), "cuda")(torch.from_numpy(pixels).cuda())["embedding"].cpu().numpy()
    predicted, measured = (relative_errors(values, expected).mean() for values in (simulated, real))
    record_property("errors", (predicted, measured))
    assert 0.5 * predicted < measured < 1.25 * predicted


@pytest.mark.parametrize("change", [dict, stress.huge_residual, stress.huge_sums])
def test_real_bf16_is_no_worse_than_the_simulation_says(change, other_photos, tmp_path, record_property):
    source = stress.changed(change, tmp_path / "source")
    with standin().standin_tensorrt():
        result = export(source, tmp_path, precision="bf16", target="tensorrt", images=other_photos, min_cosine=0.99)
    predicted, measured = (parity.outputs["embedding"].relative_error for parity in result.parity)
    record_property("errors", (predicted, measured))
    assert [parity.backend for parity in result.parity] == ["cpu", "tensorrt"]
    assert 0.5 * predicted < measured < 1.25 * predicted


def test_merging_on_the_gpu_passes_the_self_check_that_the_cpu_recorded(tiny, other_photos, tmp_path, record_property):
    options = {"size": 64, "merge_tokens": "17,8", "min_cosine": 0.9, "images": other_photos}
    with standin().standin_tensorrt():
        result = export(tiny("siglip"), tmp_path, precision="fp16", target="tensorrt", **options)
    errors = [parity.outputs["embedding"].relative_error for parity in result.parity]
    record_property("errors", errors)
    assert result.plan_info.ran_on and errors[-1] == pytest.approx(errors[0], rel=0.1)


def test_tensor_cores_accumulate_as_the_simulation_does(tmp_path, monkeypatch, record_property):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    stacked = np.random.default_rng(0).normal(size=(3, 1024, 64)).astype(np.float16).astype(np.float32)
    stacked[0] /= 8
    stacked[2] += 1
    q, k, v = torch.from_numpy(stacked).cuda().half()
    scores = (q @ k.T).float()
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    real = ((weights.half() @ v).float() / weights.sum(1, keepdim=True)).half().cpu().numpy()
    exact = ((q.double() @ k.double().T).softmax(1) @ v.double()).cpu().numpy()
    simulated = stress.simulated_attention(stacked, tmp_path)
    predicted, measured, rounding = (relative_errors(x, exact).mean() for x in (simulated, real, np.float16(exact)))
    record_property("errors", (predicted, measured, rounding, (simulated == real).mean()))
    assert 1.5 * rounding < measured < 1.1 * predicted


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_calibrating_on_the_gpu_is_as_good_as_on_the_cpu(
    photos, other_photos, precision, tmp_path, monkeypatch, record_property
):
    source, options = FAMILIES["vit"](tmp_path / "source", hidden_size=64), {"size": 64, "min_cosine": 0.99}

    def error_of_an_export():
        with standin().standin_tensorrt() as device:
            if precision == "fp8" and float(device.gpus[0][1]) < 8.9:
                pytest.skip("this GPU has no FP8")
            result = export(source, tmp_path, precision=precision, calibration=photos, target="tensorrt", **options)
        assert result.plan_info.ran_on and result.parity[-1].backend == "tensorrt"
        assert result.quantization.attention_blocks == (0,)
        actual, expected = answers(result.onnx, source, sorted(other_photos.iterdir()))
        return 1 - cosines(actual["embedding"], expected["embedding"]).mean()

    on_the_gpu = error_of_an_export()
    monkeypatch.setattr(steps, "torch_device", lambda: torch.device("cpu"))
    on_the_cpu = error_of_an_export()
    record_property("errors", (on_the_gpu, on_the_cpu))
    assert on_the_gpu == pytest.approx(on_the_cpu, rel=0.3)


def test_the_budget_search_on_the_gpu_finds_the_harmful_layer(photos, tmp_path):
    from tests.export.test_quantize import fragile_layer, with_weights

    source = with_weights(tmp_path / "source", fragile_layer)
    result = export(source, tmp_path, precision="int8", target="cpu", calibration=photos)
    assert result.quantization.kept_float == ("blocks.1.mlp.fc2",)


def test_bench_and_verify_run_pytorch_on_the_gpu(tiny, tmp_path):
    with standin().standin_tensorrt():
        plan = export(tiny("vit"), tmp_path, precision="fp16", target="tensorrt").plan
        assert vit_deploy.verify(plan)
        result = vit_deploy.bench(plan, batch=2)
    assert "FP16 on the GPU" in result.pytorch and result.batches[0].gpu_compute_ms.p50 > 0


@pytest.mark.parametrize("family", ["YOLOS", "DETR", "RT-DETR", "SegFormer", "Mask2Former", "Depth Anything"])
def test_boxes_masks_and_depth_are_judged_and_timed_on_the_gpu(family, tmp_path, notes):
    result = test_answers.export(family, tmp_path)[2]
    assert not [note for note in notes if "on the CPU" in note and "judges" in note]
    checkpoint, outputs = load_checkpoint(tmp_path / "source"), read_manifest(result.onnx).outputs
    pixels = read_batch(PHOTOS[0], checkpoint.preprocessing)
    in_fp32, in_fp16 = (Original(checkpoint, outputs, gpu).on(pixels)() for gpu in (None, 0))
    for expected, actual in zip(in_fp32, in_fp16, strict=True):
        assert cosines(actual.float().numpy(), expected.numpy()).min() > 0.99
