"""From a classifier's logits to its likeliest classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.metrics import scores_of
from vit_deploy.runtime.backend import Arrays


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    score: float  # the class's probability, or a regression head's value


@dataclass(frozen=True)
class TopK:
    """Ranks one output of a batch. Calls that want the same get equal objects, and are then ranked together."""

    manifest: Manifest
    top_k: int
    output: str

    def __call__(self, outputs: Arrays) -> list[list[Prediction]]:
        return top_predictions(outputs[self.output], self.manifest, self.top_k, self.output)


def top_predictions(
    logits: NDArray[Any], manifest: Manifest, top_k: int, output: str = "logits"
) -> list[list[Prediction]]:
    best = _best(logits, min(top_k, logits.shape[1]))
    labels = manifest.labels if output == "logits" else manifest.output_labels.get(output)
    scores = scores_of(logits, manifest.architecture.scoring)[np.arange(len(best))[:, None], best]
    return [
        [Prediction(index, labels[index] if labels else str(index), score) for index, score in zip(*row, strict=True)]
        for row in zip(best.tolist(), scores.tolist(), strict=True)
    ]


def _best(logits: NDArray[Any], count: int) -> NDArray[Any]:
    """Returns each row's best columns, the first of equals. A full sort would take longer than the rest of a call."""
    rows, columns = (logits >= np.partition(logits, -count)[:, -count, None]).nonzero()
    ranked = columns[np.lexsort((-logits[rows, columns], rows))]
    return ranked[rows.searchsorted(np.arange(len(logits)))[:, None] + np.arange(count)]
