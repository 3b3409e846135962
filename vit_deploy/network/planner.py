"""Where to merge and how much: the schedule that best trades time for predicted error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from vit_deploy.artefact.spec import Architecture, Outputs
from vit_deploy.artefact.targets import MergingCosts
from vit_deploy.network.work import block_work, blocks_needed

_MOST_LEVELS = 48  # token counts that are considered
_GROWTH = 2.4  # fitted on ViT-B/16, where it predicts schedules of two to four points to within a quarter


def thinning(arch: Architecture, tokens: int) -> float:
    """Merging from a down to b tokens adds an error of the block's sensitivity times thinning(b) - thinning(a)."""
    return float(math.log(arch.patches / (tokens - arch.prefix_tokens)) ** _GROWTH)


@dataclass(frozen=True)
class Planner:
    arch: Architecture
    outputs: Outputs
    sensitivities: Sequence[float]  # of each block that can merge
    costs: MergingCosts

    def schedule(self, price: float) -> tuple[int, ...]:
        """The best one if saving all of the network's time were worth an error of `price`."""
        arch, costs, depth = self.arch, self.costs, blocks_needed(self.arch, self.outputs)
        step = costs.multiple * math.ceil(arch.tokens / costs.multiple / _MOST_LEVELS)

        @cache
        def work(block: int, tokens: int, merged: int) -> float:
            products = sum(block_work(arch, self.outputs, block, tokens, merged).values())
            return products + costs.point * work(0, tokens, 0) if merged else products

        worth = price / sum(work(block, arch.tokens, 0) for block in range(depth))

        @cache
        def best(block: int, tokens: int, points: int) -> tuple[float, tuple[int, ...]]:
            if block == len(self.sensitivities):
                return worth * sum(work(later, tokens, 0) for later in range(block, depth)), ()
            fewest = tokens - (tokens - arch.prefix_tokens) // 2
            ways = []
            for left in (tokens, *(range(math.ceil(fewest / step) * step, tokens, step) if points else ())):
                rest, counts = best(block + 1, left, points - (left < tokens and costs.most_points is not None))
                error = self.sensitivities[block] * (thinning(arch, left) - thinning(arch, tokens))
                ways.append((error + worth * work(block, tokens, tokens - left) + rest, (tokens - left, *counts)))
            return min(ways)

        schedule = best(0, arch.tokens, costs.most_points or 1)[1]
        return schedule if any(schedule) else ()
