"""From a model's maps to masks and depths at the photograph's size, resized as PyTorch's `interpolate` does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.metrics import scores_of
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.runtime.answers.placement import Placement, Span

UNSEEN = -1  # the class of a pixel that a crop kept from the model; its depth is NaN

_CUBIC = -0.75  # PyTorch's coefficient, where Pillow has -0.5
_VALUES_AT_ONCE = 1 << 20
_MOST_NAMED = 5


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    class_id: NDArray[np.int32]  # [height, width] of the upright photograph
    labels: tuple[str, ...]  # the name of each class, by its id

    def __repr__(self) -> str:
        ids, counts = np.unique(self.class_id[self.class_id != UNSEEN], return_counts=True)
        largest = sorted(zip(counts / self.class_id.size, ids.tolist(), strict=True), reverse=True)[:_MOST_NAMED]
        shares = ", ".join(f"{share:.0%} {self.label_of(index)}" for share, index in largest)
        return f"<Segmentation of {self.class_id.shape[1]}x{self.class_id.shape[0]} pixels: {shares}>"

    def label_of(self, class_id: int) -> str:
        return self.labels[class_id] if 0 <= class_id < len(self.labels) else str(class_id)


class _Taps(NamedTuple):
    """For each pixel of the photograph along one side, the map's positions that it reads, and their weights."""

    positions: NDArray[np.intp]  # [taps, pixels]
    weights: NDArray[np.float32]
    unseen: NDArray[np.bool_]


def segmentation(row: Mapping[str, NDArray[Any]], spec: OutputSpec, placement: Placement) -> Segmentation:
    """`row` has one image's outputs. Scores are resized before the best is taken, which gives smooth edges."""
    decoding, values = spec.decoding, row[spec.name]
    assert decoding is not None
    values = values.reshape(-1, *values.shape[-2:])
    if decoding.paired:
        values = class_scores(values, row[decoding.paired], decoding.mask_size)
    rows, columns = _both_taps(values, placement, "nearest" if spec.is_integer else "bilinear")
    if spec.is_integer:
        class_id = values[0][np.ix_(rows.positions[0], columns.positions[0])].astype(np.int32)
    elif len(values) == 1:
        class_id = (_resized(values[0], rows, columns) > decoding.threshold).astype(np.int32)
    else:
        class_id = _best_classes(values, rows, columns)
    class_id[rows.unseen], class_id[:, columns.unseen] = UNSEEN, UNSEEN
    return Segmentation(class_id, spec.labels)


def depth(row: Mapping[str, NDArray[Any]], spec: OutputSpec, placement: Placement) -> NDArray[np.float32]:
    assert spec.decoding is not None
    values = row[spec.name].reshape(row[spec.name].shape[-2:])
    rows, columns = _both_taps(values, placement, spec.decoding.interpolation)
    resized = _resized(values, rows, columns)
    resized[rows.unseen], resized[:, columns.unseen] = np.nan, np.nan
    return resized


def class_scores(masks: NDArray[Any], logits: NDArray[Any], size: tuple[int, int] | None) -> NDArray[np.float32]:
    """MaskFormer's semantic map: each query's mask, weighted by how likely that query is to be of each class."""
    if size:
        masks = _resized(masks, *_both_taps(masks, Placement.whole(*size), "bilinear"))
    shares = scores_of(logits, "softmax")[:, :-1].astype(np.float32)
    probabilities = 0.5 + 0.5 * np.tanh(masks / 2)  # a sigmoid that cannot overflow
    return np.tensordot(shares.T, probabilities, 1)


def _best_classes(scores: NDArray[Any], rows: _Taps, columns: _Taps) -> NDArray[np.int32]:
    """Works between two rows of the map at a time, and there only on the few classes that could win."""
    class_id = np.empty((len(rows.unseen), len(columns.unseen)), np.int32)
    for top in np.unique(rows.positions[0]):
        (inside,) = np.nonzero(rows.positions[0] == top)
        pair = scores[:, [top, min(top + 1, scores.shape[1] - 1)]]
        high, low = pair.max(1), pair.min(1)
        if scores.shape[2] > 1:
            high, low = np.maximum(high[:, 1:], high[:, :-1]), np.minimum(low[:, 1:], low[:, :-1])
        (classes,) = np.nonzero((high >= low.max(0)).any(1))
        lines = _along(pair[classes], columns, -1)
        for part in np.array_split(inside, -(-len(inside) * lines[:, 0].size // _VALUES_AT_ONCE)):
            above, below = rows.weights[:, part, None]
            class_id[part] = classes[(lines[:, :1] * above + lines[:, 1:] * below).argmax(0)]
    return class_id


def _resized(values: NDArray[Any], rows: _Taps, columns: _Taps) -> NDArray[np.float32]:
    return _along(_along(values, columns, -1), rows, -2)


def _along(values: NDArray[Any], taps: _Taps, axis: int) -> NDArray[np.float32]:
    weights = taps.weights if axis == -1 else taps.weights[..., None]
    total = values.take(taps.positions[0], axis) * weights[0]
    for positions, weight in zip(taps.positions[1:], weights[1:], strict=True):
        total += values.take(positions, axis) * weight
    return total.astype(np.float32, copy=False)


def _both_taps(values: NDArray[Any], placement: Placement, interpolation: str) -> tuple[_Taps, _Taps]:
    return _taps(values.shape[-2], placement.rows, interpolation), _taps(
        values.shape[-1], placement.columns, interpolation
    )


def _taps(length: int, span: Span, interpolation: str) -> _Taps:
    share = (np.arange(span.length) + 0.5 - span.start) / span.extent
    centres = share * length - 0.5
    if interpolation == "bicubic":
        positions = np.floor(centres) + np.arange(-1, 3)[:, None]
        x = np.abs(positions - centres)
        weights = np.where(x <= 1, ((_CUBIC + 2) * x - _CUBIC - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * _CUBIC)
    elif interpolation == "bilinear":
        centres = centres.clip(0, length - 1)
        positions = np.floor(centres) + np.arange(2)[:, None]
        weights = 1 - np.abs(positions - centres)
    else:
        positions, weights = np.floor(share * length)[None], np.ones((1, span.length))
    return _Taps(positions.clip(0, length - 1).astype(np.intp), weights.astype(np.float32), (share < 0) | (share > 1))
