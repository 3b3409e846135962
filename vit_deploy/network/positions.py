"""Positions for an input whose sides are free. The graph works them out from its input's shape."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vit_deploy.artefact.spec import Architecture
from vit_deploy.network.rotary import rotary_tables
from vit_deploy.reference.positions import Positions


class Resizing(nn.Module):
    """Holds a matrix for each length of one side, one below the other."""

    matrices: Tensor
    starts: Tensor

    def __init__(self, by_length: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.register_buffer("matrices", torch.cat(list(by_length.values())))
        starts = torch.full((max(by_length) + 1,), len(self.matrices))  # any other length is out of bounds, and fails
        lengths = torch.tensor(list(by_length))
        starts[lengths] = lengths.cumsum(0) - lengths
        self.register_buffer("starts", starts)

    def forward(self, length: int) -> Tensor:
        device = self.starts.device
        start = self.starts.index_select(0, torch.full((1,), length, device=device))
        return self.matrices.index_select(0, start + torch.arange(length, device=device))


class ResizedPositions(nn.Module):
    table: Tensor

    def __init__(self, positions: Positions) -> None:
        super().__init__()
        self.stored_columns, self.width = positions.table.shape[1:]
        self.register_buffer("table", positions.table.flatten(1).clone())
        self.rows, self.columns = Resizing(positions.by_rows), Resizing(positions.by_columns)

    def forward(self, rows: int, columns: int) -> Tensor:
        """Returns [1, patches, width]."""
        tall = (self.rows(rows) @ self.table).reshape(-1, self.stored_columns, self.width)
        return (self.columns(columns)[None] @ tall).reshape(1, -1, self.width)


class RotaryTables(nn.Module):
    needs_fp32 = True  # an angle of 60 would be wrong by 0.03 in FP16
    origin: Tensor

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.register_buffer("origin", torch.empty(0), persistent=False)  # says which device this is on

    def forward(self, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
        return rotary_tables(self.arch, self.origin.device, grid)
