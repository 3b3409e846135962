"""The one timing loop, for `bench`, `tune` and the benchmarks.

Contenders run in short turns, round after round, so that a change in the machine's pace meets them all alike. A round
in which other work took the cores is left out: a busy machine slows each contender by a different factor, so such
rounds can agree closely on a wrong ratio.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median
from time import perf_counter, sleep
from typing import Any, Generic, TypeVar

from vit_deploy import progress
from vit_deploy.system.cpus import seconds_kept_waiting

K = TypeVar("K")
T = TypeVar("T")

SECONDS = 3.0  # the least for each contender, as in trtexec
TOO_WIDE = 0.08  # an interval's half-width beyond which a result is called noisy
_NARROW = 0.03  # and that at which timing stops
_LEAST_ROUNDS = 6  # the fewest that have a 95% interval
_TIME_LIMIT_S = 30.0
_TURN_S = 0.25
_WARM_UP_S = 0.2
_SETTLE_S = 0.05  # thread pools spin for a while after their last run, on the cores that the next contender needs
_MOST_WAITING = 0.03  # of a turn's length. One waiting thread holds up its pool, so this bounds the error of the turn.


@dataclass(frozen=True)
class Latency:
    """Percentiles and the mean, in milliseconds."""

    p50: float
    p90: float
    p99: float
    mean: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Latency":
        """Picks each percentile as trtexec does: it is a sample, never an interpolation."""
        ordered, count = sorted(samples), len(samples)
        p50, p90, p99 = (ordered[count - 1 - (100 - rank) * count // 100] for rank in (50, 90, 99))
        return cls(p50, p90, p99, fmean(ordered))


@dataclass(frozen=True)
class Median:
    """A median with its 95% interval, which assumes nothing about the shape of the noise."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Median":
        ordered, count = sorted(samples), len(samples)
        outside, chance = 0, 0.5**count  # that at most `outside` samples fall below the true median
        while (chance := chance + math.comb(count, outside + 1) / 2**count) <= 0.025:
            outside += 1
        return cls(median(ordered), ordered[outside], ordered[-1 - outside])

    @property
    def half_width(self) -> float:
        return max(self.high - self.value, self.value - self.low) / self.value


@dataclass(frozen=True)
class Timings(Generic[K, T]):
    """What each contender returned in each round that counts."""

    rounds: Sequence[Mapping[K, Sequence[T]]]
    milliseconds: Callable[[T], float]
    disturbed: bool = False  # too few rounds had the cores to themselves, so the others had to be counted

    def runs(self, name: K) -> list[T]:
        return [run for turns in self.rounds for run in turns[name]]

    def latency(self, name: K) -> Median:
        return Median.of(self._medians(name))

    def speedup(self, name: K, over: K) -> Median:
        """Returns the median of the rounds' own ratios."""
        return Median.of([slow / fast for slow, fast in zip(self._medians(over), self._medians(name), strict=True)])

    def comparable_latencies(self) -> dict[K, float]:
        """Returns each contender's median, after taking out how slow or quick each round was for them all."""
        medians = {name: self._medians(name) for name in self.rounds[0]}
        paces = [geometric_mean(times) for times in zip(*medians.values(), strict=True)]
        return {
            name: median(paces) * median(time / pace for time, pace in zip(times, paces, strict=True))
            for name, times in medians.items()
        }

    def is_noisy(self, name: K, over: K | None = None) -> bool:
        """Tells whether to distrust the speed-up of `name` over another or, without one, its latency.

        Short bursts of other work slow every long run, and miss most short ones. Where the system does not show
        them, as on a virtual machine, they still part the ratio of the medians from that of the quickest runs.
        """
        if over is None:
            return self.disturbed or self.latency(name).half_width > TOO_WIDE
        speedup = self.speedup(name, over)
        at_best = min(map(self.milliseconds, self.runs(over))) / min(map(self.milliseconds, self.runs(name)))
        return self.disturbed or max(speedup.half_width, abs(speedup.value / at_best - 1)) > TOO_WIDE

    def is_settled(self) -> bool:
        first, *others = self.rounds[0]
        medians = [self.latency(first), *(self.speedup(first, other) for other in others)]
        return all(each.half_width <= _NARROW for each in medians)

    def _medians(self, name: K) -> list[float]:
        return [median(map(self.milliseconds, turns[name])) for turns in self.rounds]


def time_in_turns(
    contenders: Mapping[K, Callable[[], T]],
    description: str,
    milliseconds: Callable[[Any], float] = float,
    *,
    seconds: float | None = None,
    rounds: int = 10,
) -> Timings[K, T]:
    """Times the contenders until their intervals are narrow, or until both `seconds` and `rounds` have passed.

    A contender runs once and returns a measurement, of which `milliseconds` reads the time. Warm-up runs are discarded.
    """
    limit = _TIME_LIMIT_S if seconds is None else seconds
    every: list[dict[K, list[T]]] = []
    quiet: list[dict[K, list[T]]] = []
    with progress.task(description):
        for run in contenders.values():
            _repeat(run, _WARM_UP_S, at_least=2)
        start = perf_counter()
        while len(every) < rounds or perf_counter() - start < limit:
            turns = {name: _turn(run) for name, run in contenders.items()}
            every.append({name: runs for name, (runs, _) in turns.items()})
            if all(had_the_cores for _, had_the_cores in turns.values()):
                quiet.append(every[-1])
            long_enough = len(quiet) >= _LEAST_ROUNDS and perf_counter() - start >= SECONDS * len(contenders)
            if long_enough and Timings(quiet, milliseconds).is_settled():
                break
    if len(quiet) >= _LEAST_ROUNDS or 2 * len(quiet) > len(every):
        return Timings(quiet, milliseconds)
    return Timings(every, milliseconds, disturbed=True)


def wall_ms(function: Callable[[], object]) -> Callable[[], float]:
    """Returns a contender that calls `function` and gives the milliseconds that it took."""

    def timed() -> float:
        start = perf_counter()
        function()
        return (perf_counter() - start) * 1000

    return timed


def _turn(run: Callable[[], T]) -> tuple[list[T], bool]:
    sleep(_SETTLE_S)
    start, waited = perf_counter(), seconds_kept_waiting()
    runs = _repeat(run, _TURN_S, at_least=1)
    return runs, seconds_kept_waiting() - waited <= _MOST_WAITING * (perf_counter() - start)


def _repeat(run: Callable[[], T], seconds: float, at_least: int) -> list[T]:
    results: list[T] = []
    end = perf_counter() + seconds
    while len(results) < at_least or perf_counter() < end:
        results.append(run())
    return results
