"""The steps that hold a saved graph, and its plan, to the accuracy budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from tempfile import NamedTemporaryFile

from vit_deploy import progress
from vit_deploy.accuracy.check import RecordedRun, Run
from vit_deploy.accuracy.drift import measure_drift
from vit_deploy.accuracy.from_files import compare_from_files, cost_of_changes
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.parity import measure_parity, measure_rounded_parity
from vit_deploy.accuracy.simulated import simulated_model
from vit_deploy.accuracy.worst import draw_worst
from vit_deploy.artefact.manifest import Manifest, SelfCheck, SourceCheck, write_manifest
from vit_deploy.artefact.metrics import Parity, allowed_relative_error
from vit_deploy.artefact.precisions import MERGED_MIN_COSINE
from vit_deploy.artefact.targets import CPU, OPENVINO, TARGETS, Target
from vit_deploy.errors import CheckFailed, VitDeployError, writing
from vit_deploy.graph import storage
from vit_deploy.graph.narrow import with_rounding
from vit_deploy.images.sizes import Size
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.pipeline.export.steps import Saved, choose_backend, on_backend
from vit_deploy.pipeline.memory import release_memory
from vit_deploy.pipeline.plans import Plan, run_plan
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import load, open_model
from vit_deploy.runtime.model import Model
from vit_deploy.sources.sizes import self_check_sizes

_MAX_TOLERANCE = 0.7  # an unrelated answer has a relative error of about 1.4


@dataclass(frozen=True)
class Proof:
    parity: tuple[Parity, ...]
    self_check: SelfCheck
    source_check: SourceCheck | None = None

    def of(self, saved: Saved) -> Manifest:
        return replace(saved.manifest, parity=self.parity, self_check=self.self_check, source_check=self.source_check)


class _DefaultBackendMissed(CheckFailed):
    """Raised where the export can do without that backend, or without its BF16."""


def prove_on_the_fastest(saved: Saved) -> tuple[Saved, Proof]:
    """A faster backend, and its BF16, are only choices of ours. One that misses the budget gives way to the next."""
    while True:
        try:
            return saved, prove(saved)
        except _DefaultBackendMissed as error:
            quantization = saved.manifest.quantization
            in_bf16 = quantization is not None and quantization.bf16_allowed
            dropped = "BF16 between the 8-bit layers" if in_bf16 else f"The {saved.manifest.fastest_backend} backend"
            progress.note(f"{dropped} was faster, but is not accurate enough, so load does without it: {error}.")
        if quantization and in_bf16:
            manifest = replace(saved.manifest, quantization=replace(quantization, bf16_allowed=False))
            saved = choose_backend(replace(saved, manifest=manifest), tries_bf16=False)
        else:
            saved = on_backend(saved, saved.job.target)


def prove(saved: Saved) -> Proof:
    """Holds the saved file to the budget on its target's backend, and on the one that `load` will take."""
    job = saved.job
    own = CPU if job.target.builder else job.target
    backends = dict.fromkeys([own.name, saved.manifest.fastest_backend or own.name])
    parities, answers = zip(*(_prove_on(saved, TARGETS[name]) for name in backends), strict=True)
    photos, runs, sizes = (
        job.check(ImageSet.of(None)),
        list(chain(*answers)),
        self_check_sizes(job.checkpoint.preprocessing),
    )
    expected = [photos.expected(rows, photos.pixels(rows, size)) for rows, size in _self_check_rows(job)]
    self_check = selfcheck.record_each(runs[0], _tolerance(runs, expected, job), job.specs, sizes)
    proof = Proof(tuple(chain(*parities)), self_check)
    return replace(proof, source_check=_prove_from_files(saved, proof.of(saved)))


def _self_check_rows(job: ExportJob) -> list[tuple[list[int], Size | None]]:
    sizes: Sequence[Size | None] = self_check_sizes(job.checkpoint.preprocessing) or [None for _ in PHOTOS]
    return [([row % len(PHOTOS)], size) for row, size in enumerate(sizes)]


def _prove_from_files(saved: Saved, manifest: Manifest) -> SourceCheck | None:
    """Opens the saved graph as a user's program will, and holds it to the source from image files to answers."""
    job, source = saved.job, saved.job.checkpoint.source
    if source is None:
        return None
    release_memory()
    write_manifest(saved.path, manifest)
    backend = (manifest.fastest_backend or CPU.name) if job.target.builder or not job.target.on_gpu else job.target.name
    with (
        load(saved.path, backend=backend, check=False)
        if job.float_type.runs_on_cpu
        else simulated_model(saved.path, manifest, job.folder)
    ) as model:
        check = compare_from_files(model, job.checkpoint, job.split.judge)
    if check.mismatch:
        raise CheckFailed(
            f"The export {check}. Nothing was written.\n"
            "Say how images are prepared with `preprocessing`, and please report this with the model's configs."
        )
    return replace(check, cost_of_changes=cost_of_changes(source, job.outputs, job.split.judge))


def _prove_on(saved: Saved, backend: Target) -> tuple[list[Parity], list[list[storage.Arrays]]]:
    """Also returns what each run answers for the built-in photographs."""
    release_memory()
    job = saved.job
    photos = job.check(ImageSet.of(None))
    wanted = [photos.inputs(rows, size)[0] for rows, size in _self_check_rows(job)]
    opens = backend.on_gpu or job.float_type.runs_on_cpu
    with (
        open_model(saved.path, saved.manifest, backend=backend.name)
        if opens
        else simulated_model(saved.path, saved.manifest, job.folder)
    ) as model:
        run = RecordedRun(model.run, wanted)
        parity, answers = [_parity(model, job, run, saved)], [run.answers()]
    if job.float_type.is_narrow and opens and not backend.on_gpu:
        with storage.reopened(saved.path, job.folder) as (graph, scratch):
            run = RecordedRun(scratch.open(with_rounding(graph, job.float_type)), wanted)
            rounded = measure_rounded_parity(run, job.float_type, job.check(job.split.judge), job.min_cosine)
            parity.append(_passing(rounded, job, model, run))
            answers.append(run.answers())
    return parity, answers


def prove_plan(plan: Plan | None, saved: Saved, proof: Proof, unseen: ImageSet | None = None) -> Plan | None:
    """Where a GPU here can run it. If a search saw some of the images that judge, the `unseen` must also pass alone."""
    job = saved.job

    def measure(model: Model) -> tuple[Parity, ...]:
        reports = [measure_parity(model, job.check(job.split.judge), job.min_cosine, job.classes)]
        if unseen:
            reports.append(measure_parity(model, job.check(unseen), job.min_cosine))
        for parity in reports:
            if parity.failures:
                raise CheckFailed(f"It missed the budget on {parity.image_set}: {'; '.join(parity.failures)}.")
        return tuple(reports)

    return plan and run_plan(plan, proof.of(saved), measure)


def _parity(model: Model, job: ExportJob, run: Run, saved: Saved) -> Parity:
    """A miss that no approximation explains is traced to its block."""
    parity = measure_parity(model, job.check(job.split.judge), job.min_cosine, job.classes, run)
    quantization = saved.manifest.quantization
    is_optional = model.backend != job.target.name or (
        model.backend == OPENVINO.name and quantization and quantization.bf16_allowed
    )
    if parity.failures and job.target.integer_operators and is_optional:
        raise _DefaultBackendMissed(parity.failures[0])
    is_exact = not (job.precision.quantized_type or job.schedule)
    if parity.failures and is_exact and job.checkpoint.model.arch.depth:
        with storage.reopened(saved.path, job.folder) as (graph, scratch):
            blocks = measure_drift(graph, saved.manifest, scratch, job.check(ImageSet.of(None)))
        first = next((each.block for each in blocks if each.mean_cosine < job.min_cosine), None)
        where = f"it first differs at {first}" if first else "every block agrees, so it differs after them"
        parity = replace(parity, failures=(*parity.failures, where))
    return _passing(parity, job, model, run)


def _tolerance(runs: list[list[storage.Arrays]], expected: list[storage.Arrays], job: ExportJob) -> float:
    """Another device rounds its own way, so it may differ from this graph by about as much as both do from FP32."""
    own_error = max(
        float(errors.max())
        for answers in runs
        for pair in zip(answers, expected, strict=True)
        for errors in selfcheck.errors_by_output(job.specs, *pair).values()
    )
    usual_error = allowed_relative_error(MERGED_MIN_COSINE if job.schedule else job.precision.min_cosine)
    return round(min(max(2 * own_error, usual_error), _MAX_TOLERANCE), 4)


def _passing(parity: Parity, job: ExportJob, model: Model, run: Run) -> Parity:
    if parity.failures:
        cures = ["less `merge_tokens`"] if job.schedule else []
        if job.precision.quantized_type:
            cures += ["`keep_float`", "a higher `precision`"]
        elif not job.has_fp32_products:
            cures.append("`target='tensorrt'` with `keep_fp32`")
        elif job.float_type.is_narrow:
            cures += ["`keep_fp32`", "a higher `precision`"]
        if job.checkpoint.preprocessing.sizes:
            cures.append("one `size` or a narrower range")
        raise CheckFailed(
            f"The export missed its accuracy budget on {parity.image_set} ({parity.backend}), "
            f"so nothing was written: {'; '.join(parity.failures)}.\n"
            f"Try {', '.join([*cures, f'a lower {job.budget_options}'])}." + _picture_of_worst(parity, job, model, run)
        )
    return parity


def _picture_of_worst(parity: Parity, job: ExportJob, model: Model, run: Run) -> str:
    """Returns what to add to the error. A picture that cannot be made must not hide the failure."""
    try:
        if (worst := draw_worst(model, run, job.checkpoint, job.split.judge.paths, parity)) is None:
            return ""
        with writing("a temporary file"), NamedTemporaryFile(prefix="vit-deploy-", suffix=".jpg", delete=False) as file:
            worst[1].save(file, "JPEG", quality=90)
    except VitDeployError as error:
        return f"\nThe worst image could not be drawn. {error}"
    return f"\n{file.name} shows both answers for the worst image, {worst[0].name}."
