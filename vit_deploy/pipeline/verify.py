"""`verify`: proves an artefact on this machine, by its self-check and against the original model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vit_deploy import progress
from vit_deploy.accuracy.comparison import Comparison
from vit_deploy.accuracy.given import Given, given_images
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.top1 import Estimate
from vit_deploy.artefact.manifest import Manifest, SourceCheck, read_manifest
from vit_deploy.artefact.metrics import BlockDrift, Parity
from vit_deploy.artefact.spec import Outputs
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.plans import graph_beside
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks, naming_lack_of_memory
from vit_deploy.photos import BUILT_IN
from vit_deploy.pipeline import gates
from vit_deploy.pipeline.arguments import Images
from vit_deploy.pipeline.options import Weights, load_reference, require_export_extra
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import artefact_at, backend_named, open_model
from vit_deploy.runtime.model import Model
from vit_deploy.summaries.text import as_text
from vit_deploy.summaries.verify import verify_summary
from vit_deploy.system.arguments import checked_arguments
from vit_deploy.system.files import StrPath

if TYPE_CHECKING:
    from vit_deploy.reference.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class ChangedAnswer:
    """A labelled image whose top class is not the original model's."""

    image: str
    label: str
    original: str
    artefact: str


@dataclass(frozen=True, kw_only=True, repr=False)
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
    top1: Estimate | None = None  # likewise
    baseline: gates.BaselineComparison | None = None

    def __repr__(self) -> str:
        return as_text([*verify_summary(self), *self.failures])

    def __bool__(self) -> bool:
        return self.passed

    @property
    def verdict(self) -> str:
        """With no original to compare with, the self-check shows only that the artefact answers as it did at export."""
        if not self.passed:
            return "FAILED"
        if not self.parity_not_measured:
            return "passed"
        return "passed, without the original" if self.top1 or self.baseline else "self-check only"


@checked_arguments
@naming_lack_of_memory()
def verify(
    engine: StrPath,
    *,
    images: Images = None,
    labels: Images = None,
    per_block: bool = False,
    model: Any = None,
    weights: Weights = None,
    backend: str | None = None,
    device: int = 0,
    max_top1_drop: float | None = None,
    preprocessing: Any = None,
    min_top1: float | None = None,
    baseline: StrPath | None = None,
) -> Verified:
    """Check `engine` against the budget that it was exported with. A miss is reported in the result, not raised.

    With `labels`, it also fails if its top-1 accuracy is under `min_top1` percent, or more than `max_top1_drop` points
    under that of the `baseline`, an earlier artefact, or with none under the original's. Those need no PyTorch.
    `preprocessing` is the transform that the export was given, to compare with that itself and not with its record.
    """
    gates.check_gates(min_top1, max_top1_drop)
    gate = "`max_top1_drop`" if max_top1_drop is not None else "`min_top1`" if min_top1 is not None else None
    path, earlier = artefact_at(engine, backend), None if baseline is None else artefact_at(baseline, backend)
    manifest, old = read_manifest(path), read_manifest(earlier) if earlier else None
    if earlier and earlier.samefile(path):
        raise BadInput(f"The `baseline` is {path} itself. Name the artefact that it is to replace.")
    with ExitStack() as stack:
        given = stack.enter_context(given_images(images, labels, needs_labels=bool(gate)))
        if gate and given.labels is None:
            raise BadInput(f"{gate} measures accuracy, which needs `labels`.")
        classes = gates.true_classes(given, manifest, old)
        opened = stack.enter_context(_open(path, manifest, backend, device))
        result = _self_checked(path, opened)
        # Images with nothing else to be compared with, and a drop with no baseline, are for the original too.
        has_no_other = not earlier and given.images and (classes is None or max_top1_drop is not None)
        needs_original = per_block or has_no_other or any(each is not None for each in (model, weights, preprocessing))
        try:
            checkpoint = load_reference(manifest, model, weights, preprocessing)
        except MachineLacks as error:
            if needs_original:
                raise
            result = replace(result, parity_not_measured=str(error))
        else:
            result = _compared(result, opened, manifest, checkpoint, given, None if earlier else classes, per_block)
        if result.self_check_error is None:  # it may answer with NaN, and has failed whatever its accuracy
            return result
        other = stack.enter_context(_open(earlier, old, backend, device)) if earlier and old else None
        if other:
            selfcheck.check(other)
        top1, compared = gates.measure(opened, other, given, classes)
    return _held_to_accuracy(replace(result, top1=top1, baseline=compared), min_top1, max_top1_drop)


def _held_to_accuracy(result: Verified, min_top1: float | None, max_drop: float | None) -> Verified:
    if result.top1 is None:
        return result
    reference = None
    if result.baseline and result.baseline.top1:
        reference = "baseline", result.baseline.top1.value
    elif result.parity and result.parity[0].reference_accuracy is not None:
        reference = "original", result.parity[0].reference_accuracy
    failures = (*result.failures, *gates.gate_failures(result.top1.value, min_top1, max_drop, reference))
    return replace(result, passed=not failures, failures=failures)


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
    given: Given,
    classes: list[int] | None,
    per_block: bool,
) -> Verified:
    from vit_deploy.accuracy.check import AccuracyCheck
    from vit_deploy.accuracy.drift import measure_drift
    from vit_deploy.accuracy.from_files import compare_from_files
    from vit_deploy.accuracy.parity import measure_parity, measure_rounded_parity
    from vit_deploy.graph import storage
    from vit_deploy.graph.narrow import with_rounding

    outputs = manifest.outputs if given.images else _outputs_for_the_photographs(manifest)
    images = given.images or ImageSet.of(None)
    check = AccuracyCheck(checkpoint, manifest.input, outputs, images, manifest.min_agreement, manifest.specs)
    budget = manifest.min_cosine if given.images else _budget_for_the_photographs(manifest)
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
            result = replace(result, changed=_changed(given, classes, comparisons["logits"], manifest.labels))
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
    given: Given, classes: Sequence[int], logits: Comparison, names: Sequence[str]
) -> tuple[ChangedAnswer, ...]:
    assert given.images
    return tuple(
        ChangedAnswer(image=given.title_of(path), label=names[label], original=names[was], artefact=names[now])
        for path, label, was, now in zip(given.images.paths, classes, logits.expected_top1, logits.top1, strict=True)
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
