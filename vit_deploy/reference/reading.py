"""From the weights that the user names to one model's tensors, with any adapter merged."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from vit_deploy.errors import BadInput
from vit_deploy.reference import heads, lora, origins
from vit_deploy.reference.description import Description
from vit_deploy.reference.origins import Origin
from vit_deploy.reference.repository import Folder, Repository
from vit_deploy.reference.unwrap import Tensors, choose_model, find_roots, own_copy, read_tensors
from vit_deploy.reference.weights import Stored, has_usual_name, in_memory, read_file, read_repository

OwnWeights = Path | Mapping[str, Any] | None


@dataclass(frozen=True)
class Reading:
    tensors: Tensors
    own_head: bool = False  # under a name that the model's library does not give it
    # For the library to open: the tensors, unless it can find them itself, and an adapter's folder.
    unwrapped: Stored | None = field(default=None, repr=False)
    adapter: Path | None = None
    no_library: str | None = None  # why none opens these weights


def folder_of(weights: Path) -> Folder:
    return Folder(weights if weights.is_dir() else weights.parent)


def read(
    origin: Origin, description: Description, weights: OwnWeights, head_input: str | None, *, find_head: bool = True
) -> Reading:
    layout, path = description.layout, weights if isinstance(weights, Path) else None
    beside = folder_of(path) if path else origin.adapter
    if isinstance(weights, Mapping):
        stored = in_memory(weights)
    elif path and path.is_file():
        stored = read_file(path)
    else:
        _refuse_model_with_adapter(beside or origin.repository)
        stored = read_repository(beside) if beside else origin.stored()
    makers = description.makers_layout
    if makers and not find_roots(stored, layout) and find_roots(stored, makers):
        reading = read(origin, replace(description, layout=makers), weights, head_input, find_head=find_head)
        return replace(reading, no_library=f"{layout.library} does not open weights under these names")
    adapter_config = beside.find(lora.CONFIG_NAME) if beside else None
    whole = bool(find_roots(stored, layout))
    if any(map(lora.is_adapter_key, stored)) or (adapter_config and not whole):
        return _read_adapted(origin, description, stored, adapter_config, whole=whole)

    model, head = heads.split_own_head(choose_model(stored, layout), description, wanted=find_head)
    tensors = read_tensors(model, layout)
    own_file = isinstance(weights, Mapping) or (path and path.is_file() and not has_usual_name(path))
    if own_file and not head_input and "head.weight" in tensors.values and heads.has_pooler(model, layout):
        raise BadInput(  # transformers' classifiers have no pooler, so these weights are of a user's own class
            "The weights hold a head and a pooler, and do not say whether the head reads it.\n"
            "Pass `head_input='pooler'` if it does, and otherwise cls, mean or cls+mean."
        )
    for key, read_part in head.items():
        name = f"head.{key.rpartition('.')[2]}"
        tensors.values[name], tensors.keys[name] = own_copy(read_part(), key), key
    if "head.weight" in tensors.values:  # a layer may be made without one
        tensors.values.setdefault("head.bias", torch.zeros(tensors.values["head.weight"].shape[:1]))
    as_saved = weights is None and model.keys() == stored.keys() and not origin.has_odd_file()
    return Reading(tensors, bool(head), None if as_saved else model)


def _read_adapted(
    origin: Origin, description: Description, stored: Stored, config: Path | None, *, whole: bool
) -> Reading:
    layout = description.layout
    if config is None:
        raise BadInput(
            f"The weights hold a LoRA adapter, but no {lora.CONFIG_NAME} beside them gives its scale.\n"
            "Put that file there, or merge the adapter with PEFT's merge_and_unload() and save the result."
        )
    adapter = lora.read_adapter(config)
    if whole:
        base, changes = lora.separate(choose_model(stored, layout).inside)
    else:
        bases = (adapter.base_model_name_or_path or "", origin.name or "")
        if origin.adapter is None and all(map(origins.is_hub_id, bases)) and bases[0].lower() != bases[1].lower():
            raise BadInput(f"The adapter was trained on {bases[0]}, not {bases[1]}.\nUse `model='{bases[0]}'`.")
        base, changes = choose_model(origin.stored(), layout).inside, stored
    tensors = read_tensors(base, layout)
    lora.merge(tensors, changes, adapter, layout)
    if whole or origin.repository is None:
        return Reading(tensors, no_library="PEFT opens an adapter only from a folder of its own, onto a saved model")
    return Reading(tensors, adapter=config.parent)


def _refuse_model_with_adapter(place: Repository | None) -> None:
    if place and origins.holds_model_and_adapter(place):
        raise BadInput(
            f"{place.name} holds a whole model and a LoRA adapter, which may or may not be merged into it already.\n"
            "Give `weights` the model's file to take it as it is, or the adapter's file to merge that into `model`."
        )
