"""`tune`'s steps: find each precision's finalists, export them, time or estimate them, and prove the winner."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from vit_deploy import progress
from vit_deploy.accuracy.images import ImageSet, Split
from vit_deploy.accuracy.merge_search import ScheduleSearch, planner_for
from vit_deploy.engine.builder import kernel_work
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import CheckFailed, VitDeployError
from vit_deploy.layer_names import ATTENTION
from vit_deploy.measure.candidates import Candidate, best_of
from vit_deploy.measure.estimate import Card
from vit_deploy.measure.timing import interleave, steady_medians
from vit_deploy.network.schedule import merging_obstacle
from vit_deploy.network.vit import Network
from vit_deploy.pipeline import steps
from vit_deploy.pipeline.exported import Exported
from vit_deploy.pipeline.job import ExportJob
from vit_deploy.pipeline.plans import Plan
from vit_deploy.precisions import PRECISIONS, Precision
from vit_deploy.quantize.calibration import calibrate, quantized
from vit_deploy.quantize.formats import format_for
from vit_deploy.quantize.search import least_to_keep_float
from vit_deploy.reference.checkpoint import torch_device
from vit_deploy.runtime.loading import open_model
from vit_deploy.runtime.timing import timed_run

_SEARCH_IMAGES = 128
_SCALE_IMAGES = 64
_ROUNDS = 20  # finalists differ by a few percent, less than a shared machine drifts in one long round
_SEARCH_MARGIN = 0.95  # of the allowed error, so that the winner is likely to be confirmed at the first try
_GENTLER = 0.6  # of its price, for the finalist that stands by in case it is not


@dataclass(frozen=True)
class Finalist:
    """A candidate with the very files that are published if it wins."""

    candidate: Candidate
    saved: steps.Saved | None = None
    plan: Plan | None = None


def search_split(job: ExportJob) -> Split:
    """The search sees none of the job's held-out images."""
    assert job.split is not None
    name, paths = job.split.fitting.name, job.split.fitting.paths
    count = min(len(paths) // 3, _SCALE_IMAGES)
    return Split(ImageSet(name, paths[:count]), ImageSet(name, paths[count:][:_SEARCH_IMAGES]))


def search(job: ExportJob, precisions: Sequence[Precision]) -> Iterator[Candidate]:
    """For each precision: unmerged, merged as far as the budget allows, and a little less."""
    split, budget = search_split(job), 1 - _SEARCH_MARGIN * (1 - job.min_cosine)
    planner = None  # where merging hurts least depends on the model, not on the precision
    if obstacle := merging_obstacle(job.checkpoint.model.arch, job.target):
        progress.note(f"Leaving token merging out. {obstacle}")
    for precision in precisions:
        (plain, plain_kept), (network, kept) = _unmerged(replace(job, precision=precision), split, budget)
        trials = ScheduleSearch(network, job.check(split.held_out), budget)
        unmerged = trials if plain is network else ScheduleSearch(plain, job.check(split.held_out), budget)
        found = [(unmerged.trial(()), plain_kept)]
        if not obstacle and trials.trial(()).meets_budget:
            planner = planner or planner_for(network, job.check(split.held_out), job.target.merging)
            price = trials.highest_price(planner)
            schedules = dict.fromkeys(planner.schedule(share * price) for share in (_GENTLER, 1))
            found += [(trials.trial(schedule), kept) for schedule in schedules if schedule]
        for trial, keep_float in found:
            yield Candidate(
                precision=precision.name,
                merge_schedule=trial.schedule,
                keep_float=keep_float,
                multiply_adds=trial.multiply_adds,
                mean_cosine=trial.mean_cosine,
                outcome="slower" if trial.meets_budget else "missed the budget",
            )


def exported(candidate: Candidate, job: ExportJob) -> Finalist:
    if candidate.outcome != "slower":
        return Finalist(candidate)
    job = replace(
        job,
        precision=PRECISIONS[candidate.precision],
        schedule=candidate.merge_schedule,
        keep_float=candidate.keep_float,
        may_keep_more_float=False,  # that would be searching on the held-out images
        folder=Path(mkdtemp(dir=job.folder)),
    )
    try:
        with progress.task(f"Exporting {candidate.name}"):
            network, quantization = steps.quantize(steps.rewrite(job), job)
            graph = steps.trace(network, job)
            del network
            saved = steps.save(steps.lower(steps.simplify(graph, job), job), quantization, job)
            return Finalist(candidate, saved, steps.build(saved))
    except VitDeployError as error:
        if candidate.is_plain:  # what stops the plain graph stops them all
            raise
        progress.note(f"Leaving {candidate.name} out. {error}")
        missed = isinstance(error, CheckFailed)
        return Finalist(replace(candidate, outcome="missed on the held-out images" if missed else "could not be built"))


def timed(finalists: Sequence[Finalist], job: ExportJob) -> list[Finalist]:
    batch, gpu = job.check(search_split(job).held_out).inputs(range(job.batch.opt)), gpu_for(job.target)
    with ExitStack() as stack:
        timers = {}
        for finalist in finalists:
            if saved := finalist.saved:
                plan = finalist.plan
                path, manifest = (plan.path, plan.manifest(saved.manifest)) if plan else (saved.path, saved.manifest)
                model = open_model(path, manifest, backend=job.target.name, device=gpu.index if gpu else 0)
                timers[finalist.candidate] = partial(timed_run, stack.enter_context(model), batch)
        rounds = interleave(timers, "Timing", rounds=_ROUNDS, least_runs=1)
    latencies = steady_medians({c: [[run.total_ms for run in runs] for runs in each] for c, each in rounds.items()})
    return [replace(f, candidate=replace(f.candidate, latency_ms=latencies.get(f.candidate))) for f in finalists]


def estimated(finalist: Finalist, card: Card) -> Finalist:
    if not (saved := finalist.saved):
        return finalist
    job = saved.job
    capability = job.capabilities[0] if job.capabilities else card.compute_capability
    kernels = kernel_work(saved.path, job.target, job.precision, capability, job.batch.opt)
    return replace(finalist, candidate=replace(finalist.candidate, estimated_ms=card.milliseconds(kernels)))


def publish_best(finalists: Sequence[Finalist], job: ExportJob) -> tuple[list[Candidate], Exported]:
    """The best one that holds on the job's images, and what became of each."""
    candidates = [finalist.candidate for finalist in finalists]
    last_failure = "None met the budget on the search's images."
    while standing := [candidate for candidate in candidates if candidate.outcome == "slower"]:
        position = candidates.index(winner := best_of(standing))
        progress.inform(f"Confirming {winner.name} on {len(job.images.paths)} held-out images.")
        finalist = finalists[position]
        assert finalist.saved is not None
        try:
            proof = steps.prove(finalist.saved)
            plan = steps.prove_plan(finalist.plan, finalist.saved, proof)
        except CheckFailed as failure:
            progress.note(last_failure := str(failure).partition("\n")[0])
            candidates[position] = replace(winner, outcome="missed on the held-out images")
        else:
            candidates[position] = replace(winner, outcome="chosen")
            return candidates, steps.publish(finalist.saved, proof, plan)
    raise CheckFailed(f"No candidate meets a cosine of {job.min_cosine}. {last_failure}\nLower `min_cosine`.")


def _unmerged(job: ExportJob, split: Split, budget: float) -> list[tuple[Network, tuple[str, ...]]]:
    """The network in the job's precision and the layers that it keeps in float: as it stands, and for merging."""
    network = steps.rewrite(job).to(torch_device())
    if not job.precision.quantized_type:
        return [(network, ())] * 2
    calibration = calibrate(network, split.fitting.paths, format_for(job.precision, job.target), job.attention_blocks)
    try:
        kept = least_to_keep_float(calibration, split.fitting.paths, job.check(split.held_out), budget)
    except CheckFailed:  # its trial will say by how much
        kept = frozenset()
    plain = quantized(calibration, kept), tuple(n for n in (*calibration.rounded, *calibration.attention) if n in kept)
    if not calibration.attention or not calibration.format.is_integer:
        return [plain] * 2
    # The error of INT8 attention buys more time when it is spent on merging.
    linears = tuple(name for name in calibration.rounded if name in kept)
    return [plain, (quantized(calibration, {*linears, *calibration.attention}), (*linears, f"blocks.*.{ATTENTION}"))]
