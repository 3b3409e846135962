"""Finds the parts of an output that are far smaller than the rest, such as scores beside boxes in pixels.

A cosine over the whole output would not notice if they were wrong, so each such part is judged by itself.
"""

import numpy as np

from vit_deploy.artefact.metrics import Array, Floats

_GAP = 8  # between the sizes of two parts that hold unlike things
_SMALLEST_SHARE = 0.05  # of an axis; fewer are taken for channels that happen to be quiet
_NEGLIGIBLE = 1e-5  # of the largest part


class Scales:
    """Keeps the summed squares of the expected values, and of the errors, for each position along each axis."""

    def __init__(self) -> None:
        self._sums: dict[int, Floats] = {}  # [2, positions], by axis
        self._lengths: tuple[int, ...] | None = None
        self._are_shares = True

    def add(self, actual: Array, expected: Array) -> None:
        wide = np.asarray(expected, np.float64)
        squares, lengths = np.square([wide, np.subtract(actual, wide)]), wide.shape[1:]
        self._are_shares &= bool(wide.min() >= 0 and wide.max() <= 1)
        for axis, length in enumerate(lengths):
            sums = np.moveaxis(squares, axis + 2, 1).reshape(2, length, -1).sum(2)
            if self._lengths is None:
                self._sums[axis] = sums
            elif axis in self._sums and self._sums[axis].shape == sums.shape:
                self._sums[axis] += sums
            else:  # it follows the image's size, so its positions are places and not kinds of value
                self._sums.pop(axis, None)
        self._lengths = lengths

    def worst(self) -> tuple[float, str]:
        """Returns the largest relative error of a small part, and which part that is."""
        found = [(0.0, "")]
        for axis, (sizes, errors) in () if self._are_shares else self._sums.items():  # probabilities have one scale
            order = np.argsort(-sizes)
            gaps = np.nonzero(sizes[order[:-1]] > _GAP**2 * sizes[order[1:]])[0] + 1
            for part in np.split(order, gaps)[1:]:
                if len(part) >= _SMALLEST_SHARE * len(sizes):
                    size = max(sizes[part].sum(), len(part) * sizes.max() * _NEGLIGIBLE**2)
                    where = f"its {len(part)} small values along axis {axis + 1}, from position {part.min()} on"
                    found.append((float(np.sqrt(errors[part].sum() / size)), where))
        return max(found)
