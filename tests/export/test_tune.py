"""tune, with a clock that follows each candidate's work so that the winner does not depend on this machine."""

import hashlib
import json
import re
import shlex
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest

import vit_deploy
from tests.export.helpers import needs_rtx, write_photos
from tests.runtime.simulator import simulated_gpu
from vit_deploy.accuracy.check import AccuracyCheck
from vit_deploy.accuracy.merge_search import planner_for
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.targets import TARGETS, MergingCosts
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.measure.candidates import Candidate, best_of
from vit_deploy.pipeline.export import backends, proving, steps
from vit_deploy.pipeline.tune import candidates as listing
from vit_deploy.runtime.timing import Timing

HOSTILE = "<img src=x> & 'my model'"


@pytest.fixture
def clock(monkeypatch, brief_timing):
    def set_costs(**per_precision):
        def timed(model, batch):
            model.run(batch)
            set_costs.timed.add(model.manifest.checksum.sha256)
            pace = per_precision[model.manifest.precision] * per_precision.get(model.backend, 1)
            return Timing(model.manifest.multiply_adds * pace / 1e6)

        monkeypatch.setattr(backends, "timed_run", timed)
        monkeypatch.setattr(steps, "backends_to_time", backends.backends_to_time)

    set_costs.timed = set()
    return set_costs


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_fastest_wins_and_its_command_writes_the_same_graph(tiny, photos, clock, cli, tmp_path, monkeypatch):
    clock(fp32=1, int8=0.3, openvino=0.9)
    model = shutil.copytree(tiny("vit-headless").load_args["model"], tmp_path / HOSTILE)
    judged, compare = [], AccuracyCheck.compare
    monkeypatch.setattr(
        AccuracyCheck, "compare", lambda judge, *rest: judged.append(judge.images) or compare(judge, *rest)
    )
    proved, measure_parity = [], proving.measure_parity
    monkeypatch.setattr(
        proving, "measure_parity", lambda *given: proved.append(given[1].images) or measure_parity(*given)
    )
    result = vit_deploy.tune(
        model, photos, min_cosine=0.98, min_agreement=0.7, batch=2, out=tmp_path / "vit", target="cpu"
    )

    assert result.choice.precision == "int8" and result.choice.merge_schedule and result.timed
    assert result.choice.latency_ms == min(c.latency_ms for c in result.candidates if c.outcome in ("chosen", "slower"))
    assert [c.precision for c in result.candidates if c.merge_schedule] == ["int8"], "FP32 could not have caught up"
    assert [parity.backend for parity in result.exported.parity] == ["cpu", "openvino"] and "openvino" in result.verdict
    assert all(parity.outputs["embedding"].neighbour_agreement >= 0.7 for parity in result.exported.parity)
    assert result.exported.merge_schedule == result.choice.merge_schedule
    searched, confirmed = {path for images in judged for path in images.paths}, set(proved[-1].paths)
    assert len(confirmed) == result.exported.parity[0].images == 16 and not searched & confirmed

    page = Page(result.report)
    assert all(part in page.text for part in (HOSTILE, result.command, result.verdict))
    assert not [tag for tag, attributes in page.tags if tag in ("img", "script", "link") or "src" in attributes]
    assert all(link.startswith("#") for _, found in page.tags for key, link in found.items() if key.endswith("href"))
    assert [tag for tag, attributes in page.tags if attributes.get("id") == "choice"] == ["g"]

    written = result.exported.onnx.read_bytes()
    assert hashlib.sha256(written).hexdigest() in clock.timed
    result.exported.onnx.unlink()
    assert cli(*shlex.split(result.command)[1:]).exit_code == 0
    assert result.exported.onnx.read_bytes() == written


@pytest.mark.slow
def test_an_unmerged_winner_is_the_plain_export(tiny, photos, clock, tmp_path, monkeypatch):
    clock(fp32=1, int8=0.3)
    monkeypatch.setattr(listing, "merging_obstacle", lambda *_: "It takes long.")
    options = {**tiny("vit-headless").load_args, "target": "cpu", "min_cosine": 0.99}
    written = vit_deploy.tune(**options, images=photos, out=tmp_path / "tuned").exported.onnx.read_bytes()
    plain = vit_deploy.export(**options, precision="int8", calibration=photos, opt_batch=1, out=tmp_path / "plain")
    assert written == plain.onnx.read_bytes()
    assert hashlib.sha256(written).hexdigest() in clock.timed and len(clock.timed) == 2


@pytest.mark.slow
def test_it_says_when_plain_fp16_wins_on_a_gpu(tiny, photos, clock, tmp_path):
    clock(fp16=1, int8=1.3)
    with simulated_gpu(gpus=[("Simulated GPU", "8.6")]):
        result = vit_deploy.tune(
            **tiny("vit-headless").load_args, images=photos, min_cosine=0.9995, out=tmp_path / "vit"
        )
    assert result.verdict.startswith("Plain FP16 wins") and result.exported.plan_info.ran_on == "Simulated GPU"
    assert {candidate.precision for candidate in result.candidates} == {"fp16", "int8"}


@needs_rtx
@pytest.mark.slow
def test_with_no_gpu_it_ranks_by_estimates_and_falls_back_when_not_confirmed(tiny, photos, cli, tmp_path, monkeypatch):
    if gpu_for(TARGETS["rtx"]):
        pytest.skip("this machine has a GPU")
    tried, prove = [], proving.prove

    def first_fails(saved):
        tried.append((saved.job.precision.name, list(saved.job.schedule)))
        if len(tried) == 1:
            raise CheckFailed("It missed.")
        return prove(saved)

    monkeypatch.setattr(proving, "prove", first_fails)
    free = MergingCosts(point=0)  # or so small a model could not pay for merging
    monkeypatch.setattr(listing, "planner_for", lambda network, check, _: planner_for(network, check, free))
    options = "--images", photos, "--min-cosine", "0.98", "--target", "rtx", "--out", tmp_path / "vit", "--json"
    model = "--model", tiny("vit-headless").load_args["model"], "--batch", 32
    monkeypatch.setattr("vit_deploy.measure.candidates.WORST_ERROR", 1.03)  # likewise
    report = json.loads(cli("tune", *model, *options).stdout)
    assert not report["timed"] and "estimates for the L40S" in report["verdict"] and report["estimated_for"] == "L40S"
    candidates = {(c["precision"], sum(c["merge_schedule"])): c for c in report["candidates"]}
    assert {("fp16", 0), ("int8", 0)} < set(candidates)
    assert all(c["latency_ms"] is None and c["estimated_ms"] > 0 for c in candidates.values())
    assert tried[1] == (report["choice"]["precision"], report["choice"]["merge_schedule"]) != tried[0]
    (missed,) = (c for c in candidates.values() if c["outcome"] == "missed on the held-out images")
    assert "It is a fallback" in report["verdict"] and "It is a fallback" in Page(tmp_path / "vit.html").text
    assert missed["estimated_ms"] <= 1.03 * candidates["fp16", 0]["estimated_ms"]
    assert any("Name newer GPUs with --compute-capability" in note for note in report["exported"]["notes"])
    assert re.search("not timed; estimated", Page(tmp_path / "vit.html").text) and (tmp_path / "vit.plan").exists()


@pytest.mark.slow
def test_it_leaves_merging_out_where_tensorrt_could_not_build_it(tiny, photos, clock, tmp_path, monkeypatch):
    clock(fp16=1, int8=2)
    monkeypatch.setitem(TARGETS, "tensorrt", replace(TARGETS["tensorrt"], most_ranked=8))
    with simulated_gpu(gpus=[("Simulated GPU", "8.6")]):
        result = vit_deploy.tune(**tiny("vit-headless").load_args, images=photos, min_cosine=0.98, out=tmp_path / "vit")
    assert not any(candidate.merge_schedule for candidate in result.candidates)
    assert any(note.startswith("Leaving token merging out") for note in result.exported.notes)


def test_within_timing_noise_the_more_accurate_wins():
    def candidate(precision, cosine, latency):
        return Candidate(precision=precision, multiply_adds=1, mean_cosine=cosine, latency_ms=latency)

    assert best_of([candidate("int8", 0.998, 1.0), candidate("fp16", 0.99999, 1.02)]).precision == "fp16"
    assert best_of([candidate("int8", 0.998, 1.0), candidate("fp16", 0.99999, 1.1)]).precision == "int8"


@pytest.mark.parametrize(
    ("accurate", "lossy"), [(("fp16", ()), ("int8", ())), (("fp16", ()), ("fp16", (8,))), (("fp8", ()), ("int8", (8,)))]
)
def test_an_estimated_gain_must_exceed_the_estimates_error(accurate, lossy):
    def winner(lossy_ms):
        candidates = [
            Candidate(
                precision=precision, merge_schedule=schedule, multiply_adds=1, estimated_ms=ms, mean_cosine=cosine
            )
            for (precision, schedule), ms, cosine in ((accurate, 1, 0.999), (lossy, lossy_ms, 0.995))
        ]
        return (best := best_of(candidates)).precision, best.merge_schedule

    assert (winner(0.85), winner(0.7)) == (accurate, lossy)


@pytest.mark.slow
def test_where_int8_gains_nothing_fp32_is_merged_too(tiny, photos, clock, tmp_path):
    clock(fp32=1, int8=1.2)
    options = {**tiny("vit-headless").load_args, "min_cosine": 0.98}
    choice = vit_deploy.tune(**options, images=photos, out=tmp_path / "vit", target="cpu").choice
    assert choice.precision == "fp32" and choice.merge_schedule


@pytest.mark.slow
def test_a_winner_that_fails_its_check_gives_way_to_a_gentler_schedule(tiny, photos, clock, tmp_path, monkeypatch):
    clock(fp32=1)
    tried, prove = [], proving.prove

    def first_fails(saved, *backend):
        tried.append(saved.job.schedule)
        if len(tried) == 1:
            raise CheckFailed("It missed.")
        return prove(saved, *backend)

    monkeypatch.setattr(proving, "prove", first_fails)
    monkeypatch.setattr("vit_deploy.pipeline.tune.command._precisions", lambda *_: [PRECISIONS["fp32"]])
    free = MergingCosts(point=0)  # so that merging a few tokens pays too
    monkeypatch.setattr(listing, "planner_for", lambda network, check, _: planner_for(network, check, free))
    options = {**tiny("vit-headless").load_args, "min_cosine": 0.98}
    result = vit_deploy.tune(**options, images=photos, out=tmp_path / "vit", target="cpu")
    assert 0 < sum(result.choice.merge_schedule) < sum(tried[0]) and "It is a fallback" in result.verdict
    assert [c.outcome for c in result.candidates] == ["slower", "missed on the held-out images", "chosen"]


def test_too_few_images(tiny, tmp_path):
    with pytest.raises(BadInput, match="at least 32"):
        vit_deploy.tune(**tiny("vit").load_args, images=write_photos(tmp_path, 20), out=tmp_path / "vit", target="cpu")


@pytest.mark.slow
def test_a_candidate_that_cannot_be_built_is_left_out(tiny, photos, clock, tmp_path, monkeypatch):
    clock(fp32=1)
    trace = steps.trace

    def no_int8(network, job):
        if job.precision.quantized_type:
            raise BadInput("No kernel.")
        return trace(network, job)

    monkeypatch.setattr(steps, "trace", no_int8)
    monkeypatch.setattr(listing, "merging_obstacle", lambda *_: "It takes long.")
    result = vit_deploy.tune(**tiny("vit-headless").load_args, images=photos, out=tmp_path / "vit", target="cpu")
    assert result.choice.precision == "fp32" and "Leaving INT8 out. No kernel." in result.exported.notes
    assert "could not be built" in Page(result.report).text
