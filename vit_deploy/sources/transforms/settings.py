"""Preprocessing: a library's settings in our terms, at another size, and with the user's changes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from vit_deploy.artefact.spec import Interpolation, Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.sources.source import Size

MAX_PATCHES = 16_384

# A list, because msgspec 0.23 crashes on the union of a constrained number and a fixed-length tuple.
_Sides = Annotated[int, msgspec.Meta(gt=0)] | list[Annotated[int, msgspec.Meta(gt=0)]]
_Levels = float | list[float]  # one for all channels, or one for each


class Given(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The user's `preprocessing`. What it leaves out is the model's."""

    size: _Sides | None = None
    resize_to: _Sides | None = None
    keep_aspect: bool | None = None
    crop_rounding: Literal["floor", "round"] | None = None
    interpolation: Interpolation | None = None
    mean: _Levels | None = None
    std: _Levels | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Given":
        try:
            return msgspec.convert(dict(settings), cls, strict=False)
        except msgspec.ValidationError as error:
            raise BadInput(f"The `preprocessing` is wrong: {error}.") from error

    def over(self, usual: Callable[[], Preprocessing]) -> Preprocessing:
        """Returns the model's usual preprocessing with these changes. A size, mean and std need no usual one."""
        try:
            base = usual()
        except BadInput:
            if self.size is None or self.mean is None or self.std is None:
                raise
            base = Preprocessing(size=pair(self.size), resize_to=pair(self.size), mean=(0, 0, 0), std=(1, 1, 1))
        changes = {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}
        return described(**msgspec.to_builtins(base) | changes)


def described(*, size: Any, resize_to: Any, mean: Any, std: Any, **rest: Any) -> Preprocessing:
    """Returns a checked `Preprocessing`. A size or a level may be one number, as the libraries allow."""
    fields = {"size": pair(size), "resize_to": pair(resize_to), "mean": _per_channel(mean), "std": _per_channel(std)}
    try:
        found = msgspec.convert(fields | rest, Preprocessing)
    except msgspec.ValidationError as error:
        raise BadInput(f"The model's preprocessing is wrong: {error}.") from error
    if any(crop > resized for crop, resized in zip(found.size, found.resize_to, strict=True)):
        raise unsupported(f"Preprocessing that pads (resize to {found.resize_to}, crop {found.size})")
    if not all(map(math.isfinite, found.mean + found.std)) or 0 in found.std:
        raise BadInput(f"The preprocessing has mean {found.mean} and deviation {found.std}.")
    return found


def unsupported(what: str) -> BadInput:
    return BadInput(f"{what} is not supported, and is never approximated.\nSay what to do with `preprocessing`.")


def at_size(preprocessing: Preprocessing, size: Size | None) -> Preprocessing:
    """Returns the same preprocessing for another size, where the crop keeps its share of the resized image."""
    if size is None:
        return preprocessing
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


def _per_channel(levels: float | Sequence[float]) -> list[float]:
    listed = list(levels) if isinstance(levels, Sequence) else [levels]
    if len(listed) not in (1, 3):
        raise BadInput(f"The preprocessing is wrong: {listed} is neither one value nor one for each colour.")
    return listed * (3 // len(listed))
