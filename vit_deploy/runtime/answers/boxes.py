"""From a detector's logits and boxes to detections in the photograph's own pixels, by its library's arithmetic."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.metrics import scores_of
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.runtime.answers.placement import Placement


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """What was found in one photograph, best first. As in the libraries, a box may reach past the edge."""

    xyxy: NDArray[np.float32]  # [boxes, 4]: left, top, right and bottom, in the upright photograph's pixels
    confidence: NDArray[np.float32]
    class_id: NDArray[np.int64]
    labels: tuple[str, ...]  # one for each box

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {label}" for label, count in Counter(self.labels).most_common())
        return f"<Detections: {counts or 'none'}>"


def detections(
    row: Mapping[str, NDArray[Any]], spec: OutputSpec, placement: Placement, threshold: float | None = None
) -> Detections:
    """`row` has one image's outputs, and `spec` is that of the detector's logits."""
    decoding = spec.decoding
    assert decoding is not None and decoding.paired is not None
    logits = row[spec.name]
    if spec.kind == "detr":
        probabilities = scores_of(logits, "softmax")[:, :-1]  # the last class means "no object"
        queries, classes, scores = np.arange(len(logits)), probabilities.argmax(1), probabilities.max(1)
    else:
        best = np.argsort(-logits, axis=None, kind="stable")[: decoding.top_k or len(logits)]
        queries, classes = np.divmod(best, logits.shape[1])
        scores = scores_of(logits[queries, classes][:, None], "sigmoid")[:, 0]
    order = np.argsort(-scores, kind="stable")
    kept = order[scores[order] > (decoding.threshold if threshold is None else threshold)]
    centres, sides = np.split(row[decoding.paired][queries[kept]].astype(np.float64), 2, axis=1)
    spans = [placement.columns, placement.rows] * 2
    corners = np.hstack([centres - sides / 2, centres + sides / 2])
    return Detections(
        xyxy=(corners * [span.extent for span in spans] + [span.start for span in spans]).astype(np.float32),
        confidence=scores[kept].astype(np.float32),
        class_id=classes[kept].astype(np.int64),
        labels=tuple(spec.labels[index] if spec.labels else str(index) for index in classes[kept]),
    )
