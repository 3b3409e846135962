"""What a model is, without its weights: architecture, preprocessing and origin. Stored in every manifest."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, TypeGuard

from vit_deploy.artefact.outputs import Covers, Decoding, Kind, Scoring

Activation = Literal[
    "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu", "silu", "mish", "hardswish", "sigmoid",
    "swiglu", "geglu", "geglu_tanh", "reglu", "glu",
]  # fmt: skip
# A gated activation multiplies one half of fc1's output by this function of the other.
GATED: dict[Activation, Activation] = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "reglu": "relu",
    "glu": "sigmoid",
}
# Pillow's filters, and then bilinear with no antialiasing, under OpenCV's name for it.
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming", "linear"]
CropRounding = Literal["floor", "round", "ceil"]
# Of the side that follows from the scale. "truncate" is int(side * scale), which can leave both sides a pixel short.
SizeRounding = Literal["floor", "round", "half_up", "ceil", "truncate"]
Colour = tuple[int, int, int]

# Ways to turn the last block's tokens into one vector.
Pool = Literal[
    "cls",  # the class token, after the final norm
    "dist",  # DeiT's distillation token, after the final norm
    "cls_dist_mean",  # the mean of those two
    "mean",  # the final norm, then the mean of the patch tokens
    "mean_then_norm",  # the mean of the patch tokens, then the final norm
    "raw_mean",  # the mean of the patch tokens, with no final norm
    "attention",  # SigLIP's attention pooling, after the final norm
    "raw_cls",  # the class token, with no final norm
    "pooler",  # transformers' dense layer and tanh, on the class token after the final norm
]

FREE = -1
LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in Pillow's grey
ATTENTION_CHOICES = ("auto", "float", "quantized")
HEAD_INPUTS = ("cls", "mean", "cls+mean", "pooler", "none")
OUTPUT_NAMES = ("logits", "embedding", "tokens")


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Q and K of each patch turn by its row in half of their channel pairs, and by its column in the rest."""

    base: float  # the frequencies run from 1 down towards 1 / base
    centred: bool = False  # a coordinate runs from -2 pi to 2 pi over the image; otherwise it counts patches
    offset: float = 0  # the first patch's count
    grid: tuple[int, int] | None = None  # counts are stretched to span this grid
    columns_first: bool = False
    interleaved: bool = False  # neighbouring channels are paired; otherwise the halves of a head


@dataclass(frozen=True)
class TracedLayer:
    """A matrix product or a convolution in a part of the model that is traced."""

    name: str
    multiply_adds: int  # per image
    quantizable: bool


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The ViT that was recognised in a model. One that is traced whole has a depth of 0, and only `traced_layers`."""

    image_size: tuple[int, int]  # height, width
    patch_size: int
    width: int
    depth: int
    heads: int
    mlp_width: int  # the input width of fc2; with a gated activation, fc1 is twice as wide: gate first, then value
    activation: Activation = "gelu"
    norm_eps: float = 1e-6
    prefix_tokens: int = 1  # class token, then distillation token, then registers
    class_token: bool = True  # without one, any prefix tokens are registers
    layer_scale: bool = False
    pre_norm: bool = False  # a norm ahead of the first block, as in CLIP
    norm_tokens: bool = True  # whether the source's own last tokens have passed the final norm
    pool: Pool = "cls"  # makes the embedding
    projection: int | None = None  # width of a linear layer after the embedding's pooling
    classes: int | None = None
    head_pools: tuple[Pool, ...] = ("cls",)  # concatenated, they feed the head
    scoring: Scoring = "softmax"  # of `logits`
    rms_norm: bool = False  # in place of every layer norm
    rotary: Rotary | None = None
    qk_norm: bool = False  # on each head's Q and K
    patch_norm: bool = False  # ahead of the positions, as in AIMv2
    attention_norm: bool = False  # ahead of proj, as in EVA-02
    mlp_norm: bool = False  # ahead of fc2, likewise
    final_norm: bool = True
    pool_heads: int | None = None  # of attention pooling, if not the blocks'
    pool_mlp_width: int | None = None  # likewise; 0 for no MLP
    projection_bias: bool = False
    zero_shot: bool = False  # what the head reads is first projected, and brought to unit length
    head_reads_projection: bool = False  # the head follows the projection, as a probe on CLIP's embedding does
    head_size: int | None = None  # of attention's heads, if not width / heads
    channels: int = 3  # of the input
    traced_patches: int | None = None  # how many patch tokens the stem makes, where that is traced
    traced_layers: tuple[TracedLayer, ...] = ()

    @property
    def head(self) -> int:
        """The size of one attention head."""
        return self.head_size or self.width // self.heads

    @property
    def attention_width(self) -> int:
        return self.heads * self.head

    @property
    def head_width(self) -> int:
        """How many values the classifier reads."""
        projected = self.projection if self.zero_shot or self.head_reads_projection else None
        return projected or self.width * len(self.head_pools)

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // self.patch_size, self.image_size[1] // self.patch_size

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1] if self.traced_patches is None else self.traced_patches

    @property
    def tokens(self) -> int:
        return self.prefix_tokens + self.patches


@dataclass(frozen=True, kw_only=True)
class SizeRange:
    """The sizes that an export takes, as height and width, and the rule that gives each image one of them.

    own: the image's own size, scaled only as far as it takes to be in the range.
    shorter_side, capped: `target` is the shorter side and a cap on the longer, or 0, as torchvision and DETR have them.
    nearest_scale: the scale nearest to 1 at which one side meets `target`, as DPT has it.
    """

    smallest: tuple[int, int]
    largest: tuple[int, int]
    multiple: int = 1  # of which both sides are
    most_pixels: int | None = None  # where the rule never makes both sides their largest at once
    rule: Literal["own", "shorter_side", "capped", "nearest_scale"] = "own"
    target: tuple[int, int] = (0, 0)
    rounding: Literal["floor", "round", "ceil"] = "round"  # to that multiple

    def holds(self, size: Sequence[int]) -> bool:
        sides = zip(self.smallest, size, self.largest, strict=True)
        is_inside = all(low <= side <= high and side % self.multiple == 0 for low, side, high in sides)
        return is_inside and size[0] * size[1] <= (self.most_pixels or size[0] * size[1])

    def __str__(self) -> str:
        text = "sizes from {}x{} to {}x{}".format(*self.smallest, *self.largest)
        if self.multiple > 1:
            text += f" in steps of {self.multiple}"
        return f"{text}, of up to {self.most_pixels:,} pixels" if self.most_pixels else text


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resize to `resize_to`, crop or pad to `size`, then (pixel / 255 - mean) / std.

    Sizes are height, width. Colours, means and deviations are always red, green, blue, whatever the model's `order`.

    The image is stretched to `resize_to`, unless `keep_aspect` is set. It is then scaled until it just covers
    `resize_to` or, with `pad`, until it just fits inside. Padding "before" gives it those proportions first.

    With `sizes`, each image is resized whole to a size of its own, and `size` is only the typical one.
    """

    size: tuple[int, int]
    resize_to: tuple[int, int]
    keep_aspect: bool = False
    crop_rounding: CropRounding = "floor"  # of an odd margin: transformers floors, torchvision rounds
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, ...]  # three, unless `is_deep`: then one for each channel
    std: tuple[float, ...]
    size_rounding: SizeRounding | None = None  # by default "floor" to cover a square, and otherwise "round"
    pad: Literal["before", "after"] | None = None  # resizing
    anchor: Literal["centre", "corner"] = "centre"  # where the image lies; the corner is the top left
    fill: Colour = (0, 0, 0)  # of the padding
    background: Colour | None = (255, 255, 255)  # shows through transparency; with None, alpha is dropped
    grey: bool = False  # colours are mixed as Pillow's mode L mixes them, before resizing
    # The graph itself does these two, so its input is RGB for every model that takes 8-bit photographs.
    order: Literal["rgb", "bgr"] = "rgb"
    channels: int = 3
    range: tuple[float, float] | None = None  # the values that are black and white in an image of over 8 bits
    sizes: SizeRange | None = None

    @property
    def is_deep(self) -> bool:
        """Whether images are kept in floats and in the model's own channels, as they do not fit in 8-bit RGB."""
        return self.range is not None or self.channels not in (1, 3)

    @property
    def input_channels(self) -> int:
        return self.channels if self.is_deep else 3

    def at(self, size: tuple[int, int]) -> "Preprocessing":
        """Returns the same colours and filter for the whole image at one size, with no crop and no padding."""
        return replace(self, size=size, resize_to=size, keep_aspect=False, pad=None, sizes=None)

    @property
    def crops(self) -> bool:
        """Whether the model misses a part of some images."""
        overhangs = any(resized > kept for resized, kept in zip(self.resize_to, self.size, strict=True))
        return overhangs or (self.keep_aspect and not self.pad)

    def __str__(self) -> str:
        resized, size = ("{}x{}".format(*sides) for sides in (self.resize_to, self.size))
        padding = f"with {self.fill} {'around it' if self.anchor == 'centre' else 'below and to the right'}"
        steps = ["make it grey"] if self.grey else []
        if self.range:
            steps.append("take {:g} as black and {:g} as white".format(*self.range))
        if self.sizes:
            steps.append(f"resize it in its own proportions ({self.interpolation}) to one of the {self.sizes}")
        elif self.pad == "before":
            steps += [f"pad it {padding}", f"resize it to {resized} ({self.interpolation})"]
        elif self.keep_aspect:
            steps.append(f"resize it to {'fit inside' if self.pad else 'cover'} {resized} ({self.interpolation})")
        else:
            steps.append(f"stretch it to {resized} ({self.interpolation})")
        if self.crops:
            steps.append(f"crop the {self.anchor} to {size}")
        if self.pad == "after" or any(a < b for a, b in zip(self.resize_to, self.size, strict=True)):
            steps.append(f"pad it to {size} {padding}")
        steps.append(f"normalise with mean {_levels(self.mean)} and std {_levels(self.std)}")
        if self.order == "bgr":
            steps.append("reverse the channels to BGR")
        if self.background:
            steps.insert(0, f"lay it on {self.background} if it is transparent")
        return f"for each image, {', '.join(steps)}"


def _levels(values: Sequence[float]) -> str:
    return f"{values[0]:g}" if len(set(values)) == 1 else f"({', '.join(f'{value:g}' for value in values)})"


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Enough to find the original model again and to know that it is the same one."""

    model: str | None  # what `model` takes to find it; None for a model that was passed in as a Python object
    family: str
    revision: str | None = None
    weights_file: str | None = None
    weights_in_memory: bool = False  # a state dict was passed in as a Python object
    head_input: str | None = None  # as the user gave it, or as their labelled images chose it
    weights_key: str | None = None  # which of the checkpoint's sets of weights, as the user gave it
    preprocessor_changes: dict[str, Any] | None = None  # a preset file's; None where a release did not record them
    templates: tuple[str, ...] = ()  # that made a zero-shot head of the labels
    own_preprocessing: bool = False  # it is not simply the library's at the exported size
    own_class_names: bool = True  # the user gave them; formats 1 to 3 do not say
    kinds: dict[str, str] = field(default_factory=dict)  # that the user declared
    unit_embedding: bool = False  # sentence-transformers brings this model's embeddings to unit length
    projector: bool = False  # the outputs are what a vision-language model's language model reads
    weight_hash: str  # see reference.recognise.weight_hash


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """Which tensors an artefact returns, and which of them the accuracy budget binds."""

    names: tuple[str, ...]
    judged: tuple[str, ...]  # all of them, from format 4 on
    pool: Pool  # of the embedding
    token_block: int | None = None  # `tokens` is this block's raw output; None for the source's own last tokens
    token_blocks: tuple[int, ...] = ()  # the same for several, whose outputs are `tokens_2` and so on
    module: "ModuleReads | None" = None  # set where the outputs are traced from the source's module
    maps: dict[str, Covers] = field(default_factory=dict)  # the outputs whose last two axes lie over the image
    kinds: dict[str, Kind] = field(default_factory=dict)  # of each output, from format 4 on
    decodings: dict[str, Decoding] = field(default_factory=dict)  # of those that give boxes, masks or depths

    @property
    def tapped(self) -> dict[int, str]:
        """The outputs that are blocks' raw patch tokens."""
        single = {} if self.token_block is None else {self.token_block: "tokens"}
        return single | {block: f"tokens_{block}" for block in self.token_blocks}


@dataclass(frozen=True, kw_only=True)
class ModuleReads:
    """What the traced remainder of a module takes from our blocks."""

    blocks: tuple[int, ...]
    prefix: bool  # of the last of those
    patches: bool  # likewise
    names: tuple[str, ...]  # of the tensors that it returns, in order


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str  # a NumPy name
    shape: tuple[int, ...]  # without the batch; FREE for a side that follows the image's size


@dataclass(frozen=True)
class BatchProfile:
    opt: int = 8
    max: int = 32


def is_whole_number(value: object) -> TypeGuard[int]:
    """NumPy's too, and not True."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def names_code(model: object) -> bool:
    """Whether it is `module:name`. A Windows drive has one letter."""
    return isinstance(model, str) and bool(re.fullmatch(r"[^\W\d][\w.]+:[^\W\d][\w.]*", model))


def names_graph(model: object) -> bool:
    """Whether it is the path of an ONNX file."""
    return isinstance(model, str | os.PathLike) and str(model).lower().endswith(".onnx")
