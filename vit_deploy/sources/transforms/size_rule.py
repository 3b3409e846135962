"""Finds the rule by which a transform gives each image a size, and the range of sizes that the rule makes."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

from PIL import Image

from vit_deploy.artefact.spec import SizeRange
from vit_deploy.images.sizes import Size, size_by_rule
from vit_deploy.sources.transforms.transform import Transform

_WIDEST = 4  # proportions that a range covers; twice that where a cap means that they cost nothing
_ALWAYS_TRIED, _TRIED_FOR_TIES = 8, 1500  # random sizes; the second only where the remaining rules disagree
_ANY = {"smallest": (1, 1), "largest": (1, 1)}  # until the rule is known


def read_size_rule(transform: Transform, seen: Mapping[Size, Size]) -> SizeRange | None:
    """`seen` has the transform's size for some images, among them a square and a very wide one."""

    def result_for(size: Size) -> Size:
        height, width = transform(Image.new("RGB", size[::-1], "grey")).shape[1:]
        return height, width

    square = next(result for size, result in seen.items() if size[0] == size[1])
    seen = {**seen, **{size: result_for(size) for size in ((40, 640), (5 * square[0] // 2, 2 * square[1]))}}
    rules = list(_possible_rules(seen, square))
    for size, result in seen.items():
        rules = [rule for rule in rules if size_by_rule(*size, rule) == result]
    chance, longest = random.Random(0), max(2 * max(square), 300)
    for index in range(_TRIED_FOR_TIES if rules else 0):
        size = chance.randint(longest // 6, longest), chance.randint(longest // 6, longest)
        if index < _ALWAYS_TRIED or len({size_by_rule(*size, rule) for rule in rules}) > 1:
            result = result_for(size)
            rules = [rule for rule in rules if size_by_rule(*size, rule) == result]
    return _with_bounds(rules[0]) if rules else None


def _possible_rules(seen: Mapping[Size, Size], square: Size) -> Iterator[SizeRange]:
    """Rounding to a multiple hides the exact target, so each that could have given these sizes is tried."""
    multiple = math.gcd(*(side for result in seen.values() for side in result))

    def near(side: int, slack: int = 0) -> list[int]:
        return sorted(range(max(side - multiple + 1, 1), side + multiple + slack), key=lambda each: abs(each - side))

    caps = [0, *near(seen[40, 640][1], slack=1)]
    for rounding, shorter, cap in product(("floor", "ceil", "round"), near(min(square)), caps):
        for rule in ("capped", "shorter_side"):
            yield SizeRange(**_ANY, multiple=multiple, rule=rule, target=(shorter, cap), rounding=rounding)  # type: ignore[arg-type]
    targets = {side for result in seen.values() for side in result}
    for target in [*((side, side) for side in near(square[0])), *product(sorted(targets), repeat=2)]:
        yield SizeRange(**_ANY, multiple=multiple, rule="nearest_scale", target=target)  # type: ignore[arg-type]


def _with_bounds(rule: SizeRange) -> SizeRange:
    is_capped = rule.rule != "nearest_scale" and rule.target[1] > 0
    widest, side = 2 * _WIDEST if is_capped else _WIDEST, max(rule.target)
    # Small and large images, and those near the target, where DETR leaves an image as it is.
    shorts = {8, 100 * side, *range(max(side // widest - 1, 1), min(rule.target if is_capped else (side,)) + 2)}
    images = [(short, long) for short in shorts for long in (short, widest * short, *range(side, side + widest))]
    if is_capped:
        images += [(rule.target[0], long) for long in range(rule.target[0], side + 1)]
    images = [(short, long) for short, long in images if short <= long <= widest * short]
    results = [size_by_rule(*size, rule) for image in images for size in (image, image[::-1])]
    heights, widths = zip(*results, strict=True)
    smallest = max(min(heights), rule.multiple), max(min(widths), rule.multiple)
    most_pixels = max(height * width for height, width in results)
    return replace(rule, smallest=smallest, largest=(max(heights), max(widths)), most_pixels=most_pixels)
