"""Preprocessing, read from the source library's own config and adapted to another size."""

import math
from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.reference.description import Positive, Sides, pair, settings, unsupported
from vit_deploy.reference.repository import Config
from vit_deploy.spec import Interpolation, Preprocessing

_Size = Sides | dict[str, Positive | None]
_Colour = tuple[float, float, float]

_PILLOW_FILTERS: tuple[Interpolation, ...] = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")

_CLIP_DEFAULTS = {
    "size": 224,
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# Where each of transformers' image processors differs from _Processor's defaults.
_PROCESSORS: dict[str, Config] = {
    "ViT": {"resample": 2},
    "DeiT": {"size": 256, "do_center_crop": True},
    "Bit": _CLIP_DEFAULTS,
    "CLIP": _CLIP_DEFAULTS,
    "Siglip": {},
}
_USUAL_PROCESSOR = {"vit": "ViT", "deit": "DeiT", "clip": "CLIP", "siglip": "Siglip"}


class _Processor(msgspec.Struct, kw_only=True):
    do_resize: bool | None = True
    size: _Size = 224
    default_to_square: bool = True
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] = 3
    do_center_crop: bool | None = False
    crop_size: _Size = 224
    do_rescale: bool | None = True
    rescale_factor: Annotated[float, msgspec.Meta(gt=0)] = 1 / 255
    do_normalize: bool | None = True
    image_mean: float | _Colour = 0.5
    image_std: float | _Colour = 0.5


def from_transformers(config: Config, family: str, model_size: tuple[int, int]) -> Preprocessing:
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
    stem = kind.partition("ImageProcessor")[0].partition("FeatureExtractor")[0] or _USUAL_PROCESSOR.get(family, "Bit")
    if stem not in _PROCESSORS:
        raise unsupported(f"The image processor {kind}")
    for key in ("do_pad", "do_flip_channel_order", "use_square_size", "crop_pct", "auto_map"):
        if config.get(key):
            raise unsupported(f"{key} = {config[key]} in the image processor's config")
    given = {key: value for key, value in config.items() if value is not None or key.startswith("do_")}
    if stem == "Siglip" and config.get("do_center_crop"):  # without a crop only square images would fit the model
        given.setdefault("default_to_square", False)
    processor = settings(_PROCESSORS[stem] | given, _Processor, "preprocessing config")

    resize_to, keep_aspect = _read_size(processor.size, processor.default_to_square)
    size = _read_size(processor.crop_size, square=True)[0] if processor.do_center_crop else resize_to
    if not processor.do_resize:
        if processor.do_center_crop:
            raise unsupported("An image processor that crops without resizing (do_resize = false)")
        size, resize_to, keep_aspect = model_size, model_size, False
        progress.note(
            f"The image processor does not resize, and an export has one size: images that are not "
            f"{size[0]}x{size[1]} will be resized to that. To choose another, pass `size`."
        )
    elif keep_aspect and not processor.do_center_crop:
        raise unsupported("An image processor whose output size varies (shortest_edge with no centre crop)")

    # Any other rescaling is folded into the mean and the deviation.
    scale = round(255 * (processor.rescale_factor if processor.do_rescale else 1), 12)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    return _checked(
        Preprocessing(
            size=size,
            resize_to=resize_to,
            keep_aspect=keep_aspect,
            interpolation=_PILLOW_FILTERS[processor.resample],
            mean=_per_channel(mean, scale),
            std=_per_channel(std, scale),
        )
    )


def _read_size(size: _Size, square: bool) -> tuple[tuple[int, int], bool]:
    """The size to reach, and whether the aspect ratio is kept on the way."""
    if not isinstance(size, dict):
        return pair(size), isinstance(size, int) and not square
    sides = {key: value for key, value in size.items() if value is not None}
    if sides.keys() == {"height", "width"}:
        return (sides["height"], sides["width"]), False
    if sides.keys() == {"shortest_edge"}:
        return pair(sides["shortest_edge"]), True
    raise unsupported(f"The size {sides} in the image processor's config")


def _per_channel(values: float | _Colour, scale: float) -> _Colour:
    red, green, blue = values if isinstance(values, tuple) else (values, values, values)
    return red / scale, green / scale, blue / scale


class _TimmData(msgspec.Struct, kw_only=True):
    input_size: tuple[int, Positive, Positive]
    mean: _Colour
    std: _Colour
    interpolation: Interpolation = "bicubic"
    crop_pct: Annotated[float, msgspec.Meta(gt=0)] | None = None
    crop_mode: Literal["center", "squash", "border"] | None = None


def from_timm(pretrained_cfg: Config, size: tuple[int, int] | None = None) -> Preprocessing:
    """timm's evaluation transform, at its own input size or at `size`."""
    data = settings(pretrained_cfg, _TimmData, "preprocessing config")
    if data.crop_mode == "border":
        raise unsupported("crop_mode = border")
    height, width = size or data.input_size[1:]
    share = data.crop_pct or 0.875
    return _checked(
        Preprocessing(
            size=(height, width),
            resize_to=(math.floor(height / share), math.floor(width / share)),
            keep_aspect=data.crop_mode != "squash",
            crop_rounding="round",
            interpolation=data.interpolation,
            mean=data.mean,
            std=data.std,
        )
    )


class _TorchvisionTransform(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    crop_size: Positive
    resize_size: Positive
    interpolation: Interpolation
    mean: _Colour = (0.485, 0.456, 0.406)
    std: _Colour = (0.229, 0.224, 0.225)


def from_torchvision(config: Config) -> Preprocessing:
    transform = settings(config, _TorchvisionTransform, "preprocessing config")
    return _checked(
        Preprocessing(
            size=pair(transform.crop_size),
            resize_to=pair(transform.resize_size),
            keep_aspect=True,
            crop_rounding="round",
            interpolation=transform.interpolation,
            mean=transform.mean,
            std=transform.std,
        )
    )


def at_size(preprocessing: Preprocessing, size: tuple[int, int] | None) -> Preprocessing:
    """The same recipe for another size: the crop keeps its share of the resized image."""
    if size is None:
        return preprocessing
    height, width = (
        new * resized // old
        for new, resized, old in zip(size, preprocessing.resize_to, preprocessing.size, strict=True)
    )
    return replace(preprocessing, size=size, resize_to=(height, width))


def _checked(preprocessing: Preprocessing) -> Preprocessing:
    if any(crop > resized for crop, resized in zip(preprocessing.size, preprocessing.resize_to, strict=True)):
        raise unsupported(f"Preprocessing that pads (resize to {preprocessing.resize_to}, crop {preprocessing.size})")
    if not all(map(math.isfinite, preprocessing.mean + preprocessing.std)) or 0 in preprocessing.std:
        raise BadInput(f"The preprocessing config has mean {preprocessing.mean} and deviation {preprocessing.std}.")
    return preprocessing
