"""Runs one of transformers' image models, and names what it returns."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vit_deploy.artefact.outputs import Kind
from vit_deploy.errors import BadInput
from vit_deploy.sources.transforms.settings import pair

_TOWERS = ("vision_model", "vision_tower", "vision_encoder", "visual")
_NOT_ANSWERS = ("loss", "hidden_states", "attentions", "last_hidden_state")


def encoder_of(model: Any) -> Any:
    """Returns the part that turns images into tokens."""
    towers = (getattr(holder, name, None) for holder in (model, model.base_model) for name in _TOWERS)
    base = model.base_model if "pixel_values" in inspect.signature(model.base_model.forward).parameters else model
    return next((tower for tower in towers if tower is not None), base)


def is_encoder(model: Any) -> bool:
    """Returns whether it gives tokens and perhaps a class, and not the outputs of another task such as depth."""
    has_tower = any(hasattr(holder, name) for holder in (model, model.base_model) for name in _TOWERS)
    return has_tower or not re.search("For(?!ImageClassification|PreTraining|Masked)|Backbone", type(model).__name__)


def outputs_of(model: Any, pixel_values: Tensor) -> dict[str, Tensor]:
    encoder, heard = encoder_of(model), []
    if not is_encoder(model):
        result = model(pixel_values=pixel_values, **_options(model, encoder, pixel_values))
        maps = {f"feature_map_{index}": each for index, each in enumerate(result.get("feature_maps", ()))}
        answers = {name: each for name, each in result.items() if isinstance(each, Tensor) and name not in _NOT_ANSWERS}
        return maps | answers
    runs = model if "Classification" in type(model).__name__ else encoder
    with encoder.register_forward_hook(lambda _, __, result: heard.append(result)):
        result = runs(pixel_values=pixel_values, **_options(runs, encoder, pixel_values))
    has_head = runs is not encoder and any("classifier" in name for name, _ in model.named_parameters())
    outputs = {"logits": result.logits} if has_head else {}
    tokens, pooled = heard[0].last_hidden_state, heard[0].get("pooler_output")
    if tokens.ndim != 3:
        return outputs | (
            {"features": tokens} if pooled is None else {"embedding": pooled.flatten(1), "features": tokens}
        )

    patch = pair(getattr(encoder.config, "patch_size", 1))
    prefix = max(tokens.shape[1] - (pixel_values.shape[2] // patch[0]) * (pixel_values.shape[3] // patch[1]), 0)
    extras = {"tokens": tokens[:, prefix:], "_prefix": tokens[:, :prefix]}
    projection = getattr(model, "visual_projection", None)
    # ViT's pooler is untrained in published checkpoints, unless it was trained along with a projection that reads it.
    if hasattr(getattr(encoder, "pooler", None), "dense") and not projection:
        extras["_pooler"], pooled = pooled, None
    if pooled is None:
        pooled = tokens[:, 0] if prefix else tokens.mean(1)
    return outputs | {"embedding": projection(pooled) if projection else pooled} | extras | {"_unprojected": pooled}


def kind_of(model: Any, name: str, shape: Sequence[int]) -> Kind | None:
    """Returns the kind of an output that is no classifier's or encoder's, from the task of the model's class."""
    task = type(model).__name__.rpartition("For")[2]
    if name == "logits" and task == "SemanticSegmentation":
        return "segmentation"
    if name == "masks_queries_logits":
        return "segmentation"
    if name == "logits" and task in ("ObjectDetection", "Segmentation") and len(shape) == 2:
        return "detr"  # until its library's post-processing shows how it is scored
    if name == "predicted_depth":
        return "depth"
    if name == "features" or name.startswith("feature_map_"):
        return "tokens"
    return "raw" if name == "logits" and len(shape) > 1 else None


def _options(called: Any, encoder: Any, pixel_values: Tensor) -> dict[str, bool]:
    stored = getattr(encoder.config, "image_size", None)
    can_resize = "interpolate_pos_encoding" in inspect.signature(encoder.forward).parameters
    resizing = (
        {"interpolate_pos_encoding": True} if can_resize and stored and pair(stored) != pixel_values.shape[2:] else {}
    )
    return resizing | ({} if called.config.return_dict else {"return_dict": True})


def projected_tokens(model: Any, pixel_values: Tensor) -> dict[str, Tensor]:
    """Returns a vision-language model's tokens for one tile of each image, as its language model reads them."""
    inner = model.base_model
    if hasattr(inner, "connector"):  # Idefics3's own method drops blank tiles, which no graph of fixed shapes can do
        return {"tokens": inner.connector(inner.vision_model(pixel_values=pixel_values).last_hidden_state)}
    if not hasattr(inner, "multi_modal_projector"):
        raise BadInput(
            f"{type(model).__name__} has no projector.\nLeave `projector` out: it is for vision-language models."
        )
    if inner.config.model_type == "llava" and torch.compiler.is_exporting():
        return {"tokens": _llava_tokens(inner, pixel_values)}
    tokens = inner.get_image_features(pixel_values).pooler_output
    return {"tokens": tokens if isinstance(tokens, Tensor) else torch.stack(tokens)}


def _llava_tokens(model: Any, pixel_values: Tensor) -> Tensor:
    """LLaVA's own method splits the batch into a list, which would freeze its size. It still judges the export."""
    blocks, chosen = (
        model.vision_tower(pixel_values, output_hidden_states=True).hidden_states,
        model.config.vision_feature_layer,
    )
    tokens = torch.cat([blocks[index] for index in ([chosen] if isinstance(chosen, int) else chosen)], dim=-1)
    first = 1 if model.config.vision_feature_select_strategy == "default" else 0  # which drops the class token
    return model.multi_modal_projector(tokens[:, first:])
