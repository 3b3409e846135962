"""How far a median of timings can be trusted, and timing until it can."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Generic, TypeVar

from vit_deploy import progress
from vit_deploy.measure import timing
from vit_deploy.system.cpus import seconds_kept_waiting

T = TypeVar("T")

LEAST_ROUNDS = 6  # the fewest that have a 95% interval
NARROW = 0.03  # an interval's half-width at which measuring stops
TOO_WIDE = 0.08
_TURN_S = 0.25  # short, so that both sides of a ratio meet the same machine
_TIME_LIMIT_S = 30.0
_ROUNDS_PAST_THE_LIMIT = 10  # for batches so slow that the time is up sooner
_MOST_WAITING = 0.1  # of a turn's length, summed over this process's threads


@dataclass(frozen=True)
class Estimate:
    """A median with its 95% interval, which assumes no shape of the noise."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        ordered, count = sorted(samples), len(samples)
        outside, chance = 0, 0.5**count  # that at most `outside` samples fall below the true median
        while (chance := chance + math.comb(count, outside + 1) / 2**count) <= 0.025:
            outside += 1
        return cls(median(ordered), ordered[outside], ordered[-1 - outside])

    @property
    def half_width(self) -> float:
        return max(self.high - self.value, self.value - self.low) / self.value


@dataclass(frozen=True)
class Race(Generic[T]):
    """What each contender returned in each round that counts."""

    rounds: Sequence[Mapping[str, Sequence[T]]]
    milliseconds: Callable[[T], float]
    disturbed: bool = False  # other work took the cores in so many rounds that those had to be counted

    def runs(self, name: str) -> list[T]:
        return [run for turns in self.rounds for run in turns[name]]

    def latency(self, name: str) -> Estimate:
        return Estimate.of(self._medians(name))

    def speedup(self, name: str, over: str) -> Estimate:
        return Estimate.of([slow / fast for slow, fast in zip(self._medians(over), self._medians(name), strict=True)])

    def is_noisy(self, estimate: Estimate) -> bool:
        return self.disturbed or estimate.half_width > TOO_WIDE

    def _medians(self, name: str) -> list[float]:
        return [median(map(self.milliseconds, turns[name])) for turns in self.rounds]


def race(
    contenders: Mapping[str, Callable[[], T]],
    description: str,
    milliseconds: Callable[[T], float],
    wanted: Callable[[Race[T]], Sequence[Estimate]],
    *,
    seconds: float | None = None,
) -> Race[T]:
    """Take turns until the `wanted` estimates are narrow, or the time is up.

    A round in which this process waited for a core is left out. A busy machine slows each contender by another factor,
    so such rounds can agree closely on a wrong ratio.
    """
    limit = _TIME_LIMIT_S if seconds is None else seconds
    every: list[dict[str, list[T]]] = []
    quiet: list[dict[str, list[T]]] = []
    with progress.task(description):
        for run in contenders.values():
            timing.warm_up(run)
        start = perf_counter()
        while len(every) < _ROUNDS_PAST_THE_LIMIT or perf_counter() - start < limit:
            turns = {name: _turn(run) for name, run in contenders.items()}
            every.append({name: runs for name, (runs, _) in turns.items()})
            if all(undisturbed for _, undisturbed in turns.values()):
                quiet.append(every[-1])
            long_enough = len(quiet) >= LEAST_ROUNDS and perf_counter() - start >= timing.SECONDS * len(contenders)
            if long_enough and all(estimate.half_width <= NARROW for estimate in wanted(Race(quiet, milliseconds))):
                break
    return Race(quiet, milliseconds) if len(quiet) >= LEAST_ROUNDS else Race(every, milliseconds, disturbed=True)


def _turn(run: Callable[[], T]) -> tuple[list[T], bool]:
    timing.settle()
    start, waited = perf_counter(), seconds_kept_waiting()
    runs = timing.repeat(run, _TURN_S, 1)
    return runs, seconds_kept_waiting() - waited <= _MOST_WAITING * (perf_counter() - start)
