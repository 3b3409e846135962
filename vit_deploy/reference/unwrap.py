"""From a checkpoint's own keys to one model's FP32 tensors under timm's names."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.reference.description import Layout
from vit_deploy.reference.weights import Stored

# Layers that some sources store in parts, in the order in which the parts are stacked.
FUSED = {
    "attn.qkv": ("attn.q", "attn.k", "attn.v"),
    "mlp.fc1": ("mlp.gate", "mlp.up"),
    "attn_pool.kv": ("attn_pool.k", "attn_pool.v"),
}

# What DataParallel, torch.compile, FSDP, activation checkpointing and PEFT put in the middle of a key.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averag|teacher)", re.IGNORECASE)
# MMEngine and Lightning put the weights to evaluate under state_dict, and keep the others for resuming.
_FOR_RESUMING = re.compile(r"ema_state_dict\.steps$|current_model_state\.|callbacks\.")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ANCHORS = {
    "embeddings.patch_embeddings.projection.weight": "transformers' ViT, DeiT or DINOv2",
    "embeddings.patch_embedding.weight": "transformers' CLIP or SigLIP",
    "patch_embed.proj.weight": "timm (`model='timm/NAME'`)",
    "class_embedding": "open_clip (`model='ViT-B-32.openai'` or the like)",
    "conv_proj.weight": "torchvision (`model='vit_b_16'` or the like)",
}


@dataclass
class Tensors:
    values: dict[str, Tensor] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # what the checkpoint calls each, for messages


@dataclass(frozen=True)
class Chosen:
    inside: Stored  # one model's tensors, with no prefix
    beside: Stored  # those of no model that lie nearest to it
    averaged: bool  # it is the average of another


def is_averaged(name: str) -> bool:
    return bool(_AVERAGED.search(name)) and "online" not in name


def without_wrappers(key: str) -> str:
    return _WRAPPER.sub("", key)


def find_roots(stored: Stored, layout: Layout) -> list[str]:
    """The prefix of each whole model among the tensors."""
    anchors = [key for key in map(without_wrappers, stored) if f".{key}".endswith(f".{layout.anchor}")]
    return [key.removesuffix(layout.anchor).removesuffix(layout.trunk) for key in anchors]


def choose_model(stored: Stored, layout: Layout) -> Chosen:
    """Of a model and its moving average, the average is taken."""
    stored = {without_wrappers(key): read for key, read in stored.items()}
    roots = find_roots(stored, layout)
    if not roots:
        raise BadInput(f"The weights have no {layout.anchor}, as a model from {layout.library} has.\n{_guess(stored)}")
    cure = "save those alone, or in Python pass their state dict as weights."
    chosen, kind = [root for root in roots if len(roots) == 1 or is_averaged(root)], "averaged (EMA) weights"
    if any(map(_FOR_RESUMING.match, stored)) and (evaluated := [r for r in roots if r.startswith("state_dict.")]):
        chosen = [root for root in evaluated if len(evaluated) == 1 or is_averaged(root)]
        kind = "weights that the trainer itself evaluates,"
    if len(chosen) != 1:
        raise BadInput(f"The weights hold several models: {_quoted(roots)}.\nChoose one, and {cure}")
    root = chosen[0]
    if len(roots) > 1:
        others = _quoted(other for other in roots if other != root)
        progress.note(f"Took the {kind} under {_quoted([root])}, not those under {others}. For the others, {cure}")
    elif root:
        progress.note(f"Took the weights under {_quoted([root])}.")

    owners = {key: max((r for r in roots if key.startswith(r)), key=len, default=None) for key in stored}
    beside = [key for key, owner in owners.items() if owner is None]
    return Chosen(
        inside={key.removeprefix(root): stored[key] for key, owner in owners.items() if owner == root},
        beside={key: stored[key] for key in beside if _shared(key, root) == max(_shared(key, r) for r in roots)},
        averaged=len(roots) > 1 and is_averaged(root),
    )


def _shared(key: str, root: str) -> int:
    return len(os.path.commonprefix([key.split("."), root.split(".")]))  # noqa: RUF071 (parts, not characters)


def read_tensors(stored: Stored, layout: Layout) -> Tensors:
    tensors = Tensors()
    for key, read in stored.items():
        name = layout.rename(key)
        if name is None or name == "n_averaged":  # the counter of PyTorch's AveragedModel
            continue
        if name in tensors.values:
            raise BadInput(f"The weights hold the same parameter twice: {tensors.keys[name]} and {key}.")
        tensor = read().t() if re.search(layout.transposed, name) else read()
        tensors.values[name], tensors.keys[name] = own_copy(tensor, key), key
        fuse_if_complete(tensors, name)
    return tensors


def own_copy(tensor: Tensor, key: str) -> Tensor:
    if tensor.is_meta:
        raise BadInput(f"{key} has no values: it is on the meta device.\nLoad the whole model, or pass its folder.")
    if tensor.dtype not in _FLOATS:
        raise BadInput(f"{key} is stored as {tensor.dtype}.\nUse the unquantized weights: FP32, FP16 or BF16.")
    copy = tensor.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    if not copy.sum().isfinite() and not copy.isfinite().all():  # the sum is the quicker test
        raise BadInput(f"{key} holds NaN or infinity.\nUse a checkpoint from before the training diverged.")
    return copy


def locate_part(name: str) -> tuple[str, list[str]]:
    """The fused tensor that `name` is a part of, and all its parts. A whole tensor is its own only part."""
    for whole, parts in FUSED.items():
        for part in parts:
            if f".{part}." in f".{name}":
                return name.replace(f"{part}.", f"{whole}."), [name.replace(f"{part}.", f"{p}.") for p in parts]
    return name, [name]


def fuse_if_complete(tensors: Tensors, name: str) -> None:
    whole, parts = locate_part(name)
    if whole != name and all(part in tensors.values for part in parts):
        if len({tensors.values[part].shape for part in parts}) > 1:
            raise BadInput(f"{some(tensors.keys[part] for part in parts)} differ in shape.")
        tensors.values[whole] = torch.cat([tensors.values.pop(part) for part in parts])
        tensors.keys[whole] = tensors.keys[parts[0]]


def some(names: Iterable[str], limit: int = 6) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def _quoted(roots: Iterable[str]) -> str:
    return " and ".join(f"'{root.rstrip('.')}'" if root else "no prefix" for root in roots)


def _guess(stored: Stored) -> str:
    for anchor, library in _ANCHORS.items():
        if any(f".{key}".endswith(f".{anchor}") for key in stored):
            return f"Their names are those of {library}. Give `model` a model of that library."
    readable = (
        "Only the tensor names of transformers, timm, open_clip and torchvision are read: load them into one of those."
    )
    return f"They hold: {some(stored) or 'no tensors'}. {readable}"
