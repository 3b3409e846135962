"""From a classifier's logits to its likeliest classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.metrics import scores_of, unit_rows
from vit_deploy.artefact.outputs import OutputSpec, Scoring
from vit_deploy.artefact.text import TextInfo
from vit_deploy.runtime.backend import Arrays


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    score: float  # the class's probability, or a regression head's value


@dataclass(frozen=True)
class TopK:
    """Ranks one output of a batch. Calls that want the same get equal objects, and are then ranked together."""

    spec: OutputSpec
    top_k: int

    def __call__(self, outputs: Arrays) -> list[list[Prediction]]:
        return top_predictions(outputs[self.spec.name], self.spec, self.top_k)


@dataclass(frozen=True, eq=False)
class TopLabels:
    """Ranks the caller's own labels for a batch, by the cosines of their embeddings with the images'."""

    text: TextInfo
    labels: Sequence[str]
    rows: NDArray[Any]  # a unit vector for each label
    top_k: int

    def __call__(self, outputs: Arrays) -> list[list[Prediction]]:
        logits = self.text.logit_scale * unit_rows(outputs["embedding"]) @ self.rows.T + (self.text.logit_bias or 0)
        return _ranked(logits, self.labels, "softmax" if self.text.logit_bias is None else "sigmoid", self.top_k)


def top_predictions(logits: NDArray[Any], spec: OutputSpec, top_k: int) -> list[list[Prediction]]:
    assert spec.scoring is not None
    return _ranked(logits, spec.labels, spec.scoring, top_k)


def _ranked(logits: NDArray[Any], labels: Sequence[str], scoring: Scoring, top_k: int) -> list[list[Prediction]]:
    best = _best(logits, min(top_k, logits.shape[1]))
    scores = scores_of(logits, scoring)[np.arange(len(best))[:, None], best]
    return [
        [Prediction(index, labels[index] if labels else str(index), score) for index, score in zip(*row, strict=True)]
        for row in zip(best.tolist(), scores.tolist(), strict=True)
    ]


def _best(logits: NDArray[Any], count: int) -> NDArray[Any]:
    """Returns each row's best columns, the first of equals. A full sort would take longer than the rest of a call."""
    rows, columns = (logits >= np.partition(logits, -count)[:, -count, None]).nonzero()
    ranked = columns[np.lexsort((-logits[rows, columns], rows))]
    return ranked[rows.searchsorted(np.arange(len(logits)))[:, None] + np.arange(count)]
