"""LoRA and the other adapters that PEFT saves. PEFT merges them into the model."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from vit_deploy import progress
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.sources.blame import blaming, quietly, some
from vit_deploy.sources.repository import Config, NotFound, Repository, is_hub_id, read_config
from vit_deploy.sources.source import library_of
from vit_deploy.sources.weights.files import ADAPTER_NAMES, MODEL_NAMES, Stored
from vit_deploy.sources.weights.state_dicts import Tensors, read_all, without_wrappers
from vit_deploy.system.packages import require

CONFIG_NAME = "adapter_config.json"

_PREFIX = "base_model.model."
# A whole model's state dict has the adapter's name in each key; an adapter's own file does not.
_FACTOR = re.compile(r"(\.lora_(?:A|B|magnitude_vector))(?:\.(?!weight$|bias$)\w+)?")
_RETRAINED = re.compile(r"\.modules_to_save(\.(?!\d+\.)\w+(?=\.))?")
_HEAD = re.compile(r"(\w*classifier|head\w*)(\.\w+)?\.(weight|bias)")


@dataclass(frozen=True)
class Adapter:
    config: Config
    tensors: Tensors  # under the model's own names

    @property
    def head(self) -> Tensors:
        """The classifier, if it was trained whole. It may have another number of classes than the base model's."""
        return {key: value for key, value in self.tensors.items() if _HEAD.fullmatch(key) and "lora_" not in key}

    def renamed(self, rename: Callable[[str], str]) -> "Adapter":
        """Returns it for a library that has renamed its layers since. PEFT would find none of them."""
        old = {key[: match.start()] for key in self.tensors if (match := _FACTOR.search(key))}
        layers = {layer: rename(f"{layer}.weight").removesuffix(".weight") for layer in sorted(old)}
        if old == set(layers.values()):
            return self
        config: dict[str, Any] = self.config | {"target_modules": list(layers.values()), "layers_to_transform": None}
        for setting in ("rank_pattern", "alpha_pattern"):
            patterns = list((config.get(setting) or {}).items())[::-1]  # the first that matches wins
            config[setting] = {
                n: v for o, n in layers.items() for key, v in patterns if re.fullmatch(rf"(.*\.)?({key})", o)
            }
        return Adapter(config | {"layers_pattern": None}, {rename(key): value for key, value in self.tensors.items()})


def config_in(place: Repository) -> Path | None:
    with suppress(MachineLacks, NotFound):  # offline, the Hub cannot say that a model has none
        return place.find(CONFIG_NAME)
    return None


def refuse_beside_model(place: Repository) -> None:
    if config_in(place) and place.find(*ADAPTER_NAMES) and place.find(*MODEL_NAMES):
        raise BadInput(
            f"{place.name} holds a whole model and a LoRA adapter, which may or may not be merged into it already.\n"
            "Give `weights` the model's file to take it as it is, or the adapter's file to merge that into `model`."
        )


def is_adapter_key(key: str) -> bool:
    return bool(_FACTOR.search(key) or _RETRAINED.search(key))


def separate(stored: Stored) -> tuple[Stored, Stored]:
    """Splits a whole PEFT model's tensors into the base model's and the adapter's."""
    base = {key.replace(".original_module.", "."): read for key, read in stored.items() if not is_adapter_key(key)}
    return base, {key: read for key, read in stored.items() if is_adapter_key(key)}


def read(path: Path | None, stored: Stored, model: str | None) -> Adapter:
    """`model` is the base model that the user named, if they did."""
    if path is None:
        raise BadInput(
            f"The weights hold a LoRA adapter, but no {CONFIG_NAME} beside them gives its scale.\n"
            "Put that file there, or merge the adapter with PEFT's merge_and_unload() and save the result."
        )
    config = read_config(path)
    base = str(config.get("base_model_name_or_path"))
    if model and is_hub_id(base) and is_hub_id(model) and base.lower() != model.lower():
        raise BadInput(f"The adapter was trained on {base}, not {model}.\nUse `model='{base}'`.")
    names = {key: _FACTOR.sub(r"\1", _RETRAINED.sub("", key)).removeprefix(_PREFIX) for key in stored}
    names = {key: name for key, name in names.items() if ".original_module." not in key}
    factors = [name for name in names.values() if _FACTOR.search(name)]
    if len(set(factors)) < len(factors):
        raise BadInput("The weights hold several adapters.\nSave one by itself.")
    return Adapter(config, read_all({name: stored[key] for key, name in names.items()}))


def merged(model: Any, adapter: Adapter | None, skip: str) -> Any:
    """Returns the model with the adapter merged in. `skip` matches the layers that were left out of the model."""
    if adapter is None:
        return model
    peft = require("peft", "export")
    cure = "Give `model` the model that it was trained on, or merge it with PEFT's merge_and_unload() and save that."
    with blaming("PEFT", "merge the adapter", cure), quietly():
        kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter.config.get("peft_type", "LORA")]
        config = kind.from_peft_type(**{"peft_type": "LORA"} | adapter.config | {"task_type": None})
        wrapped = peft.get_peft_model(model, config)
        report = peft.set_peft_model_state_dict(wrapped, {_PREFIX + k: v for k, v in adapter.tensors.items()})
        misfits = [key for key in report.unexpected_keys if not re.search(skip, key)]
        if misfits := misfits + [key for key in report.missing_keys if _FACTOR.search(key)]:
            raise BadInput(f"The adapter does not fit this model, at {some(map(without_wrappers, misfits))}.\n{cure}")
        model = wrapped.merge_and_unload()
    progress.note("Merged a LoRA adapter into the weights." if kind is peft.LoraConfig else "Merged a PEFT adapter.")
    return model.eval()


def has_adapter(module: nn.Module) -> bool:
    return any(library_of(layer) == "peft" for layer in module.modules())


def merge_in_place(module: Any) -> nn.Module:
    """Merges a loaded model's adapters, wherever they are inside it, and returns it without PEFT's own wrapper."""
    with blaming("PEFT", "merge the adapter"), quietly():
        if library_of(module) == "peft":
            return module.merge_and_unload()
        for layer in module.modules():
            if library_of(layer) == "peft" and hasattr(layer, "base_layer") and not layer.merged:
                layer.merge()
    return module
