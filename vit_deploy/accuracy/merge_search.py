"""Searches for the merge schedule that saves the most time within an accuracy budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vit_deploy.accuracy.check import AccuracyCheck, Comparisons, in_torch
from vit_deploy.artefact.targets import MergingCosts
from vit_deploy.network.layers import TokenState
from vit_deploy.network.planner import Planner, thinning
from vit_deploy.network.schedule import blocks_that_can_merge
from vit_deploy.network.vit import Network
from vit_deploy.network.work import layer_work

_PROBED_IMAGES, _PROBED_BLOCKS = 16, 12
_PRICES = (0.3, 300)  # in units of the allowed error
_MOST_STEPS = 7
_TARGET_USE, _ENOUGH_USE = 0.97, 0.93  # shares of the budget
_GENTLER_USE, _GENTLER_PRICE = 0.85, 0.5  # of the error and of the price of the schedule that merges most
_NEAR_ENOUGH = 1.015  # times the work of a schedule that missed


@dataclass(frozen=True)
class Trial:
    schedule: tuple[int, ...]
    multiply_adds: int
    mean_cosine: float
    agreement: float | None
    budget_used: float
    meets_budget: bool


def planner_for(network: Network, check: AccuracyCheck, costs: MergingCosts) -> Planner:
    """Measures what merging a third of the patches costs in each block. Models differ in this a hundredfold."""
    arch, blocks = network.arch, blocks_that_can_merge(network.arch, network.outputs)
    count = min(math.ceil(arch.patches / 3), arch.patches // 2)
    if not count or not blocks:
        return Planner(arch, network.outputs, (), costs)
    probed = np.linspace(0, blocks - 1, min(blocks, _PROBED_BLOCKS)).round().astype(int).tolist()
    logs = []
    for comparisons in _probe(network, check, probed, count):
        typical = np.sqrt(check.errors(comparisons).clip(min=1e-12)).mean() ** 2  # one bad image does not decide
        logs.append(math.log(typical / thinning(arch, arch.tokens - count)))
    return Planner(arch, network.outputs, np.exp(np.interp(range(blocks), probed, logs)).tolist(), costs)


class _CachedBlock(nn.Module):
    """Stands for a block, which it runs only on an input other than the last one."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self._last: tuple[Tensor, tuple[Tensor, TokenState]] | None = None

    def forward(self, x: Tensor, state: TokenState) -> tuple[Tensor, TokenState]:
        if self._last is None or not torch.equal(x, self._last[0]):
            self._last = x, self.block(x, state)
        return self._last[1]


def _probe(network: Network, check: AccuracyCheck, blocks: Sequence[int], count: int) -> list[Comparisons]:
    """Merges in each of these blocks alone. The blocks before it are the same for all, and run once."""
    shared = [(f"blocks.{index}", _CachedBlock(block)) for index, block in enumerate(network.blocks)]
    runs = [in_torch(network.merged((*[0] * block, count)).with_layers(dict(shared[:block]))) for block in blocks]
    return check.compare_each(runs, "Finding the blocks where merging adds least error", _PROBED_IMAGES)


class ScheduleSearch:
    def __init__(self, network: Network, check: AccuracyCheck, min_cosine: float, *, exact: bool) -> None:
        """An `exact` network differs from the reference only where it merges."""
        self.network, self._check, self._min_cosine, self._exact = network, check, min_cosine, exact
        self.trials: dict[tuple[int, ...], Trial] = {}

    def schedules(self, planner: Planner) -> list[tuple[int, ...]]:
        """Returns the schedule that merges most within the budget, and a gentler one in case that fails later."""
        price = self.highest_price(planner)
        if not price or not (furthest := planner.schedule(price)):
            return []

        def gentler() -> list[Trial]:
            most = _GENTLER_USE * self.trial(furthest).budget_used
            return [t for t in self.trials.values() if t.schedule and t.meets_budget and t.budget_used < most]

        if not gentler():  # the search did not come across one
            while (schedule := planner.schedule(price)) == furthest:
                price *= _GENTLER_PRICE
            self.trial(schedule)
        found = sorted(gentler(), key=lambda trial: trial.multiply_adds)
        return [furthest, *(trial.schedule for trial in found[:1])]

    def highest_price(self, planner: Planner) -> float:
        """Returns the highest price at which the planner's schedule met the budget, or 0 if none did.

        The price is the error that saving all of the network's time would be worth: a higher one merges more.
        """
        low, high = (math.log(bound * (1 - self._min_cosine)) for bound in _PRICES)
        guess, passed, failed = (low + high) / 2, None, None
        for _ in range(_MOST_STEPS):
            trial = self.trial(planner.schedule(math.exp(guess)))
            if trial.meets_budget:
                low, passed = guess, trial
            else:
                high, failed = guess, trial
            if passed and failed and passed.multiply_adds <= _NEAR_ENOUGH * failed.multiply_adds:
                break
            if passed and passed.budget_used >= _ENOUGH_USE:
                break
            # The error grows about as the price does. A miss that this share does not explain is bisected.
            explained = trial.budget_used > 0 and (trial.meets_budget or trial.budget_used > 1)
            guess = guess + math.log(_TARGET_USE / trial.budget_used) if explained else (low + high) / 2
            guess = min(
                max(guess, low + (margin := (high - low) * (0.3 if passed and failed else 0.03))), high - margin
            )
        return math.exp(low) if passed else 0

    def trial(self, schedule: tuple[int, ...]) -> Trial:
        """Returns the accuracy with this schedule, which takes one pass over the images the first time."""
        if schedule not in self.trials:
            check, work = self._check, self._work(schedule)
            step = f"Checking accuracy with tokens merged to {work / self._work(()):.0%} of the work"
            comparisons = check.compare(
                in_torch(self.network.merged(schedule)),
                step if schedule else "Checking accuracy without merging",
                _PROBED_IMAGES if self._exact and not schedule else None,
            )
            output = check.agreement_output(comparisons)
            self.trials[schedule] = Trial(
                schedule=schedule,
                multiply_adds=work,
                mean_cosine=1 - float(check.errors(comparisons).mean()),
                agreement=output.agreement if output else None,
                budget_used=check.budget_used(comparisons, self._min_cosine),
                meets_budget=not check.misses(comparisons, self._min_cosine, confident=True),
            )
        return self.trials[schedule]

    def _work(self, schedule: tuple[int, ...]) -> int:
        return sum(layer_work(self.network.arch, self.network.outputs, schedule).values())
