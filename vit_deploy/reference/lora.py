"""Merging LoRA and DoRA adapters, as PEFT saves them, into a model's weights."""

import math
import re
from collections import defaultdict
from pathlib import Path

import msgspec
from torch import Tensor

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.reference.description import Layout, settings
from vit_deploy.reference.repository import read_config
from vit_deploy.reference.unwrap import Tensors, locate_part, own_copy, without_wrappers
from vit_deploy.reference.weights import Stored

CONFIG_NAME = "adapter_config.json"

# A whole model's state dict has the adapter's name in each key; an adapter's own file does not.
_FACTOR = re.compile(
    r"(?P<layer>.+)\.lora_(?P<role>A|B|magnitude_vector)(\.(?!weight$|bias$)\w+)?(?P<end>\.weight|\.bias)?"
)
_RETRAINED = re.compile(r"\.modules_to_save(\.(?!\d+\.)\w+(?=\.))?")
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_VARIANT = re.compile(
    r"(?!eva_).*_config|use_(?!rslora|dora).*|layer_replication|target_parameters|fan_in_fan_out|alora.*"
)


class Adapter(msgspec.Struct, kw_only=True):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False

    def scale(self, layer: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", layer)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter(path: Path) -> Adapter:
    config = read_config(path)
    refused = [key for key, value in config.items() if value and _VARIANT.fullmatch(key)]
    if config.get("peft_type", "LORA") != "LORA":
        refused = ["peft_type"]
    elif config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        refused = ["init_lora_weights"]
    if refused:
        raise BadInput(
            f"{path} has {refused[0]} = {config[refused[0]]}, which is not plain LoRA or DoRA.\n"
            "Merge it with PEFT's merge_and_unload() and save the result."
        )
    return settings(config, Adapter, f"adapter's config {path}")


def is_adapter_key(key: str) -> bool:
    return bool(_FACTOR.fullmatch(key) or _RETRAINED.search(key))


def separate(stored: Stored) -> tuple[Stored, Stored]:
    """A whole PEFT model's tensors, as the base model's and the adapter's."""
    base = {key.replace(".original_module.", "."): read for key, read in stored.items() if not is_adapter_key(key)}
    return base, {key: read for key, read in stored.items() if is_adapter_key(key)}


def merge(tensors: Tensors, stored: Stored, adapter: Adapter, layout: Layout) -> None:
    """Layers that were trained whole, such as a new head, replace the base model's; the factors are added."""
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for stored_key, read in stored.items():
        key = _RETRAINED.sub("", without_wrappers(stored_key)).removeprefix("base_model.model.")
        if layout.rename(key) is None or ".original_module." in key:  # bias="all" saves the replaced layer's too
            continue
        if match := _FACTOR.fullmatch(key):
            role = "bias" if match["end"] == ".bias" else match["role"]
            if role in factors[match["layer"]]:
                raise BadInput(f"The weights hold several adapters for {match['layer']}.\nSave one by itself.")
            factors[match["layer"]][role] = own_copy(read(), key)
        else:
            _replace(tensors, key, own_copy(read(), key), layout)
    for layer, parts in factors.items():
        _add(tensors, layer, parts, adapter, layout)
    progress.note(f"Merged a LoRA adapter into {len(factors)} layers.")


def _replace(tensors: Tensors, key: str, value: Tensor, layout: Layout) -> None:
    name = layout.rename(key) or key
    if locate_part(name)[0] == name:
        tensors.values[name], tensors.keys[name] = value, key
    elif (target := _target(tensors, key, layout)).shape == value.shape:
        target.copy_(value)
    else:
        raise _misfit(key)


def _add(tensors: Tensors, layer: str, parts: dict[str, Tensor], adapter: Adapter, layout: Layout) -> None:
    if not {"A", "B"} <= parts.keys():
        raise BadInput(f"The adapter lacks lora_A or lora_B for {layer}.")
    weight = _target(tensors, f"{layer}.weight", layout)
    down, up = parts["A"].flatten(1), parts["B"].flatten(1)  # the patch embedding's are convolutions
    if (len(up), down.shape[1]) != weight.flatten(1).shape or up.shape[1] != len(down):
        raise _misfit(layer)
    scale = adapter.scale(layer, rank=len(down))
    weight += scale * (up @ down).view_as(weight)
    if "magnitude_vector" in parts:
        rows = weight.flatten(1)
        rows *= parts["magnitude_vector"].view(-1, 1) / rows.norm(dim=1, keepdim=True)
    if "bias" in parts:
        _target(tensors, f"{layer}.bias", layout).add_(parts["bias"], alpha=scale)


def _target(tensors: Tensors, key: str, layout: Layout) -> Tensor:
    """A view of the base model's tensor, or of its share of a fused one."""
    name = layout.rename(key) or key
    whole, parts = locate_part(name)
    if whole not in tensors.values:
        raise _misfit(key)
    return tensors.values[whole].chunk(len(parts))[parts.index(name)]


def _misfit(key: str) -> BadInput:
    return BadInput(f"The adapter's {key} fits no layer of this model.\nGive `model` the model that it was trained on.")
