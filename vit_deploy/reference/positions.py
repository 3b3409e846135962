"""A library's position table at every size of a range, as two small matrices around the stored one.

Resizing is linear and separable, so at h by w patches the table is `A[h] @ table @ B[w].T`. The matrices are fitted to
the library's own results, whichever filter it uses.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from vit_deploy.reference.calls import Unrecognised, find_norms, is_close
from vit_deploy.reference.capture import between
from vit_deploy.reference.taps import tokens_read
from vit_deploy.reference.vit import ViT
from vit_deploy.sources.sizes import proof_sizes, sides
from vit_deploy.sources.source import Size, Source

_RESOLUTION = 1e-6  # of FP32; directions in which a table varies by less hold only its rounding


@dataclass(frozen=True)
class Positions:
    table: Tensor  # [rows, columns, width], as it is stored
    by_rows: dict[int, Tensor]  # for each number of rows, [that many, the table's]
    by_columns: dict[int, Tensor]

    def at(self, rows: int, columns: int) -> Tensor:
        return torch.einsum("hr,rcd,wc->hwd", self.by_rows[rows], self.table, self.by_columns[columns])


@torch.no_grad()
def fit_positions(source: Source, model: ViT, pixels: Node, stream: Node) -> Positions | None:
    """Returns None for a model that adds no positions. `stream` holds the tokens that enter the first block."""
    arch, sizes, patch = model.arch, source.preprocessing.sizes, model.arch.patch_size
    assert sizes is not None and model.patch_embed.bias is not None
    embedded = find_norms(between({pixels}, stream))[-1].input if arch.pre_norm else stream
    blank = model.patch_norm(model.patch_embed.bias)  # what a patch of zeros becomes

    def librarys(grid: Size) -> Tensor:
        tokens = tokens_read(source.module, embedded, torch.zeros(1, arch.channels, grid[0] * patch, grid[1] * patch))
        prefix, patches = tokens.tensor_split([arch.prefix_tokens], dim=1)
        if patches.shape[1:] != (grid[0] * grid[1], arch.width) or not prefix.allclose(model.prefix, atol=1e-6):
            raise Unrecognised("its tokens are laid out in another way at other sizes")
        return (patches[0] - blank).unflatten(0, grid)

    if not model.pos_embed.any():
        return None
    if source.stored_size is None:
        raise Unrecognised("it does not say for which size its positions are stored")
    stored = source.stored_size[0] // patch, source.stored_size[1] // patch
    table = librarys(stored)
    heights, widths = (sorted({side // patch for side in sides(sizes, axis)}) for axis in (0, 1))
    down, across = (torch.linalg.pinv(_rows(table, axis), rtol=_RESOLUTION) for axis in (0, 1))
    positions = Positions(
        table,
        {rows: (_rows(librarys((rows, stored[1])), 0) @ down).float() for rows in heights},
        {columns: (_rows(librarys((stored[0], columns)), 1) @ across).float() for columns in widths},
    )
    for grid in {(height // patch, width // patch) for height, width in proof_sizes(source.preprocessing)}:
        if not is_close(positions.at(*grid), librarys(grid)):
            raise Unrecognised("it does not resize its positions row by row and column by column")
    return positions


def _rows(table: Tensor, axis: int) -> Tensor:
    return table.double().movedim(axis, 0).flatten(1)
