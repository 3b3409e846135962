"""`tune`'s first step: list the candidates, and measure each one's accuracy in PyTorch on the search images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from vit_deploy import progress
from vit_deploy.accuracy.check import in_torch
from vit_deploy.accuracy.merge_search import ScheduleSearch, planner_for
from vit_deploy.artefact.layer_names import ATTENTION
from vit_deploy.artefact.manifest import Quantization
from vit_deploy.artefact.precisions import Precision
from vit_deploy.errors import CheckFailed
from vit_deploy.measure.candidates import Candidate
from vit_deploy.network.planner import Planner
from vit_deploy.network.schedule import merging_obstacle
from vit_deploy.network.vit import Network
from vit_deploy.pipeline.export import steps
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.pipeline.export.repair import Proved
from vit_deploy.pipeline.plans import Plan
from vit_deploy.quantize.calibration import Calibration, quantized
from vit_deploy.reference.checkpoint import torch_device

# Of the allowed error. Most of merging's error comes from a few hard images, which a small sample tends to lack, so its
# confidence bound alone would often let the winner miss the budget on other images.
_MERGING_MARGIN = 0.85


@dataclass
class Entry:
    """A candidate, with the export that makes it and as much as has been made so far."""

    candidate: Candidate
    job: ExportJob
    calibrated: tuple[Network, Quantization] | None = None
    saved: steps.Saved | None = None
    plan: Plan | None = None
    proved: Proved | None = None  # only after a repair, which has it timed again

    def record(self, **findings: Any) -> None:
        self.candidate = replace(self.candidate, **findings)


class _Base(NamedTuple):
    """What the merged candidates of one precision start from."""

    job: ExportJob
    search: ScheduleSearch
    layers: Calibration | None = None


def list_candidates(job: ExportJob, precisions: Sequence[Precision]) -> tuple[list[Entry], Planner | None]:
    """Returns each precision unmerged, and then merged: as far as the budget allows, and more gently.

    On a CPU, 8 bits usually gain more than merged FP32 could. So that is left to `merged_in_float`, in case the
    timings say otherwise, and the planner for it is returned too.
    """
    unmerged = [_unmerged(replace(job, precision=precision)) for precision in precisions]
    entries, bases = [entry for entry, _ in unmerged], [base for _, base in unmerged]
    if obstacle := merging_obstacle(job.checkpoint.model.arch, job.target, job.checkpoint.preprocessing.sizes):
        progress.note(f"Leaving token merging out. {obstacle}")
        return entries, None
    # One planner serves every precision. It probes the float network, where no rounding hides what merging adds.
    planner = planner_for(bases[0].search.network, job.check(job.split.search), job.target.merging)
    mergeable = [base for base in bases if base.search.trial(()).meets_budget]
    float_waits = job.target.integer_operators and len(mergeable) > 1
    for base in mergeable[float_waits:]:
        entries += _merged(base, planner)
    return entries, planner if float_waits else None


def merged_in_float(job: ExportJob, planner: Planner) -> list[Entry]:
    return _merged(_Base(job, _search(steps.rewrite(job).to(torch_device()), job)), planner)


def _merged(base: _Base, planner: Planner) -> list[Entry]:
    entries = [_entry(replace(base.job, schedule=each), base.search) for each in base.search.schedules(planner)]
    for entry in entries if base.layers else ():
        assert base.layers is not None
        calibration = steps.calibration_for(base.layers, entry.job)
        kept = steps.asked_in_float(calibration, entry.job)
        entry.calibrated = quantized(calibration, kept), steps.describe_quantization(calibration, kept, entry.job)
    return entries


def _unmerged(job: ExportJob) -> tuple[Entry, _Base]:
    network = steps.rewrite(job).to(torch_device())
    if not job.precision.quantized_type:
        search = _search(network, job)
        return _entry(job, search), _Base(job, search)
    calibration = steps.calibration_for(layers := steps.calibrate_layers(network, job), job)
    kept = calibration.in_float(())
    search = _search(quantized(calibration, kept), job)
    if not search.trial(()).meets_budget:
        try:
            kept = steps.layers_to_keep_float(calibration, job)
        except CheckFailed:
            entry = _entry(job, search)
            entry.record(outcome="missed the budget")
            return entry, _Base(job, search)
        search = _search(quantized(calibration, kept), job)
    quantization = steps.describe_quantization(calibration, kept, job)
    job = replace(job, keep_float=quantization.kept_float)
    entry = replace(_entry(job, search), calibrated=(search.network, quantization))
    if calibration.attention and calibration.format.is_integer:  # that error buys more time when spent on merging
        job = replace(job, keep_float=(*job.keep_float, f"blocks.*.{ATTENTION}"))
        search = _search(quantized(calibration, {*kept, *calibration.attention}), job)
    return entry, _Base(job, search, layers)


def _search(network: Network, job: ExportJob) -> ScheduleSearch:
    budget = 1 - _MERGING_MARGIN * (1 - job.min_cosine)
    return ScheduleSearch(network, job.check(job.split.search), budget, exact=not job.precision.quantized_type)


def _entry(job: ExportJob, search: ScheduleSearch) -> Entry:
    trial = search.trial(job.schedule)
    candidate = Candidate(
        precision=job.precision.name,
        merge_schedule=job.schedule,
        keep_float=job.keep_float,
        multiply_adds=trial.multiply_adds,
        mean_cosine=trial.mean_cosine,
        agreement=trial.agreement,
        top1=_top1(search.network, job),
    )
    return Entry(candidate, job)


def _top1(network: Network, job: ExportJob) -> float | None:
    """Returns the accuracy on the labelled images. It is only reported, since they are among those that judge."""
    if not job.classes:
        return None
    run = in_torch(network.merged(job.schedule))
    logits = job.check(job.split.judge).compare(run, "Measuring top-1", own_sizes=True)["logits"]
    return float(np.equal(logits.top1, job.classes).mean())
