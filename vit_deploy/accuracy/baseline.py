"""Compares two artefacts on the same image files, each with its own preprocessing. Classes are matched by name."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy import progress
from vit_deploy.accuracy.boxes import BoxComparison
from vit_deploy.accuracy.comparison import Comparison
from vit_deploy.accuracy.masks import MaskComparison
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.artefact.spec import FREE
from vit_deploy.errors import BadInput
from vit_deploy.runtime.answers.choice import METHODS
from vit_deploy.runtime.answers.maps import UNSEEN
from vit_deploy.runtime.model import Model


@dataclass(frozen=True, kw_only=True)
class OutputChange:
    name: str
    agreement: float | None = None  # the share of the baseline's classes, boxes, pixels or neighbours that stay
    agreement_of: str | None = None  # which of those
    mean_cosine: float | None = None
    differences: tuple[str, ...] = ()  # beyond what the two budgets explain


def top_classes(model: Model, paths: Sequence[Path], output: str = "logits") -> list[int]:
    ranked = model.stream(paths, method="classify", top_k=1, output=output)
    return [best[0].index for _, best in zip(progress.track(paths, "Classifying the images"), ranked, strict=True)]


def shared_classes(ours: OutputSpec, theirs: OutputSpec) -> tuple[tuple[str, ...], NDArray[np.intp]]:
    """Returns our class names followed by the baseline's others, and where each of the baseline's is among them."""
    mine, old = (spec.labels or tuple(map(str, range(spec.classes or 0))) for spec in (ours, theirs))
    if mine == old:
        return mine, np.arange(len(mine))
    if not set(mine) & set(old):
        raise BadInput(
            f"The baseline's {theirs.name} shares no class name with this artefact's, so they cannot be matched.\n"
            "Export both with `class_names`, or write the names in the manifest that lacks them."
        )
    if twice := [name for names in (mine, old) for name in names if names.count(name) > 1]:
        raise BadInput(f"The two have other classes, and {twice[0]!r} names more than one. Give each its own name.")
    names = (*mine, *(name for name in old if name not in mine))
    return names, np.array([names.index(name) for name in old])


def compare_outputs(model: Model, baseline: Model, paths: Sequence[Path]) -> Iterator[OutputChange]:
    """Yields a change for each output but `logits`, if that is a head in both, whose top classes the caller has."""
    ours, theirs = model.require_manifest(), baseline.require_manifest()
    # Each may be as far from one source as its budget allows, and in the opposite direction.
    least = 1 - (math.sqrt(1 - ours.min_cosine) + math.sqrt(1 - theirs.min_cosine)) ** 2
    paired = {spec.decoding.paired for spec in (*ours.specs.values(), *theirs.specs.values()) if spec.decoding}
    for name in (name for name in theirs.specs | ours.specs if name not in paired):
        spec, old = ours.specs.get(name), theirs.specs.get(name)
        if spec is None or old is None:
            yield OutputChange(name=name, differences=(f"{name} is {'gone' if old else 'new'}",))
        elif METHODS.get(spec.kind) != METHODS.get(old.kind):
            yield OutputChange(name=name, differences=(f"{name} was {old}, and is {spec}",))
        elif not (name == "logits" and has_classes(spec) and has_classes(old)):
            yield _change(model, baseline, paths, spec, old, least)


def has_classes(spec: OutputSpec | None) -> bool:
    return bool(spec and spec.scoring and spec.shape[0] > 1)


def _change(
    model: Model, baseline: Model, paths: Sequence[Path], spec: OutputSpec, old: OutputSpec, least: float
) -> OutputChange:
    def answers(method: str, **options: Any) -> Iterator[tuple[Any, Any]]:
        streams = [each.stream(paths, method=method, **options) for each in (model, baseline)]
        for _, ours, theirs in zip(progress.track(paths, f"Comparing {spec.name}"), *streams, strict=True):
            yield ours, theirs

    name, method = spec.name, METHODS.get(spec.kind)
    if has_classes(spec) and has_classes(old):
        was = shared_classes(spec, old)[1][top_classes(baseline, paths, name)]
        same = float(np.equal(top_classes(model, paths, name), was).mean())
        return OutputChange(name=name, agreement=same, agreement_of="top classes")
    if method == "detect":
        boxes, places = BoxComparison(spec), shared_classes(spec, old)[1]
        for ours, theirs in answers(method, output=name, threshold=boxes.threshold_to_ask_for):
            boxes.add_answers(ours, replace(theirs, class_id=places[theirs.class_id]))
        if boxes.finds_nothing:
            raise BadInput("The baseline finds nothing in these images.\nGive `images` that show what it detects.")
        return OutputChange(
            name=name, agreement=boxes.agreement, agreement_of="boxes", differences=(*boxes.misses(least),)
        )
    if method == "segment":
        return _masks(answers(method, output=name), spec, old, least)
    if method == "depth":
        return _numbers(map(_where_both_see, answers(method, output=name)), spec, least)
    if spec.shape != old.shape and FREE not in (*spec.shape, *old.shape):
        return OutputChange(name=name, differences=(f"{name} was {old}, and is {spec}",))
    return _numbers(((ours[name], theirs[name]) for ours, theirs in answers("run")), spec, least)


def _masks(answers: Iterator[tuple[Any, Any]], spec: OutputSpec, old: OutputSpec, least: float) -> OutputChange:
    names, places = shared_classes(spec, old)
    masks = MaskComparison(replace(spec, labels=names, is_integer=True))  # class ids do not show the near ties
    for ours, theirs in answers:
        is_seen = (ours.class_id != UNSEEN) & (theirs.class_id != UNSEEN)
        was = places[theirs.class_id[is_seen]] if len(places) else theirs.class_id[is_seen]
        masks.add_answers(ours.class_id[is_seen], was, np.ones(len(was), bool))
    differences = tuple(masks.class_misses(least))
    return OutputChange(name=spec.name, agreement=masks.agreement, agreement_of="pixels", differences=differences)


def _where_both_see(depths: tuple[Any, Any]) -> tuple[Any, Any]:
    is_seen = np.isfinite(depths[0]) & np.isfinite(depths[1])
    return depths[0][is_seen][None], depths[1][is_seen][None]


def _numbers(answers: Iterator[tuple[Any, Any]], spec: OutputSpec, least: float) -> OutputChange:
    comparison = Comparison(spec)
    for ours, theirs in answers:
        if ours.shape != theirs.shape:
            return OutputChange(name=spec.name, differences=(f"{spec.name} has another shape than it had",))
        comparison.add(ours[None], theirs[None])
    return OutputChange(
        name=spec.name,
        agreement=comparison.agreement if spec.kind == "embedding" else None,
        agreement_of="neighbours" if spec.kind == "embedding" else None,
        mean_cosine=float(comparison.cosines.mean()),
        differences=tuple(comparison.misses(least)),
    )
