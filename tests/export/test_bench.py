"""What bench reports and decides. No test here depends on how fast this machine is."""

import json
import sys
from itertools import count, cycle

import numpy as np
import pytest

import vit_deploy
from tests.runtime.simulator import simulated_gpu
from vit_deploy.errors import BadInput
from vit_deploy.measure import timing
from vit_deploy.pipeline import bench
from vit_deploy.runtime.backends.ort import CpuBackend
from vit_deploy.runtime.model import Model
from vit_deploy.runtime.timing import Timing

pytestmark = pytest.mark.usefixtures("brief_timing")


def test_percentiles_are_trtexecs():
    latency = timing.Latency.of([float(value) for value in range(200, 0, -1)])
    assert (latency.p50, latency.p90, latency.p99, latency.mean) == (100, 180, 198, 100.5)
    assert timing.Latency.of([3.0, 1.0, 2.0]) == timing.Latency(2, 3, 3, 2)


def test_contenders_take_turns_after_a_discarded_warm_up():
    calls = []
    contenders = {name: lambda name=name: calls.append(name) or len(calls) for name in "ab"}
    found = timing.time_in_turns(contenders, "", rounds=2)
    assert "".join(calls) == "aabb" + "ab" * 2
    assert (found.runs("a"), found.runs("b")) == ([5, 7], [6, 8])


def test_a_machine_that_changes_pace_does_not_reorder_the_contenders():
    rounds = [{"quick": [90 * pace], "slow": [100 * pace]} for pace in (1, 1, 1.5, 1.5, 1.5)]
    rounds[2]["slow"] = [100]  # its turn came just before the machine slowed, so its plain median is the lower
    latencies = timing.Timings(rounds, float).comparable_latencies()
    assert latencies["quick"] / latencies["slow"] == pytest.approx(0.9)


@pytest.mark.parametrize("visible", [True, False])
def test_bursts_that_slow_only_the_longer_runs_give_a_warning(visible, monkeypatch):
    """The rounds agree closely on 1.85x, where an idle machine gives 1.6x."""
    clock, waited, calls = [0.0], [0.0], count()

    def theirs():
        burst = 0 if next(calls) == 5 else 0.025
        clock[0] += 0.16 + burst
        waited[0] += 0.5 * burst * visible
        return 160 + 1000 * burst

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing, "seconds_kept_waiting", lambda: waited[0])
    found = timing.time_in_turns({"ours": lambda: 100, "theirs": theirs}, "")
    assert found.speedup("ours", "theirs").value == 1.85
    assert found.is_noisy("ours", "theirs") and found.disturbed == visible


def test_the_report_names_what_ran(fp16, photos, cli):
    result = cli("bench", "--engine", fp16.onnx, "--images", photos, "--backend", "cpu", "--json")
    report = json.loads(result.stdout)
    assert (report["backend"], report["precision"]) == ("cpu", "fp16") and "FP32 on the CPU" in report["pytorch"]
    assert [row["batch"] for row in report["batches"]] == [1, 4]
    for row in report["batches"]:
        assert row["images_per_second"] == pytest.approx(1000 * row["batch"] / row["latency_ms"]["mean"])
        assert 0 < row["speedup_interval"][0] <= row["speedup"] <= row["speedup_interval"][1]
        assert row["gpu_compute_ms"] is None and row["decode_to_answer_ms"]["p50"] > 0


@pytest.mark.parametrize(("slow", "limit"), [("preprocess", "decoding"), ("run", "engine")])
def test_the_rate_from_files_names_the_slower_half(fp16, photos, cli, monkeypatch, slow, limit):
    """On a clock that counts work: a second for each image in the slow half, and a millisecond in the other."""
    clock = [0.0]

    def counting(real):
        def counted(model, batch, **options):
            clock[0] += len(batch) * (1 if real.__name__ == slow else 0.001)
            return real(model, batch, **options)

        return counted

    monkeypatch.setattr(Model, "preprocess", counting(Model.preprocess))
    monkeypatch.setattr(CpuBackend, "run", counting(CpuBackend.run))
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    arguments = "bench", "--engine", fp16.onnx, "--images", photos, "--no-compare", "--batch", 1, "--decode", "fast"
    result = cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    rates = json.loads(result.stdout)["from_files"]
    assert (rates["limit"], rates["decode"]) == (limit, "fast")
    alone = rates["decoding_images_per_second"], rates["engine_images_per_second"]
    assert alone == pytest.approx((1, 1000) if limit == "decoding" else (1000, 1))
    assert rates["images_per_second"] == pytest.approx(alone[1])  # overlapped decoding is not on this clock
    assert f"limited by {limit.replace('engine', 'the model')}." in cli(*arguments).stdout


def test_on_a_gpu_compute_is_apart_from_copies(earlier, cli):
    with simulated_gpu():
        plan = vit_deploy.build(earlier / "vit.onnx", target="tensorrt").plan
        result = vit_deploy.bench(plan, batch=[2], compare=False)
        assert "GPU compute ms" in cli("bench", "--engine", plan, "--no-compare").stdout
    assert (result.backend, result.device) == ("tensorrt", "Simulated GPU")
    assert None not in (result.batches[0].gpu_compute_ms, result.batches[0].copy_in_ms, result.batches[0].copy_out_ms)


def test_without_pytorch_the_speed_up_is_not_measured(fp16, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = cli("bench", "--engine", fp16.onnx, "--batch", "1")
    assert result.exit_code == 0 and "not measured" in result.stdout


def test_a_file_from_another_tool(earlier):
    (earlier / "vit.onnx.json").unlink()
    result = vit_deploy.bench(earlier / "vit.onnx", batch=2)
    assert result.precision is None and result.batches[0].speedup is None and "manifest" in result.speedup_not_measured


@pytest.mark.parametrize(("batch", "message"), [("5", "maximum is 4"), ("0", "from 1 up"), ("one", "whole numbers")])
def test_bad_batch_sizes(fp16, batch, message):
    with pytest.raises(BadInput, match=message):
        vit_deploy.bench(fp16.onnx, batch=batch)


@pytest.fixture
def bench_at(fp16, cli, monkeypatch):
    """Runs the command with a scripted clock: a latency for each round, repeated as needed."""

    def run(rounds, *arguments, pytorch=None):
        ours, theirs = cycle(rounds), cycle(pytorch or ())
        monkeypatch.setattr(bench, "timed_run", lambda model, batch: Timing(next(ours)))
        monkeypatch.setattr(bench, "wall_ms", lambda function: lambda: next(theirs))
        return cli("bench", "--engine", fp16.onnx, "--compare" if pytorch else "--no-compare", *arguments)

    return run


STEADY, NOISY = [10, 10.1, 9.9, 10, 10], [10, 12, 8, 11, 9]


@pytest.mark.parametrize(
    ("before", "now", "factor", "status"),
    [
        (STEADY, STEADY, 1.03, 0),
        (STEADY, STEADY, 0.5, 0),
        (STEADY, STEADY, 1.15, 1),
        (STEADY, NOISY, 0.5, 0),
        (NOISY, STEADY, 1.6, 1),
        (STEADY, NOISY, 1.0, 3),
        (STEADY, NOISY, 1.6, 3),
        (NOISY, STEADY, 1.15, 3),
    ],
)
def test_the_gate_neither_passes_nor_fails_on_noise(bench_at, before, now, factor, status, tmp_path):
    saved = tmp_path / "baseline.json"
    saved.write_text(bench_at(before, "--batch", "2", "--json").stdout, encoding="utf-8-sig", newline="\r\n")
    result = bench_at([value * factor for value in now], "--baseline", saved)
    assert result.exit_code == status
    assert ("slower than the baseline" in result.stderr, "too noisy" in result.stderr) == (status == 1, status == 3)


def test_a_released_baseline_still_serves(bench_at, tmp_path):
    saved = json.loads(bench_at(STEADY, "--batch", "2", "--json").stdout)
    del saved["batches"][0]["too_noisy"], saved["batches"][0]["speedup_interval"]
    (tmp_path / "baseline.json").write_text(json.dumps(saved))
    assert bench_at(STEADY, "--baseline", tmp_path / "baseline.json").exit_code == 0


def test_a_speed_up_has_an_interval_or_is_too_noisy(bench_at):
    assert "2.00 (2.00 to 2.00)" in bench_at(NOISY, "--batch", "1", pytorch=[2 * value for value in NOISY]).stdout
    printed = bench_at(NOISY, "--batch", "1", pytorch=[20]).stdout
    assert "too noisy" in printed and " to " not in printed


@pytest.mark.parametrize(("busy_rounds", "disturbed", "speedup"), [(3, False, 1.1), (99, True, 3)])
def test_rounds_on_a_busy_machine_are_left_out_however_well_they_agree(busy_rounds, disturbed, speedup, monkeypatch):
    calls, waited = count(-2), [0.0]

    def theirs():
        busy = next(calls) < busy_rounds
        waited[0] += 1e6 * busy
        return 30 if busy else 11

    monkeypatch.setattr(timing, "seconds_kept_waiting", lambda: waited[0])
    found = timing.time_in_turns({"ours": lambda: 10, "theirs": theirs}, "")
    assert (found.disturbed, found.speedup("ours", "theirs")) == (disturbed, timing.Median(*[speedup] * 3))


@pytest.mark.parametrize(("busy_rounds", "disturbed"), [(1, False), (2, True)])
def test_a_short_timing_is_trusted_if_most_of_its_rounds_are_quiet(busy_rounds, disturbed, brief_timing, monkeypatch):
    calls, waited = count(-2), [0.0]

    def run():
        waited[0] += 1e6 * (next(calls) < busy_rounds)
        return 10

    monkeypatch.setattr(timing, "seconds_kept_waiting", lambda: waited[0])
    found = timing.time_in_turns({"ours": run}, "", seconds=0, rounds=4)
    assert (found.disturbed, len(found.rounds)) == (disturbed, 4 if disturbed else 3)


@pytest.mark.parametrize("rounds", [6, 9, 20, 100])
def test_the_interval_holds_the_true_median_95_times_in_100(rounds):
    draws = np.random.default_rng(0).lognormal(size=(2000, rounds))
    held = np.mean([(found := timing.Median.of(draw)).low <= 1 <= found.high for draw in draws])
    assert 0.94 < held < 0.98


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda saved: saved | {"device": "Another GPU"}, (), "was timed on"),
        (lambda saved: saved, ("--batch", "1"), "no timing for batch 1"),
        (lambda saved: saved | {"batches": []}, (), "not a bench result"),
        (lambda saved: {"error": "no GPU"}, (), "not a bench result"),
    ],
)
def test_a_baseline_that_cannot_be_compared_exits_2(bench_at, change, arguments, message, tmp_path):
    saved = tmp_path / "baseline.json"
    saved.write_text(json.dumps(change(json.loads(bench_at(STEADY, "--batch", "2", "--json").stdout))))
    result = bench_at(STEADY, "--baseline", saved, *arguments)
    assert result.exit_code == 2 and message in result.stderr
