"""Compares masks class by class, so that a small class cannot vanish behind the background."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.accuracy.comparison import Comparison
from vit_deploy.artefact.metrics import Floats, OutputParity, allowed_relative_error
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.runtime.answers.maps import class_scores
from vit_deploy.runtime.backend import Arrays

_CLEAR_LEAD = 0.1  # of a pixel's best class over its second, as a share of the scores' spread; less is a near tie
_FEWEST_PIXELS = 4  # of a class that are wrong, before it counts


class MaskComparison(Comparison):
    """The scores are held to the cosine as any map is. Where there are only integers, they stand for the scores."""

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        self._pixels, self._same_pixels = 0, 0
        self._clear = Counter[int]()  # pixels that clearly are of each class
        self._lost = Counter[int]()  # of those, which are given another
        self._gained = Counter[int]()  # pixels that clearly are not of a class, and are given it

    def add_outputs(self, actual: Arrays, expected: Arrays) -> None:
        ours, theirs = self._scores(actual), self._scores(expected)
        self.add(ours, theirs)
        for found, wanted in zip(ours, theirs, strict=True):
            self.add_answers(self._classes(found), self._classes(wanted), self._is_clear(wanted))

    def add_answers(self, actual: NDArray[Any], expected: NDArray[Any], is_clear: NDArray[np.bool_]) -> None:
        is_wrong = (actual != expected) & is_clear
        self._pixels += actual.size
        self._same_pixels += int((actual == expected).sum())
        for counter, classes in (
            (self._clear, expected[is_clear]),
            (self._lost, expected[is_wrong]),
            (self._gained, actual[is_wrong]),
        ):
            counter.update(dict(zip(*(each.tolist() for each in np.unique(classes, return_counts=True)), strict=True)))

    def errors_in(self, actual: Arrays, expected: Arrays) -> Floats:
        return self.errors_of(self._scores(actual), self._scores(expected))

    @property
    def agreement(self) -> float | None:
        """The share of pixels whose class is unchanged."""
        return self._same_pixels / self._pixels

    def summary(self, image_names: list[str], judged: bool) -> OutputParity:
        parity = super().summary(image_names, judged)
        return replace(parity, top1_agreement=None, neighbour_agreement=None, pixel_agreement=self.agreement)

    def disagreements(self, min_agreement: float, *, confident: bool = False) -> list[str]:
        kept = self._same_pixels / self._pixels
        return (
            [] if kept >= min_agreement else [f"{self.name} keeps {kept:.1%} of its pixels, under {min_agreement:.1%}"]
        )

    def budget_used(self, min_cosine: float, min_agreement: float | None = None) -> float:
        by_class = (self._worst_class()[0] / self._class_loss_allowed(min_cosine)) ** 2 if min_cosine else 0
        return max(super().budget_used(min_cosine, min_agreement), by_class)

    def misses(self, min_cosine: float, *, confident: bool = False) -> list[str]:
        return super().misses(min_cosine, confident=confident) + self.class_misses(min_cosine)

    def class_misses(self, min_cosine: float) -> list[str]:
        (share, index), allowed = self._worst_class(), self._class_loss_allowed(min_cosine)
        if share <= allowed:
            return []
        label = self.spec.labels[index] if 0 <= index < len(self.spec.labels) else index
        return [f"{self.name} has {share:.1%} of the class {label!r} wrong, over {allowed:.1%}"]

    def _class_loss_allowed(self, min_cosine: float) -> float:
        """A small class is nearly all edge, and integers do not show which pixels were near ties."""
        return min((4 if self.is_integer else 2) * allowed_relative_error(min_cosine), 0.5)

    def _worst_class(self) -> tuple[float, int]:
        wrong = self._lost + self._gained
        shares = [
            (count / (self._clear[index] + self._gained[index]), index)
            for index, count in wrong.items()
            if count >= _FEWEST_PIXELS
        ]
        return max(shares, default=(0, 0))

    def _scores(self, outputs: Arrays) -> NDArray[Any]:
        """MaskFormer's queries may come in any order, so its semantic scores are compared, at its masks' own size."""
        decoding, values = self.spec.decoding, outputs[self.name]
        if decoding is None or decoding.paired is None:
            return values
        return np.stack([class_scores(*row, None) for row in zip(values, outputs[decoding.paired], strict=True)])

    def _planes(self, scores: NDArray[Any]) -> NDArray[Any]:
        planes = scores.reshape(-1, *scores.shape[-2:])
        assert self.spec.decoding is not None
        return (
            planes if len(planes) > 1 else np.stack([np.full_like(planes[0], self.spec.decoding.threshold), planes[0]])
        )

    def _classes(self, scores: NDArray[Any]) -> NDArray[Any]:
        return scores if self.is_integer else self._planes(scores).argmax(0)

    def _is_clear(self, scores: NDArray[Any]) -> NDArray[np.bool_]:
        if self.is_integer:
            return np.ones(scores.shape, bool)
        planes = self._planes(scores)
        second, best = np.partition(planes, -2, axis=0)[-2:]
        return best - second > _CLEAR_LEAD * planes.std()
