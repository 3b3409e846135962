"""How far one output differs from the original's, image by image, and whether that is within the accuracy budget."""

import math

import numpy as np

from vit_deploy.accuracy import agreement
from vit_deploy.accuracy.scales import Scales
from vit_deploy.artefact.metrics import (
    WORST_COSINE,
    Array,
    Floats,
    OutputParity,
    allowed_relative_error,
    as_rows,
    cosines,
    relative_errors,
    shares_changed,
    without_means,
)
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.runtime.backend import Arrays

TAIL_FACTOR = 10  # one image in a hundred may have more than this many times the allowed 1 - cosine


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
    """Accumulates one output's differences batch by batch, keeping a few numbers per image.

    For an integer output, such as an argmax, `errors` is the share of values that differ, and `cosines` is the rest.
    """

    def __init__(self, spec: OutputSpec) -> None:
        self.spec, self.name, self.is_integer, self.few_classes = spec, spec.name, spec.is_integer, spec.is_few_values
        self._scales = Scales() if spec.may_mix_scales else None
        self.cosines: Floats = np.empty(0)
        self.errors: Floats = np.empty(0)
        self.top1: list[int] = []
        self.expected_top1: list[int] = []
        self._margins: list[Floats] = []  # rows of expected and actual
        self._vectors: list[Floats] = []  # likewise
        self._max_abs_error = 0.0
        self._width = 1
        self._finite = True
        self._squared_error = 0.0
        self._actual_spread = _Spread()
        self._expected_spread = _Spread()

    def add_outputs(self, actual: Arrays, expected: Arrays) -> None:
        self.add(actual[self.name], expected[self.name])

    def errors_in(self, actual: Arrays, expected: Arrays) -> Floats:
        return self.errors_of(actual[self.name], expected[self.name])

    def add(self, actual: Array, expected: Array) -> None:
        self._finite &= bool(np.isfinite(actual).all())
        actual = np.nan_to_num(actual, nan=0, posinf=0, neginf=0)
        if self._scales:
            self._scales.add(actual, expected)
        actual, expected = self._compared(actual, expected)
        a, b = as_rows(actual), as_rows(expected)
        errors = shares_changed(a, b) if self.is_integer else relative_errors(a, b)
        self.errors = np.append(self.errors, errors)
        similarities = np.where(errors == 0, 1, cosines(a, b))  # a blank map has no direction, and may be right
        self.cosines = np.append(self.cosines, 1 - errors if self.is_integer else similarities)
        self._width = a.shape[1]
        self._max_abs_error = max(self._max_abs_error, float(np.abs(a - b).max()))
        self._squared_error += float(np.square(a - b).sum())
        self._actual_spread.add(a)
        self._expected_spread.add(b)
        if self.spec.scoring:
            self.top1 += a.argmax(1).tolist()
            self.expected_top1 += b.argmax(1).tolist()
            if a.shape[1] > 1:
                self._margins += list(np.stack([agreement.margins(rows, b.argmax(1)) for rows in (b, a)], axis=1))
        if self.spec.kind == "embedding" and len(self._vectors) < agreement.MOST_IMAGES:
            self._vectors += list(np.stack([b, a], axis=1))

    def errors_of(self, actual: Array, expected: Array) -> Floats:
        return (shares_changed if self.is_integer else relative_errors)(*self._compared(actual, expected))

    def _compared(self, actual: Array, expected: Array) -> tuple[Array, Array]:
        return without_means(actual, expected) if self.spec.is_centred else (actual, expected)

    @property
    def agreement(self) -> float | None:
        """The share of top classes, of integers, or of an embedding's nearest neighbours, that are unchanged."""
        if self.is_integer:
            return float(self.cosines.mean())
        if self.top1:
            return float(np.equal(self.top1, self.expected_top1).mean())
        return agreement.neighbours_kept(*np.stack(self._vectors, axis=1)) if self._vectors else None

    def disagreements(self, min_agreement: float, *, confident: bool = False) -> list[str]:
        """Returns how the output misses this agreement: as counted or, with `confident`, as predicted for others."""
        least = self._agreement_to_hold(min_agreement, confident=confident)
        kept = "top classes" if self.top1 else "nearest neighbours"
        if least < min_agreement - 1e-9:
            return [f"{self.name} keeps {least:.1%} of its {kept}, under {min_agreement:.1%}"]
        return []

    def budget_used(self, min_cosine: float, min_agreement: float | None = None) -> float:
        """The share of the budget that is used, in proportion to the squared error. It guides a search to its limit."""
        shares = [0.0]
        if self.is_integer:
            shares.append((self.errors.mean() / self._changes_allowed(min_cosine)) ** 2)
        elif not self.few_classes:
            shares.append((1 - max(lower_bound(self.cosines), 0)) / max(1 - min_cosine, 1e-12))
        if self._scales and min_cosine:
            shares.append((self._scales.worst()[0] / allowed_relative_error(min_cosine)) ** 2)
        if min_agreement and (share := self._agreement_to_hold(min_agreement, confident=True)) < 1:
            shares.append(((1 - share) / (1 - min_agreement)) ** 2)
        return max(shares)

    def _changes_allowed(self, min_cosine: float) -> float:
        """Near ties flip in proportion to the error: 1.4% of values may at a cosine of 0.999, and always one."""
        return max(allowed_relative_error(min_cosine) / 4, 1.001 / (len(self.errors) * self._width))

    def _agreement_to_hold(self, min_agreement: float, *, confident: bool) -> float:
        """Returns the count of unchanged answers or, for a search, what the errors and margins predict.

        A count on a search's few images is mostly luck: two near ties would forbid any approximation at all.
        """
        if confident and self._margins:
            return agreement.expected_agreement(*np.stack(self._margins, axis=1))
        too_few_to_count = self.top1 and len(self.cosines) < agreement.images_needed(min_agreement)
        return 1 if too_few_to_count or self.agreement is None else self.agreement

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
            top1_agreement=self.agreement if self.top1 or self.is_integer else None,
            neighbour_agreement=None if self.top1 or self.is_integer else self.agreement,
        )

    def defects(self) -> list[str]:
        """What fails an output whatever the budget, even one that the budget does not bind."""
        if not self._finite:
            return [f"{self.name} holds NaN or infinity"]
        if self.is_integer and self.few_classes:  # a few images may all be of one class
            return []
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
        if self.is_integer:
            kept, least = self.cosines.mean(), 1 - self._changes_allowed(min_cosine)
            return [f"{self.name} keeps {kept:.2%} of its values, under {least:.2%}"] if kept < least else []
        error, part = self._scales.worst() if self._scales else (0, "")
        misses = (
            [f"{self.name} has relative error {error:.4f} in {part}, over {allowed:.4f}"] if error > allowed else []
        )
        if self.few_classes:
            return misses + self._spread_misses(allowed)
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
        self._other_widths: dict[int, _Spread] = {}  # of an output that follows the image's size
        self._origin: Floats | None = None  # the first row: measuring from it makes equal rows give exactly zero
        self._sum: Floats | float = 0.0
        self._squares = 0.0

    def add(self, rows: Floats) -> None:
        if self._origin is None:
            self._origin = rows[0].copy()
        if rows.shape[1] != len(self._origin):
            self._other_widths.setdefault(rows.shape[1], _Spread()).add(rows)
            return
        offsets = rows - self._origin
        self.size += float(np.square(rows).sum())
        self._count += len(rows)
        self._sum = self._sum + offsets.sum(0)
        self._squares += float(np.square(offsets).sum())

    @property
    def total(self) -> float:
        others = sum(spread.total for spread in self._other_widths.values())
        return self._squares - float(np.square(self._sum).sum()) / self._count + others
