"""transformers' image processors, opened by transformers and put in our terms."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import transformers
from PIL import Image
from torch import Tensor

from vit_deploy import progress
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.sources.repository import Config, NotFound, Repository, read_config
from vit_deploy.sources.source import Size, blaming, quietly
from vit_deploy.sources.transforms.settings import at_size, described, pair, unsupported
from vit_deploy.sources.weights.saved import staged

_NAME = "preprocessor_config.json"
_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_ONE_TILE = {"do_image_splitting": False, "do_resize": False}


def open_processor(places: Sequence[Repository], changes: Config, model_type: str) -> Any:
    """Opens the first place's, with Pillow as its resizer where it has the choice."""
    config = next(filter(None, map(_config_in, places)), {}) | changes
    if not config:
        raise BadInput(
            f"{places[-1].name} has no {_NAME}, and preprocessing is never guessed.\n"
            "Save the image processor there, pass `preprocessing`, or give `model` the model that was fine-tuned and "
            "`weights` this folder."
        )
    if config.get("auto_map"):
        raise unsupported("An image processor with code of its own (auto_map in its config)")
    config |= _ONE_TILE if "max_image_size" in config else {}
    with (
        blaming("transformers", "open the image processor", "Pass `preprocessing` in its place."),
        staged(preprocessor_config=config, config={"model_type": model_type}) as folder,
        quietly(),
    ):
        return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def _config_in(place: Repository) -> Config | None:
    """As in transformers, one nested in processor_config.json wins."""
    plain, nested = place.find(_NAME), None
    with suppress(*((MachineLacks, NotFound) if plain else ())):  # offline, the Hub cannot say that there is none
        nested = place.find("processor_config.json")
    inner = read_config(nested).get("image_processor") if nested else None
    return inner if isinstance(inner, dict) else read_config(plain) if plain else None


def process(processor: Any, image: Image.Image) -> Tensor:
    values = processor(image, return_tensors="pt")["pixel_values"].float()
    return values.reshape(values.shape[-3:])


def preprocessing_of(processor: Any, size: Size | None, model_size: Size | None) -> Preprocessing:
    """Where the processor's output size varies with the image, ours is one size, and the whole image is stretched."""
    settings = processor.to_dict()
    if "max_image_size" in settings:  # a vision-language model's tile
        side = settings["max_image_size"]["longest_edge"]
        settings |= {"do_resize": True, "size": {"height": side, "width": side}}
    sides = {key: value for key, value in (settings.get("size") or {}).items() if value}
    resize_to = (sides["height"], sides["width"]) if "height" in sides else pair(sides.get("shortest_edge", 0))
    keep_aspect = "height" not in sides or bool(settings.get("keep_aspect_ratio"))
    crop = settings["crop_size"] if settings.get("do_center_crop") else None
    crop = crop and (crop["height"], crop["width"])
    if crop and (not settings.get("do_resize") or sides.keys() - {"height", "width", "shortest_edge"}):
        raise unsupported(f"An image processor that crops after resizing to {settings.get('do_resize') and sides}")
    if settings.get("crop_pct") and not crop:  # ConvNeXt's, which crops below 384 pixels and stretches from there on
        crop, keep_aspect = resize_to, resize_to[0] < 384
        resize_to = pair(int(resize_to[0] / settings["crop_pct"])) if keep_aspect else crop
    elif not settings.get("do_resize") or (keep_aspect and not crop):
        with blaming("The image processor", "run", "Pass `preprocessing` in its place."), quietly():
            own = process(processor, Image.new("RGB", (model_size or (224, 224))[::-1])).shape[1:]
        resize_to, keep_aspect, (height, width) = pair(own), False, size or own
        progress.note(
            f"The image processor {'varies its size' if settings.get('do_resize') else 'does not resize'}, and an "
            f"export has one size: every image is stretched whole to {height}x{width}. `size` chooses it."
        )
    # Any other rescaling is folded into the mean and the deviation.
    scale = round(255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1), 12)
    levels = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0.0, 1.0)
    mean, std = ([value / scale for value in (each if isinstance(each, Sequence) else [each])] for each in levels)
    shape = {"size": crop or resize_to, "resize_to": resize_to, "keep_aspect": keep_aspect}
    return at_size(described(**shape, interpolation=_PILLOW_FILTERS[settings["resample"]], mean=mean, std=std), size)
