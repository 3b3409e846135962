"""The settings that `tune` weighs against each other."""

from dataclasses import dataclass
from typing import Literal

from vit_deploy.artefact.precisions import PRECISIONS, PrecisionName

Outcome = Literal["chosen", "slower", "missed the budget", "missed on the held-out images", "could not be built"]

_WORTHWHILE_GAIN = 1.03  # a lossier candidate has to be this much faster to be preferred
_DOUBT = 1.3  # an estimated gain from 8 bits has been wrong by this much; see benchmarks/estimates.py


@dataclass(frozen=True, kw_only=True)
class Candidate:
    precision: PrecisionName
    merge_schedule: tuple[int, ...] = ()
    keep_float: tuple[str, ...] = ()
    multiply_adds: int
    mean_cosine: float  # on the search's images
    agreement: float | None = None  # likewise
    top1: float | None = None  # on the labelled images that judge; it plays no part in the choice
    backend: str | None = None  # the fastest of those that it was timed on
    latency_ms: float | None = None  # the median; None if it was not timed
    estimated_ms: float | None = None  # from its kernels, where it could not be timed
    outcome: Outcome = "slower"

    @property
    def name(self) -> str:
        merging = f", {sum(self.merge_schedule)} tokens merged" if self.merge_schedule else ""
        return f"{self.precision.upper()}{merging}"

    @property
    def is_plain(self) -> bool:
        return not PRECISIONS[self.precision].quantized_type and not self.merge_schedule

    @property
    def cost(self) -> float:
        return self.latency_ms or self.estimated_ms or self.multiply_adds

    @property
    def cautious_cost(self) -> float:
        return self.cost * (_DOUBT if self.estimated_ms and PRECISIONS[self.precision].quantized_type else 1)


def best_of(candidates: list[Candidate]) -> Candidate:
    """The most accurate of those that are as fast as the fastest, to within noise."""
    least = min(candidate.cautious_cost for candidate in candidates)
    near = (candidate for candidate in candidates if candidate.cautious_cost <= least * _WORTHWHILE_GAIN)
    return max(near, key=lambda candidate: candidate.mean_cosine)
