"""One module per checkpoint family. Each turns its library's config into a `Description`.

A module is found by being here. Its MODEL_TYPES maps transformers' model types to functions that describe a config, and
its TIMM_NAMES maps patterns of timm's names to functions that give timm's arguments for a match.
"""

import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from vit_deploy.errors import BadInput
from vit_deploy.reference import lacks
from vit_deploy.reference.description import Description, unsupported
from vit_deploy.reference.repository import Config


@cache
def declared(table: str) -> dict[str, Any]:
    modules = (import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {key: value for module in modules for key, value in getattr(module, table, {}).items()}


def describe(config: Config) -> Description:
    """From the config of a transformers, timm or open_clip model."""
    from vit_deploy.reference.families import hf, open_clip, timm

    if "model_cfg" in config:
        return open_clip.describe(config)
    if "architecture" in config:
        description = timm.describe(config)
    elif not isinstance(model_type := config.get("model_type"), str):
        raise BadInput("The model's config names neither a model_type (transformers) nor an architecture (timm).")
    elif model_type not in declared("MODEL_TYPES"):
        raise unsupported(f"The model type '{model_type}'", lacks.by_name(model_type))
    else:
        description = replace(declared("MODEL_TYPES")[model_type](config), defines_head=hf.is_classifier(config))
        description = replace(description, grey=hf.takes_grey(config))
    return replace(description, architecture=replace(description.architecture, scoring=hf.scoring(config)))
