"""transformers' image processors, opened by transformers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import transformers

from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.repository import Config, NotFound, Repository, read_config
from vit_deploy.sources.weights.saved import staged

_NAME = "preprocessor_config.json"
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
        raise BadInput(
            "An image processor with code of its own (auto_map in its config) is not opened.\n"
            "Load it yourself, and pass it as `preprocessing`."
        )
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
