"""Finds whether a head gives logits or probabilities from the operations that make it, and never from its values."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vit_deploy.sources.source import Run

# "linear" is a layer on one vector for each image. Any other "product" makes features as often as logits.
MadeBy = Literal["linear", "product", "probabilities"]

# PyTorch's names and ONNX's, in lower case and with no underscores.
_LINEAR = ("linear", "gemm", "addmm", "logsoftmax", "logsigmoid", "logit")
_CONVOLUTIONS = ("conv2d", "conv1d", "conv", "convtranspose2d", "convtranspose")
_PRODUCTS = ("matmul", "mm", "bmm", "einsum")
_PROBABILITIES = ("softmax", "sigmoid", "expit", "hardsigmoid")
_KEEPING = """
    add sub mul div truediv radd rmul rsub iadd isub imul itruediv mean sum max amax reducemean reducesum reducemax
    view reshape flatten unflatten squeeze unsqueeze transpose permute contiguous clone detach to float double type
    getitem indexselect narrow select chunk split unbind cat concat stack dropout identity cast gather slice
    adaptiveavgpool2d globalaveragepool clamp clip interpolate resize pixelshuffle
""".split()  # noqa: SIM905 (a list would take a line for each)


def after(operation: str, inputs: Sequence[MadeBy | None], *, is_row: bool) -> MadeBy | None:
    """`inputs` has one entry for each operand that depends on the image. `is_row` means one vector for each image."""
    name, kinds = operation.lower().replace("_", ""), set(inputs)
    if name in _PROBABILITIES:
        return "probabilities"
    if name in (*_LINEAR, *_CONVOLUTIONS):
        return "linear" if is_row else "product"
    if name in _PRODUCTS:
        return "product" if "probabilities" not in kinds else None
    if name == "log":
        return "linear" if kinds == {"probabilities"} else None
    if name not in _KEEPING:
        return None
    return "product" if kinds == {"linear", "product"} else inputs[0] if len(kinds) == 1 else None


class Tracker(TorchFunctionMode):
    """While it is open, it follows every tensor that comes from `pixel_values`."""

    def __init__(self, pixel_values: Tensor) -> None:
        super().__init__()
        self._made: dict[int, tuple[weakref.ref[Tensor], MadeBy | None]] = {}
        self._record(pixel_values, None)

    def made_by(self, tensor: Tensor) -> MadeBy | None:
        return self._made[id(tensor)][1] if self._is_followed(tensor) else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operands = _tensors([*args, *(kwargs or {}).values()])
        inputs = [self.made_by(each) for each in operands if self._is_followed(each)]
        result = func(*args, **kwargs or {})
        for tensor in _tensors([result]) if inputs else ():
            is_row = tensor.ndim > 0 and tensor.shape[2:].numel() == 1
            self._record(tensor, after(getattr(func, "__name__", ""), inputs, is_row=is_row))
        return result

    def _record(self, tensor: Tensor, made_by: MadeBy | None) -> None:
        self._made[id(tensor)] = weakref.ref(tensor), made_by

    def _is_followed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made and self._made[id(tensor)][0]() is tensor


@dataclass(frozen=True)
class Sample:
    """What a module makes of one photograph."""

    run: Run  # calls it, and names what it returns
    pixel_values: Tensor
    outputs: dict[str, Tensor]
    made_by: dict[str, MadeBy | None]

    @classmethod
    def of(cls, module: nn.Module, run: Run, pixel_values: Tensor) -> "Sample":
        given = pixel_values.clone()  # the module may change its input
        with Tracker(given) as tracker:
            outputs = run(module, given)
        return cls(run, pixel_values, outputs, {name: tracker.made_by(value) for name, value in outputs.items()})

    def named_as(self, exported: Collection[str]) -> "Sample":
        """Formats 1 to 3 call `logits` or `embedding` with more than one axis `logits_map` or `embedding_map`."""
        names = {name: f"{name}_map" for name in ("logits", "embedding") if f"{name}_map" in exported}

        def renamed(values: dict[str, Any]) -> dict[str, Any]:
            return {name if f"{name}_map" in values else names.get(name, name): each for name, each in values.items()}

        def run(module: nn.Module, pixel_values: Tensor) -> dict[str, Tensor]:
            return renamed(self.run(module, pixel_values))

        return Sample(run, self.pixel_values, renamed(self.outputs), renamed(self.made_by)) if names else self


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
