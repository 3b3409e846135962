"""Top-1 accuracy, and how far it could be off on other images of the same kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_Z = 1.96  # for 95%


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A share, or a difference of two, with its 95% interval."""

    value: float
    low: float
    high: float


def accuracy(is_right: Sequence[bool]) -> Estimate:
    """The interval is Wilson's, which holds near 100% too."""
    count, share = len(is_right), float(np.mean(is_right))
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return Estimate(value=share, low=max(centre - reach, 0), high=min(centre + reach, 1))


def gain(is_right: Sequence[bool], was_right: Sequence[bool]) -> Estimate:
    """Both answered the same images, so only those on which they differ count. The interval is Agresti and Min's."""
    now, before, count = np.array(is_right), np.array(was_right), len(is_right) + 2
    won, lost = int((now & ~before).sum()), int((before & ~now).sum())
    centre = (won - lost) / count
    reach = _Z * math.sqrt(won + lost + 1 - (won - lost) ** 2 / count) / count
    return Estimate(value=(won - lost) / len(is_right), low=max(centre - reach, -1), high=min(centre + reach, 1))
