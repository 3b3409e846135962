"""What `bench` reports, and how a saved report is held against a new one."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec

from vit_deploy.errors import BadInput
from vit_deploy.measure.timing import TOO_WIDE, Latency
from vit_deploy.summaries.bench import bench_summary
from vit_deploy.summaries.text import as_text
from vit_deploy.system.files import read_text

_LEAST_SLOWDOWN = 0.05  # machines drift by this much between runs, unseen within either
_STANDARD_ERRORS = 3
ERRORS_IN_AN_INTERVAL = 1.96


@dataclass(frozen=True, kw_only=True)
class BatchTiming:
    batch: int
    runs: int
    latency_ms: Latency  # on the host's clock, from pixels in memory to outputs in memory
    images_per_second: float
    noise: float  # the relative standard error of latency_ms.p50
    gpu_compute_ms: Latency | None = None  # between CUDA events, without copies: trtexec's GPU Compute Time
    copy_in_ms: Latency | None = None
    copy_out_ms: Latency | None = None
    enqueue_ms: Latency | None = None
    decode_to_answer_ms: Latency | None = None
    pytorch_ms: Latency | None = None
    speedup: float | None = None  # the median of the rounds' own ratios
    speedup_interval: tuple[float, float] | None = None  # at 95%
    too_noisy: bool = False  # to trust the speed-up or, without one, the latency


@dataclass(frozen=True, kw_only=True)
class FromFiles:
    """Images a second in bulk, with decoding and the engine overlapped, and for each of them alone."""

    decode: str
    threads: int
    batch: int
    images_per_second: float
    decoding_images_per_second: float
    engine_images_per_second: float
    limit: Literal["decoding", "engine"]  # the slower one


@dataclass(frozen=True, kw_only=True)
class BaselineCheck:
    batch: int
    baseline_ms: float
    slowdown: float  # 0.1 is 10% slower
    allowed: float
    verdict: Literal["passed", "slower", "too noisy"] = "passed"


@dataclass(frozen=True, kw_only=True, repr=False)
class Benchmark:
    engine: str
    backend: str
    device: str
    precision: str | None
    batches: tuple[BatchTiming, ...]
    size: tuple[int, int] | None = None  # the height and width that were timed, of an export with a range
    pytorch: str | None = None  # the precision and device of the original that was timed
    speedup_not_measured: str | None = None
    baseline: tuple[BaselineCheck, ...] = ()
    failures: tuple[str, ...] = ()
    from_files: FromFiles | None = None

    def __repr__(self) -> str:
        return as_text(bench_summary(self))


def read_baseline(path: Path) -> Benchmark:
    try:
        baseline = msgspec.json.decode(read_text(path), type=Benchmark)
        if not baseline.batches or any(t.batch < 1 or t.latency_ms.p50 <= 0 or t.noise < 0 for t in baseline.batches):
            raise msgspec.ValidationError("it holds no valid timings")
    except msgspec.MsgspecError as error:
        raise BadInput(f"{path} is not a bench result: {error}.\nSave one with: bench --json > {path.name}") from error
    return baseline


def check_comparable(baseline: Benchmark, backend: str, device: str, sizes: list[int]) -> None:
    if (baseline.backend, baseline.device) != (backend, device):
        raise BadInput(
            f"The baseline was timed on {baseline.backend} ({baseline.device}), and this is {backend} ({device}).\n"
            "Save a baseline on this kind of machine."
        )
    saved = [timing.batch for timing in baseline.batches]
    if missing := [size for size in sizes if size not in saved]:
        raise BadInput(f"The baseline has no timing for batch {missing[0]}, only for {', '.join(map(str, saved))}.")


def against_baseline(now: BatchTiming, baseline: Benchmark) -> BaselineCheck:
    before = next(timing for timing in baseline.batches if timing.batch == now.batch)
    slowdown = now.latency_ms.p50 / before.latency_ms.p50 - 1
    margin = _STANDARD_ERRORS * math.hypot(now.noise, before.noise)
    check = BaselineCheck(
        batch=now.batch, baseline_ms=before.latency_ms.p50, slowdown=slowdown, allowed=_LEAST_SLOWDOWN + margin
    )
    # Noise only adds time. So a noisy run can still be clearly fast enough, and clearly slower than a noisy baseline.
    if slowdown > check.allowed:
        return replace(check, verdict="too noisy" if _is_noisy(now) else "slower")
    undecided = _is_noisy(before) or (_is_noisy(now) and slowdown + margin > _LEAST_SLOWDOWN)
    return replace(check, verdict="too noisy") if undecided else check


def _is_noisy(timing: BatchTiming) -> bool:
    return timing.too_noisy or timing.noise * ERRORS_IN_AN_INTERVAL > TOO_WIDE
