"""One module per checkpoint family. Each turns its library's config into a `Description`."""

from dataclasses import replace

from vit_deploy.errors import BadInput
from vit_deploy.reference import lacks
from vit_deploy.reference.description import Description, unsupported
from vit_deploy.reference.families import clip, dinov2, hf, siglip, timm, vit
from vit_deploy.reference.repository import Config

_BY_MODEL_TYPE = {
    "vit": vit.describe,
    "deit": vit.describe,
    "dinov2": dinov2.describe,
    "dinov2_with_registers": dinov2.describe,
    "clip": clip.describe,
    "clip_vision_model": clip.describe,
    "siglip": siglip.describe,
    "siglip_vision_model": siglip.describe,
}


def describe(config: Config) -> Description:
    """From the config.json of a transformers or timm model."""
    description = timm.describe(config) if "architecture" in config else _describe_transformers(config)
    return replace(description, architecture=replace(description.architecture, scoring=hf.scoring(config)))


def _describe_transformers(config: Config) -> Description:
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise BadInput("The model's config names neither a model_type (transformers) nor an architecture (timm).")
    if model_type not in _BY_MODEL_TYPE:
        raise unsupported(f"The model type '{model_type}'", lacks.by_name(model_type))
    hf.refuse_foreign_settings(config | hf.image_tower(config))
    return replace(_BY_MODEL_TYPE[model_type](config), defines_head=hf.is_classifier(config))
