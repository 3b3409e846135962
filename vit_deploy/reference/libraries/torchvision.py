"""torchvision, from a model's name and a state dict."""

import re
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vit_deploy.reference.libraries.model import CannotOpen, LibraryModel, Weights, installed
from vit_deploy.reference.repository import Config


def open_saved(name: str, config: Config, changes: Config, weights: Weights) -> LibraryModel:
    torchvision, arch = installed("torchvision"), weights.arch
    if weights.tensors is None or weights.adapter or arch.image_size[0] != arch.image_size[1]:
        raise CannotOpen("torchvision takes only whole state dicts and square images")
    models, (kind, _, tag) = torchvision.models, name.partition(".")
    classifies = bool(arch.classes) and weights.library_head
    with torch.device("meta"):
        named = models.get_model(kind)
        layers = named.encoder.layers
        shape = {"num_layers": len(layers), "num_heads": layers[0].num_heads}
        shape |= {key: getattr(named, key) for key in ("patch_size", "hidden_dim", "mlp_dim")}
        model = models.VisionTransformer(**shape | config | {"image_size": arch.image_size[0]})
    state = OrderedDict((key, read().float()) for key, read in weights.tensors.items() if not key.startswith("heads."))
    head = {re.sub(r".*\.", "", key): read().float() for key, read in weights.tensors.items() if key not in state}
    model.heads = torch.nn.Identity()
    resized = models.vision_transformer.interpolate_embeddings(arch.image_size[0], model.patch_size, state)
    model.load_state_dict(resized, assign=True)
    if classifies:
        model.heads = torch.nn.Linear(model.hidden_dim, len(head["weight"]), device="meta")
        model.heads.load_state_dict(head, assign=True)
    if "interpolation" in changes:
        changes = changes | {"interpolation": torchvision.transforms.InterpolationMode(changes["interpolation"])}
    transform = models.get_model_weights(kind)[tag].transforms(**changes)
    return replace(open_loaded(model, replace(weights, tensors=None)), preprocess=transform)


def open_loaded(model: Any, weights: Weights) -> LibraryModel:
    return LibraryModel(
        name=f"torchvision {installed('torchvision').__version__}",
        module=model,
        blocks=list(model.encoder.layers),
        outputs=partial(_outputs, model, bool(weights.arch.classes) and weights.library_head),
        preprocess=None,
        replaced=weights.tensors,
    )


def _outputs(model: Any, classifies: bool, pixel_values: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    with (
        model.encoder.register_forward_hook(lambda _, __, tokens: found.update(tokens=tokens)),
        model.heads.register_forward_pre_hook(lambda _, inputs: found.update(embedding=inputs[0])),
    ):
        logits = model(pixel_values)
    return found | ({"logits": logits} if classifies else {})
