"""Searches for the merge schedule that saves the most time within an accuracy budget."""

import math
from dataclasses import dataclass

import numpy as np

from vit_deploy import progress
from vit_deploy.accuracy.check import AccuracyCheck, in_torch
from vit_deploy.network.planner import Planner, thinning
from vit_deploy.network.schedule import blocks_that_can_merge
from vit_deploy.network.vit import Network
from vit_deploy.network.work import layer_work
from vit_deploy.targets import MergingCosts

_PROBED_IMAGES, _PROBED_BLOCKS = 16, 12
_PRICES = (0.3, 300)  # in units of the allowed error
_STEPS = 7


@dataclass(frozen=True)
class Trial:
    schedule: tuple[int, ...]
    multiply_adds: int
    mean_cosine: float
    agreement: float | None
    meets_budget: bool


def planner_for(network: Network, check: AccuracyCheck, costs: MergingCosts) -> Planner:
    """Measures what merging a third of the patches costs in each block. Models differ in this a hundredfold."""
    arch, blocks = network.arch, blocks_that_can_merge(network.arch, network.outputs)
    count = min(math.ceil(arch.patches / 3), arch.patches // 2)
    if not count or not blocks:
        return Planner(arch, network.outputs, (), costs)
    probed, logs = np.linspace(0, blocks - 1, min(blocks, _PROBED_BLOCKS)).round().astype(int).tolist(), []
    for block in progress.track(probed, "Finding where merging hurts least"):
        run = in_torch(network.merged((*[0] * block, count)))
        errors = check.errors(check.compare(run, f"Merging in block {block}", _PROBED_IMAGES))
        typical = np.sqrt(errors.clip(min=1e-12)).mean() ** 2  # one bad image counts, but does not decide
        logs.append(math.log(typical / thinning(arch, arch.tokens - count)))
    return Planner(arch, network.outputs, np.exp(np.interp(range(blocks), probed, logs)).tolist(), costs)


class ScheduleSearch:
    def __init__(self, network: Network, check: AccuracyCheck, min_cosine: float) -> None:
        self._network, self._check, self._min_cosine = network, check, min_cosine
        self.trials: dict[tuple[int, ...], Trial] = {}

    def highest_price(self, planner: Planner) -> float:
        """The highest at which the planner's schedule was seen to meet the budget; 0 if none did."""
        low, high = (bound * (1 - self._min_cosine) for bound in _PRICES)
        highest = 0.0
        for _ in range(_STEPS):
            middle = math.sqrt(low * high)
            if self.trial(planner.schedule(middle)).meets_budget:
                low = highest = middle
            else:
                high = middle
        return highest

    def trial(self, schedule: tuple[int, ...]) -> Trial:
        if schedule not in self.trials:
            work = self._work(schedule)
            comparisons = self._check.compare(
                in_torch(self._network.merged(schedule)), f"Trying {work / self._work(()):.0%} of the work"
            )
            meets = not self._check.misses(comparisons, self._min_cosine, confident=True)
            cosine, answering = 1 - float(self._check.errors(comparisons).mean()), self._check.answering(comparisons)
            self.trials[schedule] = Trial(schedule, work, cosine, answering.agreement if answering else None, meets)
        return self.trials[schedule]

    def _work(self, schedule: tuple[int, ...]) -> int:
        return sum(layer_work(self._network.arch, self._network.outputs, schedule).values())
