"""What the judge forgives in boxes, masks and mixed values, and what it does not."""

import numpy as np
import pytest

from vit_deploy.accuracy.kinds import comparisons_for
from vit_deploy.artefact.outputs import Decoding, OutputSpec

FP16, INT8 = 0.999, 0.995
DETECTOR = OutputSpec(name="logits", shape=(20, 4), kind="detr-sigmoid", decoding=Decoding(paired="boxes"))
BOXES = OutputSpec(name="boxes", shape=(20, 4), kind="raw")
MASK = OutputSpec(
    name="mask",
    shape=(3, 64, 64),
    kind="segmentation",
    labels=("road", "sky", "child"),
    covers="image",
    decoding=Decoding(),
)


def judged(specs, actual, expected):
    (comparison,) = comparisons_for({spec.name: spec for spec in specs}).values()
    comparison.add_outputs(actual, expected)
    return comparison


def detections(seed=0):
    """Each of 10 images has 20 small boxes, of which 5 are found."""
    rng = np.random.default_rng(seed)
    logits = np.full((10, 20, 4), -9, np.float32)
    logits[:, np.arange(5), np.arange(5) % 4] = rng.uniform(2, 4, (10, 5))
    boxes = np.concatenate([rng.uniform(0.1, 0.9, (10, 20, 2)), np.full((10, 20, 2), 0.1)], 2, dtype=np.float32)
    return {"logits": logits, "boxes": boxes}


def test_boxes_may_come_in_any_order():
    order = np.random.default_rng(1).permutation(20)
    shuffled = {name: values[:, order] for name, values in detections().items()}
    comparison = judged([DETECTOR, BOXES], shuffled, detections())
    assert comparison.misses(0.99999) == [] and comparison.agreement == 1


def test_a_score_near_the_threshold_is_not_a_miss():
    ours, theirs = detections(), detections()
    ours["logits"][:, 6, 0], theirs["logits"][:, 6, 0] = -0.02, 0.02
    assert judged([DETECTOR, BOXES], ours, theirs).misses(FP16) == []


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("boxes", lambda boxes: boxes[..., [1, 0, 3, 2]], "missing or extra"),
        ("boxes", lambda boxes: boxes + np.float32([0.015, 0, 0, 0]), "overlap"),
        ("logits", lambda logits: np.roll(logits, 1, 2), "missing or extra"),
        ("logits", lambda logits: np.where(np.arange(20)[:, None] == 0, -9, logits), "missing or extra"),
        ("logits", lambda logits: np.where((np.arange(20) == 7)[:, None] & (np.arange(4) == 0), 3, logits), "extra"),
        ("logits", lambda logits: logits - 1.5, "scores that differ"),
        ("boxes", lambda boxes: boxes * np.nan, "NaN"),
    ],
    ids=["swapped sides", "moved", "other classes", "lost", "extra", "less sure", "NaN"],
)
def test_wrong_boxes_miss_even_the_budget_of_int8(name, spoil, message):
    ours = detections() | {name: spoil(detections()[name])}
    assert message in " ".join(judged([DETECTOR, BOXES], ours, detections()).misses(INT8))


def test_min_agreement_counts_boxes():
    ours = detections()
    ours["logits"][0, 0] = -9
    comparison = judged([DETECTOR, BOXES], ours, detections())
    assert comparison.agreement == 0.98 and not comparison.disagreements(0.98) and comparison.disagreements(0.99)


def test_a_small_class_cannot_vanish_behind_the_background():
    scores = np.zeros((4, 3, 64, 64), np.float32)
    scores[:, 0, 32:], scores[:, 1, :32] = 8, 8
    with_child = scores.copy()
    with_child[0, 2, 40:43, 10:12] = 9
    comparison = judged([MASK], {"mask": scores}, {"mask": with_child})
    assert comparison.cosines.mean() > FP16 and comparison.agreement > 0.999
    assert comparison.misses(INT8) == ["mask has 100.0% of the class 'child' wrong, over 25.0%"]
    assert judged([MASK], {"mask": with_child + 0.01}, {"mask": with_child}).misses(FP16) == []


def test_scores_are_not_hidden_by_boxes_in_pixels_beside_them():
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.uniform(0, 640, (6, 50, 4)), rng.uniform(0, 1, (6, 50, 3))], 2)
    halved = rows * [1, 1, 1, 1, 0.5, 0.5, 0.5]
    comparison = judged([OutputSpec(name="rows", shape=(50, 7), kind="raw")], {"rows": halved}, {"rows": rows})
    assert comparison.cosines.min() > 0.9999 and "3 small values along axis 2" in comparison.misses(INT8)[0]
