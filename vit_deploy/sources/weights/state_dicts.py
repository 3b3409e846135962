"""Finds one model's tensors among all that training code saves, and fills a module with them strictly."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import some
from vit_deploy.sources.repository import Config
from vit_deploy.sources.weights.files import Stored

Tensors = dict[str, Tensor]

AVERAGED = "(averaged)"  # stands for the key where an artefact of formats 1 to 3 took the moving average unasked
OTHER_CONFIG = "Name a `model` whose config fits the weights, or change its settings in a preset file."
OTHER_SIZE = "If the weights were trained at another image size, give that size with `size`."
# What DataParallel, torch.compile, FSDP, activation checkpointing and PEFT put in the middle of a key.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averag|teacher)", re.IGNORECASE)
# MMEngine and Lightning put the weights to evaluate under state_dict, and keep the others for resuming.
_FOR_RESUMING = re.compile(r"ema_state_dict\.steps$|current_model_state\.|callbacks\.")
_TIMMS = ["state_dict", "state_dict_ema"]  # of which timm itself loads the second
_FOR_TRAINING = re.compile(r"(?<![a-z])(loss|criterion|metrics?|n_averaged)(?![a-z])", re.IGNORECASE)
# Beside a model: a trainer's counters, and the heads of self-supervised pretraining, which no library's model has.
_BOOKKEEPING = re.compile(
    r"(^|[._])(epochs?|steps?|iter(ation)?s?|rng|lr|best|acc(uracy)?1?|(dino|ibot)_head)($|[._])", re.IGNORECASE
)
_FIRST_LAYERS = {
    "embeddings.patch_embeddings.projection.weight": "transformers' ViT, DeiT or DINOv2",
    "embeddings.patch_embedding.weight": "transformers' CLIP or SigLIP",
    "patch_embed.proj.weight": "timm (`model='timm/NAME'`)",
    "class_embedding": "open_clip (`model='ViT-B-32.openai'` or the like)",
    "conv_proj.weight": "torchvision (`model='vit_b_16'` or the like)",
}


@dataclass
class State:
    """One model's weights. A library takes its own out of `tensors`, and what it leaves may be a head."""

    tensors: Tensors
    beside: Tensors = field(default_factory=dict)  # those outside any model that lie nearest to this one
    args: Config = field(default_factory=dict)
    keeps_head: bool = False  # they are the base model's, with an adapter that brings no head of its own


def without_wrappers(key: str) -> str:
    return _WRAPPER.sub("", key)


def is_for_training(key: str) -> bool:
    return bool(_FOR_TRAINING.search(key))


def first_layer(module: nn.Module) -> str:
    """Returns the name of the weight that marks where a checkpoint holds this module: its first convolution's."""
    state = module.state_dict()
    return without_wrappers(next((name for name in state if state[name].ndim == 4), max(state, key=len, default="")))


def find_roots(stored: Stored, anchor: str, trunks: Sequence[str] = ()) -> list[str]:
    """Returns the prefix of each whole model. A trunk is a last part of it that the model's head does not share."""
    prefixes = [key.removesuffix(anchor) for key in map(without_wrappers, stored) if f".{key}".endswith(f".{anchor}")]
    return [next((p.removesuffix(t) for t in trunks if f".{p}".endswith(f".{t}")), p) for p in prefixes]


def choose_model(
    stored: Stored, anchor: str, trunks: Sequence[str] = (), key: str | None = None
) -> tuple[Stored, Stored]:
    """Returns one model's tensors with no prefix, and those beside it. `key` chooses among several models."""
    stored = {without_wrappers(name): read for name, read in stored.items()}
    roots = find_roots(stored, anchor, trunks)
    if not roots:
        raise BadInput(f"The weights have no {anchor}, as this model has.\n{_guess(stored)}")
    root = _chosen_root(roots, stored, key)
    if others := [other for other in roots if other != root]:
        progress.note(f"Took the weights under {_quoted([root])}, not those under {_quoted(others)}.")
    elif root:
        progress.note(f"Took the weights under {_quoted([root])}.")

    owners = {key: max((r for r in roots if key.startswith(r)), key=len, default=None) for key in stored}
    beside = [key for key, owner in owners.items() if owner is None]
    beside = [key for key in beside if _shared(key, root) == max(_shared(key, other) for other in roots)]
    if any(_is_averaged(other) != _is_averaged(root) for other in roots):
        beside = [key for key in beside if _is_averaged(key) == _is_averaged(root)] or beside
    beside = [key for key in beside if not _BOOKKEEPING.search(key)]
    inside = {key.removeprefix(root): stored[key] for key, owner in owners.items() if owner == root}
    return inside, {key: stored[key] for key in beside}


def _chosen_root(roots: Sequence[str], stored: Stored, key: str | None) -> str:
    """Without a key, it is the only model, or the one that the trainer which wrote the file would itself load."""
    if key not in (None, AVERAGED):
        chosen = [root for root in roots if _key_of(root) == key]
        chosen = chosen or [root for root in roots if root.startswith(f"{key}.")]
    elif any(map(_FOR_RESUMING.match, stored)) and (evaluated := [r for r in roots if r.startswith("state_dict.")]):
        chosen = [root for root in evaluated if len(evaluated) == 1 or _is_averaged(root)]
    elif key == AVERAGED or sorted(root.partition(".")[0] for root in roots) == _TIMMS:
        chosen = [root for root in roots if len(roots) == 1 or _is_averaged(root)]
    else:
        chosen = list(roots)
    if len(chosen) == 1:
        return chosen[0]
    options = " or ".join(f"`weights_key='{_key_of(root)}'`" for root in roots)
    if key not in (None, AVERAGED):
        raise BadInput(f"The weights hold no single model under {key!r}.\nPass {options}.")
    raise BadInput(f"The weights hold several models: {_quoted(roots)}.\nChoose one with {options}.")


def _key_of(root: str) -> str:
    return root.removesuffix(".") or "."


def read_all(stored: Stored) -> Tensors:
    """Returns copies of our own, in FP32 on the CPU."""
    return {key: _own_copy(read(), key) for key, read in stored.items()}


def fill(module: nn.Module, tensors: Tensors) -> None:
    """Moves the module's own tensors from `tensors` into it. Every one must be there, in its shape."""
    needed = {without_wrappers(key): (key, value) for key, value in module.state_dict().items()}
    if missing := [key for key in needed if key not in tensors]:
        raise unfilled(missing, [key for key in tensors if key not in needed])
    for key, (_, value) in needed.items():
        if tensors[key].squeeze().shape != value.squeeze().shape:
            raise misshapen(key, tensors[key].shape, value.shape)
        if value.is_floating_point() and not tensors[key].is_floating_point():
            raise quantized(key, tensors[key])
    module.load_state_dict({key: tensors.pop(plain).view(v.shape) for plain, (key, v) in needed.items()}, assign=True)


def unfilled(missing: Iterable[str], unknown: Sequence[str] = ()) -> BadInput:
    also = f" They also hold tensors that the model has no place for: {some(unknown)}." if unknown else ""
    return BadInput(f"The weights leave parameters unfilled: {some(missing)}.{also}\n{OTHER_CONFIG}")


def misshapen(key: str, found: Sequence[int], needed: Sequence[int]) -> BadInput:
    cure = OTHER_SIZE if "pos" in key and found[-1] == needed[-1] else OTHER_CONFIG
    return BadInput(f"{key} has shape {tuple(found)} where the model needs {tuple(needed)}.\n{cure}")


def quantized(key: str, tensor: Tensor) -> BadInput:
    return BadInput(f"{key} is stored as {tensor.dtype}.\nUse the unquantized weights: FP32, FP16 or BF16.")


def _own_copy(tensor: Tensor, key: str) -> Tensor:
    if tensor.is_meta:
        raise BadInput(f"{key} has no values: it is on the meta device.\nLoad the whole model, or pass its folder.")
    if tensor.dtype in (torch.int32, torch.int64, torch.bool):  # indices and counters
        return tensor.to("cpu", copy=True)
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise quantized(key, tensor)
    copy = tensor.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    if not copy.sum().isfinite() and not copy.isfinite().all() and "mask" not in key:  # the sum is the quicker test
        raise BadInput(f"{key} holds NaN or infinity.\nUse a checkpoint from before the training diverged.")
    return copy


def _is_averaged(name: str) -> bool:
    return bool(_AVERAGED.search(name)) and "online" not in name


def _shared(key: str, root: str) -> int:
    return len(os.path.commonprefix([key.split("."), root.split(".")]))  # noqa: RUF071 (parts, not characters)


def _quoted(roots: Iterable[str]) -> str:
    return " and ".join(f"'{root.rstrip('.')}'" if root else "no prefix" for root in roots)


def _guess(stored: Stored) -> str:
    for anchor, library in _FIRST_LAYERS.items():
        if any(f".{key}".endswith(f".{anchor}") for key in stored):
            return f"Their names are those of {library}. Give `model` a model of that library."
    return f"They hold: {some(stored) or 'no tensors'}. Give `model` the module that they are of, as module:name."
