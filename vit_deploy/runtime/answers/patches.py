"""From a model's tokens to a grid of features over the photograph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.artefact.spec import Architecture
from vit_deploy.errors import BadInput
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.answers.placement import Placement, Span

_STRIDES = (4, 8, 14, 16, 32, 64)  # of the models that are traced whole, whose manifests record no patch size


def patches(
    row: Mapping[str, NDArray[Any]], spec: OutputSpec, placement: Placement, size: Size, arch: Architecture
) -> NDArray[np.float32]:
    """`row` has one image's outputs, and `size` is that of its input. Patches of padding are left out."""
    values = row[spec.name]
    if values.ndim == 3:
        grid = values.transpose(1, 2, 0)
    else:
        rows, columns = grid_of(spec.name, len(values), size, arch)
        grid = values[len(values) - rows * columns :].reshape(rows, columns, -1)
    kept = _on_photograph(grid.shape[0], placement.rows), _on_photograph(grid.shape[1], placement.columns)
    return np.array(grid[kept], np.float32, order="C")


def grid_of(name: str, count: int, size: Size, arch: Architecture) -> Size:
    """Returns the rows and columns of so many tokens. A user's module may have left the class token ahead of them."""
    grids = set()
    for stride in (arch.patch_size,) if arch.patch_size else _STRIDES:
        grids |= {(size[0] // stride, size[1] // stride), (-(-size[0] // stride), -(-size[1] // stride))}
    for prefix in (0, arch.prefix_tokens):
        if len(fitting := [grid for grid in grids if grid[0] * grid[1] == count - prefix]) == 1:
            return fitting[0]
    raise BadInput(
        f"The {count:,} tokens of {name!r} are not one for each patch of a {size[0]}x{size[1]} image: they have been "
        "merged or pooled.\nUse run, or export the model's own patch tokens with `outputs='tokens'`."
    )


def _on_photograph(count: int, span: Span) -> slice:
    """The patches whose centres lie on the photograph, or the one under the middle of a strip thinner than that."""
    centres = span.start + (np.arange(count) + 0.5) * span.extent / count
    distances = np.abs(centres - span.length / 2)
    (inside,) = np.nonzero(distances <= max(span.length / 2, distances.min()))
    return slice(inside[0], inside[-1] + 1)
