"""Finds how a model's tensors become boxes, a mask or a depth map, by comparing with its library's own code."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vit_deploy.artefact.outputs import Decoding, OutputSpec
from vit_deploy.errors import BadInput
from vit_deploy.runtime.answers import boxes, maps
from vit_deploy.runtime.answers.placement import Placement
from vit_deploy.sources.blame import quietly
from vit_deploy.sources.last_operation import MadeBy
from vit_deploy.sources.source import Decoder, LibraryModel, Size

_METHODS = {
    "detr": "post_process_object_detection",
    "detr-sigmoid": "post_process_object_detection",
    "segmentation": "post_process_semantic_segmentation",
    "depth": "post_process_depth_estimation",
}
DECODED_KINDS = tuple(_METHODS)

_TRIAL_SIZE = (45, 70)  # of the photograph that a trial's answers are for
_LONGEST_TRIAL_SIDE = 12  # of a map
_NEAR_TIES = 1e-3  # the share of a mask's pixels
_MASK2FORMER_SIZE = (384, 384)


def librarys_decoding(
    model: LibraryModel, spec: OutputSpec, specs: Mapping[str, OutputSpec]
) -> tuple[OutputSpec, Decoder] | None:
    """Returns the spec with which the runtime answers as the library does, and the library's own code.

    `spec` has the task that the model's class names. The rules are tried on random tensors, which reach every branch.
    """
    method = model.post_processor(_METHODS[spec.kind])
    if method is None:
        return None
    generator, decoder = torch.Generator().manual_seed(0), partial(_by_library, method)
    trial = {}
    for name, each in specs.items():
        is_map = len(each.shape) == 3 or each.kind == "depth"
        shape = (
            (*each.shape[:-2], *(min(side, _LONGEST_TRIAL_SIDE) for side in each.shape[-2:])) if is_map else each.shape
        )
        trial[name] = 3 * torch.randn(1, *shape, generator=generator)
    row, is_detector = {name: values[0].numpy() for name, values in trial.items()}, spec.kind.startswith("detr")
    try:
        theirs = decoder(trial, _TRIAL_SIZE, 0.0 if is_detector else None)
    except Exception:  # it needs more than the outputs and the photograph's size
        return None
    rules = _detectors(spec, specs, method, len(theirs["scores"])) if is_detector else _maps(spec, specs)
    whole = Placement.whole(*_TRIAL_SIZE)
    return next(((rule, decoder) for rule in rules if is_same_answer(decoded(row, rule, whole, 0), theirs)), None)


def declared_decoding(
    spec: OutputSpec, specs: Mapping[str, OutputSpec], values: Mapping[str, Tensor], made_by: MadeBy | None
) -> tuple[OutputSpec, Decoder]:
    """Returns the usual rule for a kind that the user declared, and PyTorch code that does the same."""
    decoding = Decoding()
    if spec.kind.startswith("detr"):
        found = [name for name in _boxes_for(spec, specs) if bool(((values[name] >= 0) & (values[name] <= 1)).all())]
        if len(found) != 1 or made_by == "probabilities":
            raise BadInput(
                f"For the `kind` {spec.kind}, {spec.name} must hold logits, and one other output of shape "
                f"[{spec.shape[0]}, 4] must hold each box's centre, width and height as shares of the image."
            )
        decoding = Decoding(paired=found[0])
    elif spec.kind == "segmentation" and not spec.is_integer and (len(spec.shape) == 2 or spec.shape[0] == 1):
        if made_by is None:
            raise BadInput(
                f"{spec.name} has one channel, and its last operation does not show whether that holds logits or "
                "probabilities.\nEnd the module with a sigmoid, or return the mask as integers."
            )
        decoding = Decoding(threshold=0.5 if made_by == "probabilities" else 0)
    spec = replace(spec, decoding=decoding)
    return spec, partial(_by_pytorch, spec)


def _boxes_for(spec: OutputSpec, specs: Mapping[str, OutputSpec]) -> list[str]:
    return [name for name, each in specs.items() if each.shape == (spec.shape[0], 4) and name != spec.name]


def _detectors(
    spec: OutputSpec, specs: Mapping[str, OutputSpec], method: Callable[..., Any], count: int
) -> Iterator[OutputSpec]:
    threshold = float(inspect.signature(method).parameters["threshold"].default)
    for paired in _boxes_for(spec, specs):
        yield replace(spec, kind="detr", decoding=Decoding(paired=paired, threshold=threshold))
        yield replace(spec, kind="detr-sigmoid", decoding=Decoding(paired=paired, threshold=threshold, top_k=count))


def _maps(spec: OutputSpec, specs: Mapping[str, OutputSpec]) -> Iterator[OutputSpec]:
    yield replace(spec, decoding=Decoding())
    yield replace(spec, decoding=Decoding(interpolation="bilinear"))
    for paired, each in specs.items():
        if spec.kind == "segmentation" and len(each.shape) == 2 and each.shape[0] == spec.shape[0]:
            yield replace(spec, decoding=Decoding(paired=paired))
            yield replace(spec, decoding=Decoding(paired=paired, mask_size=_MASK2FORMER_SIZE))


def decoded(row: Mapping[str, Any], spec: OutputSpec, placement: Placement, threshold: float | None) -> Any:
    """Returns the runtime's answer for one image's outputs."""
    if spec.kind == "depth":
        return maps.depth(row, spec, placement)
    if spec.kind == "segmentation":
        return maps.segmentation(row, spec, placement)
    return boxes.detections(row, spec, placement, threshold)


def is_same_answer(ours: Any, theirs: Any) -> bool:
    """`theirs` is in the form that transformers gives. Only rounding may differ, and the near ties that it decides."""
    if isinstance(ours, maps.Segmentation):
        return ours.class_id.shape == theirs.shape and bool(np.mean(ours.class_id != theirs.numpy()) < _NEAR_TIES)
    if not isinstance(ours, boxes.Detections):
        return ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-4 * float(theirs.abs().max()))
    found = np.column_stack([ours.class_id, ours.xyxy, ours.confidence])
    wanted = np.column_stack([theirs["labels"], theirs["boxes"], theirs["scores"]])
    is_same = np.isclose(found[:, None], wanted, rtol=1e-4, atol=1e-3).all(2)
    lacking = np.concatenate([found[~is_same.any(1), -1], wanted[~is_same.any(0), -1]])
    if len(found) != len(wanted) or not len(lacking):
        return len(found) == len(wanted)
    # Where the best few are kept, each side may keep another of those that tie for the last place.
    return bool(is_same.any()) and np.allclose(lacking, found[-1, -1], rtol=1e-6, atol=0)


def _by_library(method: Callable[..., Any], outputs: Mapping[str, Tensor], size: Size, threshold: float | None) -> Any:
    options = {} if threshold is None else {"threshold": threshold}
    with quietly():
        (answer,) = method(SimpleNamespace(**outputs), target_sizes=[size], **options)
    return answer["predicted_depth"] if isinstance(answer, dict) and "predicted_depth" in answer else answer


def _by_pytorch(spec: OutputSpec, outputs: Mapping[str, Tensor], size: Size, threshold: float | None) -> Any:
    """Gives its answers in the form that transformers does."""
    decoding, values = spec.decoding, outputs[spec.name][0]
    assert decoding is not None
    if decoding.paired:
        if spec.kind == "detr":
            (scores, labels), queries = values.softmax(1)[:, :-1].max(1), torch.arange(len(values))
        else:
            scores, best = values.sigmoid().flatten().topk(len(values))
            queries, labels = best // values.shape[1], best % values.shape[1]
        centres, sides = outputs[decoding.paired][0, queries].chunk(2, 1)
        corners = torch.cat([centres - sides / 2, centres + sides / 2], 1) * torch.tensor(size[::-1] * 2)
        kept = scores > (decoding.threshold if threshold is None else threshold)
        return {"scores": scores[kept], "labels": labels[kept], "boxes": corners[kept]}
    planes = values.reshape(1, -1, *values.shape[-2:])
    if spec.is_integer:
        return F.interpolate(planes.double(), size, mode="nearest-exact")[0, 0].long()
    resized = F.interpolate(planes, size, mode="bicubic" if spec.kind == "depth" else "bilinear")[0]
    if spec.kind == "depth":
        return resized[0]
    return resized.argmax(0) if len(resized) > 1 else (resized[0] > decoding.threshold).long()
