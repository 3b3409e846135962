"""Preprocessing as settings: those that the user gives, and a source's own at another size."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from vit_deploy.artefact.spec import CropRounding, Interpolation, Preprocessing, SizeRange, SizeRounding
from vit_deploy.errors import BadInput

Size = tuple[int, int]

MAX_PATCHES = 16_384
MAX_CHANNELS = 1024
_COARSEST_STEP = 32

# Lists, because msgspec 0.23 crashes on the union of a constrained number and a fixed-length tuple.
_Side = Annotated[int, msgspec.Meta(gt=0, lt=100_000)]
_Level = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Sides = _Side | list[_Side]
_Levels = float | list[float]  # one for all channels, or one for each
_Colour = _Level | list[_Level]
_ALWAYS_SHOWN = ("size", "resize_to", "keep_aspect", "interpolation", "mean", "std")


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The fields of `Preprocessing` that the user gives."""

    size: _Sides | None = None
    resize_to: _Sides | None = None
    keep_aspect: bool | None = None
    crop_rounding: CropRounding | None = None
    interpolation: Interpolation | None = None
    mean: _Levels | None = None
    std: _Levels | None = None
    size_rounding: SizeRounding | None = None
    pad: Literal["before", "after"] | UnsetType | None = UNSET
    anchor: Literal["centre", "corner"] | None = None
    fill: _Colour | None = None
    background: _Colour | UnsetType | None = UNSET
    grey: bool | None = None
    order: Literal["rgb", "bgr"] | None = None
    channels: Annotated[int, msgspec.Meta(gt=0, le=MAX_CHANNELS)] | None = None
    range: list[float] | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Settings":
        try:
            return msgspec.convert(dict(settings), cls, strict=False)
        except msgspec.ValidationError as error:
            raise BadInput(f"The `preprocessing` is wrong: {error}.") from error

    @property
    def given(self) -> dict[str, Any]:
        """None means "no padding" or "no background", and for the other fields that they are left out."""
        fields = msgspec.structs.asdict(self).items()
        return {key: value for key, value in fields if value is not (UNSET if key in ("pad", "background") else None)}

    @property
    def chooses_the_crop(self) -> bool:
        return bool(self.given.keys() & {"resize_to", "keep_aspect", "pad"})

    def alone(self, size: Size | None) -> Preprocessing | None:
        """Returns these settings with nothing from the model, or None if they lack a size, a mean or a deviation."""
        if size is None or self.mean is None or self.std is None:
            return None
        return self.over(Preprocessing(size=size, resize_to=size, mean=(0, 0, 0), std=(1, 1, 1), background=None))

    def over(self, base: Preprocessing) -> Preprocessing:
        given = self.given
        if given.get("pad") and given.get("keep_aspect") is False:
            raise BadInput("The `preprocessing` is wrong: an image that is stretched leaves nothing to pad.")
        implied = {"keep_aspect": True} if given.get("pad") else {"pad": None} if self.keep_aspect is False else {}
        fields = msgspec.to_builtins(base) | implied | given
        fields |= {key: pair(fields[key]) for key in ("size", "resize_to")}
        if self.chooses_the_crop:
            fields["sizes"] = None
        counts = [len(levels) for levels in (self.mean, self.std) if isinstance(levels, list)]
        channels = fields["channels"] = self.channels or next((n for n in counts if n not in (1, 3)), base.channels)
        is_deep = fields["range"] is not None or channels not in (1, 3)
        fields |= {key: _per_channel(fields[key], channels if is_deep else 3) for key in ("mean", "std")}
        fields |= {key: _per_channel(fields[key], 3) for key in ("fill", "background")}
        if self.range is not None and not (
            len(self.range) == 2 and -math.inf < self.range[0] < self.range[1] < math.inf
        ):
            raise BadInput(f"The range in `preprocessing` is the values for black and for white, not {self.range}.")
        if is_deep and (fields["pad"] == "before" or (fields["order"] == "bgr" and channels != 3)):
            raise BadInput(
                "Images of over 8 bits, or with further channels, are never padded before resizing, nor read as BGR."
            )
        found = msgspec.convert(fields | {"grey": fields["grey"] or channels == 1}, Preprocessing)
        if not all(map(math.isfinite, found.mean + found.std)) or 0 in found.std:
            raise BadInput(f"The preprocessing has mean {found.mean} and deviation {found.std}.")
        if found.channels == 1 and len(set(zip(found.mean, found.std, strict=True))) > 1:
            raise BadInput(
                f"The model takes one channel, and its preprocessing has three: mean {found.mean}, std {found.std}.\n"
                "Pass `preprocessing` with the one mean and std that it was trained with."
            )
        return found


def as_settings(preprocessing: Preprocessing) -> str:
    """Returns the JSON that asks for this preprocessing, quoted for a shell."""
    plain = msgspec.to_builtins(Settings(mean=0, std=1).alone(preprocessing.size))
    fields = msgspec.to_builtins(replace(preprocessing, sizes=None)).items()
    return f"'{json.dumps({key: value for key, value in fields if key in _ALWAYS_SHOWN or value != plain[key]})}'"


def size_range(smallest: Size, largest: Size, *, patch: int | None) -> SizeRange:
    """A model with no one patch, such as Swin, gets sizes in steps that its stages can halve."""
    if any(low > high for low, high in zip(smallest, largest, strict=True)) or smallest == largest:
        raise BadInput("A range of sizes goes from the smaller to the larger, as in `size='224..896'`.")
    for end in (smallest, largest):
        check_size(end, patch, None)
    return SizeRange(
        smallest=smallest, largest=largest, multiple=patch or math.gcd(_COARSEST_STEP, *smallest, *largest)
    )


def typical_size(sizes: SizeRange) -> Size:
    ends = zip(sizes.smallest, sizes.largest, strict=True)
    return pair([round(math.sqrt(low * high) / sizes.multiple) * sizes.multiple for low, high in ends])


def at_size(preprocessing: Preprocessing, size: Size) -> Preprocessing:
    """Returns the same preprocessing for another size, where the crop keeps its share of the resized image."""
    sides = zip(size, preprocessing.resize_to, preprocessing.size, strict=True)
    return replace(preprocessing, size=size, resize_to=pair([new * resized // old for new, resized, old in sides]))


def check_size(size: Size | None, patch: int | None, stored: Size | None) -> None:
    """A few models were trained at a size that leaves a rim of pixels unread, such as SigLIP at 384 with patch 14."""
    if size is None or patch is None:
        return
    if size != stored and any(side < patch or side % patch for side in size):
        lower = [max(side // patch, 1) * patch for side in size]
        upper = [max(math.ceil(side / patch), 1) * patch for side in size]
        nearest = " or ".join(dict.fromkeys(f"{height}x{width}" for height, width in (lower, upper)))
        raise BadInput(f"The size {size[0]}x{size[1]} is not a multiple of the {patch}-pixel patch. Try {nearest}.")
    if not 0 < (patches := (size[0] // patch) * (size[1] // patch)) <= MAX_PATCHES:
        raise BadInput(f"The size {size[0]}x{size[1]} makes {patches:,} patches; the limit is 1 to {MAX_PATCHES:,}.")


def pair(size: int | Sequence[int]) -> Size:
    if isinstance(size, int):
        return size, size
    if len(size) != 2:
        raise BadInput(f"A size is one number, or a height and a width, not {list(size)}.")
    return size[0], size[1]


def _per_channel(levels: float | Sequence[float] | None, channels: int) -> list[float] | None:
    if levels is None:
        return None
    listed = list(levels) if isinstance(levels, Sequence) else [levels]
    if len(listed) != channels and len(set(listed)) != 1:
        raise BadInput(
            f"The preprocessing is wrong: {listed} is neither one value nor one for each of {channels} channels."
        )
    return listed if len(listed) == channels else listed[:1] * channels
