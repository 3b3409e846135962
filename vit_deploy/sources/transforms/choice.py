"""Settles an export's preprocessing from the source's transform and what the user gives. Nothing is guessed."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vit_deploy import progress
from vit_deploy.artefact.spec import Preprocessing, names_code
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import name_of, quietly, summary
from vit_deploy.sources.libraries.onnx import OnnxModule
from vit_deploy.sources.modules import imported, keeping_buffers
from vit_deploy.sources.repository import Config
from vit_deploy.sources.source import LibraryModel, Size
from vit_deploy.sources.transforms.held import HeldTransform
from vit_deploy.sources.transforms.reading import read_transform
from vit_deploy.sources.transforms.settings import Settings, as_settings, pair
from vit_deploy.sources.transforms.transform import Transform

BACKBONE = "backbone"

Given = Settings | Transform | str | None  # the only text is BACKBONE

_GEOMETRY = ("resize_to", "keep_aspect", "interpolation", "pad", "order", "channels")
_FORMS = (
    "your validation transform, module:name for one, "
    'or settings such as {"size": 224, "mean": 0.5, "std": 0.5, "interpolation": "bicubic"}'
)


def parse_given(preprocessing: Any) -> Given:
    if preprocessing is None or (isinstance(preprocessing, str) and preprocessing == BACKBONE):
        return preprocessing
    if names_code(preprocessing):
        name = f"The transform {preprocessing}"
        try:
            preprocessing = imported(preprocessing)
            preprocessing = preprocessing() if _is_factory(preprocessing) else preprocessing
        except Exception as error:
            raise BadInput(
                f"{name} cannot be made: {summary(error)}.\nIt must name a transform, or a function of no arguments "
                "that returns one, in the working folder or in an installed package."
            ) from error
    else:
        name = "The transform in `preprocessing`"
    if isinstance(preprocessing, Mapping):
        return Settings.of(preprocessing)
    if not callable(preprocessing):
        raise BadInput(f"`preprocessing` cannot be {preprocessing!r:.80}. It takes {BACKBONE}, {_FORMS}.")
    return Transform.of(preprocessing, name)


def _is_factory(found: Any) -> bool:
    """A function that needs no image makes the transform, and is not one itself."""
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        return False
    parameters = inspect.signature(found).parameters.values()
    return all(
        each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters
    )


def size_asked_for(size: Size | None, given: Given) -> Size | None:
    in_settings = pair(given.size) if isinstance(given, Settings) and given.size else None
    if size and in_settings and size != in_settings:
        raise BadInput("`size` and the size in `preprocessing` differ. Give one of them.")
    return size or in_settings


def for_library_model(model: LibraryModel, given: Given, size: Size | None, args: Config) -> HeldTransform:
    """`args` are those of the training run, where the model's library has not used them already."""
    if isinstance(given, Transform):
        return _held(given, Settings(), size)
    settings = given if isinstance(given, Settings) else Settings()
    if model.channels != 3 and settings.channels is None:
        settings = Settings.of(settings.given | {"channels": model.channels})
    own = None
    try:
        if model.channels not in (1, 3):
            raise BadInput(
                f"The model takes {model.channels} channels, and its library's transform is for photographs.\nPass "
                '`preprocessing` with a size, a mean and a std, such as {"size": 224, "mean": 0.5, "std": 0.5}.'
            )
        own = model.transform(size)
        held = _held(own, settings, size)
    except BadInput:
        if not (alone := settings.alone(size or model.stored_size)):
            raise
        return HeldTransform(alone, own)
    if given is None:
        _require_agreement(held.preprocessing, args)
    return held


def for_own_module(
    module: LibraryModel, backbone: LibraryModel | None, given: Given, size: Size | None
) -> HeldTransform:
    """A module may have been trained in any way, so the transform of the backbone inside it is never assumed."""
    if isinstance(given, Transform):
        return _held(given, Settings(), size)
    if given == BACKBONE and backbone:
        return for_library_model(backbone, given, size, {})
    settings = given if isinstance(given, Settings) else Settings()
    if size and settings.channels is None and (channels := _channels_taken(module.module, size)) != 3:
        settings = Settings.of(settings.given | {"channels": channels})
    usual = None if settings.channels not in (None, 1, 3) else _backbones(backbone, size)
    alone, name = settings.alone(size), name_of(module.module)
    if alone is None:
        lines = [
            f"{name} does not say how images are prepared for it, and that is never guessed.",
            f"Pass `preprocessing`: {_FORMS}. Settings need at least a size, a mean and a std.",
        ]
        if usual:
            lines.append(f"For its backbone's, pass `preprocessing='{BACKBONE}'`, which is {as_settings(usual)}.")
        raise BadInput("\n".join(lines))
    unsaid = [
        key for key in _GEOMETRY if usual and key not in settings.given and getattr(usual, key) != getattr(alone, key)
    ]
    if usual and unsaid:
        raise BadInput(
            f"The `preprocessing` leaves out {', '.join(unsaid)}, and {name}'s backbone does not use the default.\n"
            f"To stretch each image whole, pass {as_settings(alone)}.\n"
            f"To resize as the backbone does, pass {as_settings(settings.over(usual))}."
        )
    return HeldTransform(alone)


def over_the_whole_image(held: HeldTransform, given: Given, output: str) -> HeldTransform:
    """A crop suits a classifier. An `output` that describes places would miss some, unless the user asks for that."""
    cropping = held.preprocessing
    if not cropping.crops or isinstance(given, Transform) or (isinstance(given, Settings) and given.chooses_the_crop):
        return held
    progress.note(
        f"So that {output} covers the whole image, it is stretched and not cropped. "
        f"For the crop, pass `preprocessing` {as_settings(cropping)}."
    )
    return replace(held, preprocessing=cropping.at(cropping.size))


def _held(own: Transform, settings: Settings, size: Size | None) -> HeldTransform:
    reading = read_transform(own)
    if reading.varies and size is None:
        raise BadInput(
            f"{own.name} gives each image a size of its own, by a rule that the runtime does not have.\n"
            "Choose a range with `size`, such as 224..896, or one size to stretch every image to, such as 480x640."
        )
    return HeldTransform(settings.over(reading.at_size(size) if size else reading.preprocessing), own, reading)


def _channels_taken(module: nn.Module, size: Size) -> int:
    """Returns as many as its first layer takes, unless it runs on three and so makes those itself."""
    first = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), 3)
    if first != 3:
        with suppress(Exception), quietly(), keeping_buffers(module):
            module(torch.zeros(1, 3, *size))
            return 3
    return module.channels if isinstance(module, OnnxModule) else first


def _backbones(backbone: LibraryModel | None, size: Size | None) -> Preprocessing | None:
    try:
        return _held(backbone.transform(size), Settings(), size).preprocessing if backbone else None
    except BadInput:  # it has none that could be offered
        return None


def _require_agreement(usual: Preprocessing, args: Config) -> None:
    changes = {key: args[key] for key in ("mean", "std", "interpolation") if args.get(key) not in (None, "", "random")}
    if isinstance(share := args.get("crop_pct"), float | int) and share > 0:
        changes |= {"resize_to": [int(side / share) for side in usual.size], "keep_aspect": True}
    try:
        recorded = Settings.of(changes).over(usual)
    except BadInput as error:
        raise BadInput(
            f"The checkpoint's args record a preprocessing that is unclear: {changes}.\nPass `preprocessing`."
        ) from error
    if recorded != usual:
        raise BadInput(
            "The checkpoint's args and the model's own files disagree on how images are prepared.\n"
            f"For what the args record, pass `preprocessing` {as_settings(recorded)}.\n"
            f"For the model's own, pass `preprocessing` {as_settings(usual)}."
        )
