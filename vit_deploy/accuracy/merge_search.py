"""Searches for the merge schedule that removes the most work within an accuracy budget."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vit_deploy.accuracy.check import AccuracyCheck, in_torch
from vit_deploy.network.schedule import make_schedule
from vit_deploy.network.vit import Network
from vit_deploy.network.work import layer_work


class Shape(NamedTuple):
    """From block `start` * n on, block b of n removes a share of its tokens in step with ((b + 1) / n) ** lateness."""

    start: float
    lateness: float


_SHAPES = (Shape(1 / 6, 0.75), Shape(1 / 6, 0), Shape(0, 0.5), Shape(0, 1.5), Shape(1 / 3, 0.75), Shape(1 / 2, 0.75))
_LEAST_MERGED = 0.03  # of a block's tokens; merging fewer takes about as long as it saves
_LEAST_WORK = 0.25
_COARSE_STEPS, _FINE_STEPS = 3, 6


@dataclass(frozen=True)
class Trial:
    schedule: tuple[int, ...]
    multiply_adds: int
    mean_cosine: float
    typical_error: float  # the geometric mean of 1 - cosine, which one bad image does not swing
    meets_budget: bool


class ScheduleSearch:
    def __init__(self, network: Network, check: AccuracyCheck, min_cosine: float) -> None:
        self._network, self._check, self._min_cosine = network, check, min_cosine
        self.trials: dict[tuple[int, ...], Trial] = {}

    def best_shape(self) -> Shape:
        """Compare the shapes at equal work, near where the budget runs out."""
        _, share = self._bisect(_SHAPES[0], _COARSE_STEPS)
        trials = {shape: self.trial(self.schedule(shape, share)) for shape in _SHAPES}
        reach = trials[_SHAPES[0]].multiply_adds * 1.01  # a very late shape may be unable to remove that much
        able = [shape for shape, trial in trials.items() if trial.multiply_adds <= reach]
        return min(able, key=lambda shape: trials[shape].typical_error)

    def least_share(self, shape: Shape) -> float:
        """The least share of the unmerged work at which this shape meets the budget."""
        return self._bisect(shape, _FINE_STEPS)[0]

    def schedule(self, shape: Shape, share: float) -> tuple[int, ...]:
        """The gentlest schedule of this shape that leaves at most this share of the work, or else its harshest."""
        arch, outputs = self._network.arch, self._network.outputs

        def at(strength: float) -> tuple[int, ...]:
            def wanted(block: int, left: int) -> int:
                count = round(left * strength * ((block + 1) / arch.depth) ** shape.lateness)
                return count if block >= int(shape.start * arch.depth) and count >= _LEAST_MERGED * left else 0

            return make_schedule(arch, outputs, wanted)

        if share >= 1:
            return ()
        gentle, harsh = 0.0, 16.0
        for _ in range(24):
            middle = (gentle + harsh) / 2
            gentle, harsh = (gentle, middle) if self._work(at(middle)) <= share * self._work(()) else (middle, harsh)
        return at(harsh)

    def trial(self, schedule: tuple[int, ...]) -> Trial:
        if schedule not in self.trials:
            work = self._work(schedule)
            comparisons = self._check.compare(
                in_torch(self._network.merged(schedule)), f"Trying {work / self._work(()):.0%} of the work"
            )
            errors = self._check.errors(comparisons)
            typical = float(np.exp(np.log(errors.clip(min=1e-12)).mean()))
            meets = not self._check.misses(comparisons, self._min_cosine, confident=True)
            self.trials[schedule] = Trial(schedule, work, 1 - float(errors.mean()), typical, meets)
        return self.trials[schedule]

    def _bisect(self, shape: Shape, steps: int) -> tuple[float, float]:
        """The least share known to meet the budget, and the middle of what is still unknown."""
        missing, meeting = _LEAST_WORK, 1.0
        for _ in range(steps):
            middle = (missing + meeting) / 2
            meets = self.trial(self.schedule(shape, middle)).meets_budget
            missing, meeting = (missing, middle) if meets else (middle, meeting)
        return meeting, (missing + meeting) / 2

    def _work(self, schedule: tuple[int, ...]) -> int:
        return sum(layer_work(self._network.arch, self._network.outputs, schedule).values())
