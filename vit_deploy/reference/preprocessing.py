"""Preprocessing, read from the source library's own config and adapted to another size."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from vit_deploy import progress
from vit_deploy.artefact.spec import Interpolation, Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.reference.description import Positive, Sides, pair, settings, unsupported
from vit_deploy.reference.repository import Config

_Size = Sides | dict[str, Positive | None]
_Colour = tuple[float, float, float]
_Levels = float | list[float]  # one for all channels, or one for each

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
    "Llava": _CLIP_DEFAULTS,
    "Siglip": {},
    "DINOv3ViT": {"resample": 2, "image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)},
}
_USUAL_PROCESSOR = {"vit": "ViT", "deit": "DeiT", "clip": "CLIP", "siglip": "Siglip", "dinov3": "DINOv3ViT"}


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
    image_mean: _Levels = 0.5
    image_std: _Levels = 0.5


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


def _per_channel(values: _Levels, scale: float = 1) -> _Colour:
    listed = values if isinstance(values, list) else [values]
    if len(listed) not in (1, 3):
        raise BadInput(f"The preprocessing config is wrong: {listed} is neither one value nor one for each colour.")
    red, green, blue = listed * (3 // len(listed))
    return red / scale, green / scale, blue / scale


class _TimmData(msgspec.Struct, kw_only=True):
    input_size: tuple[int, Positive, Positive]
    mean: _Levels
    std: _Levels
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
            mean=_per_channel(data.mean),
            std=_per_channel(data.std),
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


class _OpenClipTransform(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    size: Sides | None = None  # the model's own wins
    mode: Literal["RGB"] = "RGB"
    mean: _Levels
    std: _Levels
    interpolation: Literal["bicubic", "bilinear", "random"] = "bicubic"  # random is for training
    resize_mode: Literal["shortest", "squash"] = "shortest"
    fill_color: int = 0  # of padding, which neither mode has


def from_open_clip(config: Config, size: tuple[int, int]) -> Preprocessing:
    usual = {"mean": _CLIP_DEFAULTS["image_mean"], "std": _CLIP_DEFAULTS["image_std"]}
    given = {key: value for key, value in config.items() if value is not None}
    transform = settings(usual | given, _OpenClipTransform, "preprocessing config")
    return _checked(
        Preprocessing(
            size=size,
            resize_to=size,
            keep_aspect=transform.resize_mode == "shortest",
            crop_rounding="round",
            interpolation="bilinear" if transform.interpolation == "bilinear" else "bicubic",
            mean=_per_channel(transform.mean),
            std=_per_channel(transform.std),
        )
    )


class Given(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The user's own. What it leaves out is the model's."""

    size: Sides | None = None
    resize_to: Sides | None = None
    keep_aspect: bool | None = None
    crop_rounding: Literal["floor", "round"] | None = None
    interpolation: Interpolation | None = None
    mean: _Levels | None = None
    std: _Levels | None = None

    def over(self, usual: Callable[[], Preprocessing]) -> Preprocessing:
        try:
            base = usual()
        except BadInput:
            if self.size is None or self.mean is None or self.std is None:
                raise
            base = Preprocessing(size=pair(self.size), resize_to=pair(self.size), mean=(0, 0, 0), std=(1, 1, 1))
        changes = {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}
        changes |= {key: pair(changes[key]) for key in ("size", "resize_to") if key in changes}
        changes |= {key: _per_channel(changes[key]) for key in ("mean", "std") if key in changes}
        return _checked(replace(base, **changes))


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
