from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from vit_deploy.cli.common import (
    PATH,
    Reply,
    command,
    decode_option,
    engine_option,
    print_table,
    reference_options,
    run_options,
)
from vit_deploy.cli.flags import with_flags
from vit_deploy.cli.output import echo
from vit_deploy.errors import CheckFailed, MachineLacks

if TYPE_CHECKING:
    from vit_deploy.measure.results import BatchTiming, Benchmark


@command
@engine_option
@click.option("--batch", metavar="SIZES", help="Batch sizes to time.  [default: 1,8,32, up to the maximum]")
@click.option("--images", type=PATH, help="Folder of images; adds the rate from file to answer, and its limit.")
@click.option("--baseline", type=PATH, help="A saved --json result. Exit 1 on a slowdown, 3 if too noisy to tell.")
@click.option("--compare/--no-compare", default=True, help="Also time the PyTorch original.  [default: compare]")
@decode_option
@reference_options
@run_options
def bench(**options: Any) -> Reply:
    """Measure latency and throughput, and the speed-up over PyTorch."""
    import vit_deploy

    result = vit_deploy.bench(**options)
    slower = any(check.verdict == "slower" for check in result.baseline)
    return Reply(result, lambda: _show(result), result.failures, (CheckFailed if slower else MachineLacks).exit_status)


_LIMITS = {"decoding": "decoding", "engine": "the engine"}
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


def _show(result: "Benchmark") -> None:
    precision = f" ({result.precision})" if result.precision else ""
    echo(f"{result.engine}{precision} on {result.backend} ({result.device})")
    columns = {title: value for title, value in _COLUMNS.items() if value(result.batches[0]) is not None}
    print_table(
        ("batch", *columns, "speed-up (95% interval)" if result.pytorch else ""),
        [(t.batch, *(f"{v(t):.2f}" for v in columns.values()), _speedup(t)) for t in result.batches],
    )
    if any(timing.too_noisy for timing in result.batches):
        echo("Too noisy: other work took the cores, or the rounds disagreed. Run it again on a quiet machine.")
    if result.pytorch:
        echo(f"The speed-up is over {result.pytorch}, timed in turns.")
    else:
        echo(f"Speed-up over PyTorch: not measured. {with_flags(str(result.speedup_not_measured))}")
    if rates := result.from_files:
        echo(
            f"From file to answer: {rates.images_per_second:,.1f} images/s, limited by {_LIMITS[rates.limit]}. "
            f"Alone, {rates.decode} decoding on {rates.threads} {'thread' if rates.threads == 1 else 'threads'} gives "
            f"{rates.decoding_images_per_second:,.1f}, and the engine at batch {rates.batch} "
            f"gives {rates.engine_images_per_second:,.1f}."
        )
        if rates.limit == "decoding" and rates.decode == "exact":
            echo("Try --decode fast, or more cores.")
    for check in result.baseline:
        echo(
            f"Batch {check.batch}: {check.slowdown:+.1%} on the baseline's {check.baseline_ms:.2f} ms; "
            f"noise allows +{check.allowed:.1%}: {check.verdict}."
        )


def _speedup(timing: "BatchTiming") -> str:
    if timing.too_noisy or not timing.speedup_interval:
        return "too noisy" if timing.too_noisy else ""
    low, high = timing.speedup_interval
    return f"{timing.speedup:.2f} ({low:.2f} to {high:.2f})"
