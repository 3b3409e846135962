"""The accuracy figures that a manifest records, and the arithmetic on outputs that the runtime needs too."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.outputs import Scoring

Array = NDArray[np.generic]
Floats = NDArray[np.float64]

WORST_COSINE = 0.5


@dataclass(frozen=True, kw_only=True)
class OutputParity:
    judged: bool
    mean_cosine: float
    worst_cosine: float
    worst_image: str
    relative_error: float  # root mean square, over images, of |difference| / |reference|
    max_abs_error: float
    top1_agreement: float | None = None  # also the share of an integer output's values that are the same
    neighbour_agreement: float | None = None  # of an embedding
    box_agreement: float | None = None  # of a detector, whose cosines are its boxes' overlaps with the original's
    pixel_agreement: float | None = None  # of a mask


@dataclass(frozen=True, kw_only=True)
class Parity:
    """One comparison of an artefact with the unmodified FP32 reference."""

    backend: str
    device: str
    simulated_fp16: bool = False  # or BF16, in such a graph
    image_set: str
    images: int
    batch_sizes: tuple[int, ...]
    sizes: tuple[tuple[int, int], ...] = ()  # at which a range was proved, besides the images' own
    min_cosine: float
    outputs: dict[str, OutputParity]
    accuracy: float | None = None
    reference_accuracy: float | None = None
    failures: tuple[str, ...] = ()


@dataclass(frozen=True)
class BlockDrift:
    block: str
    compared: str  # which of its tokens
    mean_cosine: float  # token by token, so that a few huge tokens cannot hide the rest
    relative_error: float


def as_rows(values: Array) -> Floats:
    return np.asarray(values, np.float64).reshape(len(values), -1)


def cosines(actual: Array, expected: Array) -> Floats:
    """One cosine per image; 0 where either side is not finite or is all zero."""
    a, b = as_rows(actual), as_rows(expected)
    with np.errstate(all="ignore"):
        result = (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return np.clip(np.nan_to_num(result, nan=0, posinf=0, neginf=0), -1, 1)


def relative_errors(actual: Array, expected: Array) -> Floats:
    """One |difference| / |expected| per image; infinite where `actual` is not finite."""
    a, b = as_rows(actual), as_rows(expected)
    with np.errstate(all="ignore"):
        result = np.linalg.norm(a - b, axis=1) / np.maximum(np.linalg.norm(b, axis=1), 1e-30)
    return np.where(np.isfinite(result), result, np.inf)


def without_means(actual: Array, expected: Array) -> tuple[Floats, Floats]:
    """Takes each expected map's mean off both, or a depth map with the right mean and wrong edges would look right.

    A hundredth of the mean stays, so that a flat map is not judged by its rounding alone.
    """
    mean = 0.99 * np.asarray(expected, np.float64).mean(axis=(-2, -1), keepdims=True)
    return np.subtract(actual, mean), np.subtract(expected, mean)


def is_integer(values: Array) -> bool:
    return values.dtype.kind in "biu"


def shares_changed(actual: Array, expected: Array) -> Floats:
    """For each image, the share of an integer output's values that differ. Class 3 is no nearer to 4 than to 90."""
    return (as_rows(actual) != as_rows(expected)).mean(1)


def unit_rows(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def scores_of(logits: Array, scoring: Scoring) -> Floats:
    values = logits.astype(np.float64)
    if scoring == "raw":
        return values
    if scoring == "sigmoid" or values.shape[1] == 1:
        return np.exp(-np.logaddexp(0, -values))
    scores = np.exp(values - values.max(axis=1, keepdims=True))
    return scores / scores.sum(axis=1, keepdims=True)


def allowed_relative_error(min_cosine: float) -> float:
    """An error at right angles of sqrt(2 (1 - cosine)) just meets the budget; a quarter more leaves room for scale."""
    return 1.25 * math.sqrt(2 * (1 - min_cosine))
