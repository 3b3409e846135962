import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vit_deploy.accuracy.comparison import Comparison, lower_bound
from vit_deploy.artefact.outputs import OutputSpec

RANDOM = np.random.default_rng(0)
EXPECTED = RANDOM.normal(size=(200, 64))


def at_cosines(wanted, expected=EXPECTED):
    """Rows of the same length as `expected`, turned by exactly these angles."""
    wanted = np.broadcast_to(wanted, len(expected))[:, None]
    lengths = np.linalg.norm(expected, axis=1, keepdims=True)
    across = np.random.default_rng(1).normal(size=expected.shape)
    across -= (across * expected).sum(1, keepdims=True) * expected / lengths**2
    return wanted * expected + np.sqrt(1 - wanted**2) * across / np.linalg.norm(across, axis=1, keepdims=True) * lengths


def comparison_of(name, width=20):
    return Comparison(OutputSpec(name=name, shape=(width,), kind="classes" if name == "logits" else "embedding"))


def misses(actual, min_cosine, expected=EXPECTED, name="embedding", **options):
    comparison = comparison_of(name, expected.shape[1])
    comparison.add(actual, expected)
    return " ".join(comparison.misses(min_cosine, **options))


def with_rows(count, cosine):
    return at_cosines([cosine] * count + [0.99999] * (len(EXPECTED) - count))


@pytest.mark.parametrize(
    ("actual", "reason"),
    [
        (at_cosines(0.9951), ""),
        (at_cosines(0.9949), "mean cosine"),
        (EXPECTED * 1.2, "relative error"),
        (with_rows(2, 0.9), ""),
        (with_rows(3, 0.9), "3 images under cosine 0.95"),
        (with_rows(1, 0.49), "under 0.5"),
        (np.where(EXPECTED[7, 7] == EXPECTED, np.nan, EXPECTED), "NaN"),
        (np.where(EXPECTED[7, 7] == EXPECTED, np.inf, EXPECTED), "infinity"),
        (np.tile(EXPECTED[0], (200, 1)), "same for every image"),
    ],
    ids=range(9),
)
def test_each_rule_of_the_budget(actual, reason):
    found = misses(actual, 0.995)
    assert reason in found and bool(found) == bool(reason)


def test_a_constant_output_fails_even_where_all_images_give_nearly_the_same():
    expected = 1000 + EXPECTED
    assert "same for every image" in misses(np.tile(expected[0], (200, 1)), 0.995, expected)
    assert not misses(EXPECTED[[0, 0]], 0.995, EXPECTED[[0, 0]])


def test_a_few_logits_are_judged_by_their_spread():
    expected = np.array([[50.0, -50]]) + RANDOM.normal(size=(40, 2))
    assert "spread" in misses(expected + RANDOM.normal(size=(40, 2)), 0.995, expected, "logits")  # at cosine 0.9999
    expected = np.concatenate([[[1e-4, -1e-4]], RANDOM.normal(size=(39, 2))])
    assert not misses(expected + np.array([-1e-3, 1e-3]), 0.995, expected, "logits")  # one row at cosine -1


def test_a_search_needs_confidence():
    actual = at_cosines(np.tile([0.9999, 0.9905], 100))
    assert not misses(actual, 0.995) and "mean cosine" in misses(actual, 0.995, confident=True)


@pytest.mark.parametrize(("count", "student_t"), [(2, 6.314), (3, 2.920), (5, 2.132), (11, 1.812), (41, 1.684)])
def test_the_lower_bound_follows_the_table_of_students_t(count, student_t):
    values = EXPECTED[:count, 0]
    assert (values.mean() - lower_bound(values)) * count**0.5 / values.std(ddof=1) == pytest.approx(student_t, rel=0.01)


@settings(derandomize=True, max_examples=25)
@given(st.sets(st.integers(1, 199), max_size=6))
def test_the_summary_does_not_depend_on_how_images_are_batched(cuts):
    actual, whole, pieces = at_cosines(np.linspace(0.9, 1, 200)), comparison_of("logits"), comparison_of("logits")
    whole.add(actual, EXPECTED)
    for pair in zip(np.split(actual, sorted(cuts)), np.split(EXPECTED, sorted(cuts)), strict=True):
        pieces.add(*pair)
    names = [str(index) for index in range(200)]
    assert pieces.summary(names, True) == whole.summary(names, True)
    assert (whole.summary(names, True).worst_image, round(whole.summary(names, True).mean_cosine, 9)) == ("0", 0.95)
