"""transformers, from a folder or a loaded model. No code or kernel that a config names is fetched or run."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vit_deploy.reference.libraries.model import (
    CannotOpen,
    LibraryModel,
    TextTower,
    Weights,
    installed,
    require_short,
    with_adapter,
)
from vit_deploy.reference.repository import Config, Repository

_TRUNKS = ("vit", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit", "vision_model")
_BLOCK = re.compile(r"(encoder\.|model\.)?layers?\.\d+")
_UNREAD = re.compile(r"pooler\.|text_|logit_|mask_token|decoder\.|classifier\.bias")  # a missing bias starts at zero


def open_saved(
    config: Config,
    repository: Repository,
    folder: Callable[[], Path],
    processor: Callable[[], Path | None],
    changes: Config,
    weights: Weights,
) -> LibraryModel:
    """`folder` has the weights, unless they are given. `changes` are the user's own to the processor's config."""
    transformers = installed("transformers")
    with _quiet(transformers):
        parsed = _parse(transformers, config, weights)
        state = None if weights.tensors is None else {name: read() for name, read in weights.tensors.items()}
        if state and hasattr(parsed, "vision_config") and "embeddings.patch_embedding.weight" in state:
            state = {f"vision_model.{name}": tensor for name, tensor in state.items()}  # the image tower alone
        model, report = _class_for(transformers, parsed, weights).from_pretrained(
            None if state else folder(),
            config=parsed,
            state_dict=state,
            dtype=torch.float32,
            attn_implementation="sdpa",
            ignore_mismatched_sizes=weights.adapter is not None,  # the adapter brings the new head
            output_loading_info=True,
            local_files_only=True,
        )
    needed = [key for key in report["missing_keys"] if not _UNREAD.search(key)]
    needed = [key for key in needed if not (weights.adapter and "classifier" in key)]
    if needed := [key for key in needed if weights.arch.projection or "visual_projection" not in key]:
        raise CannotOpen(f"transformers finds no {min(needed)} among the weights")
    model.config.name_or_path = repository.name
    opened = open_loaded(with_adapter(model, weights), processor, replace(weights, tensors=None), changes)
    if any(key.startswith(("text_", "logit_")) for key in report["missing_keys"]):
        return replace(opened, text_tower=None)
    return replace(opened, text_tower=opened.text_tower and partial(_text_tower, model, weights, repository.revision))


def open_loaded(
    model: Any, processor: Callable[[], Path | None], weights: Weights, changes: Config | None = None
) -> LibraryModel:
    transformers = installed("transformers")
    trunk = next((getattr(model, name) for name in _TRUNKS if hasattr(model, name)), model)
    images = None if weights.own_preprocessing else _image_processor(transformers, processor(), changes or {})
    classifies = "Classification" in type(model).__name__ and bool(weights.arch.classes) and weights.library_head
    opened = LibraryModel(
        name=f"transformers {transformers.__version__}",
        module=model,
        blocks=[layer for name, layer in trunk.named_modules(remove_duplicate=False) if _BLOCK.fullmatch(name)],
        outputs=partial(_outputs, model, trunk, weights, classifies),
        preprocess=images and partial(preprocess, images),
        text_tower=partial(_text_tower, model, weights, None) if hasattr(model, "logit_scale") else None,
        replaced=weights.tensors,
    )
    return with_answers(opened, model, images, weights) if classifies and images else opened


def _image_processor(transformers: Any, folder: Path | None, changes: Config) -> Any:
    if folder is None:
        raise CannotOpen("there is no image processor's config for transformers to read")
    with _quiet(transformers):
        pillow = {"backend": "pil"} if int(transformers.__version__.partition(".")[0]) >= 5 else {"use_fast": False}
        return transformers.AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, **pillow, **changes
        )


def _text_tower(model: Any, weights: Weights, revision: str | None) -> TextTower:
    transformers = installed("transformers")
    with _quiet(transformers):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model.config.name_or_path, revision=revision, trust_remote_code=False
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # which transformers makes up when it finds no files
        raise CannotOpen(f"{model.config.name_or_path} has no tokenizer")
    limit, biased = model.config.text_config.max_position_embeddings, hasattr(model, "logit_bias")

    def match(texts: Sequence[str], pixel_values: Tensor) -> dict[str, Tensor]:
        with _quiet(transformers):
            require_short(texts, [len(ids) for ids in tokenizer(list(texts))["input_ids"]], limit)
        padding = (
            {"padding": "max_length", "max_length": limit} if biased else {"padding": True}
        )  # as SigLIP was trained
        tokens = tokenizer(list(texts), return_tensors="pt", **padding)
        result = model(**tokens, pixel_values=pixel_values, **_resizing(model, weights))
        found = {"texts": result.text_embeds, "logits": result.logits_per_image, "scale": model.logit_scale.exp()}
        return found | ({"bias": model.logit_bias} if biased else {})

    return TextTower(match=match, module=model)


def _resizing(model: Any, weights: Weights) -> dict[str, bool]:
    resized = weights.stored_size != weights.arch.image_size and not model.config.model_type.startswith("dinov")
    return {"interpolate_pos_encoding": True} if resized else {}


def preprocess(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0].float()


def with_answers(opened: LibraryModel, model: Any, processor: Any, weights: Weights) -> LibraryModel:
    """Class names and scores, as the image-classification pipeline gives them."""
    if model.config.num_labels != weights.arch.classes:  # the head was replaced, and the config does not describe it
        return opened
    transformers = installed("transformers")

    def scores(logits: Tensor) -> list[float]:
        with _quiet(transformers):
            pipeline = transformers.ImageClassificationPipeline(model, image_processor=processor, device=model.device)
        return [row["score"] for row in pipeline.postprocess({"logits": logits[None]}, top_k=len(logits))]

    labels = [str(name) for _, name in sorted(model.config.id2label.items(), key=lambda item: int(item[0]))]
    return replace(opened, labels=labels, scores=scores)


def _parse(transformers: Any, config: Config, weights: Weights) -> Any:
    settings = {key: value for key, value in config.items() if "implementation" not in key}
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(settings)
    if weights.arch.classes and parsed.num_labels != weights.arch.classes:
        parsed.num_labels = weights.arch.classes
    if weights.tensors is not None and weights.stored_size == weights.arch.image_size:  # perhaps fine-tuned at it
        height, width = weights.stored_size
        getattr(parsed, "vision_config", parsed).image_size = height if height == width else (height, width)
    return parsed


def _class_for(transformers: Any, config: Any, weights: Weights) -> Any:
    named = next(
        (getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)), None
    )
    classifier = named if named and "Classification" in named.__name__ else None
    if weights.arch.classes and weights.library_head:
        if config.model_type == "deit":
            teacher = len(weights.arch.head_pools) > 1
            return getattr(transformers, f"DeiTForImageClassification{'WithTeacher' * teacher}")
        return classifier or transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    return transformers.MODEL_MAPPING[type(config)] if classifier or not named else named


def _outputs(model: Any, trunk: Any, weights: Weights, classifies: bool, pixel_values: Tensor) -> dict[str, Tensor]:
    results: list[Any] = []
    options = {"pixel_values": pixel_values} | _resizing(model, weights)
    with trunk.register_forward_hook(lambda _, __, result: results.append(result)):
        logits = {"logits": model(**options)[0]} if classifies else {}
        if not classifies:
            trunk(**options)
    tokens, *pooled = results[0][:2]
    if model.config.model_type in ("vit", "deit"):  # their pooler is untrained in published checkpoints
        embedding = tokens[:, 0]
    else:
        embedding = pooled[0] if pooled and isinstance(pooled[0], Tensor) else tokens.mean(1)
    if weights.arch.projection:
        embedding = model.visual_projection(embedding)
    return {"tokens": tokens, "embedding": embedding, **logits}


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
