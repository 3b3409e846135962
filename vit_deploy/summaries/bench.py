"""The summary of `bench`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vit_deploy.summaries.text import Prose, Summary, Table

if TYPE_CHECKING:
    from vit_deploy.measure.results import BatchTiming, Benchmark

_LIMITS = {"decoding": "decoding", "engine": "the model"}
_COLUMNS: dict[str, Callable[["BatchTiming"], float | None]] = {
    "p50 ms": lambda t: t.latency_ms.p50,
    "p90 ms": lambda t: t.latency_ms.p90,
    "p99 ms": lambda t: t.latency_ms.p99,
    "images/s": lambda t: t.images_per_second,
    "GPU compute ms": lambda t: t.gpu_compute_ms.p50 if t.gpu_compute_ms else None,
    "copies ms": lambda t: t.copy_in_ms.p50 + t.copy_out_ms.p50 if t.copy_in_ms and t.copy_out_ms else None,
    "from files ms": lambda t: t.decode_to_answer_ms.p50 if t.decode_to_answer_ms else None,
    "PyTorch ms": lambda t: t.pytorch_ms.p50 if t.pytorch_ms else None,
}


def bench_summary(result: "Benchmark") -> Summary:
    precision = f" ({result.precision})" if result.precision else ""
    size = " at {}x{}".format(*result.size) if result.size else ""
    yield (f"{result.engine}{precision}{size} on {result.backend} ({result.device})")
    columns = {title: value for title, value in _COLUMNS.items() if value(result.batches[0]) is not None}
    yield Table(
        ("batch", *columns, "speed-up (95% interval)" if result.pytorch else ""),
        [(t.batch, *(f"{v(t):.2f}" for v in columns.values()), _speedup(t)) for t in result.batches],
    )
    if any(timing.too_noisy for timing in result.batches):
        yield ("Too noisy: other work took the cores, or the rounds disagreed. Run it again on a quiet machine.")
    if result.pytorch:
        yield (f"The speed-up is over {result.pytorch}, timed in turns.")
    else:
        yield Prose(f"Speed-up over PyTorch: not measured. {result.speedup_not_measured}")
    if rates := result.from_files:
        yield (
            f"From file to answer: {rates.images_per_second:,.1f} images/s, limited by {_LIMITS[rates.limit]}. "
            f"Alone, {rates.decode} decoding on {rates.threads} {'thread' if rates.threads == 1 else 'threads'} gives "
            f"{rates.decoding_images_per_second:,.1f}, and the model at batch {rates.batch} "
            f"gives {rates.engine_images_per_second:,.1f}."
        )
        if rates.limit == "decoding" and rates.decode == "exact":
            yield Prose("Try `decode='fast'`, or more cores.")
    for check in result.baseline:
        yield (
            f"Batch {check.batch}: {check.slowdown:+.1%} on the baseline's {check.baseline_ms:.2f} ms; "
            f"noise allows +{check.allowed:.1%}: {check.verdict}."
        )


def _speedup(timing: "BatchTiming") -> str:
    if timing.too_noisy or not timing.speedup_interval:
        return "too noisy" if timing.too_noisy else ""
    low, high = timing.speedup_interval
    return f"{timing.speedup:.2f} ({low:.2f} to {high:.2f})"
