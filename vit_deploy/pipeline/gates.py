"""`verify`'s checks that need no original: accuracy on labelled images, and the comparison with a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from vit_deploy.accuracy import top1
from vit_deploy.accuracy.baseline import OutputChange, compare_outputs, has_classes, shared_classes, top_classes
from vit_deploy.accuracy.given import Given
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.labels import read_labels
from vit_deploy.accuracy.top1 import Estimate
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.errors import BadInput
from vit_deploy.runtime.model import Model


@dataclass(frozen=True, kw_only=True)
class ChangedClass:
    """An image whose top class is not the baseline's."""

    image: str
    label: str | None
    baseline: str
    artefact: str


@dataclass(frozen=True, kw_only=True)
class BaselineComparison:
    engine: Path
    images: int
    top1: Estimate | None = None  # the baseline's, with `labels`
    top1_gain: Estimate | None = None  # of the artefact over the baseline
    changed: tuple[ChangedClass, ...] = ()
    outputs: tuple[OutputChange, ...] = ()
    rebuild_index: bool | None = None  # whether the baseline's embeddings are no use beside the artefact's


def check_gates(min_top1: float | None, max_top1_drop: float | None) -> None:
    if max_top1_drop is not None and not (isinstance(max_top1_drop, Real) and 0 <= max_top1_drop <= 100):
        raise BadInput(f"`max_top1_drop` is in percentage points, from 0 to 100, not {max_top1_drop!r}.")
    # A share such as 0.9 would let nearly any model pass.
    if min_top1 is not None and not (isinstance(min_top1, Real) and 1 < min_top1 <= 100):
        raise BadInput(f"`min_top1` is a percentage, over 1 and up to 100, such as 90; not {min_top1!r}.")


def true_classes(given: Given, manifest: Manifest, baseline: Manifest | None) -> list[int] | None:
    """Returns each labelled image's class among the artefact's, which those that only the baseline has follow."""
    if given.labels is None or given.images is None:
        return None
    paths, ours, theirs = given.images.paths, manifest.specs.get("logits"), baseline and baseline.specs.get("logits")
    if not has_classes(ours):
        return read_labels(given.labels, paths, manifest.labels if ours and ours.scoring else ())
    if baseline is None or ours is None:
        return read_labels(given.labels, paths, manifest.labels)
    if not (theirs and has_classes(theirs)):
        raise BadInput("The baseline has no classes for `labels` to measure. Leave one of the two out.")
    (names, _), (reordered, _) = shared_classes(ours, theirs), shared_classes(theirs, ours)
    classes = read_labels(given.labels, paths, names)
    if names != reordered and [names[index] for index in classes] != [
        reordered[index] for index in read_labels(given.labels, paths, reordered)
    ]:
        raise BadInput("The `labels` are indices, and the two artefacts number their classes differently. Give names.")
    return classes


def measure(
    model: Model, baseline: Model | None, given: Given, classes: Sequence[int] | None
) -> tuple[Estimate | None, BaselineComparison | None]:
    """Returns the artefact's top-1 accuracy, and how it differs from the baseline."""
    paths, manifest = (given.images or ImageSet.of(None)).paths, model.require_manifest()
    old = baseline.require_manifest() if baseline else None
    shares_head = bool(old and has_classes(manifest.specs.get("logits")) and has_classes(old.specs.get("logits")))
    now = top_classes(model, paths) if classes or shares_head else []
    is_right = [found == wanted for found, wanted in zip(now, classes, strict=True)] if classes else []
    accuracy = top1.accuracy(is_right) if classes else None
    if baseline is None or old is None:
        return accuracy, None
    outputs, changed, was_right = list(compare_outputs(model, baseline, paths)), [], []
    if shares_head:
        names, places = shared_classes(manifest.specs["logits"], old.specs["logits"])
        before = places[top_classes(baseline, paths)].tolist()
        was_right = [found == wanted for found, wanted in zip(before, classes, strict=True)] if classes else []
        for row in (row for row in range(len(paths)) if now[row] != before[row]):
            image, label = given.title_of(paths[row]), names[classes[row]] if classes else None
            changed.append(
                ChangedClass(image=image, label=label, baseline=names[before[row]], artefact=names[now[row]])
            )
        outputs.insert(0, _head_change(1 - len(changed) / len(paths), manifest.labels, old.labels))
    if all(each.agreement is None and each.mean_cosine is None for each in outputs) and not old.embedding:
        raise BadInput(f"The baseline has no output to compare: {'; '.join(each.differences[0] for each in outputs)}.")
    embedding = next((each for each in outputs if old.embedding and each.name == old.embedding.name), None)
    return accuracy, BaselineComparison(
        engine=baseline.path,
        images=len(paths),
        top1=top1.accuracy(was_right) if was_right else None,
        top1_gain=top1.gain(is_right, was_right) if was_right else None,
        changed=tuple(changed),
        outputs=tuple(outputs),
        rebuild_index=bool(embedding.differences) if embedding else None,
    )


def gate_failures(
    accuracy: float, min_top1: float | None, max_drop: float | None, reference: tuple[str, float] | None
) -> list[str]:
    """`reference` is what the drop counts from, and its accuracy."""
    failures = []
    if min_top1 is not None and 100 * accuracy < min_top1 - 1e-9:
        failures.append(f"top-1 accuracy is {accuracy:.2%}, under the floor of {min_top1:g}%")
    if max_drop is not None and reference and (drop := 100 * (reference[1] - accuracy)) > max_drop + 1e-9:
        failures.append(f"top-1 accuracy is {drop:.2f} points under the {reference[0]}'s, and {max_drop:g} are allowed")
    return failures


def _head_change(agreement: float, names: Sequence[str], old: Sequence[str]) -> OutputChange:
    differences = []
    for verb, these, others in (("new", names, old), ("gone", old, names)):
        if only := [name for name in these if name not in others]:
            differences.append(
                f"{len(only)} of the classes {'is' if len(only) == 1 else 'are'} {verb}, such as {only[0]!r}"
            )
    if any(name in names and names.index(name) != old.index(name) for name in old):
        differences.append("the classes have other indices")
    return OutputChange(name="logits", agreement=agreement, agreement_of="top classes", differences=tuple(differences))
