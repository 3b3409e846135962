"""The sizes at which a range is traced, calibrated and proved."""

import math

from vit_deploy.artefact.spec import Preprocessing, SizeRange
from vit_deploy.images.sizes import Size, corners
from vit_deploy.photos import PHOTOS

ONE_SIZE = "Give `size` one size, such as 480x640, or a narrower range."

# How far up each side's range they lie, on a log scale. Small ones are cheap, and the corners cover the large.
_WIDE, _TALL = (0.12, 0.3), (0.37, 0.06)
_WIDEST_WINDOW = 7
_EVERY = 4  # of a set's images, one in so many is taken at a size of the range's and not at its own


def sides(sizes: SizeRange, axis: int) -> range:
    """Returns every height, or every width."""
    return range(
        math.ceil(sizes.smallest[axis] / sizes.multiple) * sizes.multiple, sizes.largest[axis] + 1, sizes.multiple
    )


def traced_size(preprocessing: Preprocessing) -> Size:
    """Returns a size at which a model takes no shortcut: not square, not the usual one, and divided by no window."""
    sizes = preprocessing.sizes
    if sizes is None:
        return preprocessing.size

    def best(axis: int, taken: int | None) -> int:
        def drawbacks(side: int) -> tuple[int, ...]:
            steps, typical = side // sizes.multiple, preprocessing.size[axis]
            is_prime = all(steps % divisor for divisor in range(2, math.isqrt(steps) + 1))
            return steps < 2, side == taken, side == typical, not is_prime, steps <= _WIDEST_WINDOW, abs(side - typical)

        return min(sides(sizes, axis), key=drawbacks)

    height = best(0, None)
    return height, best(1, height)


def unseen_sizes(preprocessing: Preprocessing) -> tuple[Size, Size]:
    """Returns a small wide size and a small tall one. Where the range has room, tracing saw none of their sides."""
    sizes, traced = preprocessing.sizes, traced_size(preprocessing)
    if sizes is None:
        return traced, traced

    def side_at(axis: int, share: float, taken: int | None) -> int:
        wanted = sizes.smallest[axis] ** (1 - share) * sizes.largest[axis] ** share
        return min(sides(sizes, axis), key=lambda side: (side in (traced[axis], taken), abs(side - wanted)))

    def size_at(shares: tuple[float, float]) -> Size:
        shorter = shares.index(min(shares))
        short = side_at(shorter, shares[shorter], None)
        long = side_at(1 - shorter, shares[1 - shorter], short)
        size = (long, short) if shorter else (short, long)
        return size if sizes.holds(size) else sizes.smallest

    return size_at(_WIDE), size_at(_TALL)


def small_size(preprocessing: Preprocessing) -> Size:
    """Returns the size for a step that any size would serve."""
    return unseen_sizes(preprocessing)[0]


def proof_sizes(preprocessing: Preprocessing) -> list[Size]:
    """Returns the unseen sizes, the typical one and the corners, or nothing for an export of one size."""
    if preprocessing.sizes is None:
        return []
    return list(dict.fromkeys([*unseen_sizes(preprocessing), preprocessing.size, *corners(preprocessing.sizes)]))


def self_check_sizes(preprocessing: Preprocessing) -> list[Size]:
    """Every photograph has a small size, to fill batches with. Then come a tall size, the typical and the largest."""
    if preprocessing.sizes is None:
        return []
    (wide, tall), largest = unseen_sizes(preprocessing), corners(preprocessing.sizes)[-1]
    return [*(wide for _ in PHOTOS), tall, preprocessing.size, largest]


def size_in_turn(index: int, choices: list[Size]) -> Size | None:
    """Spreads a set of images over a range, which their own sizes may not do. None stands for an image's own."""
    return choices[index // _EVERY % len(choices)] if choices and index % _EVERY == _EVERY - 1 else None


def spelt(size: Size) -> str:
    return "{}x{}".format(*size)
