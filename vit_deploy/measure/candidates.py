"""The settings that `tune` weighs against each other."""

from dataclasses import dataclass
from typing import Literal

from vit_deploy.artefact.precisions import PRECISIONS, PrecisionName
from vit_deploy.measure.estimate import WORST_ERROR

Outcome = Literal["chosen", "slower", "missed the budget", "missed on the held-out images", "could not be built"]

_WORTHWHILE_GAIN = 1.03  # a lossier candidate has to be this much faster to be preferred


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
    estimated_ms: float | None = None  # where it could not be timed
    outcome: Outcome | None = None  # None only while `tune` has not decided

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


def best_of(candidates: list[Candidate]) -> Candidate:
    """Returns the most accurate of those that are as fast as the fastest, to within noise or an estimate's error."""
    fastest = min(candidates, key=lambda candidate: candidate.cost)
    margin = WORST_ERROR if fastest.estimated_ms else _WORTHWHILE_GAIN
    near = (candidate for candidate in candidates if candidate.cost <= fastest.cost * margin)
    return max(near, key=lambda candidate: candidate.mean_cosine)
