"""What `tune` does: list the candidates, drop those over the budget, time the rest, and prove the winner."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from vit_deploy import progress
from vit_deploy.artefact.precisions import Precision
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.errors import CheckFailed, VitDeployError
from vit_deploy.measure import timing
from vit_deploy.measure.candidates import Candidate, best_of
from vit_deploy.measure.estimate import Card, work_of
from vit_deploy.pipeline.export import proving, repair, steps
from vit_deploy.pipeline.export.backends import backends_to_time, time_on_backends, with_bf16_if_accurate
from vit_deploy.pipeline.export.exported import Exported
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.pipeline.tune.candidates import Entry, list_candidates, merged_in_float

_MERGED_AT_BEST = 0.6  # of the unmerged time, within the usual budgets


def publish_fastest(
    job: ExportJob, precisions: Sequence[Precision], card: Card | None
) -> tuple[list[Candidate], Exported]:
    """Publishes the fastest candidate within the budget, and returns what became of each.

    With a `card`, times are estimated for it. The loop repeats only if a finalist cannot be built, if merged FP32
    might still win, or if the winner fails on the images that judge it or has to be repaired.
    """
    (entries, planner), failure = list_candidates(job, precisions), "None of them could be built."
    while finalists := _finalists(entries):
        for finalist in finalists:
            _export(finalist)
        if any(finalist.candidate.outcome for finalist in finalists):
            continue
        if card:
            _estimate(finalists, card)
        else:
            _time(finalists, job)
        fastest = best_of([finalist.candidate for finalist in finalists])
        if planner and _MERGED_AT_BEST * entries[0].candidate.cost < fastest.cost:
            entries, planner = [*entries, *merged_in_float(entries[0].job, planner)], None
            continue
        winner = next(finalist for finalist in finalists if finalist.candidate is fastest)
        try:
            proved = winner.proved or _prove(winner)
        except CheckFailed as error:
            failure = str(error).partition("\n")[0]
            progress.note(f"{fastest.name} was the fastest, but failed its check. {failure}")
            winner.record(outcome="missed on the held-out images")
            continue
        if proved.saved.manifest.repair and not winner.proved:  # it may no longer be the fastest
            winner.saved, winner.plan, winner.proved = proved.saved, proved.plan, proved
            continue
        for finalist in finalists:
            finalist.record(outcome="chosen" if finalist is winner else "slower")
        return [entry.candidate for entry in entries if entry.candidate.outcome], proved.publish()
    raise CheckFailed(f"No candidate meets the budget. {failure}\nLower {job.budget_options}.")


def _finalists(entries: Sequence[Entry]) -> list[Entry]:
    """Returns, of those not yet dropped, each precision's unmerged candidate and the one that merges most."""
    finalists: dict[tuple[str, bool], Entry] = {}
    for entry in entries:
        if entry.candidate.outcome is None:
            finalists.setdefault((entry.candidate.precision, bool(entry.candidate.merge_schedule)), entry)
    return list(finalists.values())


def _export(entry: Entry) -> None:
    """Makes the very files that are published if the candidate wins, or drops it."""
    if entry.saved:
        return
    job = replace(entry.job, folder=Path(mkdtemp(dir=entry.job.folder)))
    try:
        with progress.task(f"Exporting {entry.candidate.name}"):
            network, quantization = entry.calibrated or steps.quantize(steps.rewrite(job), job)
            graph = steps.trace(network, job)
            entry.calibrated = None
            del network  # the next steps need its memory
            saved = steps.save(steps.lower(steps.simplify(graph, job), job), quantization, job)
            entry.saved, entry.plan = saved, steps.build(saved)
    except VitDeployError as error:
        if entry.candidate.is_plain:  # what stops the plain graph stops them all
            raise
        progress.note(f"Leaving {entry.candidate.name} out. {error}")
        entry.record(outcome="missed the budget" if isinstance(error, CheckFailed) else "could not be built")


def _time(finalists: Sequence[Entry], job: ExportJob) -> None:
    """Records each finalist's latency on its fastest backend."""
    artefacts, backends = [], backends_to_time(job.target)
    for entry in finalists:
        saved, plan = entry.saved, entry.plan
        assert saved is not None
        manifest = with_bf16_if_accurate(saved.path, saved.manifest, backends, saved.job)
        entry.saved = replace(saved, manifest=manifest)
        artefacts.append((plan.path, plan.manifest(manifest)) if plan else (saved.path, manifest))
    fastest = time_on_backends(artefacts, backends, job, job.batch.opt, timing.SECONDS)
    for entry, (latency, backend) in zip(finalists, fastest, strict=True):
        entry.record(latency_ms=latency, backend=backend.name)


def _estimate(finalists: Sequence[Entry], card: Card) -> None:
    for entry in finalists:
        assert entry.saved is not None
        entry.record(estimated_ms=card.milliseconds(work_of(entry.saved.manifest), entry.job.batch.opt))


def _prove(winner: Entry) -> repair.Proved:
    """Holds the winner to the budget on the images that judge: on its target, and on the backend that was fastest."""
    saved, backend = winner.saved, winner.candidate.backend
    assert saved is not None
    progress.inform(f"Checking {winner.candidate.name} on {len(saved.job.split.judge.paths)} held-out images.")
    if backend and not TARGETS[backend].on_gpu:
        saved = steps.on_backend(saved, TARGETS[backend])
    saved = steps.add_text(saved)
    return repair.prove_or_repair(winner.plan, saved, proving.prove(saved))
