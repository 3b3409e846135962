"""Faults are planted in the simulated compiler, and an export has to end in a right plan with the least change."""

import io
import shlex
import shutil
import zipfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import vit_deploy
from tests.export.helpers import HAS_RTX, answers, cosines, export, layers, nodes
from tests.reference.tiny import FAMILIES
from tests.runtime.simulator import simulated_gpu
from tests.runtime.simulator.engine import ICudaEngine
from tests.runtime.simulator.faults import FP16, spoiling, together
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.engine.faults import find_faults
from vit_deploy.errors import CheckFailed
from vit_deploy.pipeline.arguments import ExportArguments
from vit_deploy.pipeline.export import backends, gain, proving, repair, steps
from vit_deploy.pipeline.export.prepare import prepare
from vit_deploy.quantize.search import fewest_changes
from vit_deploy.runtime.timing import Timing

pytestmark = pytest.mark.usefixtures("brief_timing")

TIME_AGAINST_FLOAT = gain._time_against_float  # which the other tests do without
NAN = float("nan")
# The fault, and the least change that avoids it.
IN_INT8 = {
    "8-bit attention": (
        spoiling("blocks.1.attn.scores/DequantizeLinear_3"),
        {"fp16": ("blocks.1.attn.scores", "blocks.1.attn.proj")},
    ),
    "8-bit product": (
        spoiling("blocks.1.mlp.fc2/DequantizeLinear_0", factor=NAN),
        {"fp16": ("blocks.1.mlp.fc1", "blocks.1.mlp.fc2")},
    ),
    "FP16 attention": (spoiling("blocks.2.attn.scores/Softmax_0", dtype=FP16), {"fp32": ("blocks.2.attn.scores",)}),
    "FP16 layer": (spoiling("blocks.0.mlp.act/*", dtype=FP16), {"fp32": ("blocks.0.mlp.act",)}),
    "two kinds": (
        spoiling("blocks.0.attn.scores/DequantizeLinear_3", "blocks.2.mlp.fc1/DequantizeLinear_0"),
        {"fp16": ("blocks.0.attn.scores", "blocks.0.attn.proj", "blocks.2.mlp.fc1")},
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return FAMILIES["vit"](tmp_path_factory.mktemp("source"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def _proved_graph(source, photos, tmp_path_factory):
    """An INT8 export as far as its proof on the CPU. Tracing it once is what keeps these tests cheap."""
    out = tmp_path_factory.mktemp("repaired") / "vit"
    options = {"precision": "int8", "calibration": photos, "target": "tensorrt", "max_batch": 4}
    with ExitStack() as stack:
        with simulated_gpu():
            job = stack.enter_context(prepare(ExportArguments(**source.load_args, out=out, **options)))
            network, quantization = steps.quantize(steps.rewrite(job), job)
        saved = steps.save(steps.lower(steps.simplify(steps.trace(network, job), job), job), quantization, job)
        yield saved, proving.prove(saved)


@pytest.fixture
def finish(_proved_graph, tmp_path):
    """Runs the rest of that export, on whichever device is simulated."""
    saved, proof = _proved_graph
    job = replace(saved.job, folder=Path(mkdtemp(dir=saved.job.folder)), destination=tmp_path / "vit.onnx")
    saved = replace(saved, job=job, path=Path(shutil.copy(saved.path, job.folder)))
    return lambda: repair.prove_or_repair(steps.build(saved), saved, proof).publish()


def assert_repaired(result, changes, device):
    assert result.repair.changes == changes
    assert result.repair.builds == len(device.builds) - 1
    assert result.plan_info.ran_on == result.repair.gpu == "Simulated GPU"
    assert result.repair.latency_ms > 0 and result.repair.wrong_latency_ms > 0
    for manifest in map(read_manifest, (result.onnx, result.plan)):
        assert manifest.repair == result.repair
        for form in changes.keys() - {"gathers"}:
            assert {manifest.layer_precisions[layer] for layer in changes[form]} == {form}


def test_a_plan_that_is_no_faster_than_fp16_says_so(_proved_graph, monkeypatch):
    saved, proof = _proved_graph
    monkeypatch.setattr(
        backends, "timed_run", lambda model, _: Timing(1.9 if model.manifest.quantization.quantized_share else 2)
    )
    with simulated_gpu() as device:
        verdict = TIME_AGAINST_FLOAT(repair.prove_or_repair(steps.build(saved), saved, proof))
    assert "takes 1.9 ms, and FP16 takes 2 ms" in verdict and len(device.builds) == 2


@pytest.mark.parametrize("kind", IN_INT8)
@pytest.mark.slow(after=1)
def test_each_kind_of_fault_is_repaired_with_the_least_change(finish, source, other_photos, kind):
    with simulated_gpu() as device:
        device.miscompile, changes = IN_INT8[kind]
        result = finish()
        assert_repaired(result, changes, device)
        vit_deploy.load(result.plan).close()
    assert result.repair.builds <= (13 if kind == "two kinds" else 11)
    moved = {layer for form in changes.values() for layer in form}
    assert not moved & set(layers(result.onnx, "QuantizeLinear"))
    assert set(result.quantization.kept_float) == {"blocks.2.attn.proj"} | {
        layer for layer in moved if layer not in ("blocks.2.attn.scores", "blocks.0.mlp.act")
    }
    assert "held out" in result.parity[-1].image_set and result.parity[-1].backend == "tensorrt"
    actual, expected = answers(result.onnx, source, sorted(other_photos.iterdir()))
    assert cosines(actual["logits"], expected["logits"]).mean() > 0.999
    if HAS_RTX:
        assert_compiles_as_asked(result.onnx)


def assert_compiles_as_asked(graph):
    built = vit_deploy.build(graph, target="rtx")
    manifest = read_manifest(built.plan)
    real = built.layers.linear_precisions | built.layers.attention_precisions
    assert len(real) >= 14 and real == {layer: manifest.layer_precisions[layer] for layer in real}
    assert not list(find_faults(manifest, built.info.kernels, "rtx", built.info.version))


@pytest.mark.slow
def test_a_layer_that_leaves_int8_drops_its_neuron_copies_and_its_correction(photos, other_photos, tmp_path):
    source = FAMILIES["vit"](tmp_path / "source", intermediate_size=256, num_hidden_layers=4)
    with torch.no_grad():
        source.model.vit.layers[0].mlp.fc1.bias[7] = 60
    source.model.save_pretrained(tmp_path / "source")
    with simulated_gpu() as device:
        device.miscompile = spoiling("blocks.0.mlp.fc2/DequantizeLinear_0")
        result = export(source, tmp_path, precision="int8", calibration=photos, target="tensorrt")
    assert result.quantization.neuron_copies["blocks.0.mlp.fc2"] == 32 and "fp16" in result.repair.changes
    actual, expected = answers(result.onnx, source, sorted(other_photos.iterdir()))
    assert cosines(actual["embedding"], expected["embedding"]).mean() > 0.9995


@pytest.mark.slow
@pytest.mark.parametrize("kind", IN_INT8)
def test_one_export_command_ends_in_a_plan_that_passes_verify(source, photos, other_photos, kind, tmp_path):
    with simulated_gpu() as device:
        device.miscompile, changes = IN_INT8[kind]
        result = export(source, tmp_path, precision="int8", calibration=photos, target="tensorrt")
        assert_repaired(result, changes, device)
        assert vit_deploy.verify(result.plan, images=other_photos)


class Warping(torch.nn.Module):
    """Samples a feature map where another says to, as deformable attention does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features, self.places = torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Conv2d(3, 2, 8, 8)
        self.head = torch.nn.Linear(8 * 16, 20)

    def forward(self, pixels):
        grid = self.places(pixels).tanh().permute(0, 2, 3, 1)
        return self.head(torch.nn.functional.grid_sample(self.features(pixels), grid, align_corners=False).flatten(1))


def test_a_wrong_grid_sample_gives_way_to_gathers_proved_on_photographs_that_the_search_did_not_see(tmp_path, cli):
    module, preprocessing = Warping().eval(), {"size": 32, "mean": 0.5, "std": 0.5}
    with simulated_gpu() as device:
        device.miscompile = spoiling("*/GridSample_*")
        result = vit_deploy.export(module, tmp_path / "vit", preprocessing=preprocessing, max_batch=4)
        assert list(result.repair.changes) == ["gathers"] and result.repair.builds == 1
        assert vit_deploy.verify(result.plan, model=module)
        assert "with gathers in place of GridSample" in " ".join(cli("inspect", "--engine", result.plan).stdout.split())
    assert not nodes(result.onnx, "GridSample") and any("It takes" in note for note in result.notes)
    whole, unseen = (parity for parity in result.parity if parity.backend == "tensorrt")
    assert (whole.images, unseen.images) == (6, 3) and "held out of the repair" in unseen.image_set


@pytest.mark.slow
def test_a_fault_that_only_the_judging_images_show_is_searched_for_on_half_of_them(finish, _proved_graph, monkeypatch):
    saved, _ = _proved_graph
    judge = saved.job.check(saved.job.split.judge)
    right = judge.expected(range(len(judge)), judge.pixels(range(len(judge))))["embedding"]

    def distort(outputs, nodes):
        distances = np.linalg.norm(outputs["embedding"][:, None] - right, axis=2) / np.linalg.norm(right, axis=1)
        is_hit = (distances.min(1) < 0.03) & ("blocks.0.attn.scores/QuantizeLinear_0" in nodes)
        return outputs | {"logits": np.where(is_hit[:, None], -outputs["logits"], outputs["logits"])}

    compute = ICudaEngine._compute
    monkeypatch.setattr(ICudaEngine, "_compute", lambda engine, batch: distort(compute(engine, batch), engine._nodes))
    with simulated_gpu():
        result = finish()
    assert result.repair.changes == {"fp16": ("blocks.0.attn.scores", "blocks.0.attn.proj")}
    assert [parity.images for parity in result.parity[-2:]] == [16, 8]


def test_where_nothing_passes_the_smallest_failing_graph_is_left(finish, tmp_path):
    with simulated_gpu() as device, pytest.raises(CheckFailed, match=r"no safer form.*bug-report\.zip.*your weights"):
        device.miscompile = spoiling("blocks.1.mlp.act/Gelu_0")
        finish()
    assert [path.name for path in tmp_path.iterdir()] == ["vit.bug-report.zip"]
    with zipfile.ZipFile(tmp_path / "vit.bug-report.zip") as archive:
        graph, text = archive.read("graph.onnx"), archive.read("README.txt").decode()
        given, expected, actual = (
            np.load(io.BytesIO(archive.read(name))) for name in ("input.npy", "expected.npz", "actual.npz")
        )
    inside = {node.name.partition("/")[0] for node in onnx.load_from_string(graph).graph.node}
    assert inside == {f"blocks.1.{part}" for part in ("norm2", "mlp.fc1", "mlp.act", "mlp.fc2", "residual")}
    (again,) = onnxruntime.InferenceSession(graph).run(None, {"piece_input": given})
    assert cosines(again, expected["piece_output"]).min() > 0.999 > cosines(again, actual["piece_output"]).max()
    assert "TensorRT 11.4.0.106" in text and "Simulated GPU" in text and "CUDA 13.0" in text and "weights" in text


@pytest.mark.slow
def test_a_repair_that_takes_over_half_of_the_work_out_of_the_precision_fails(finish, tmp_path):
    with simulated_gpu() as device, pytest.raises(CheckFailed, match="over half of the work out of INT8"):
        device.miscompile = spoiling("*.mlp.fc2/DequantizeLinear_0", "*.qkv/DequantizeLinear_0")
        finish()
    assert not (tmp_path / "vit.plan").exists()


@pytest.mark.slow
def test_fp16_attention_is_summed_in_fp32_where_it_is_wrong(source, photos, tmp_path, cli):
    with simulated_gpu() as device:
        device.miscompile = together(*(spoiling(f"blocks.{n}.attn.scores/Softmax_0", dtype=FP16) for n in (0, 2)))
        result = cli("export", "--model", source.load_args["model"], "--images", photos, "--out", tmp_path / "vit")
        assert "Repaired blocks.0.attn.scores, blocks.2.attn.scores in FP32" in " ".join(result.stdout.split())
        assert vit_deploy.verify(tmp_path / "vit.plan", images=photos)


@pytest.mark.slow
def test_tune_repairs_its_winner_and_times_it_again(source, photos, tmp_path):
    with simulated_gpu(gpus=[("Simulated GPU", "8.6")]) as device:
        device.miscompile = spoiling("blocks.1.mlp.act/*", dtype=FP16)
        tuned = vit_deploy.tune(**source.load_args, images=photos, out=tmp_path / "vit", target="tensorrt")
        assert tuned.exported.repair.changes == {"fp32": ("blocks.1.mlp.act",)} and "was wrong" in tuned.verdict
        assert vit_deploy.verify(tuned.exported.plan)


def test_build_and_load_name_the_export_to_run(finish, source, photos):
    with simulated_gpu() as device:
        result = finish()
        device.miscompile = spoiling("blocks.1.attn.scores/DequantizeLinear_3")
        for attempt in (vit_deploy.build, lambda graph: vit_deploy.load(graph, backend="tensorrt")):
            with pytest.raises(CheckFailed, match="on the GPU that will serve it") as caught:
                attempt(result.onnx)
            words = shlex.split(str(caught.value).splitlines()[-1])
            assert words[:2] == ["vit-deploy", "export"]
            assert dict(zip(words[2::2], words[3::2], strict=True)) == {
                "--model": str(source.load_args["model"]),
                "--precision": "int8",
                "--calibration": str(photos),
                "--target": "tensorrt",
                "--max-batch": "4",
                "--opt-batch": "4",
                "--out": "vit",
            }


@pytest.mark.parametrize("count", [1, 2])
def test_the_search_finds_exactly_the_changes_that_are_needed(count):
    kinds = [range(11), range(11, 23), [], range(23, 70)]
    for needed in combinations(range(0, 70, count**2), count):
        tried = []

        def passes(changes, needed=needed, tried=tried):
            tried.append(list(changes))
            return set(needed) <= set(changes)

        assert fewest_changes(kinds, passes, lambda _: True) == list(needed)
        assert [changes for changes in tried if set(needed) <= set(changes)][-1] == list(needed)
        assert len(tried) <= (11, 19)[count - 1]


def test_a_search_that_is_stopped_returns_the_last_changes_that_passed():
    assert fewest_changes([range(12)], lambda changes: {2, 5, 9} <= set(changes), lambda _: False) == list(range(10))
    assert fewest_changes([range(12), []], lambda changes: False, lambda _: True) is None
