"""A model that is passed in as a Python object. Its own layers are what the export is held to."""

import copy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from vit_deploy.errors import BadInput
from vit_deploy.reference import families, preprocessing, weights
from vit_deploy.reference.description import unsupported
from vit_deploy.reference.families import hf, timm
from vit_deploy.reference.libraries import timm as in_timm
from vit_deploy.reference.libraries import transformers as in_transformers
from vit_deploy.reference.origins import Origin, Size, find_processor, from_processor, is_hub_id, open_repository
from vit_deploy.reference.repository import Config
from vit_deploy.spec import Preprocessing


def from_loaded(module: torch.nn.Module) -> Origin:
    model: Any = module
    while type(model).__name__ in ("DataParallel", "DistributedDataParallel", "OptimizedModule", "AveragedModel"):
        model = getattr(model, "_orig_mod", None) or model.module
    merged = model
    if _library(model) == "peft" and hasattr(model, "merge_and_unload"):
        model, merged = model.get_base_model(), copy.deepcopy(model).float().merge_and_unload()
    if _library(merged) == "timm" or hasattr(merged, "timm_model"):
        return _from_timm(model, merged)
    if _library(merged) == "transformers":
        return _from_transformers(model, merged)
    if _library(merged) == "torchvision":
        raise BadInput(
            "A torchvision model records no preprocessing.\nUse export('vit_b_16', weights=model.state_dict())."
        )
    raise BadInput(
        f"{type(model).__name__} is not a class of transformers or timm itself, and its forward is not supported.\n"
        "For a backbone with one linear head, pass the backbone's name as the model, and its state_dict() as weights."
    )


def _library(module: torch.nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _from_timm(model: Any, merged: Any) -> Origin:
    wrapped = hasattr(merged, "timm_model")
    inner = merged.timm_model if wrapped else merged
    data = getattr(inner, "pretrained_cfg", None) or {}
    if wrapped:  # transformers gives the model inside only its architecture's defaults
        config = merged.config
        data = config.pretrained_cfg | {"architecture": config.architecture, "label_names": _names(config)}
    description = timm.describe_loaded(inner, data)
    if wrapped:
        arch = replace(description.architecture, scoring=hf.scoring(merged.config.to_dict()))
        description = replace(description, architecture=arch)

    def recipe(size: Size | None) -> Preprocessing:
        if not data:
            raise BadInput(
                "This timm model has no pretrained_cfg to give its preprocessing.\nMake it with create_model."
            )
        return preprocessing.from_timm(data, size or description.architecture.image_size)

    return Origin(
        name=None,
        description=description,
        preprocessing=recipe,
        stored=partial(weights.in_memory, inner.state_dict()),
        library=partial(in_timm.open_wrapped if wrapped else in_timm.open_loaded, model),
    )


def _names(config: Any) -> list[str]:
    names = [str(name) for _, name in sorted(config.id2label.items(), key=lambda item: int(item[0]))]
    return [] if all(name.startswith("LABEL_") for name in names) else names


def _from_transformers(model: Any, merged: Any) -> Origin:
    description = families.describe(merged.config.to_dict() | {"architectures": [type(merged).__name__]})
    for name, layer in merged.named_modules():
        if not type(layer).__module__.startswith(("transformers.", "torch.nn.")):
            raise unsupported(f"The layer {name}, a {type(layer).__module__}.{type(layer).__name__},")
    description = replace(description, required=())  # its head may have been taken off
    source = str(merged.config.name_or_path or merged.name_or_path)

    @cache
    def processor() -> tuple[Path | None, Config]:
        if not source or not (is_hub_id(source) or Path(source).is_dir()):
            raise BadInput(
                "This model does not say where its image processor is, and preprocessing is never guessed.\n"
                "Set model.config.name_or_path to a Hugging Face id or a folder that has preprocessor_config.json."
            )
        return find_processor([open_repository(source, getattr(model.config, "_commit_hash", None))])

    return Origin(
        name=None,
        description=description,
        preprocessing=partial(from_processor, processor, source, description, {}),
        stored=partial(weights.in_memory, merged.state_dict()),
        library=partial(in_transformers.open_loaded, model, lambda: processor()[0]),
    )
