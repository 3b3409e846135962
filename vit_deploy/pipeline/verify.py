"""`verify`: proves an artefact on this machine, by its self-check and against the original model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vit_deploy import progress
from vit_deploy.accuracy.comparison import Comparison
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.labels import labelled_folder, read_labels
from vit_deploy.artefact.manifest import Manifest, SourceCheck, read_manifest
from vit_deploy.artefact.metrics import BlockDrift, Parity
from vit_deploy.artefact.spec import Outputs
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.plans import graph_beside
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks, naming_lack_of_memory
from vit_deploy.photos import BUILT_IN
from vit_deploy.pipeline.options import Weights, load_reference, require_export_extra
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import backend_named, open_model
from vit_deploy.runtime.model import Model
from vit_deploy.system.files import StrPath, printable

if TYPE_CHECKING:
    from vit_deploy.reference.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class ChangedAnswer:
    """A labelled image whose top class is not the original model's."""

    image: str
    label: str
    original: str
    artefact: str


@dataclass(frozen=True, kw_only=True)
class Verified:
    """True if every check passed."""

    engine: Path
    backend: str
    device: str
    passed: bool
    failures: tuple[str, ...]
    self_check_error: float | None  # the worst relative error; None if the self-check failed
    parity: tuple[Parity, ...] = ()
    parity_not_measured: str | None = None  # why `parity` is empty
    source_check: SourceCheck | None = None
    blocks: tuple[BlockDrift, ...] = ()
    changed: tuple[ChangedAnswer, ...] = ()  # with `labels`

    def __bool__(self) -> bool:
        return self.passed

    @property
    def verdict(self) -> str:
        """With no original to compare with, the self-check shows only that the artefact answers as it did at export."""
        if not self.passed:
            return "FAILED"
        return "self-check only" if self.parity_not_measured else "passed"


@naming_lack_of_memory()
def verify(
    engine: StrPath,
    *,
    images: StrPath | None = None,
    labels: StrPath | None = None,
    per_block: bool = False,
    model: Any = None,
    weights: Weights = None,
    backend: str | None = None,
    device: int = 0,
    max_top1_drop: float | None = None,
    preprocessing: Any = None,
) -> Verified:
    """Check `engine` against the budget that it was exported with. A miss is reported in the result, not raised.

    With `labels`, it also fails if its top-1 accuracy is more than `max_top1_drop` points under the original's.
    `preprocessing` is the transform that the export was given, to compare with that itself and not with its record.
    """
    if max_top1_drop is not None and labels is None:
        raise BadInput("`max_top1_drop` compares accuracies, which needs `labels`.")
    if max_top1_drop is not None and not (isinstance(max_top1_drop, Real) and 0 <= max_top1_drop <= 100):
        raise BadInput(f"`max_top1_drop` is in percentage points, from 0 to 100, not {max_top1_drop!r}.")
    path = Path(engine)
    manifest = read_manifest(path)
    table = None if labels is None else Path(labels)
    folder = labelled_folder(table, None if images is None else Path(images))
    paths = () if folder is None else ImageSet.of(folder).paths
    classes = None if table is None else read_labels(table, paths, manifest.labels)
    with _open(path, manifest, backend, device) as opened:
        result = _self_checked(path, opened)
        try:
            checkpoint = load_reference(manifest, model, weights, preprocessing)
        except MachineLacks as error:
            if per_block or any(option is not None for option in (folder, model, weights, preprocessing)):
                raise
            return replace(result, parity_not_measured=str(error))
        result = _compared(result, opened, manifest, checkpoint, folder, classes, per_block)
    return result if max_top1_drop is None else _held_to_accuracy(result, max_top1_drop)


def _held_to_accuracy(result: Verified, max_drop: float) -> Verified:
    for parity in result.parity:
        if parity.accuracy is not None and parity.reference_accuracy is not None:
            drop = 100 * (parity.reference_accuracy - parity.accuracy)
            if drop > max_drop + 1e-9:
                failure = f"top-1 accuracy is {drop:.2f} points under the original's, and {max_drop:g} are allowed"
                return replace(result, passed=False, failures=(*result.failures, failure))
    return result


def _open(path: Path, manifest: Manifest, backend: str | None, device: int) -> AbstractContextManager[Model]:
    target = backend_named(backend)
    if manifest.plan or manifest.float_type.runs_on_cpu or (target and target.on_gpu):
        return open_model(path, manifest, backend=backend, device=device)
    require_export_extra()
    from vit_deploy.accuracy.simulated import simulated_model

    return simulated_model(path, manifest)


def _self_checked(path: Path, model: Model) -> Verified:
    error, failures = None, []
    try:
        with progress.task("Running the self-check"):
            if model.require_manifest().text:
                model.text.open()
            error = selfcheck.check(model)
    except CheckFailed as failure:
        failures.append(str(failure))
    return Verified(
        engine=path,
        backend=model.backend,
        device=model.device_name,
        passed=not failures,
        failures=tuple(failures),
        self_check_error=error,
    )


def _compared(
    result: Verified,
    model: Model,
    manifest: Manifest,
    checkpoint: "Checkpoint",
    folder: Path | None,
    classes: list[int] | None,
    per_block: bool,
) -> Verified:
    from vit_deploy.accuracy.check import AccuracyCheck
    from vit_deploy.accuracy.drift import measure_drift
    from vit_deploy.accuracy.from_files import compare_from_files
    from vit_deploy.accuracy.parity import measure_parity, measure_rounded_parity
    from vit_deploy.graph import storage
    from vit_deploy.graph.narrow import with_rounding

    outputs = manifest.outputs if folder else _outputs_for_the_photographs(manifest)
    images = ImageSet.of(folder)
    check = AccuracyCheck(checkpoint, manifest.input, outputs, images, manifest.min_agreement, manifest.specs)
    budget = manifest.min_cosine if folder else _budget_for_the_photographs(manifest)
    if per_block and not manifest.architecture.depth:
        raise BadInput("This model was traced whole, so it has no blocks for `per_block` to compare. Leave it out.")
    parity, failures = [], list(result.failures)
    blocks: tuple[BlockDrift, ...] = ()
    try:
        result = replace(result, source_check=compare_from_files(model, checkpoint, images))
        if result.source_check and result.source_check.mismatch:
            failures.append(f"The artefact {result.source_check}. Export it again")
        comparisons = check.new_comparisons()
        parity.append(measure_parity(model, check, budget, classes, comparisons=comparisons))
        if classes:
            result = replace(result, changed=_changed(check.images, classes, comparisons["logits"], manifest.labels))
    except CheckFailed as failure:  # the runtime refuses to return NaN
        failures.append(str(failure))
    hides_rounding = (
        manifest.float_type.is_narrow and manifest.float_type.runs_on_cpu and not TARGETS[model.backend].on_gpu
    )
    if hides_rounding or per_block:
        with storage.reopened(_graph_of(result.engine, manifest)) as (graph, scratch):
            if hides_rounding:
                run = scratch.open(with_rounding(graph, manifest.float_type))
                parity.append(measure_rounded_parity(run, manifest.float_type, check, budget))
            if per_block:
                blocks = measure_drift(graph, manifest, scratch, check)
    failures += [failure for report in parity for failure in report.failures]
    return replace(result, passed=not failures, failures=tuple(failures), parity=tuple(parity), blocks=blocks)


def _changed(
    images: ImageSet, classes: Sequence[int], logits: Comparison, names: Sequence[str]
) -> tuple[ChangedAnswer, ...]:
    return tuple(
        ChangedAnswer(image=printable(str(path)), label=names[label], original=names[was], artefact=names[now])
        for path, label, was, now in zip(images.paths, classes, logits.expected_top1, logits.top1, strict=True)
        if was != now
    )


def _outputs_for_the_photographs(manifest: Manifest) -> Outputs:
    """A head of a few classes may give all six the same answer, which leaves no spread to judge its logits by."""
    outputs = manifest.outputs
    if manifest.parity[0].image_set == BUILT_IN:
        return outputs
    few = {name for name, spec in manifest.specs.items() if spec.is_few_values}
    return replace(outputs, judged=tuple(name for name in outputs.judged if name not in few))


def _budget_for_the_photographs(manifest: Manifest) -> float:
    """A lossy export is promised to meet its budget on images like the user's, and these six may be unlike them."""
    lossy = manifest.quantization is not None or any(manifest.merge_schedule)
    if not lossy or manifest.self_check is None or manifest.parity[0].image_set == BUILT_IN:
        return manifest.min_cosine
    budget = round(1 - manifest.self_check.tolerance**2 / 4, 6)  # twice the graph's own worst error on them
    if budget >= manifest.min_cosine:
        return manifest.min_cosine
    progress.note(
        f"The budget of {manifest.min_cosine} was met on {manifest.parity[0].image_set}; check it with `images`. "
        f"The built-in photographs are held to what the export measured on them: a cosine of {budget}."
    )
    return budget


def _graph_of(path: Path, manifest: Manifest) -> Path:
    if manifest.plan is None:
        return path
    graph = graph_beside(path, manifest.plan)
    if not graph.is_file() or read_manifest(graph).graph_hash != manifest.graph_hash:
        raise BadInput(f"`per_block` needs the graph that {path} was built from, {graph}, beside it.")
    progress.note(f"A plan does not show its inner tensors, so the blocks are those of {graph}, run on the CPU.")
    return graph
