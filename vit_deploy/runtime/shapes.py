"""The shapes of tensors whose sides follow the image's size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.spec import FREE, SizeRange, TensorSpec
from vit_deploy.engine.shapes import with_sides
from vit_deploy.images.sizes import Size

Shape = tuple[int, ...]

_STEPS = 4  # more would save little memory, and each costs the cuda backend a run


def shape_at(input: TensorSpec, size: Size) -> Shape:
    """Returns one row's shape for an image of that height and width."""
    return with_sides(input.shape, size)


def size_in(input: TensorSpec, shape: Sequence[int]) -> Size:
    """Returns the height and width of a row of an input whose sides are free."""
    height, width = (side for side, declared in zip(shape, input.shape, strict=True) if declared == FREE)
    return height, width


def has_shape(tensor: TensorSpec, shape: Sequence[int]) -> bool:
    sides = zip(shape, tensor.shape, strict=False)
    return len(shape) == len(tensor.shape) and all(declared in (FREE, side) for side, declared in sides)


def covering_sizes(sizes: SizeRange) -> list[Size]:
    """Returns a few sizes such that every size of the range fits inside one. So no tensor is larger than at these."""
    (high, wide), step = sizes.largest, sizes.multiple
    area = sizes.most_pixels or high * wide
    if area >= high * wide:
        return [sizes.largest]
    low = max(area // wide // step * step, sizes.smallest[0])
    heights = [round(low * (high / low) ** (index / _STEPS) / step) * step for index in range(_STEPS + 1)]
    widths = [wide, *(min(max(area // height // step * step, sizes.smallest[1]), wide) for height in heights[1:-1])]
    return list(dict.fromkeys(zip(heights[1:], widths, strict=True)))


def most_values(
    input: TensorSpec, outputs: Sequence[TensorSpec], sizes: SizeRange | None, shapes_at: Callable[[Size], list[Shape]]
) -> list[int]:
    """Returns the most values in a row of the input and of each output. `shapes_at` gives the outputs' rows' shapes."""
    if sizes is None:
        return [math.prod(tensor.shape) for tensor in (input, *outputs)]
    area = min(sizes.most_pixels or math.prod(sizes.largest), math.prod(sizes.largest))
    follows = any(FREE in output.shape for output in outputs)
    found = map(shapes_at, covering_sizes(sizes)) if follows else [[output.shape for output in outputs]]
    return [math.prod(shape_at(input, (area, 1))), *(max(map(math.prod, each)) for each in zip(*found, strict=True))]


def stacked_if_alike(rows: list[NDArray[Any]]) -> NDArray[Any] | list[NDArray[Any]]:
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else rows


def in_order(parts: Sequence[Any], places: Sequence[Sequence[int]]) -> Any:
    """Joins the answers for images that ran apart, size by size. `places` has the indices of each part's images."""
    if isinstance(parts[0], dict):
        return {name: in_order([part[name] for part in parts], places) for name in parts[0]}
    rows: list[Any] = [None] * sum(map(len, places))
    for part, indices in zip(parts, places, strict=True):
        for index, row in zip(indices, part, strict=True):
            rows[index] = row
    return stacked_if_alike(rows) if isinstance(parts[0], np.ndarray) else rows


def equal_groups(keys: Sequence[Any], most: int) -> list[list[int]]:
    """Returns the indices of equal keys, in groups of at most so many, by their first appearance."""
    groups: dict[Any, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return [group[start : start + most] for group in groups.values() for start in range(0, len(group), most)]
