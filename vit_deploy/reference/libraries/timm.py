"""timm, from a config and its weights, from a loaded model, or inside transformers' wrapper."""

import copy
import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from vit_deploy.reference.libraries import transformers
from vit_deploy.reference.libraries.model import CannotOpen, LibraryModel, Weights, installed, with_adapter
from vit_deploy.reference.repository import Config


def open_saved(config: Config, folder: Callable[[], Path], changes: Config, weights: Weights) -> LibraryModel:
    """timm opens only folders, so one is made of the config, with the user's changes, and of the weights."""
    timm, arch = installed("timm"), weights.arch
    options: Config = (
        {} if timm.models.is_model_in_modules(config["architecture"], ["eva"]) else {"weight_init": "skip"}
    )
    if config.get("global_pool") is not None:  # timm saves it, but does not read it back
        options["global_pool"] = (config.get("model_args") or {}).get("global_pool", config["global_pool"])
    if weights.tensors is not None or weights.stored_size != arch.image_size:
        options["img_size"] = arch.image_size
    classes = (arch.classes or 0) if weights.library_head else 0
    if weights.tensors is not None:
        config = config | {"num_classes": classes}
    with tempfile.TemporaryDirectory(prefix="vit-deploy-") as temporary:
        staged = Path(temporary)
        (staged / "config.json").write_text(json.dumps(config))
        if weights.tensors is None:
            for file in folder().iterdir():
                if file.name != "config.json":
                    (staged / file.name).symlink_to(file)
        else:
            state = {name: read().float().contiguous().clone() for name, read in weights.tensors.items()}
            state = {name: tensor for name, tensor in state.items() if not name.startswith("decoder_")}  # MAE's
            installed("safetensors.torch").save_file(state, staged / "model.safetensors")
            del state
        model = timm.create_model(f"local-dir:{staged}", pretrained=True, num_classes=classes, **options)
    model.pretrained_cfg |= changes
    return open_loaded(with_adapter(model, weights), replace(weights, tensors=None))


def open_loaded(model: Any, weights: Weights) -> LibraryModel:
    timm, size = installed("timm"), weights.arch.image_size
    data = timm.data.resolve_model_data_config(model) | {"input_size": (1 if weights.grey else 3, *size)}
    if tuple(model.patch_embed.img_size) != size:
        if weights.tensors is not None or "flexivit" in model.pretrained_cfg.get("architecture", ""):
            raise CannotOpen("timm does not resize this loaded model as it does a checkpoint")
        model = copy.deepcopy(model).float()
        model.set_input_size(size)
    classifies = bool(weights.arch.classes) and weights.library_head
    return LibraryModel(
        name=f"timm {timm.__version__}",
        module=model,
        blocks=list(model.blocks),
        outputs=partial(_outputs, model, classifies),
        preprocess=None if weights.own_preprocessing else timm.data.create_transform(**data),
        labels=_labels(model.pretrained_cfg),
        replaced=weights.tensors,
    )


def open_wrapped(wrapper: Any, weights: Weights) -> LibraryModel:
    """The wrapper's config has the preprocessing and the names; the model inside it has only timm's defaults."""
    data = wrapper.config.pretrained_cfg | {"input_size": (3, *weights.arch.image_size)}
    processor = installed("transformers").TimmWrapperImageProcessor(pretrained_cfg=data)
    opened = replace(open_loaded(wrapper.timm_model, weights), preprocess=partial(transformers.preprocess, processor))
    if "Classification" not in type(wrapper).__name__:
        return opened
    return transformers.with_answers(opened, wrapper, processor, weights)


def _outputs(model: Any, classifies: bool, pixel_values: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    with model.norm.register_forward_hook(lambda _, __, tokens: found.update(tokens=tokens)):
        result = model(pixel_values)
    embedding = model.forward_head(found["tokens"], pre_logits=True)
    return (
        found | ({"embedding": embedding} if embedding.ndim == 2 else {}) | ({"logits": result} if classifies else {})
    )


def _labels(data: Config) -> list[str]:
    names = data.get("label_names")
    descriptions = data.get("label_descriptions") or {}
    return [str(descriptions.get(name, name)) for name in names] if isinstance(names, list) else []
