"""How far two sets of outputs differ, image by image, and whether that is within the accuracy budget."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact import agreement
from vit_deploy.artefact.spec import Scoring

Array = NDArray[np.generic]
Floats = NDArray[np.float64]

FEW_CLASSES = 16
WORST_COSINE = 0.5
TAIL_FACTOR = 10


@dataclass(frozen=True, kw_only=True)
class OutputParity:
    judged: bool
    mean_cosine: float
    worst_cosine: float
    worst_image: str
    relative_error: float  # root mean square, over images, of |difference| / |reference|
    max_abs_error: float
    top1_agreement: float | None = None
    neighbour_agreement: float | None = None  # of an embedding


@dataclass(frozen=True, kw_only=True)
class Parity:
    """One comparison of an artefact with the unmodified FP32 reference."""

    backend: str
    device: str
    simulated_fp16: bool = False  # or BF16, in such a graph
    image_set: str
    images: int
    batch_sizes: tuple[int, ...]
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


def _rows(values: Array) -> Floats:
    return np.asarray(values, np.float64).reshape(len(values), -1)


def cosines(actual: Array, expected: Array) -> Floats:
    """One cosine per image; 0 where either side is not finite or is all zero."""
    a, b = _rows(actual), _rows(expected)
    with np.errstate(all="ignore"):
        result = (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return np.clip(np.nan_to_num(result, nan=0, posinf=0, neginf=0), -1, 1)


def relative_errors(actual: Array, expected: Array) -> Floats:
    """One |difference| / |expected| per image; infinite where `actual` is not finite."""
    a, b = _rows(actual), _rows(expected)
    with np.errstate(all="ignore"):
        result = np.linalg.norm(a - b, axis=1) / np.maximum(np.linalg.norm(b, axis=1), 1e-30)
    return np.where(np.isfinite(result), result, np.inf)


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


def lower_bound(values: Floats) -> float:
    """The one-sided 95% lower confidence bound of the mean."""
    count = len(values)
    if count < 2:
        return -math.inf
    freedom = count - 1
    # Within 1% of the exact quantile, without needing SciPy.
    student_t = sum(term / freedom**power for power, term in enumerate((1.645, 1.524, 1.42, 0.98, 0.745)))
    return float(values.mean() - student_t * values.std(ddof=1) / math.sqrt(count))


class Comparison:
    """Accumulates one output's differences batch by batch, keeping a few numbers per image."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cosines: Floats = np.empty(0)
        self.errors: Floats = np.empty(0)
        self.top1: list[int] = []
        self.expected_top1: list[int] = []
        self.few_classes = False
        self._leads: list[Floats] = []  # rows of expected and actual
        self._vectors: list[Floats] = []  # likewise
        self._max_abs_error = 0.0
        self._finite = True
        self._squared_error = 0.0
        self._actual_spread = _Spread()
        self._expected_spread = _Spread()

    def add(self, actual: Array, expected: Array) -> None:
        a, b = _rows(actual), _rows(expected)
        self._finite &= bool(np.isfinite(a).all())
        a = np.nan_to_num(a, nan=0, posinf=0, neginf=0)
        self.cosines = np.append(self.cosines, cosines(a, b))
        self.errors = np.append(self.errors, relative_errors(a, b))
        self._max_abs_error = max(self._max_abs_error, float(np.abs(a - b).max()))
        self._squared_error += float(np.square(a - b).sum())
        self._actual_spread.add(a)
        self._expected_spread.add(b)
        self.few_classes = a.shape[1] < FEW_CLASSES and self.name != "embedding"
        if self.name == "logits":
            self.top1 += a.argmax(1).tolist()
            self.expected_top1 += b.argmax(1).tolist()
            if a.shape[1] > 1:
                self._leads += list(np.stack([agreement.leads(rows, b.argmax(1)) for rows in (b, a)], axis=1))
        if self.name == "embedding" and len(self._vectors) < agreement.MOST_IMAGES:
            self._vectors += list(np.stack([b, a], axis=1))

    @property
    def agreement(self) -> float | None:
        """The share of top classes, or of an embedding's nearest neighbours, that are unchanged."""
        if self.top1:
            return float(np.equal(self.top1, self.expected_top1).mean())
        return agreement.neighbours_kept(*np.stack(self._vectors, axis=1)) if self._vectors else None

    def disagreements(self, min_agreement: float, *, confident: bool = False) -> list[str]:
        """With `confident`, what the errors predict for other images has to meet it too."""
        least = self._least_agreement(min_agreement, confident=confident)
        kept = "top classes" if self.top1 else "nearest neighbours"
        return [f"{self.name} keeps {least:.1%} of its {kept}, under {min_agreement:.1%}"] * (
            least < min_agreement - 1e-9
        )

    def strain(self, min_cosine: float, min_agreement: float | None = None) -> float:
        """The share of the budget that is used, in proportion to the squared error. It guides a search to its limit."""
        strains = [0.0]
        if not self.few_classes:
            strains.append((1 - max(lower_bound(self.cosines), 0)) / max(1 - min_cosine, 1e-12))
        if min_agreement and (share := self._least_agreement(min_agreement, confident=True)) < 1:
            strains.append(((1 - share) / (1 - min_agreement)) ** 2)
        return max(strains)

    def _least_agreement(self, min_agreement: float, *, confident: bool) -> float:
        found = [self.agreement] if len(self.cosines) >= agreement.images_needed(min_agreement) or not self.top1 else []
        if confident and self._leads:
            found.append(agreement.expected_agreement(*np.stack(self._leads, axis=1)))
        return min((share for share in found if share is not None), default=1)

    @property
    def relative_error(self) -> float:
        return float(np.sqrt(np.square(self.errors).mean()))

    def summary(self, image_names: list[str], judged: bool) -> OutputParity:
        return OutputParity(
            judged=judged,
            mean_cosine=float(self.cosines.mean()),
            worst_cosine=float(self.cosines.min()),
            worst_image=image_names[int(self.cosines.argmin())],
            relative_error=self.relative_error,
            max_abs_error=self._max_abs_error,
            top1_agreement=self.agreement if self.top1 else None,
            neighbour_agreement=None if self.top1 else self.agreement,
        )

    def defects(self) -> list[str]:
        """What fails an output whatever the budget, even one that the budget does not bind."""
        if not self._finite:
            return [f"{self.name} holds NaN or infinity"]
        if self._actual_spread.total == 0 and self._expected_spread.total > 1e-9 * self._expected_spread.size:
            return [f"{self.name} is the same for every image"]
        if not self.few_classes and self.cosines.min() < WORST_COSINE:
            return [f"{self.name} has an image at cosine {self.cosines.min():.4f}, under {WORST_COSINE}"]
        return []

    def misses(self, min_cosine: float, *, confident: bool = False) -> list[str]:
        """How the output misses the budget. With `confident`, the mean's lower confidence bound has to meet it."""
        if defects := self.defects():
            return defects
        allowed = allowed_relative_error(min_cosine)
        if self.few_classes:
            return self._spread_misses(allowed)
        misses = []
        mean = lower_bound(self.cosines) if confident else self.cosines.mean()
        if mean < min_cosine:
            misses.append(f"{self.name} has mean cosine {mean:.6f}, under {min_cosine}")
        elif self.relative_error > allowed:
            misses.append(f"{self.name} has relative error {self.relative_error:.4f}, over {allowed:.4f}")
        tail_cosine = 1 - TAIL_FACTOR * (1 - min_cosine)
        in_tail, tolerated = int((self.cosines < tail_cosine).sum()), math.ceil(len(self.cosines) / 100)
        if in_tail > tolerated:
            misses.append(f"{self.name} has {in_tail} images under cosine {tail_cosine:.5f}; {tolerated} may be")
        return misses

    def _spread_misses(self, allowed: float) -> list[str]:
        # One image, or copies of one, has no spread; the logits' own size stands in for it.
        spread = self._expected_spread
        scale = spread.total if spread.total > 1e-9 * spread.size else spread.size
        error = math.sqrt(self._squared_error / max(scale, 1e-30))
        if error > allowed:
            return [f"{self.name} has an error of {error:.4f} of its spread over the images, over {allowed:.4f}"]
        return []


class _Spread:
    """The summed squared distance of rows from their mean."""

    def __init__(self) -> None:
        self.size = 0.0  # summed squares of the rows themselves
        self._count = 0
        self._origin: Floats | None = None  # the first row: measuring from it makes equal rows give exactly zero
        self._sum: Floats | float = 0.0
        self._squares = 0.0

    def add(self, rows: Floats) -> None:
        if self._origin is None:
            self._origin = rows[0].copy()
        offsets = rows - self._origin
        self.size += float(np.square(rows).sum())
        self._count += len(rows)
        self._sum = self._sum + offsets.sum(0)
        self._squares += float(np.square(offsets).sum())

    @property
    def total(self) -> float:
        return self._squares - float(np.square(self._sum).sum()) / self._count
