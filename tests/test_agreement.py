import numpy as np
import pytest

from tests.test_metrics import comparison_of
from vit_deploy.accuracy.agreement import expected_agreement, images_needed, margins, neighbours_kept


@pytest.mark.parametrize(("share", "needed"), [(0.9, 10), (0.98, 50), (0.99, 100), (0.997, 334)])
def test_images_needed(share, needed):
    assert images_needed(share) == needed


def test_a_few_images_predict_the_agreement_of_many_better_than_their_own_count():
    random = np.random.default_rng(0)
    expected = random.normal(size=(20_000, 10))
    actual, top = expected + 0.03 * random.normal(size=expected.shape), expected.argmax(1)
    same, parts = actual.argmax(1) == top, np.split(np.arange(len(top)), 400)
    predicted = np.array([expected_agreement(margins(expected[p], top[p]), margins(actual[p], top[p])) for p in parts])
    assert same.mean() - 0.003 < predicted.mean() <= same.mean()  # it errs on the safe side
    assert predicted.std() < 0.8 * np.std([same[part].mean() for part in parts])


def test_neighbours():
    angles = np.arange(12.0) ** 1.1 / 10
    line = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    assert neighbours_kept(line * np.arange(1, 13)[:, None], line) == 1
    swapped = line[[11, *range(1, 11), 0]]  # the two ends each lose all five, and three at either end lose one
    assert neighbours_kept(swapped, line) == pytest.approx(1 - (2 * 5 + 2 + 2) / 60, abs=1 / 30)
    assert neighbours_kept(line[:10], line[:10]) is None


def test_a_high_cosine_can_still_change_the_answers():
    expected = np.tile(np.arange(20.0), (50, 1))
    expected[:2, 18] = 18.99
    actual, comparison = expected + 0.1 * (np.arange(20) == 18), comparison_of("logits")
    comparison.add(actual, expected)
    assert comparison.cosines.min() > 0.99999 and comparison.disagreements(0.96) == []
    assert comparison.disagreements(0.98) == ["logits keeps 96.0% of its top classes, under 98.0%"]


def test_a_search_goes_by_errors_and_margins_and_the_verdict_by_the_count():
    """Two near ties of 75 change under an error that no other image comes close to feeling."""
    expected = np.tile(np.arange(20.0), (75, 1))
    expected[:2, 18] = 18.999
    errors = 0.01 * (-1.0) ** (np.arange(75) // 2)
    comparison = comparison_of("logits")
    comparison.add(expected + errors[:, None] * (np.arange(20) == 18), expected)
    assert comparison.disagreements(0.98, confident=True) == []
    assert comparison.disagreements(0.98) == ["logits keeps 97.3% of its top classes, under 98.0%"]


def test_a_search_is_not_fooled_by_a_lucky_count():
    """Only the confident images happened to get large errors, so none changed."""
    expected = np.tile(np.arange(20.0), (75, 1))
    expected[:15, 18] = 18.9
    comparison = comparison_of("logits")
    comparison.add(expected + 0.5 * (np.arange(75) >= 40)[:, None] * (np.arange(20) == 18), expected)
    assert comparison.agreement == 1 and comparison.disagreements(0.98, confident=True)
