"""Where a graph passes on the CPU and its plan fails on a GPU, finds a form of it that TensorRT gets right."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from vit_deploy import progress
from vit_deploy.accuracy.images import ImageSet, halves
from vit_deploy.accuracy.parity import measure_parity
from vit_deploy.artefact.manifest import Repair
from vit_deploy.engine.gpus import Gpu, gpu_for
from vit_deploy.errors import BadInput, CheckFailed, writing
from vit_deploy.graph import storage
from vit_deploy.measure import timing
from vit_deploy.pipeline.export import proving, publishing, steps
from vit_deploy.pipeline.export.backends import time_on_backends
from vit_deploy.pipeline.export.bug_report import write_bug_report
from vit_deploy.pipeline.export.exported import Exported
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.pipeline.export.safer_forms import Change, SaferForms
from vit_deploy.pipeline.plans import Plan
from vit_deploy.quantize.search import MAX_FLOAT_SHARE, fewest_changes
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import open_model

BUILDS = 10  # after so many, the search finishes the bisection that it is in, and stops
_BUILDS_BEFORE_GIVING_UP = 20  # or after so many, if too much of the work would still leave the precision


@dataclass(frozen=True)
class Proved:
    """What is ready to be published."""

    saved: steps.Saved
    proof: proving.Proof
    plan: Plan | None

    def publish(self) -> Exported:
        return replace(publishing.publish(self.saved, self.proof, self.plan), repair=self.saved.manifest.repair)


def prove_or_repair(plan: Plan | None, saved: steps.Saved, proof: proving.Proof) -> Proved:
    """Proves the plan where a GPU here can run it. If it is wrong, returns a repaired graph and plan, or raises."""
    try:
        return Proved(saved, proof, proving.prove_plan(plan, saved, proof))
    except CheckFailed as error:
        assert plan is not None
        failure = str(error).partition("\n")[0].replace(str(plan.path), "The plan")
    job, gpu = saved.job, gpu_for(saved.job.target, plan.info)
    assert gpu is not None
    progress.note(f"The graph is right on the CPU, and its plan is wrong on {gpu.name}. {failure}")
    with storage.reopened(saved.path, job.folder) as (graph, scratch):
        search = _Search(SaferForms(saved, graph), saved, proof, plan, gpu)
        try:
            repaired = search.run()
        except _NoRepair as reason:
            report = write_bug_report(graph, scratch, saved, plan, gpu, failure)
            raise CheckFailed(
                f"{job.target.title} {plan.info.version} compiles this model wrongly for {gpu.name}, and {reason}. "
                f"{report} has the smallest graph that fails, with its input and the versions, for a report to NVIDIA. "
                f"It holds some or all of your weights, and may hold your images.\n{failure}\n{_cures(job)}"
            ) from None
    return search.recorded(repaired, failure)


class _NoRepair(Exception):
    pass


class _Search:
    def __init__(self, forms: SaferForms, saved: steps.Saved, proof: proving.Proof, plan: Plan, gpu: Gpu) -> None:
        self._forms, self._job, self._proof, self._gpu = forms, saved.job, proof, gpu
        self._wrong = self._best = saved, plan
        self._changes: list[Change] = []  # that the best has
        self._looked_at: list[ImageSet] = []
        self._builds = 0

    def run(self) -> Proved:
        """Searches on the first images that show the fault. It goes on to others if the result is still wrong."""
        reason = "no images that a search may use show the fault"
        for images, unseen in _images_to_search(self._job):
            if self._is_right(*self._best, images):
                continue
            self._looked_at.append(images)
            self._narrow_down()
            saved, plan = self._best
            proof = proving.prove(saved)
            try:
                return Proved(saved, proof, proving.prove_plan(plan, saved, proof, unseen))
            except CheckFailed:
                reason = "the form that passed the search failed on other images"
                if unseen:  # half of those that judge have been seen, so the rest must stay unseen
                    break
        raise _NoRepair(reason)

    def recorded(self, repaired: Proved, failure: str) -> Proved:
        """Times the repaired plan against the wrong one, and puts the changes and their cost in the manifest."""
        job, first = self._job, self._wrong[0].manifest
        plans = [(plan.path, plan.manifest(saved.manifest)) for saved, plan in (self._wrong, self._best)]
        (before, _), (after, _) = time_on_backends(plans, [job.target], job, job.batch.opt, timing.SECONDS)
        repair = Repair(
            failure=failure,
            gpu=self._gpu.name,
            changes=self._forms.layers_by_form(self._changes),
            builds=self._builds,
            batch=job.batch.opt,
            latency_ms=after,
            wrong_latency_ms=before,
        )
        progress.note(f"The plan was repaired: {repair.described_changes}. {repair.described_cost}.")
        with writing(job.folder):
            for name in first.text_files:
                (job.folder / name).replace(repaired.saved.path.with_name(name))
        manifest = replace(repaired.saved.manifest, repair=repair, text=first.text, text_files=first.text_files)
        return replace(repaired, saved=replace(repaired.saved, manifest=manifest))

    def _narrow_down(self) -> None:
        earlier = self._changes
        kinds = [[change for change in kind if change not in earlier] for kind in self._forms.kinds()]

        def is_too_much(changes: Sequence[Change]) -> bool:
            return self._forms.share_leaving([*earlier, *changes]) > MAX_FLOAT_SHARE

        found = fewest_changes(
            kinds,
            passes=lambda changes: self._passes([*earlier, *changes]),
            goes_on=lambda changes: self._builds < (_BUILDS_BEFORE_GIVING_UP if is_too_much(changes) else BUILDS),
        )
        if found is None:
            raise _NoRepair("no safer form of it passes")
        if is_too_much(found):
            raise _NoRepair(f"it is right only with over half of the work out of {self._job.precision}")

    def _passes(self, changes: list[Change]) -> bool:
        """Keeps the files of the last form that passed, as another build of it might choose other kernels."""
        self._builds += 1
        count = sum(map(len, self._forms.layers_by_form(changes).values()))
        with writing(self._job.folder):
            folder = Path(mkdtemp(dir=self._job.folder))
        with progress.task(f"Repairing the plan: build {self._builds}, with {count} layers in a safer form"):
            saved = self._forms.save(changes, folder)
            plan = self._build(saved)
            if not plan or not all(self._is_right(saved, plan, images) for images in self._looked_at):
                shutil.rmtree(folder, ignore_errors=True)
                return False
        if self._best is not self._wrong:
            shutil.rmtree(self._best[0].job.folder, ignore_errors=True)
        self._best, self._changes = (saved, plan), changes
        return True

    def _build(self, saved: steps.Saved) -> Plan | None:
        try:
            with progress.muted():
                return steps.compile_saved(saved)
        except BadInput as error:
            progress.note(f"One safer form could not be built. {error}")
            return None

    def _is_right(self, saved: steps.Saved, plan: Plan, images: ImageSet) -> bool:
        """The first graph's self-check serves every form, which differ from it by less than its own rounding."""
        job = self._job
        with open_model(plan.path, plan.manifest(self._proof.of(saved)), device=self._gpu.index) as model:
            try:
                if job.split.judge != ImageSet.of(None):
                    selfcheck.check(model)
                return not measure_parity(model, job.check(images), job.min_cosine).failures
            except CheckFailed:
                return False


def _images_to_search(job: ExportJob) -> Iterator[tuple[ImageSet, ImageSet | None]]:
    """Yields images for the search. Where they are half of those that judge, the other half comes with them."""
    split, photos = job.split, ImageSet.of(None)
    if split.search != split.judge:
        yield split.search, None
    elif split.judge != photos:
        yield photos, None
    first, second = halves(split.judge, job.checkpoint.preprocessing)
    for seen, unseen in ((first, second), (second, first)) if second.paths else ():
        yield seen, replace(unseen, name=f"{unseen.name} (held out of the repair)")


def _cures(job: ExportJob) -> str:
    cures = ["another release of TensorRT", "`target='cuda'`"]
    if job.float_type.is_narrow and job.has_fp32_products:
        cures.insert(0, "a higher `precision`")
    return f"Try {', or '.join(cures)}."
