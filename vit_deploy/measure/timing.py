"""Times several contenders in turns, so that the machine's moods hit them all alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median
from time import perf_counter, sleep
from typing import TypeVar

from vit_deploy import progress

K = TypeVar("K")
T = TypeVar("T")

ROUNDS = 5
SECONDS = 3.0  # of timed runs for each contender, after trtexec
_WARM_UP_S = 0.2
_SETTLE_S = 0.05  # thread pools spin for a while after their last run, on the cores that the next contender needs


@dataclass(frozen=True)
class Latency:
    """In milliseconds."""

    p50: float
    p90: float
    p99: float
    mean: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Latency":
        ordered = sorted(samples)
        return cls(percentile(ordered, 50), percentile(ordered, 90), percentile(ordered, 99), fmean(ordered))


def percentile(ordered: Sequence[float], rank: int) -> float:
    """A sample, never an interpolation, picked as trtexec picks it."""
    return ordered[len(ordered) - 1 - (100 - rank) * len(ordered) // 100]


def wall_ms(function: Callable[[], object]) -> Callable[[], float]:
    def timed() -> float:
        start = perf_counter()
        function()
        return (perf_counter() - start) * 1000

    return timed


def interleave(
    contenders: Mapping[K, Callable[[], T]],
    description: str,
    *,
    rounds: int = ROUNDS,
    seconds: float | None = None,
    least_runs: int = 2,
) -> dict[K, list[list[T]]]:
    """What each contender returned in each round. Warm-up runs are discarded."""
    results: dict[K, list[list[T]]] = {name: [] for name in contenders}
    with progress.task(description, (rounds + 1) * len(contenders)) as advance:
        for run in contenders.values():
            warm_up(run)
            advance(1)
        for _ in range(rounds):
            for name, run in contenders.items():
                if len(contenders) > 1:
                    settle()
                results[name].append(repeat(run, (seconds or SECONDS) / rounds, least_runs))
                advance(1)
    return results


def steady_medians(rounds: Mapping[K, Sequence[Sequence[float]]]) -> dict[K, float]:
    """Each contender's median time, after taking out how much each round was slow or quick for them all."""
    medians = {name: [median(samples) for samples in each] for name, each in rounds.items()}
    paces = [geometric_mean(times) for times in zip(*medians.values(), strict=True)]
    return {
        name: median(paces) * median(time / pace for time, pace in zip(times, paces, strict=True))
        for name, times in medians.items()
    }


def warm_up(run: Callable[[], object]) -> None:
    repeat(run, _WARM_UP_S, 2)


def settle() -> None:
    sleep(_SETTLE_S)


def repeat(run: Callable[[], T], seconds: float, at_least: int) -> list[T]:
    results: list[T] = []
    end = perf_counter() + seconds
    while len(results) < at_least or perf_counter() < end:
        results.append(run())
    return results
