"""A model that is passed in as a Python object. Its own layers are what the export is held to."""

import copy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.reference import families, preprocessing, weights
from vit_deploy.reference.description import unsupported
from vit_deploy.reference.families import hf, open_clip, timm_loaded, torchvision
from vit_deploy.reference.libraries import open_clip as in_open_clip
from vit_deploy.reference.libraries import timm as in_timm
from vit_deploy.reference.libraries import torchvision as in_torchvision
from vit_deploy.reference.libraries import transformers as in_transformers
from vit_deploy.reference.origins import Origin, Size, find_processor, from_processor, is_hub_id, open_repository
from vit_deploy.reference.repository import Config
from vit_deploy.reference.unwrap import some


def unwrapped(model: Any) -> Any:
    while type(model).__name__ in ("DataParallel", "DistributedDataParallel", "OptimizedModule", "AveragedModel"):
        model = getattr(model, "_orig_mod", None) or model.module
    return model


def from_loaded(module: torch.nn.Module) -> Origin:
    merged = model = unwrapped(module)
    if library_of(model) == "peft" and hasattr(model, "merge_and_unload"):
        model, merged = model.get_base_model(), copy.deepcopy(model).float().merge_and_unload()
    if library_of(merged) == "timm" or hasattr(merged, "timm_model"):
        return _from_timm(model, merged)
    if library_of(merged) == "transformers":
        return _from_transformers(model, merged)
    if library_of(merged) == "open_clip":
        return _from_open_clip(model, merged)
    if library_of(merged) == "torchvision" and type(merged).__name__ == "VisionTransformer":
        return _from_torchvision(merged)
    parts = some(f"{name} ({type(part).__name__})" for name, part in model.named_children())
    raise BadInput(
        f"{type(model).__name__} holds no supported backbone. Its parts are: {parts or 'none'}.\n"
        "The backbone must be a Vision Transformer that transformers, timm, open_clip or torchvision made."
    )


def library_of(module: torch.nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _from_open_clip(model: Any, merged: Any) -> Origin:
    visual = getattr(merged, "visual", merged)
    description = open_clip.describe_loaded(visual)

    def recipe(size: Size | None) -> Preprocessing:
        if not hasattr(visual, "preprocess_cfg"):
            raise BadInput("This open_clip model records no preprocessing.\nUse create_model, or pass `preprocessing`.")
        return preprocessing.from_open_clip(visual.preprocess_cfg, size or description.architecture.image_size)

    return Origin(
        name=None,
        description=description,
        preprocessing=recipe,
        stored=partial(weights.in_memory, visual.state_dict(prefix="visual.")),
        library=partial(in_open_clip.open_loaded, model),
    )


def _from_torchvision(model: Any) -> Origin:
    def recipe(_: Size | None) -> Preprocessing:
        raise BadInput(
            "A torchvision model records no preprocessing.\nPass `preprocessing` with its size, mean and std, "
            "or use export('vit_b_16', weights=model.state_dict())."
        )

    shape = {key: getattr(model, key) for key in ("image_size", "patch_size", "hidden_dim", "mlp_dim")}
    shape |= {"num_layers": len(model.encoder.layers), "num_heads": model.encoder.layers[0].num_heads}
    return Origin(
        name=None,
        description=torchvision.describe(torchvision.full_name("vit_b_16"), shape),
        preprocessing=recipe,
        stored=partial(weights.in_memory, model.state_dict()),
        library=partial(in_torchvision.open_loaded, model),
    )


def _from_timm(model: Any, merged: Any) -> Origin:
    wrapped = hasattr(merged, "timm_model")
    inner = merged.timm_model if wrapped else merged
    data = getattr(inner, "pretrained_cfg", None) or {}
    if wrapped:  # transformers gives the model inside only its architecture's defaults
        config = merged.config
        data = config.pretrained_cfg | {"architecture": config.architecture, "label_names": _names(config)}
    description = timm_loaded.describe_loaded(inner, data)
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
    source = str(merged.config.name_or_path or getattr(merged, "name_or_path", ""))

    @cache
    def processor() -> tuple[Path | None, Config]:
        if not source or not (is_hub_id(source) or Path(source).is_dir()):
            raise BadInput(
                "This model does not say where its image processor is, and preprocessing is never guessed.\n"
                "Set model.config.name_or_path to a Hugging Face id or a folder that has preprocessor_config.json, "
                "or pass `preprocessing`."
            )
        return find_processor([open_repository(source, getattr(model.config, "_commit_hash", None))])

    return Origin(
        name=None,
        description=description,
        preprocessing=partial(from_processor, processor, source, description, {}),
        stored=partial(weights.in_memory, merged.state_dict()),
        library=partial(in_transformers.open_loaded, model, lambda: processor()[0]),
    )
