"""The inputs that can be built and run: one tensor, batch first. Files from other tools need not say as much."""

from collections.abc import Sequence
from pathlib import Path

from vit_deploy import progress
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput

# What ViTs are trained at: the commonest first, then every multiple of a usual patch.
SIDES = tuple(
    dict.fromkeys([224, 384, 256, 336, 518, 448, 512, *(n for n in range(28, 1025) if 0 in (n % 14, n % 16))])
)


def require_one_input(path: Path, names: Sequence[str]) -> None:
    if len(names) != 1:
        raise BadInput(
            f"{path} has {len(names)} inputs ({', '.join(names)}), and only a batch of images can be fed.\n"
            "Export the image tower alone, with one input."
        )


def image_shape(path: Path, name: str, dims: Sequence[int]) -> tuple[int, ...]:
    """An input's shape without its batch. Open dimensions, which are negative, get a ViT's usual sizes."""
    shape = tuple(dims[1:])
    if not shape or (min(shape) < 0 and len(shape) != 3):
        raise BadInput(f"The input {name!r} of {path} has shape {list(dims)}, which is not a batch of images.")
    if min(shape) >= 0:
        return shape
    shape = filled(shape, SIDES[0])
    progress.note(f"{path} leaves the size of {name!r} open; taking {list(shape)}.")
    return shape


def with_sides(shape: Sequence[int], size: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape of one of our inputs, whose free sides are its height and its width, at this size."""
    sides = iter(size)
    return tuple(next(sides) if side < 0 else side for side in shape)


def profile_shapes(shape: Sequence[int], preprocessing: Preprocessing) -> list[tuple[int, ...]]:
    """Returns the smallest, the typical and the largest shape of one image."""
    typical, sizes = preprocessing.size, preprocessing.sizes
    ends = (sizes.smallest, typical, sizes.largest) if sizes else (typical, typical, typical)
    return [with_sides(shape, size) for size in ends]


def filled(shape: Sequence[int], side: int) -> tuple[int, ...]:
    if min(shape) >= 0:
        return tuple(shape)
    usual = (side, side, 3) if shape[-1] == 3 else (3, side, side)
    return tuple(size if size >= 0 else default for size, default in zip(shape, usual, strict=True))
