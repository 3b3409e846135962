"""A head that the user trained, as a layer after the library's output. Weights cannot say which output it reads."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy import progress
from vit_deploy.artefact.outputs import Kind
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import some
from vit_deploy.sources.weights.state_dicts import OTHER_CONFIG, State

_FRESH_DEVIATION = 0.02  # of a new head, in transformers and timm
_ENOUGH_TO_TELL = 1000  # weights, of which some must leave PyTorch's starting range in any training
_OF_THE_BACKBONE = re.compile(r"(layers?|blocks).[0-9]|norm")


class StoredHead(NamedTuple):
    key: str
    weight: Tensor
    bias: Tensor | None


class Head(nn.Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None, reads: str) -> None:
        super().__init__(weight.shape[1], len(weight), device="meta")
        self.load_state_dict(
            {"weight": weight, "bias": torch.zeros(len(weight)) if bias is None else bias}, assign=True
        )
        self.reads = reads

    def forward(self, outputs: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return super().forward(features(outputs, self.reads))


def features(outputs: dict[str, Tensor], reads: str) -> Tensor:
    """`cls` and `mean` are of the last tokens as the library returns them: CLIP's have not passed the final norm."""
    match reads:
        case "cls":
            return outputs["_prefix"][:, 0]
        case "mean":
            return outputs["tokens"].mean(1)
        case "cls+mean":
            return torch.cat([features(outputs, "cls"), features(outputs, "mean")], dim=1)
        case "pooler":
            return outputs.get("_pooler", outputs["embedding"])
        case "unprojected":
            return outputs.get("_unprojected", outputs["embedding"])
        case "unit embedding":
            return F.normalize(outputs["embedding"], dim=1)
    return outputs["embedding"]


@dataclass(frozen=True, kw_only=True)
class FoundHead:
    layer: Head | None = None  # None where the model makes its own logits, or has none
    has_logits: bool = True
    head_input: str | None = None
    # Of a zero-shot head:
    kind: Kind | None = None
    labels: tuple[str, ...] = ()
    templates: tuple[str, ...] = ()


def stored_head(state: State) -> StoredHead | None:
    """Returns the one linear layer among the tensors that the library left, whatever it is called, if there is one."""
    left = state.tensors | state.beside
    weights = [key for key in left if key.endswith(".weight") and not re.search(r"(^|\.)pre_logits\.", key)]
    if len(weights) != 1 or left[weights[0]].ndim != 2:
        return None
    return StoredHead(weights[0], left[weights[0]], left.get(weights[0].removesuffix("weight") + "bias"))


def require_all_used(state: State, head: StoredHead | None, *, may_leave_out: bool) -> None:
    """Trained tensors are left out only if the user says so, and never those that belong inside the backbone."""
    used = (head.key, head.key.removesuffix("weight") + "bias") if head else ()
    inside = [key for key in state.tensors if key not in used]
    if inside and _OF_THE_BACKBONE.search(inside[0]):
        raise BadInput(
            f"The weights hold tensors that the model has no place for: {some(inside)}.\n"
            f"Leaving them out could change the answers. {OTHER_CONFIG}"
        )
    left = inside + [key for key, value in state.beside.items() if key not in used and value.is_floating_point()]
    if left and not may_leave_out:
        raise BadInput(
            f"The weights hold trained tensors that the model has no place for: {some(left)}.\n"
            "A head in `weights` must be one linear layer. For any other, give `model` your module, as module:name. "
            "To export the model without them, pass `head_input='none'`."
        )
    if left:
        progress.note(f"Left out, as asked: {some(left)}.")


def last_linear(module: nn.Module, classes: int) -> nn.Linear | None:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear) and layer.out_features == classes]
    return layers[-1] if layers else None


def looks_new(layer: nn.Linear) -> bool:
    """Whether it is still as transformers, timm or PyTorch itself makes one. Any training moves a bias off zero."""
    weight, bias = layer.weight, layer.bias
    sampling_error = 0.01 + 4 / math.sqrt(2 * weight.numel())
    if (bias is None or not bias.any()) and abs(weight.std() / _FRESH_DEVIATION - 1) < sampling_error:
        return True
    bound = layer.in_features**-0.5
    is_uniform = abs(weight.std() * math.sqrt(3) / bound - 1) < sampling_error and weight.abs().max() <= bound
    return weight.numel() >= _ENOUGH_TO_TELL and bool(is_uniform)
