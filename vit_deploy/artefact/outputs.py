"""What each output of a model means. Code asks its `OutputSpec`, and goes by neither its name nor its proportions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "classes", "multi-label", "scores", "embedding", "tokens", "segmentation", "depth", "detr", "detr-sigmoid", "raw"
]  # fmt: skip
Scoring = Literal["softmax", "sigmoid", "raw"]  # of a head for one label, for several, and for regression
# What a map's rows and columns span evenly: the whole image, its crop, or the image with its padding.
Covers = Literal["image", "crop", "padded"]

FEW_CLASSES = 16


@dataclass(frozen=True)
class _Row:
    meaning: str
    axes: tuple[int, ...] = ()  # how many it may have, without the batch; empty for any number
    scoring: Scoring | None = None  # of a head, which `classify` ranks
    class_axis: int | None = None


KINDS: dict[Kind, _Row] = {
    "classes": _Row("one class for each image", (1,), "softmax", 0),
    "multi-label": _Row("any number of classes for each image", (1,), "sigmoid", 0),
    "scores": _Row("scores or measurements", (1,), "raw", 0),
    "embedding": _Row("an embedding", (1,)),
    "tokens": _Row("features for each part of the image", (2, 3)),
    "segmentation": _Row("a class for each pixel", (2, 3), class_axis=0),
    "depth": _Row("a depth for each pixel", (2, 3)),
    "detr": _Row("a class or none for each box", (2,), class_axis=1),
    "detr-sigmoid": _Row("a score for each class of each box", (2,), class_axis=1),
    "raw": _Row("plain numbers"),
}
HEAD_KINDS: dict[Scoring, Kind] = {row.scoring: kind for kind, row in KINDS.items() if row.scoring}

_SCORED = {"softmax": "scored by a softmax", "sigmoid": "scored by a sigmoid", "raw": "reported as they are"}


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How an output becomes boxes, a mask or a depth map at the photograph's size."""

    paired: str | None = None  # the output with a detector's boxes, or with the classes of MaskFormer's masks
    threshold: float = 0.5  # that a box's score must pass by default, or the one channel of a mask
    top_k: int | None = None  # of a sigmoid detector's pairs of box and class; by default, as many as it has boxes
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"  # of a depth map
    mask_size: tuple[int, int] | None = None  # at which Mask2Former joins its masks


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    name: str
    shape: tuple[int, ...]  # without the batch
    kind: Kind
    is_integer: bool = False
    labels: tuple[str, ...] = ()  # the names of its classes
    covers: Covers | None = None  # set for a map
    decoding: Decoding | None = None
    kind_is_known: bool = True  # it is not in formats 1 to 3, whose outputs are judged as those releases judged them

    @property
    def scoring(self) -> Scoring | None:
        """How a head's values become scores, or None if this is no head. A softmax over one class would always be 1."""
        scoring = KINDS[self.kind].scoring
        return "sigmoid" if scoring == "softmax" and self.shape == (1,) else scoring

    @property
    def classes(self) -> int | None:
        """How many class names it takes, or None if it has no classes or its shape does not say."""
        axis = KINDS[self.kind].class_axis
        if axis is None or self.is_integer or (self.kind == "segmentation" and self.decoding and self.decoding.paired):
            return None
        if self.kind == "segmentation" and (len(self.shape) == 2 or self.shape[0] == 1):
            return 2  # the background, and what the one channel marks
        return self.shape[axis] - 1 if self.kind == "detr" else self.shape[axis]  # DETR's last means "no object"

    def takes_labels(self, count: int) -> bool:
        return count == self.classes or (self.classes is None and self.kind == "segmentation")

    @property
    def is_few_values(self) -> bool:
        """Whether a cosine says too little about it."""
        return self.kind != "embedding" and min(self.shape, default=0) >= 0 and math.prod(self.shape) < FEW_CLASSES

    @property
    def is_centred(self) -> bool:
        """Whether its mean is taken off before it is compared. Plain numbers in rows and columns might be a map."""
        might_be_a_map = self.kind_is_known and self.kind == "raw" and len(self.shape) > 1 and 1 not in self.shape[-2:]
        return not self.is_integer and (self.covers is not None or might_be_a_map)

    @property
    def may_mix_scales(self) -> bool:
        """Whether it might hold unlike things side by side, such as boxes in pixels and their scores."""
        has_one_unit = self.kind in ("embedding", "tokens", "segmentation", "depth") or self.is_integer
        return self.kind_is_known and not has_one_unit

    def __str__(self) -> str:
        words = [KINDS[self.kind].meaning]
        if (count := self.classes or len(self.labels)) and self.kind != "scores":
            words.append(f"out of {count:,}")
        if self.scoring:
            words.append(_SCORED[self.scoring])
        else:
            words.append(f"of shape [{', '.join(str(side) if side > 0 else 'any' for side in self.shape)}]")
        return ", ".join(words)


def query_outputs(specs: Mapping[str, OutputSpec]) -> tuple[str, ...]:
    """Returns a detector's logits and boxes, whose rows may come in any order."""
    detectors = [spec for spec in specs.values() if spec.kind in ("detr", "detr-sigmoid") and spec.decoding]
    return tuple(name for spec in detectors for name in (spec.name, spec.decoding and spec.decoding.paired) if name)


def kind_before_format_4(name: str, shape: tuple[int, ...], is_integer: bool, scoring: Scoring) -> Kind:
    """Formats 1 to 3 record no kinds. They score every row of numbers but the embedding in one way."""
    if len(shape) == 1 and not is_integer:
        return "embedding" if name == "embedding" else HEAD_KINDS[scoring]
    return "tokens" if name.startswith("tokens") and len(shape) == 2 else "raw"
