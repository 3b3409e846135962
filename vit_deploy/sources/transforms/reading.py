"""Reads any transform by its behaviour. It is only ever called, and none of its classes or settings is looked at.

Flat images give the colours and ramps suggest the geometry. Photographs of many sizes then have the last word.
"""

import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vit_deploy.artefact.spec import Interpolation, Preprocessing
from vit_deploy.images import read_pixels
from vit_deploy.images.resize import axes
from vit_deploy.images.sizes import size_by_rule
from vit_deploy.photos import PHOTOS
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.transforms.colours import read_colours
from vit_deploy.sources.transforms.geometry import possible_geometries
from vit_deploy.sources.transforms.settings import Size, at_size
from vit_deploy.sources.transforms.size_rule import read_size_rule
from vit_deploy.sources.transforms.transform import Difference, Transform, levels_of

_FILTERS = sorted(get_args(Interpolation), key=lambda name: name != "bilinear")  # first, if nothing is resized
_SHAPES = ((131, 208), (203, 121), (96, 96), (19, 23), (41, 297), (310, 47))
_TYPICAL_IMAGE = (480, 640)
_RANDOM_SIZES = 12
_SIZES_FOR_TIES = 400  # of which only those are tried on which the remaining rules disagree
_EXACT = 0.02  # grey levels


@dataclass(frozen=True)
class Reading:
    preprocessing: Preprocessing
    exact: bool  # it gave our very pixels; otherwise it rounds in its own way
    varies: bool = False  # its size follows the image's by no rule of ours, so only its filter and colours are read

    def at_size(self, size: Size) -> Preprocessing:
        is_whole = self.varies or self.preprocessing.sizes
        return self.preprocessing.at(size) if is_whole else at_size(self.preprocessing, size)

    def difference(self, image: Image.Image, values: Tensor) -> Difference:
        """Compares this reading of the transform with what the transform made of the image."""
        theirs = levels_of(values, self.preprocessing)
        sizes = self.preprocessing.sizes
        if not self.varies and (sizes is None or sizes.holds(size_by_rule(image.height, image.width, sizes))):
            return Difference.between(read_pixels(image, self.preprocessing), theirs)

        def whole_at(size: Any) -> Difference:
            ours = read_pixels(image, self.preprocessing.at(size))
            return Difference.between(ours, theirs[: size[0], : size[1]])

        # It may resize the whole image, or leave it as it is and pad it at its far edges.
        return min(map(whole_at, {theirs.shape[:2], image.size[::-1]}), key=lambda difference: difference.mean)


def read_transform(transform: Transform) -> Reading:
    """Raises `Unreadable`, with the difference, unless the runtime can make the same pixels."""
    with blaming(transform.name, "run", "Give `preprocessing` a transform that takes a PIL image."), quietly():
        _require_repeatable(transform)
        results = {size: transform(_photograph(size)) for size in _SHAPES}
        height, width = results[96, 96].shape[1:]
        side = max(height, width, 400)
        large = side * 5 // 4, side * 7 // 4
        results[large] = transform(_photograph(large))
        colours = replace(read_colours(transform), size=(height, width), resize_to=(height, width))
        if len({values.shape for values in results.values()}) > 1:
            return _with_size_rule(transform, _read_filter(transform, colours, results), results)
        return _read_rule(transform, colours, results)


def _require_repeatable(transform: Transform) -> None:
    """An augmentation may change one image in a hundred, but it draws a random number for every one."""

    def generators() -> tuple[object, ...]:
        numpy_state: Any = np.random.get_state()
        return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch.get_rng_state().numpy().tobytes()

    results, draws = [], []
    for _ in range(4):
        before = generators()
        results.append(transform(_photograph(_SHAPES[0])))
        draws.append(before != generators())
    first = results[0]
    changes = [float((each - first).abs().max()) if each.shape == first.shape else np.inf for each in results]
    if all(draws) or any(change > 0 for change in changes):
        sign = (
            f"one image gave results that differ by {max(changes):.2g}" if any(changes) else "it draws random numbers"
        )
        raise transform.unreadable(f"it is random, as {sign}. Give the one that you validate with")


def _read_filter(transform: Transform, colours: Preprocessing, results: dict[Size, Tensor]) -> Reading:
    readings = [Reading(replace(colours, interpolation=name), exact=True, varies=True) for name in _FILTERS]
    largest = 0.0
    for size, values in results.items():
        differences = [reading.difference(_photograph(size), values) for reading in readings]
        readings, best = _best(transform, size, readings, differences)
        largest = max(largest, best.largest)
    return replace(readings[0], exact=largest < _EXACT)


def _with_size_rule(transform: Transform, reading: Reading, results: dict[Size, Tensor]) -> Reading:
    sizes = read_size_rule(transform, {size: (values.shape[1], values.shape[2]) for size, values in results.items()})
    if sizes is None:
        return reading
    typical = reading.preprocessing.at(size_by_rule(*_TYPICAL_IMAGE, sizes))
    return Reading(replace(typical, sizes=sizes), reading.exact)


def _read_rule(transform: Transform, colours: Preprocessing, results: dict[Size, Tensor]) -> Reading:
    geometries = list(possible_geometries(transform, colours))
    if not geometries:
        raise transform.unreadable("it does not keep the image upright and in order")
    for size in _SHAPES[:2]:  # any filter will do to drop those that are far off
        errors = [difference.mean for difference in _differences(geometries, size, results[size])]
        geometries = [each for each, error in zip(geometries, errors, strict=True) if error <= 1.5 * min(errors) + 0.5]
    rules, largest = [replace(each, interpolation=name) for each in geometries for name in _FILTERS], 0.0

    def sizes() -> Iterator[Size]:
        drawn = _random_sizes(min(max(colours.size), 300))
        yield from (*results, *islice(drawn, _RANDOM_SIZES))
        for size in islice(drawn, _SIZES_FOR_TIES):
            if len({axes(*size, rule) for rule in rules}) > 1:
                yield size

    for size in sizes():
        values = results[size] if size in results else transform(_photograph(size))
        rules, best = _best(transform, size, rules, _differences(rules, size, values))
        largest = max(largest, best.largest)
    return Reading(rules[0], exact=largest < _EXACT)


def _differences(rules: Sequence[Preprocessing], size: Size, values: Tensor) -> list[Difference]:
    """Rules that do the same at this size are run once."""
    image, theirs, found = _photograph(size), levels_of(values, rules[0]), dict[Hashable, Difference]()
    keys = [(axes(*size, rule), rule.interpolation, rule.pad == "before" and rule.anchor) for rule in rules]
    for key, rule in zip(keys, rules, strict=True):
        if key not in found:
            found[key] = Difference.between(read_pixels(image, rule), theirs)
    return [found[key] for key in keys]


def _best(
    transform: Transform, size: Size, candidates: Sequence[Any], differences: Sequence[Difference]
) -> tuple[list[Any], Difference]:
    """Returns the candidates that come nearest, and how near that is."""
    best = min(differences, key=lambda difference: difference.mean)
    if not best.is_rounding():
        raise transform.unreadable(
            f"on an image {size[1]} wide and {size[0]} high, the nearest way of resizing, cropping and padding that "
            f"the runtime has differs from it {best}"
        )
    limit = 1.1 * best.mean + 1e-4
    return [each for each, difference in zip(candidates, differences, strict=True) if difference.mean <= limit], best


def _random_sizes(side: int) -> Iterator[Size]:
    chance = random.Random(0)
    while True:
        yield chance.randint(17, max(2 * side, 160)), chance.randint(17, max(2 * side, 160))


def _photograph(size: Size) -> Image.Image:
    """Returns a photograph that is cut or repeated to this size, so that it has fine detail at every size."""
    texture = _texture()
    repeats = (-(-side // length) for side, length in zip(size, texture.shape, strict=False))
    return Image.fromarray(np.tile(texture, (*repeats, 1))[: size[0], : size[1]])


@cache
def _texture() -> np.ndarray:
    with Image.open(PHOTOS[0]) as image:
        return np.asarray(image.convert("RGB"))[40:, 60:]
