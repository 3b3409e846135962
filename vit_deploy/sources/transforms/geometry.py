"""Suggests how a transform might resize, crop and pad, from what it makes of a wide and a tall ramp of grey."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vit_deploy.artefact.spec import Colour, CropRounding, Preprocessing, SizeRounding
from vit_deploy.sources.transforms.transform import Levels, Transform, levels_of

_SHORT, _LONG = 86, 256  # a ramp from 0 to 255 has whole steps along either


class _Measured(NamedTuple):
    height: float  # of the whole image after resizing, whatever is cropped
    width: float
    fill: Colour | None  # None if nothing is padded


def possible_geometries(transform: Transform, colours: Preprocessing) -> Iterator[Preprocessing]:
    """Yields each rule that could explain the ramps, the plainest first. `colours` has the size of the results."""
    ratio = colours.size[1] / colours.size[0]  # one image must be wider than the result, and the other taller
    wide = _measure(transform, colours, (_SHORT, _LONG * math.ceil(ratio / 1.5)))
    tall = _measure(transform, colours, (_LONG * math.ceil(1 / ratio / 1.5), _SHORT))
    fill = wide.fill or tall.fill
    base = replace(colours, fill=fill or colours.fill)
    placements: list[dict[str, Any]] = [{"crop_rounding": rounding} for rounding in get_args(CropRounding)]
    placements.append({"anchor": "corner"})
    roundings = (None, *get_args(SizeRounding))
    for resize_to, placement in product(_sizes_near(wide.height, tall.width), placements):
        yield replace(base, resize_to=resize_to, **placement)
    for resize_to, rounding, placement in product(_sizes_near(wide.height, tall.width), roundings, placements):
        yield replace(base, resize_to=resize_to, keep_aspect=True, size_rounding=rounding, **placement)
    for resize_to in _sizes_near(tall.height, wide.width) if fill else ():
        fitted = replace(base, resize_to=resize_to, keep_aspect=True)
        for rounding, placement in product(roundings, placements):
            yield replace(fitted, pad="after", size_rounding=rounding, **placement)
        for placement in placements:
            yield replace(fitted, pad="before", **placement)


def _sizes_near(height: float, width: float) -> list[tuple[int, int]]:
    def near(side: float) -> list[int]:
        error = 0.8 + side / 500
        return sorted(range(max(math.ceil(side - error), 1), math.floor(side + error) + 1), key=lambda n: abs(n - side))

    return list(product(near(height), near(width)))


def _measure(transform: Transform, colours: Preprocessing, size: tuple[int, int]) -> _Measured:
    def through(grey: NDArray[Any]) -> Levels:
        image = Image.fromarray(np.broadcast_to(grey, size).astype(np.uint8)).convert("RGB")
        return levels_of(transform(image), colours)

    black, white = through(np.array(0)), through(np.array(255))
    content, padding = (white - black).min(2) > 254, (white == black).all(2)
    resized = []
    for axis, length in enumerate(size):
        step = 255 / (length - 1)
        ramp = through(np.expand_dims(np.round(step * np.arange(length)), 1 - axis))[..., 0]
        usable = content & (ramp > 30) & (ramp < 225)  # near the ends, the filter bends the line
        positions = np.nonzero(usable)[axis]
        slope = np.polyfit(positions, ramp[usable], 1)[0] if len(set(positions)) > 1 else 0
        resized.append(step * length / slope if slope > 0.01 else 0)
    if not max(resized):
        raise transform.unreadable("it does not keep the image upright and in order")
    fill = np.median(black[padding], axis=0).round() if padding.any() else None
    if fill is not None and not ((fill >= 0) & (fill <= 255)).all():
        raise transform.unreadable(f"it pads with {fill.tolist()}, which is no colour from 0 to 255")
    return _Measured(resized[0], resized[1], None if fill is None else (int(fill[0]), int(fill[1]), int(fill[2])))
