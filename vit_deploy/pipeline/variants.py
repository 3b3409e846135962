"""`tune`'s search within one precision, in PyTorch: the candidate without merging, and those with."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from vit_deploy import progress
from vit_deploy.accuracy.check import in_torch
from vit_deploy.accuracy.images import ImageSet, Split
from vit_deploy.accuracy.merge_search import ScheduleSearch, planner_for
from vit_deploy.artefact.layer_names import ATTENTION
from vit_deploy.artefact.manifest import Quantization
from vit_deploy.artefact.precisions import Precision
from vit_deploy.errors import CheckFailed
from vit_deploy.measure.candidates import Candidate
from vit_deploy.network.planner import Planner
from vit_deploy.network.vit import Network
from vit_deploy.pipeline import steps
from vit_deploy.pipeline.job import ExportJob
from vit_deploy.quantize.calibration import calibrate, quantized
from vit_deploy.quantize.formats import format_for
from vit_deploy.quantize.search import least_to_keep_float
from vit_deploy.reference.checkpoint import torch_device

Draft = tuple[Network, Quantization]

_SEARCH_IMAGES = 128
_SCALE_IMAGES = 64
_SEARCH_MARGIN = 0.95  # of the allowed error, so that the winner is likely to be confirmed at the first try
_GENTLER = (0.6, 0.25)  # of its price, for the candidates that stand by in case it is not


def search_split(job: ExportJob) -> Split:
    """The search sees none of the images that judge the result."""
    assert job.split is not None
    name, paths = job.split.fitting.name, job.split.fitting.paths
    count = min(len(paths) // 3, _SCALE_IMAGES)
    spare = job.split.held_out.paths if job.min_agreement else ()  # others judge
    return Split(ImageSet(name, paths[:count]), ImageSet(name, (paths[count:] + spare)[:_SEARCH_IMAGES]))


class Variants:
    def __init__(self, job: ExportJob, precision: Precision) -> None:
        self._job, self._split = replace(job, precision=precision), search_split(job)
        self._check, self._budget = job.check(self._split.held_out), 1 - _SEARCH_MARGIN * (1 - job.min_cosine)
        self.draft: Draft | None = None  # the unmerged network with the trial scales
        network = steps.rewrite(self._job).to(torch_device())
        self._plain, self._mergeable = (
            self._quantized(network) if precision.quantized_type else [self._variant(network, ())] * 2
        )

    def unmerged(self) -> Candidate:
        return self._plain.candidate(())

    def planner(self) -> Planner:
        """Where merging hurts least depends on the model, so one precision's serves the others."""
        return planner_for(self._mergeable.network, self._check, self._job.target.merging)

    def merged(self, planner: Planner) -> Iterator[Candidate]:
        """Those within the budget: as far as it allows, and then ever more gently. Each is tried when asked for."""
        trials = self._mergeable.trials
        price = trials.highest_price(planner) if trials.trial(()).meets_budget else 0
        for schedule in dict.fromkeys(planner.schedule(share * price) for share in (1, *_GENTLER)):
            if schedule and trials.trial(schedule).meets_budget and self._worth_calibrating(schedule):
                yield self._mergeable.candidate(schedule)

    def _worth_calibrating(self, schedule: tuple[int, ...]) -> bool:
        """An 8-bit export ends with this check on its held-out images, which is far quicker than calibrating."""
        job = self._job
        if not job.precision.quantized_type or job.min_agreement:  # whose export is held to the search's images
            return True
        assert job.split is not None
        check, run = job.check(job.split.held_out), in_torch(self._mergeable.network.merged(schedule))
        misses = check.misses(check.compare(run, "Trying it on the held-out images"), job.min_cosine, confident=True)
        if misses:
            progress.inform(
                f"Merging {sum(schedule)} tokens in {job.precision} misses on the held-out images: {misses[0]}."
            )
        return not misses

    def _variant(self, network: Network, keep_float: tuple[str, ...]) -> "_Variant":
        return _Variant(self._job, network, keep_float, self._budget)

    def _quantized(self, network: Network) -> list["_Variant"]:
        """As it stands, and for merging."""
        job, fitting = self._job, self._split.fitting.paths
        calibration = calibrate(network, fitting, format_for(job.precision, job.target), job.attention_blocks)
        plain, linears = self._variant(quantized(calibration, ()), ()), tuple[str, ...]()
        kept = frozenset[str]()
        if not plain.trials.trial(()).meets_budget:
            with suppress(CheckFailed):  # its trial says by how much
                kept = least_to_keep_float(calibration, fitting, self._check, self._budget)
                linears = tuple(name for name in calibration.rounded if name in kept)
                attention = (name for name in calibration.attention if name in kept)
                plain = self._variant(quantized(calibration, kept), (*linears, *attention))
        self.draft = plain.network, steps.describe_quantization(calibration, kept, job)
        if not calibration.attention or not calibration.format.is_integer:
            return [plain] * 2
        # The error of INT8 attention buys more time when it is spent on merging.
        in_float = quantized(calibration, {*linears, *calibration.attention})
        return [plain, self._variant(in_float, (*linears, f"blocks.*.{ATTENTION}"))]


class _Variant:
    def __init__(self, job: ExportJob, network: Network, keep_float: tuple[str, ...], budget: float) -> None:
        self._job, self.network, self._keep_float = job, network, keep_float
        check = job.check(search_split(job).held_out)
        self.trials = ScheduleSearch(network, check, budget, exact=not job.precision.quantized_type)

    def candidate(self, schedule: tuple[int, ...]) -> Candidate:
        trial = self.trials.trial(schedule)
        return Candidate(
            precision=self._job.precision.name,
            merge_schedule=schedule,
            keep_float=self._keep_float,
            multiply_adds=trial.multiply_adds,
            mean_cosine=trial.mean_cosine,
            agreement=trial.agreement,
            top1=self._top1(schedule),
            outcome="slower" if trial.meets_budget else "missed the budget",
        )

    def _top1(self, schedule: tuple[int, ...]) -> float | None:
        job = self._job
        if not job.classes.keys() >= set(job.images.paths):
            return None
        logits = job.check(job.images).compare(in_torch(self.network.merged(schedule)), "Measuring top-1")["logits"]
        return float(np.equal(logits.top1, [job.classes[path] for path in job.images.paths]).mean())
