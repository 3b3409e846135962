"""Compares a detector by its answers. Its tensors may differ in the order of their boxes, and still be right."""

from dataclasses import replace

import numpy as np

from vit_deploy.accuracy.comparison import Comparison
from vit_deploy.artefact.metrics import Floats, OutputParity, allowed_relative_error
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.runtime.answers.boxes import Detections, detections
from vit_deploy.runtime.answers.placement import Placement
from vit_deploy.runtime.backend import Arrays

# NVIDIA compares engines above this score and at this overlap. A healthy FP16 one keeps 94% to 99% of the boxes.
_LOW_THRESHOLD, _SAME_BOX = 0.3, 0.5
_HEALTHY_LOSS = 0.05
_WIDEST_MARGIN = 0.1  # around a threshold, within which a score may fall on either side
_ENOUGH_TO_SPARE_ONE = 10  # boxes
# A search allows for the luck of its own boxes and of those that judge, at 95%, but for no more than this factor.
_STANDARD_ERRORS, _MOST_LUCK = 1.645 * 2**0.5, 1.6


def overlaps(first: Floats, second: Floats) -> Floats:
    """Returns the intersection over the union of each pair of boxes."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(min=0).prod(2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second)]
    return shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-30)


def matched(actual: Detections, expected: Detections) -> Floats:
    """Returns a row of expected score, actual score and overlap for each box. One that a side lacks scores 0 there."""
    overlap = overlaps(expected.xyxy.astype(np.float64), actual.xyxy.astype(np.float64))
    overlap[expected.class_id[:, None] != actual.class_id] = 0
    # Of several boxes on one object, the one with the nearest score is the same one.
    closeness = overlap - np.abs(expected.confidence[:, None] - actual.confidence)
    pairs = sorted(map(tuple, np.argwhere(overlap >= _SAME_BOX)), key=lambda pair: -closeness[pair])
    rows, theirs, ours = [], set(range(len(expected))), set(range(len(actual)))
    for wanted, found in pairs:
        if wanted in theirs and found in ours:
            rows.append((expected.confidence[wanted], actual.confidence[found], overlap[wanted, found]))
            theirs.remove(wanted)
            ours.remove(found)
    rows += [(expected.confidence[index], 0, 0) for index in theirs]
    rows += [(0, actual.confidence[index], 0) for index in ours]
    return np.array(rows, np.float64).reshape(-1, 3)


def _mean(values: Floats, *, confident: bool) -> float:
    if not len(values):
        return 0.0
    mean, error = float(values.mean()), float(values.std()) / len(values) ** 0.5
    return min(mean + _STANDARD_ERRORS * error, _MOST_LUCK * mean) if confident else mean


class BoxComparison(Comparison):
    """`cosines` holds each image's mean overlap, in which a missing or an extra box counts as none."""

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        assert spec.decoding is not None
        self.few_classes = False
        self._paired, self._threshold = str(spec.decoding.paired), spec.decoding.threshold
        self._lowest = min(self._threshold, _LOW_THRESHOLD)
        self._boxes: Floats = np.empty((0, 3))  # as `matched` gives them

    def add_outputs(self, actual: Arrays, expected: Arrays) -> None:
        self._finite &= all(np.isfinite(actual[name]).all() for name in (self.name, self._paired))
        for pair in zip(self._detections(actual), self._detections(expected), strict=True):
            self.add_answers(*pair)

    def add_answers(self, actual: Detections, expected: Detections) -> None:
        """Both should reach down to `threshold_to_ask_for`."""
        boxes = matched(actual, expected)
        self._boxes = np.vstack([self._boxes, boxes])
        self.errors = np.append(self.errors, self._error(boxes))
        self.cosines = 1 - self.errors

    @property
    def threshold_to_ask_for(self) -> float:
        return max(self._lowest - 2 * _WIDEST_MARGIN, 0)

    def errors_in(self, actual: Arrays, expected: Arrays) -> Floats:
        pairs = zip(self._detections(actual), self._detections(expected), strict=True)
        return np.array([self._error(matched(*pair)) for pair in pairs])

    @property
    def agreement(self) -> float | None:
        """The share of the source's boxes, at the default threshold, that come back."""
        missing, wanted = self._count(0, self._threshold, margin=0)
        return 1 - missing / wanted if wanted else None

    @property
    def finds_nothing(self) -> bool:
        return not (self._boxes[:, 0] > self._lowest).any()

    def summary(self, image_names: list[str], judged: bool) -> OutputParity:
        parity = super().summary(image_names, judged)
        found = self._boxes[self._boxes[:, :2].max(1, initial=0) > self._lowest]
        largest = float(np.abs(found[:, 0] - found[:, 1]).max(initial=0))
        return replace(parity, max_abs_error=largest, neighbour_agreement=None, box_agreement=self.agreement)

    def disagreements(self, min_agreement: float, *, confident: bool = False) -> list[str]:
        kept = 1 - self._worst_share(_WIDEST_MARGIN / 2)
        return (
            []
            if kept >= min_agreement - 1e-9
            else [f"{self.name} keeps {kept:.1%} of its boxes, under {min_agreement:.1%}"]
        )

    def budget_used(self, min_cosine: float, min_agreement: float | None = None) -> float:
        shares = (
            [value / limit for value, limit, _ in self._measures(min_cosine, confident=True)] if min_cosine else [0.0]
        )
        if min_agreement:
            shares.append(self._worst_share(_WIDEST_MARGIN / 2) / (1 - min_agreement))
        return max(shares) ** 2

    def defects(self) -> list[str]:
        return [] if self._finite else [f"{self.name} or {self._paired} holds NaN or infinity"]

    def misses(self, min_cosine: float, *, confident: bool = False) -> list[str]:
        measures = self._measures(min_cosine, confident=confident)
        return self.defects() or [
            f"{self.name} has {what} {value:.2%}, over {limit:.2%}" for value, limit, what in measures if value > limit
        ]

    def _measures(self, min_cosine: float, *, confident: bool) -> list[tuple[float, float, str]]:
        """Returns each measure with its limit. A box may keep half its overlap and be matched, so that is held too."""
        allowed = allowed_relative_error(min_cosine)
        loss = min(allowed, max(_HEALTHY_LOSS, 0.4 * allowed))
        if (
            count := int((self._boxes[:, 0] > self._threshold).sum())
        ) >= _ENOUGH_TO_SPARE_ONE and loss >= _HEALTHY_LOSS:
            loss = max(loss, 1.001 / count)
        both = self._boxes[(self._boxes[:, 2] > 0) & (self._boxes[:, 0] > self._lowest)]
        moved, rescored = (_mean(each, confident=confident) for each in (1 - both[:, 2], abs(both[:, 0] - both[:, 1])))
        lacking = self._worst_share(min(allowed, _WIDEST_MARGIN))
        return [
            (lacking * (_MOST_LUCK if confident else 1), loss, "a share of missing or extra boxes of"),
            (moved, allowed, "boxes whose overlap with the source's falls short by"),
            (rescored, allowed / 2, "scores that differ on average by"),
        ]

    def _worst_share(self, margin: float) -> float:
        counts = [self._count(side, each, margin) for side in (0, 1) for each in {self._lowest, self._threshold}]
        return max(lacking / max(total, 1) for lacking, total in counts)

    def _count(self, side: int, threshold: float, margin: float) -> tuple[int, int]:
        """Returns how many of one side's boxes the other clearly lacks, and how many that side has."""
        own, other = self._boxes[:, side], self._boxes[:, 1 - side]
        is_lacking = (own > threshold + margin) & (other <= threshold - margin)
        return int(is_lacking.sum()), int((own > threshold).sum())

    def _error(self, boxes: Floats) -> float:
        counted = boxes[boxes[:, :2].max(1, initial=0) > self._threshold]
        return float(1 - counted[:, 2].mean()) if len(counted) else 0.0

    def _detections(self, outputs: Arrays) -> list[Detections]:
        rows = zip(*(np.nan_to_num(outputs[name]) for name in (self.name, self._paired)), strict=True)
        whole = Placement.whole(1, 1)
        return [
            detections({self.name: logits, self._paired: boxes}, self.spec, whole, self.threshold_to_ask_for)
            for logits, boxes in rows
        ]
