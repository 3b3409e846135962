"""What a family's loader reads from a config: everything about a model but the values of its weights."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec

from vit_deploy.artefact.spec import Architecture
from vit_deploy.errors import BadInput
from vit_deploy.reference.repository import Config

T = TypeVar("T")
Positive = Annotated[int, msgspec.Meta(gt=0)]
# A list, because msgspec 0.23 crashes on the union of a constrained number and a fixed-length tuple.
Sides = Positive | list[Positive]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a library names a model's tensors.

    They are renamed as in timm, except that `attn.qkv` may come as `q`, `k` and `v`, and `mlp.fc1` as `gate` and `up`.
    """

    library: str
    anchor: str  # the patch embedding's weight; whatever precedes it in a checkpoint is a prefix
    trunk: str = ""  # an optional last part of that prefix which the head does not share
    renames: tuple[tuple[str, str], ...] = ()  # regular expressions, applied in order
    unused: str = "$^"  # tensors that no output depends on
    transposed: str = "$^"  # weights that are stored as [in, out]

    def rename(self, key: str) -> str | None:
        key = key.removeprefix(self.trunk)
        if re.search(self.unused, key):
            return None
        for pattern, replacement in self.renames:
            key = re.sub(pattern, replacement, key)
        return key


@dataclass(frozen=True, kw_only=True)
class Resampling:
    """How a library resizes positions: arguments of torch.nn.functional.interpolate."""

    mode: str = "bicubic"
    antialias: bool = False
    align_corners: bool = False


@dataclass(frozen=True, kw_only=True)
class Description:
    family: str
    layout: Layout
    makers_layout: Layout | None = None  # of the original release, where the library has another
    architecture: Architecture  # at the size of the stored positions; the weights decide `classes` and `projection`
    # Learned tokens ahead of the patches, as (tensor, count), and how many of them have a stored position.
    prefix: tuple[tuple[str, int], ...] = (("cls_token", 1),)
    prefix_positions: int = 1
    positions: bool = True  # whether a table of them is stored at all
    grey: bool = False  # it takes one channel
    resampling: Resampling = Resampling()
    defines_head: bool = True  # whether the config says what a head reads
    required: tuple[str, ...] = ()  # of `head.weight` and `projection.weight`, those that the config promises
    may_project: bool = False
    pools_without_query: bool = False  # attention pooling asks with its learned token as it is
    no_bias: tuple[str, ...] = ()  # ends of the names of layers that have none
    labels: tuple[str, ...] = ()
    imagenet: bool = False  # timm's tag says that it was trained on ImageNet, whose names its configs leave out
    pooler: str | None = None  # the activation of a dense pooler, where the family has one


def unsupported(what: str, lack: str | None = None) -> BadInput:
    why = f" It has {lack}, which our ViT does not implement." if lack else ""
    return BadInput(
        f"{what} is not supported, and is never approximated.{why}\n"
        "The manual's page on models lists what is supported."
    )


def settings(config: Config, kind: type[T], what: str = "model's config") -> T:
    """The fields of `kind` from a config, with their types checked."""
    try:
        return msgspec.convert(config, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(f"The {what} is wrong: {error}.") from error


def pair(size: int | Sequence[int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if len(size) != 2:
        raise BadInput(f"A size is one number, or a height and a width, not {list(size)}.")
    return size[0], size[1]


def is_grey(channels: int, setting: str) -> bool:
    if channels not in (1, 3):
        raise unsupported(f"{setting} = {channels} (images are RGB or grey)")
    return channels == 1


def square_patch(size: int | Sequence[int]) -> int:
    height, width = pair(size)
    if height != width:
        raise unsupported(f"A patch of {height}x{width} pixels, which is not square,")
    return height
