"""Nothing wrong or half-written is ever handed over."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import vit_deploy
from tests.export.helpers import contents, export, needs_rtx
from tests.runtime.simulator import simulated_gpu
from vit_deploy.accuracy.check import AccuracyCheck
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.parity import measure_parity
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.loading import load_checkpoint


def test_the_manifest_records_both_comparisons(fp16):
    ran, simulated = read_manifest(fp16.onnx).parity
    assert (ran.backend, ran.simulated_fp16, ran.images, ran.batch_sizes) == ("cpu", False, 6, (1, 3, 4))
    assert simulated.simulated_fp16 and 0 < simulated.outputs["embedding"].relative_error < 0.01


@needs_rtx
def test_a_plan_built_with_no_gpu_is_recorded_as_not_run(tiny, fp16):
    if fp16.plan_info.gpu:
        pytest.skip("this machine has a GPU")
    manifest = read_manifest(fp16.plan)
    assert manifest.plan.ran_on is None and manifest.graph_hash == read_manifest(fp16.onnx).graph_hash
    assert {parity.backend for parity in manifest.parity} == {"cpu"}


def rows_reversed_at(size):
    return lambda outputs: {name: value[::-1] if len(value) == size else value for name, value in outputs.items()}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda outputs: outputs, None),
        (lambda outputs: {name: value * 1.2 for name, value in outputs.items()}, "relative error"),
        (lambda outputs: {name: value * 0 + 1 for name, value in outputs.items()}, "same for every image"),
        (
            lambda outputs: {name: value * (1.25 if len(value) == 1 else 1) for name, value in outputs.items()},
            "batch 1",
        ),
        (rows_reversed_at(3), "batch 3|cosine"),
        (rows_reversed_at(50), "batch 50|full batch|cosine"),
    ],
)
def test_parity_catches_each_kind_of_fault(tiny, fp16, photos, fault, reason, monkeypatch):
    manifest = read_manifest(fp16.onnx)
    images = ImageSet("many", ImageSet.of(photos).paths * 4)
    judge = AccuracyCheck(load_checkpoint(**tiny("vit").load_args), manifest.input, manifest.outputs, images)
    with vit_deploy.load(fp16.onnx, backend="cpu") as model:
        run, model.max_batch = model.run, 50
        monkeypatch.setattr(model, "run", lambda batch: fault(run(batch)))
        failures = measure_parity(model, judge, 0.999).failures
    assert bool(failures) == bool(reason)
    assert not reason or any(part in " ".join(failures) for part in reason.split("|"))


def test_rows_that_fill_a_large_batch_are_distinct(tiny, fp16):
    manifest = read_manifest(fp16.onnx)
    judge = AccuracyCheck(load_checkpoint(**tiny("vit").load_args), manifest.input, manifest.outputs, ImageSet.of(None))
    assert len(np.unique(judge.pixels(range(262)), axis=0)) == 262


def test_a_missed_budget_leaves_the_earlier_artefacts(tiny, earlier):
    before = contents(earlier)
    with pytest.raises(CheckFailed, match="nothing was written"):
        export(tiny("deit"), earlier, precision="fp16", min_cosine=1 - 1e-10)
    assert contents(earlier) == before


@pytest.mark.slow
def test_an_interrupt_while_publishing_restores_the_earlier_artefacts(tiny, earlier, monkeypatch):
    before, replace = contents(earlier), Path.replace

    def interrupted(path, target):
        if path.name == "vit.onnx.json":
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(tiny("deit"), earlier)
    assert contents(earlier) == before


KILLED_BEFORE_THE_MANIFEST = """
import os, pathlib, sys, vit_deploy
replace = pathlib.Path.replace
pathlib.Path.replace = lambda path, to: os.kill(os.getpid(), 9) if path.name == "vit.onnx.json" else replace(path, to)
vit_deploy.export(sys.argv[1], sys.argv[2], target="cpu", max_batch=2)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_killed_export_leaves_nothing_that_loads_wrongly_and_is_swept_up(tiny, earlier, notes):
    command = [sys.executable, "-c", KILLED_BEFORE_THE_MANIFEST, tiny("deit").load_args["model"], earlier / "vit"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    with pytest.raises(BadInput, match="does not match its manifest"):
        vit_deploy.load(earlier / "vit.onnx")
    assert list(earlier.glob(".vit.onnx.partial-*"))
    export(tiny("deit"), earlier, target="cpu")
    assert not list(earlier.glob(".*"))
    assert any("from an earlier export" in note for note in notes) == (earlier / "vit.plan").exists()


@pytest.mark.skipif(not Path("/sys").is_dir(), reason="needs a folder that even root cannot write")
def test_an_unwritable_folder_is_refused_before_the_model_is_read():
    with pytest.raises(MachineLacks, match="Cannot write /sys/vit"):
        vit_deploy.export("no-such-preset", "/sys/vit", target="cpu")


def test_a_plan_is_proved_on_the_gpu_and_fails_verify_once_it_is_wrong(tiny, tmp_path):
    with simulated_gpu() as device:
        result = export(tiny("vit"), tmp_path / "good", target="auto")
        assert (result.target, result.plan_info.ran_on) == ("tensorrt", "Simulated GPU")
        assert (result.parity[-1].backend, result.parity[-1].batch_sizes) == ("tensorrt", (1, 3, 4))
        assert vit_deploy.verify(result.plan).parity[0].backend == "tensorrt"

        device.distort = rows_reversed_at(3)
        assert "self-check failed" in vit_deploy.verify(result.plan).failures[0]


@pytest.mark.slow
def test_a_plan_within_the_self_check_but_over_the_budget_is_withheld(tiny, tmp_path):
    with simulated_gpu() as device:
        device.distort = lambda outputs: {name: value * 1.02 for name, value in outputs.items()}
        with pytest.raises(CheckFailed, match=r"no safer form.*\nIt missed the budget on built-in photographs"):
            export(tiny("vit"), tmp_path, target="tensorrt", min_cosine=0.99999)
    assert [path.name for path in tmp_path.iterdir()] == ["vit.bug-report.zip"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("merge_tokens", [0, 2])
def test_on_a_real_gpu_the_plan_meets_the_budget(tiny, photos, precision, merge_tokens, tmp_path):
    if not gpu_for(TARGETS["tensorrt"]):
        pytest.skip("no NVIDIA GPU")
    options = {"calibration": photos} if precision == "int8" else {}
    options |= {"merge_tokens": merge_tokens, "min_cosine": 0.95} if merge_tokens else {}
    result = export(tiny("vit"), tmp_path, target="auto", precision=precision, **options)
    assert result.plan_info.ran_on and result.parity[-1].backend in ("tensorrt", "rtx")
    timing = vit_deploy.bench(result.plan, batch=1).batches[0]
    assert timing.gpu_compute_ms.p50 <= timing.latency_ms.p50


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
@pytest.mark.slow
def test_names_that_are_not_utf8_reach_the_manifest_escaped(tiny, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    shutil.copy(PHOTOS[0], folder / os.fsdecode(b"\xe9t\xe9.png"))
    parity = read_manifest(export(tiny("vit"), tmp_path, target="cpu", images=folder).onnx).parity[0]
    assert (parity.image_set, parity.outputs["logits"].worst_image) == (r"caf\xe9", r"\xe9t\xe9.png")


@pytest.mark.slow
def test_a_python_caller_gets_the_notes(tiny, tmp_path):
    state = tiny("vit").model.state_dict()
    torch.save({"model": state, "model_ema": state}, tmp_path / "run.ckpt")
    given = {"weights_key": "model_ema", "class_names": "model"}
    result = export(tiny("vit"), tmp_path, target="cpu", weights=tmp_path / "run.ckpt", **given)
    assert any("under 'model_ema', not those under 'model'" in note for note in result.notes)
