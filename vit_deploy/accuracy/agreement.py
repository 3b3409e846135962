"""Whether the answers stay the same: each image's top class, or its nearest neighbours among the images."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.outputs import OutputSpec

Floats = NDArray[np.float64]

_AGREEING = ("embedding", "detr", "detr-sigmoid", "segmentation")
NEIGHBOURS = 5
MOST_IMAGES = 4096  # that are compared with each other


def agreement_spec(specs: Iterable[OutputSpec]) -> OutputSpec | None:
    """Returns the output whose answers must stay the same: a head, boxes or a mask, or else the embedding."""
    having = [spec for spec in specs if spec.kind in _AGREEING or (spec.scoring and spec.shape != (1,))]
    return min(
        having, key=lambda spec: (spec.name != "logits", spec.decoding is None, spec.name != "embedding"), default=None
    )


def images_needed(min_agreement: float) -> int:
    """With fewer, one changed answer is more than the budget allows, so all that they can show is that none changed."""
    return math.ceil(round(1 / (1 - min_agreement), 6))


def margins(logits: Floats, classes: NDArray[np.intp]) -> Floats:
    """Returns by how much each row's class beats its best rival."""
    rivals, rows = logits.copy(), np.arange(len(logits))
    rivals[rows, classes] = -np.inf
    return logits[rows, classes] - rivals.max(1)


def expected_agreement(true_margins: Floats, actual_margins: Floats) -> float:
    """If any image might have had any other's error. On few images that is far steadier than a count of changes."""
    errors = np.sort(actual_margins - true_margins)
    return 1 - float(np.searchsorted(errors, -true_margins).mean()) / len(errors)


def neighbours_kept(actual: Floats, expected: Floats) -> float | None:
    """The share of each image's nearest, by cosine, that stay so. None if there are too few to tell."""
    if len(actual) <= 2 * NEIGHBOURS:
        return None

    def nearest(vectors: Floats) -> NDArray[np.intp]:
        units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
        similarity = units @ units.T
        np.fill_diagonal(similarity, -np.inf)
        return np.argsort(-similarity, axis=1, kind="stable")[:, :NEIGHBOURS]

    return float((nearest(actual)[:, :, None] == nearest(expected)[:, None]).any(2).mean())
