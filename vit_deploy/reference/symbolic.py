"""Keeps sizes symbolic while a module is traced, and finds the sizes at which its code may take another path."""

import builtins
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.images.sizes import Size
from vit_deploy.sources.sizes import proof_sizes, sides

_SIDES_TRIED = 64  # from the smallest up, which meets every remainder of a window or a stride


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else builtins.len(value)


def _keeping_symbols(plain: type, symbolic: type, convert: Any) -> type:
    """Returns a stand-in for `int` or `float`, whose call leaves a symbolic number symbolic."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_symbolic = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
            return convert(args[0]) if is_symbolic else plain(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, (plain, symbolic))

    return StandIn(plain.__name__, (plain,), {})


_STAND_INS = {
    "len": _len,
    "int": _keeping_symbols(int, torch.SymInt, torch.sym_int),
    "float": _keeping_symbols(float, torch.SymFloat, torch.sym_float),
}


@contextmanager
def symbolic_builtins(module: nn.Module) -> Iterator[None]:
    """Python's `len`, `int` and `float` must return plain numbers, so each freezes the size that it is given.

    While this is open, the files that define the module's layers find stand-ins under those names.
    """
    names = {kind.__module__ for layer in module.modules() for kind in type(layer).__mro__}
    ours = ("builtins", "torch", __name__.partition(".")[0])
    files = [vars(sys.modules[name]) for name in names & sys.modules.keys() if name.partition(".")[0] not in ours]
    added = [(file, name) for file in files for name in _STAND_INS if name not in file]
    try:
        for file, name in added:
            file[name] = _STAND_INS[name]
        yield
    finally:
        for file, name in added:
            file.pop(name, None)


@contextmanager
def remainders_as_divisions() -> Iterator[None]:
    """While this is open, `side % n` is traced as `side - n * (side // n)`.

    A side that is padded to whole windows is then plainly a multiple of the window. PyTorch cannot see that through
    nested remainders, and spends minutes on Swin's.
    """
    usual = torch.SymInt.__mod__

    def remainder(side: Any, divisor: Any) -> Any:
        return side - divisor * (side // divisor) if isinstance(divisor, int) and divisor > 0 else usual(side, divisor)

    with patch.object(torch.SymInt, "__mod__", remainder):
        yield


@contextmanager
def symbolic_factories() -> Iterator[None]:
    """`torch.as_tensor` and `torch.linspace` freeze the sides that they are given, as in deformable attention."""
    usual_as_tensor, usual_linspace = torch.as_tensor, torch.linspace

    def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
        return (torch.tensor if _holds_symbols(data) else usual_as_tensor)(data, dtype=dtype, device=device)

    def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
        if not isinstance(steps, torch.SymInt):
            return usual_linspace(start, end, steps, **options)
        counts = torch.arange(steps, dtype=torch.float32, device=options.get("device"))
        values = counts * (end - start) / counts[-1:].clamp(min=1) + start
        return values.to(options.get("dtype") or values.dtype)

    with patch.object(torch, "as_tensor", as_tensor), patch.object(torch, "linspace", linspace):
        yield


def _holds_symbols(data: Any) -> bool:
    return any(map(_holds_symbols, data)) if isinstance(data, list | tuple) else isinstance(data, torch.SymInt)


class Symbols:
    """The batch, height and width of a trace's input, and the values that other sides have for given ones."""

    def __init__(self, pixels: Tensor, batch: int, size: Size) -> None:
        shape: Sequence[Any] = pixels.shape
        self._sides = [_expression(shape[axis]) for axis in (0, 2, 3)]
        self._guards = [guard.expr for guard in shape[0].node.shape_env.guards]
        self._batch, self._example = batch, self._values(batch, size)
        self._evaluated = cache(lambda expression: int(expression.xreplace(self._example)))

    def value(self, side: Any) -> int:
        return side if isinstance(side, int) else self._evaluated(_expression(side))

    def follows_batch(self, side: Any) -> bool:
        return not isinstance(side, int) and self._sides[0] in _expression(side).free_symbols

    def follows_size(self, side: Any) -> bool:
        return not isinstance(side, int) and not _expression(side).free_symbols.isdisjoint(self._sides[1:])

    def doubtful_sizes(self, preprocessing: Preprocessing) -> list[Size]:
        """Tracing notes each condition on a size that the code asked about. Returns small sizes that break them all.

        Most are harmless, such as whether a tensor is contiguous, and only running the trace there can tell.
        """
        guards = {guard for guard in self._guards if not guard.free_symbols.isdisjoint(self._sides[1:])}
        holds = cache(lambda guard, values: bool(guard.xreplace(dict(values))))
        found = []
        for size in _candidates(preprocessing) if guards else ():
            values = self._values(self._batch, size).items()
            broken = {
                guard for guard in guards if not holds(guard, tuple(v for v in values if v[0] in guard.free_symbols))
            }
            if broken:
                found.append(size)
                guards -= broken
        return found

    def _values(self, batch: int, size: Size) -> Mapping[Any, int]:
        return {
            side: value for side, value in zip(self._sides, (batch, *size), strict=True) if not isinstance(side, int)
        }


def is_same_side(first: Any, second: Any) -> bool:
    """Comparing the sides themselves would add a condition to the trace."""
    return bool(_expression(first) == _expression(second))


def _expression(side: Any) -> Any:
    return side if isinstance(side, int) else side.node.expr


def _candidates(preprocessing: Preprocessing) -> list[Size]:
    sizes = preprocessing.sizes
    if sizes is None:
        return []
    heights, widths = (sides(sizes, axis) for axis in (0, 1))
    found = {*proof_sizes(preprocessing), *zip(heights[:_SIDES_TRIED], widths, strict=False)}
    found |= {(height, widths[0]) for height in heights[:_SIDES_TRIED]}
    found |= {(heights[0], width) for width in widths[:_SIDES_TRIED]}
    return sorted(filter(sizes.holds, found), key=lambda size: (size[0] * size[1], size))
