"""The size that an image gets where an export takes a range of sizes."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from vit_deploy.artefact.spec import Preprocessing, SizeRange, is_whole_number
from vit_deploy.errors import BadInput

Size = tuple[int, int]  # height, width


@lru_cache(maxsize=4096)
def for_image(height: int, width: int, preprocessing: Preprocessing) -> Preprocessing:
    """Returns the preprocessing of one size that an upright image gets. One that is out of range raises ValueError."""
    sizes = preprocessing.sizes
    if sizes is None:
        return preprocessing
    size = size_by_rule(height, width, sizes)
    if not sizes.holds(size):
        raise ValueError(
            f"it is {width} wide and {height} high, which in its own proportions is {size[0]}x{size[1]}, and the model "
            f"takes {sizes}. Crop it, or export a wider range with `size`"
        )
    return preprocessing.at(size)


def parse_size(text: str) -> tuple[int, ...]:
    """Reads a call's `size` from a command line or an address."""
    if not re.fullmatch(r"[0-9]{1,9}(x[0-9]{1,9})?", text):
        raise BadInput(f"`size` is the shorter side, as in 448, or HEIGHTxWIDTH, as in 448x672; not {text[:40]!r}.")
    return tuple(map(int, text.split("x")))


def with_size(preprocessing: Preprocessing, size: object) -> Preprocessing:
    """Returns the preprocessing for a call that asks for a shorter side, or for a height and a width."""
    if size is None:
        return preprocessing
    sides: list[Any] = list(size) if isinstance(size, Sequence) and not isinstance(size, str) else [size]
    if len(sides) > 2 or not sides or not all(is_whole_number(side) and side > 0 for side in sides):
        raise BadInput(f"`size` is the shorter side, or a height and a width, in pixels; not {size!r}.")
    asked, sizes = (int(sides[0]), int(sides[-1])), preprocessing.sizes
    if sizes is None:
        if asked != preprocessing.size:
            one = "{}x{}".format(*preprocessing.size)
            raise BadInput(f"This export has one size, {one}.\nFor others, export a range, as in `size='224..896'`.")
        return preprocessing
    fits = sizes.holds(asked) if len(sides) == 2 else min(sizes.smallest) <= asked[0] <= max(sizes.largest)
    if not fits or asked[0] % sizes.multiple or asked[1] % sizes.multiple:
        raise BadInput(f"`size` cannot be {'x'.join(map(str, sides))}: the model takes {sizes}.")
    if len(sides) == 2:
        return preprocessing.at(asked)
    return replace(preprocessing, sizes=replace(sizes, rule="shorter_side", target=(asked[0], 0), rounding="round"))


def size_by_rule(height: int, width: int, sizes: SizeRange) -> Size:
    """Each rule is worked out as the libraries that have it do, since the order of the steps decides ties."""
    exact: tuple[float, float]
    match sizes.rule:
        case "own":
            scale = min(1, sizes.largest[0] / height, sizes.largest[1] / width)
            scale = max(scale, sizes.smallest[0] / height, sizes.smallest[1] / width)
            exact = height * scale, width * scale
        case "nearest_scale":
            by_height, by_width = sizes.target[0] / height, sizes.target[1] / width
            scale = by_width if abs(1 - by_width) < abs(1 - by_height) else by_height
            exact = scale * height, scale * width
        case _:
            rule = _capped if sizes.rule == "capped" else _shorter_side
            short, long = rule(min(height, width), max(height, width), *sizes.target)
            exact = (short, long) if height <= width else (long, short)
    to_whole = {"floor": math.floor, "ceil": math.ceil, "round": round}[sizes.rounding]
    rows, columns = (to_whole(side / sizes.multiple) * sizes.multiple for side in exact)  # type: ignore[operator]
    return rows, columns


def corners(sizes: SizeRange) -> list[Size]:
    """Returns the range's extremes: the smallest, the widest, the tallest, and the largest that its area allows."""
    (low, narrow), (high, wide), step = sizes.smallest, sizes.largest, sizes.multiple
    area = sizes.most_pixels or high * wide
    fullest = [(min(area // wide // step * step, high), wide), (high, min(area // high // step * step, wide))]
    return list(dict.fromkeys([(low, narrow), (low, wide), (high, narrow), *fullest]))


def _shorter_side(short: int, long: int, to: int, cap: int) -> Size:
    """As in torchvision."""
    resized = int(to * long / short)
    return (int(cap * to / resized), cap) if cap and resized > cap else (to, resized)


def _capped(short: int, long: int, to: int, cap: int) -> Size:
    """As in DETR."""
    exact = cap * short / long if cap and long / short * to > cap else to
    return (short, long) if short == round(exact) else (round(exact), int(exact * long / short))
