"""A model as its own library runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from vit_deploy.artefact.spec import Architecture
from vit_deploy.errors import BadInput
from vit_deploy.reference.weights import Stored


class CannotOpen(Exception):
    """Why no library can run this checkpoint."""


@dataclass(frozen=True, kw_only=True)
class Weights:
    """What the library is to open."""

    arch: Architecture  # what we made of them
    stored_size: tuple[int, int]  # that the stored positions are for
    tensors: Stored | None = None  # one model's, unwrapped; None where the library can find them by itself
    adapter: Path | None = None  # a folder
    library_head: bool = True  # False for a head of the user's own, which no library runs
    own_preprocessing: bool = False  # likewise
    grey: bool = False


@dataclass(frozen=True, kw_only=True)
class TextTower:
    # Texts and pixels to `texts` at unit length, `logits` for at least the first, `scale` and any `bias`.
    match: Callable[[Sequence[str], Tensor], dict[str, Tensor]]
    module: nn.Module


@dataclass(frozen=True, kw_only=True)
class LibraryModel:
    name: str  # with its version
    module: nn.Module
    blocks: Sequence[nn.Module]
    outputs: Callable[[Tensor], dict[str, Tensor]]  # `tokens` with the prefix, `embedding` and, with a head, `logits`
    preprocess: Callable[[Image.Image], Tensor] | None  # None where the user gave their own
    text_tower: Callable[[], TextTower] | None = None
    labels: Sequence[str] = ()
    scores: Callable[[Tensor], list[float]] | None = None  # of one image's logits, largest first
    replaced: Stored | None = None  # tensors to run in place of the module's own

    def run(self, pixel_values: Tensor) -> dict[str, Tensor]:
        """In FP32 on the CPU and in evaluation mode. The module may be the caller's, and is left as it was."""
        tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        if self.replaced is not None:
            if missing := self.module.state_dict().keys() - self.replaced.keys():
                raise CannotOpen(f"the weights have no {min(missing)}, as the loaded model calls it")
            tensors |= {name: read() for name, read in self.replaced.items() if name in tensors}
        widened = {
            f"model.{name}": tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)
            for name, tensor in tensors.items()
        }
        modes = {module: module.training for module in self.module.modules()}
        try:
            return torch.func.functional_call(_Caller(self.module, self.outputs).eval(), widened, (pixel_values,))
        finally:
            for module, training in modes.items():
                module.training = training


Opener = Callable[[Weights], LibraryModel]


class _Caller(nn.Module):
    def __init__(self, model: nn.Module, outputs: Callable[[Tensor], dict[str, Tensor]]) -> None:
        super().__init__()
        self.model, self.forward = model, outputs


def require_short(texts: Sequence[str], lengths: Sequence[int], limit: int) -> None:
    """Cut short, two labels might become one."""
    for text, length in zip(texts, lengths, strict=True):
        if length > limit:
            raise BadInput(f"The text tower reads {limit} tokens, and this is longer: {text[:80]!r}.\nShorten it.")


def installed(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise CannotOpen(f"{name} is not installed (pip install {name})") from error


def with_adapter(model: nn.Module, weights: Weights) -> nn.Module:
    """PEFT's own layers, unmerged."""
    if weights.adapter is None:
        return model
    return installed("peft").PeftModel.from_pretrained(model, weights.adapter, torch_device="cpu").get_base_model()
