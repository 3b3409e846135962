"""Works out a block's rotary positions from how they turn Q."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from vit_deploy.artefact.spec import Architecture, Rotary
from vit_deploy.reference import vit
from vit_deploy.reference.calls import is_close

_USUAL_BASES = (100.0, 10_000.0)
_LARGEST_BASE = 1e9  # a wrong guess at the layout measures noise, which could overflow


def fit_rotary(plain: Tensor, used: Tensor, arch: Architecture) -> Rotary | None:
    """Returns the positions that turn `plain` into the Q that attention `used`, or None if none that we have do."""
    rows, columns = arch.grid
    if used.numel() != plain.numel() or arch.head % 4 or rows * columns != arch.patches:
        return None
    used = used.reshape(plain.shape)
    used = used * float(plain.double().norm() / used.double().norm())  # attention's scale may be in it
    if is_close(plain, used):
        return None
    for interleaved in (False, True):
        turns = (_as_complex(used, interleaved) * _as_complex(plain, interleaved).conj()).sum((0, 1))
        for rotary in _candidates(turns[arch.prefix_tokens :].reshape(rows, columns, 2, -1), interleaved):
            if is_close(vit.rotated(plain, replace(arch, rotary=rotary)), used):
                return rotary
    return None


def _as_complex(x: Tensor, interleaved: bool) -> Tensor:
    pairs = x.double().unflatten(-1, (-1, 2) if interleaved else (2, -1))
    return torch.complex(*pairs.unbind(-1 if interleaved else -2))


def _candidates(turns: Tensor, interleaved: bool) -> Iterator[Rotary]:
    """`turns` is [row, column, axis, frequency]. The lowest frequency is read, as it never goes the whole way round."""
    rows, columns, _, bands = turns.shape
    for columns_first in (False, True):
        by_row, by_column = turns.unbind(2)[:: -1 if columns_first else 1]
        steps = [(part[1:] * part[:-1].conj()).sum((0, 1)).angle() for part in (by_row, by_column.transpose(0, 1))]
        lowest = steps[columns > rows][-2:]
        measured = float(f"{((lowest[0] / lowest[-1]).abs().nan_to_num(1, 1) ** bands).clamp(1, _LARGEST_BASE):.3g}")
        for base in dict.fromkeys((*_USUAL_BASES, measured)):
            rotary = Rotary(base=base, columns_first=columns_first, interleaved=interleaved)
            yield replace(rotary, centred=True)
            frequency = base ** (1 / bands - 1)
            high, wide = (round(float(s[-1]) / frequency * n) or n for s, n in zip(steps, (rows, columns), strict=True))
            offset = round(float(by_row[0, 0, -1].angle()) / frequency * rows / high, 2) + 0.0
            yield replace(rotary, offset=offset, grid=None if (high, wide) == (rows, columns) else (high, wide))
