"""`tune`'s steps: find each precision's finalists, export them, time or estimate them, and prove the winner."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from vit_deploy import progress
from vit_deploy.artefact.precisions import PRECISIONS, Precision
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.builder import kernel_work
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import CheckFailed, MachineLacks, VitDeployError
from vit_deploy.measure import timing
from vit_deploy.measure.candidates import Candidate, best_of
from vit_deploy.measure.estimate import Card
from vit_deploy.network.schedule import merging_obstacle
from vit_deploy.pipeline import steps
from vit_deploy.pipeline.exported import Exported
from vit_deploy.pipeline.job import ExportJob
from vit_deploy.pipeline.plans import Plan
from vit_deploy.pipeline.variants import Draft, Variants, search_split
from vit_deploy.runtime.backend import backend_of
from vit_deploy.runtime.loading import open_model
from vit_deploy.runtime.timing import timed_run

_ROUNDS = 20  # finalists differ by a few percent, less than a shared machine drifts in one long round
_BEHIND = 1.25  # times the fastest so far; such a finalist is timed again on its better backend alone
_FIRST_ROUNDS = 3  # enough to tell precisions apart
# A finer precision may merge to this share of the other's work, if that one's rounding uses none or all of the budget.
_HOPE = 0.85, 0.55


@dataclass(frozen=True)
class Finalist:
    """A candidate with the very files that are published if it wins."""

    candidate: Candidate
    saved: steps.Saved | None = None
    plan: Plan | None = None
    standby: Iterable[Candidate] = ()  # gentler ones, exported only if this one is not confirmed
    is_draft: bool = False  # with the trial scales; if it wins, it is exported in full and timed again


Measure = Callable[[Sequence[Finalist], int], list[Finalist]]  # in so many rounds


def search(job: ExportJob, precisions: Sequence[Precision], measure: Measure) -> list[Finalist]:
    """Each precision unmerged, and from the fastest down, merged as far as the budget allows while that could win."""
    variants = [Variants(job, precision) for precision in precisions]
    finalists = [exported(each.unmerged(), job, each.draft) for each in variants]
    if obstacle := merging_obstacle(job.checkpoint.model.arch, job.target):
        progress.note(f"Leaving token merging out. {obstacle}")
        return finalists
    finalists, planner = measure(finalists, _FIRST_ROUNDS), variants[0].planner()
    plain = [(f.candidate, each) for f, each in zip(finalists, variants, strict=True) if f.saved]
    least, hope = min((candidate.cautious_cost for candidate, _ in plain), default=0.0), 0.0
    for candidate, each in sorted(plain, key=lambda pair: pair[0].cautious_cost):
        if candidate.cautious_cost * hope > least:
            progress.inform(f"{candidate.name} is too far behind for merging to make it the fastest.")
        elif merged := _first_to_export(each.merged(planner), job):
            finalists.append(merged)
            if merged.saved:
                reach = merged.candidate.multiply_adds / candidate.multiply_adds
                hope = reach * float(np.interp(candidate.mean_cosine, (job.min_cosine, 1), _HOPE[::-1]))
                least = min(least, candidate.cautious_cost * reach)
    return finalists


def _first_to_export(candidates: Iterable[Candidate], job: ExportJob) -> Finalist | None:
    """Or else the last that failed."""
    rest, finalist = iter(candidates), None
    for candidate in rest:
        if (finalist := exported(candidate, job)).saved:
            return replace(finalist, standby=rest)
    return finalist


def exported(candidate: Candidate, job: ExportJob, draft: Draft | None = None) -> Finalist:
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
            network, quantization = draft or steps.quantize(steps.rewrite(job), job)
            graph = steps.trace(network.with_layers({}), job)
            del network
            saved = steps.save(steps.lower(steps.simplify(graph, job), job), quantization, job)
            return Finalist(candidate, saved, steps.build(saved), is_draft=bool(draft))
    except VitDeployError as error:
        if candidate.is_plain:  # what stops the plain graph stops them all
            raise
        progress.note(f"Leaving {candidate.name} out. {error}")
        missed = isinstance(error, CheckFailed)
        return Finalist(replace(candidate, outcome="missed on the held-out images" if missed else "could not be built"))


def backends_to_time(job: ExportJob) -> list[str]:
    """The target's own, and any other that runs the same files."""
    names: list[str] = [job.target.name]
    for other in TARGETS.values():
        if other is not job.target and other.integer_operators and job.target.integer_operators:
            try:
                backend_of(other).require(other)
                names.append(other.name)
            except MachineLacks as error:
                progress.note(f"The {other.name} backend may be faster, and is not timed. {error}")
    return names


def timed(job: ExportJob, backends: Sequence[str], finalists: Sequence[Finalist], rounds: int) -> list[Finalist]:
    batch, gpu = job.check(search_split(job).held_out).inputs(range(job.batch.opt)), gpu_for(job.target)
    leader = min((finalist.candidate.latency_ms or math.inf for finalist in finalists), default=0)
    with ExitStack() as stack:
        timers = {}
        for index, finalist in enumerate(finalists):
            if (saved := finalist.saved) is None:
                continue
            plan = finalist.plan
            path, manifest = (plan.path, plan.manifest(saved.manifest)) if plan else (saved.path, saved.manifest)
            known = finalist.candidate.backend if (finalist.candidate.latency_ms or 0) > _BEHIND * leader else None
            for backend in [known] if known else backends:
                try:
                    model = open_model(path, manifest, backend=backend, device=gpu.index if gpu else 0)
                    timers[index, backend] = partial(timed_run, stack.enter_context(model), batch)
                except VitDeployError as error:
                    if backend == job.target.name:
                        raise
                    progress.note(f"{finalist.candidate.name} is not timed on {backend}. {error}")
        runs = timing.interleave(
            timers, "Timing", rounds=rounds, seconds=timing.SECONDS * rounds / _ROUNDS, least_runs=1
        )
    latencies = timing.steady_medians(
        {key: [[run.total_ms for run in turn] for turn in each] for key, each in runs.items()}
    )
    results = list(finalists)
    for (index, backend), latency in sorted(latencies.items(), key=lambda item: -item[1]):  # the fastest comes last
        candidate = replace(finalists[index].candidate, latency_ms=latency, backend=backend)
        results[index] = replace(finalists[index], candidate=candidate)
    return results


def estimated(card: Card, finalists: Sequence[Finalist], rounds: int) -> list[Finalist]:
    def with_estimate(finalist: Finalist) -> Finalist:
        if not (saved := finalist.saved) or finalist.candidate.estimated_ms:
            return finalist
        job = saved.job
        capability = job.capabilities[0] if job.capabilities else card.compute_capability
        kernels = kernel_work(saved.path, job.target, job.precision, capability, job.batch.opt)
        return replace(finalist, candidate=replace(finalist.candidate, estimated_ms=card.milliseconds(kernels)))

    return list(map(with_estimate, finalists))


def publish_best(finalists: Sequence[Finalist], job: ExportJob, measure: Measure) -> tuple[list[Candidate], Exported]:
    """The best one that holds on the job's images, and what became of each."""
    finalists, last_failure = measure(finalists, _ROUNDS), "None met the budget on the search's images."
    while standing := [finalist.candidate for finalist in finalists if finalist.candidate.outcome == "slower"]:
        candidates = [finalist.candidate for finalist in finalists]
        finalist = finalists[position := candidates.index(winner := best_of(standing))]
        if finalist.is_draft:
            finalists[position] = exported(replace(winner, latency_ms=None, estimated_ms=None, backend=None), job)
            finalists = measure(finalists, _ROUNDS)
            continue
        progress.inform(f"Confirming {winner.name} on {len(job.images.paths)} held-out images.")
        assert finalist.saved is not None
        try:
            proof = steps.prove(finalist.saved)
            if winner.backend not in (None, job.target.name):
                other = steps.prove(finalist.saved, TARGETS[str(winner.backend)])
                proof = replace(proof, parity=(*proof.parity, *other.parity))
            plan = steps.prove_plan(finalist.plan, finalist.saved, proof)
        except CheckFailed as failure:
            progress.note(last_failure := str(failure).partition("\n")[0])
            finalists[position] = Finalist(replace(winner, outcome="missed on the held-out images"))
            if gentler := _first_to_export(finalist.standby, job):
                finalists = measure([*finalists, gentler], _ROUNDS)
        else:
            candidates[position] = replace(winner, outcome="chosen")
            return candidates, steps.publish(finalist.saved, proof, plan)
    raise CheckFailed(f"No candidate meets the budget. {last_failure}\nLower {job.budget_options}.")
