"""timm's VisionTransformer and Eva, from a config.json."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from vit_deploy.artefact.spec import Activation, Architecture, Pool, Rotary
from vit_deploy.errors import BadInput
from vit_deploy.reference import lacks
from vit_deploy.reference.description import (
    Description,
    Positive,
    Resampling,
    Sides,
    is_grey,
    pair,
    settings,
    square_patch,
    unsupported,
)
from vit_deploy.reference.families import makers
from vit_deploy.reference.families.timm_names import arguments_of
from vit_deploy.reference.repository import Config

_RENAMES = (
    (r"^patch_embed\.norm\.", "patch_norm."),
    (r"\.attn\.([qv])_bias$", r".attn.\1.bias"),
    (r"\.attn\.([qkv])_proj\.", r".attn.\1."),
    (r"\.mlp\.fc1_g\.", ".mlp.gate."),
    (r"\.mlp\.fc1_x\.", ".mlp.up."),
    *makers.LAYOUT.renames,
)
# The final norm is `fc_norm` when it follows the pooling. A `norm` beside it must not be mistaken for it.
_FC_NORM = ((r"^norm\.", "norm_before_pooling."), (r"^fc_norm\.", "norm."))

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}
_WITHOUT_EFFECT = re.compile(
    r".*drop.*_rate|weight_init|fix_init|head_init_scale|rope_.*_coords|qkv_fused|(dynamic|strict)_img_size|device|dtype"
)
_ON_IMAGENET = re.compile(r"in(1|12|21|22)k")
_ONLY_VALUE = {"pos_embed": "learn", "dynamic_img_pad": False, "use_naflex": False, "use_post_norm": False}
_EVAS_NAMES = {
    "num_reg_tokens": "reg_tokens",
    "use_fc_norm": "fc_norm",
    "use_pre_transformer_norm": "pre_norm",
    "scale_attn_inner": "scale_attn_norm",
    "scale_mlp": "scale_mlp_norm",
}


class Arguments(msgspec.Struct, kw_only=True):
    """Those of timm's two constructors."""

    img_size: Sides
    patch_size: Sides = 16
    in_chans: int = 3
    num_classes: int = 0
    global_pool: str = "token"
    embed_dim: Positive
    depth: Positive
    num_heads: Positive
    mlp_ratio: Annotated[float, msgspec.Meta(gt=0)]
    qkv_bias: bool = True
    proj_bias: bool = True
    qk_norm: bool = False
    scale_attn_norm: bool = False
    scale_mlp_norm: bool = False
    init_values: float | None = None
    class_token: bool = True
    no_embed_class: bool = False
    reg_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    pre_norm: bool = False
    final_norm: bool = True
    fc_norm: bool | None = None
    pool_include_prefix: bool = False
    act_layer: str = "gelu"
    norm_layer: Literal["layernorm", "rmsnorm"] = "layernorm"
    # Eva's alone.
    attn_type: Literal["eva", "rope"] | None = None
    swiglu_mlp: bool = False
    swiglu_align_to: Annotated[int, msgspec.Meta(ge=0)] = 0
    use_post_transformer_norm: bool | None = None
    use_abs_pos_emb: bool = True
    use_rot_pos_emb: bool = False
    rope_type: Literal["cat", "dinov3"] = "cat"
    rope_temperature: Annotated[float, msgspec.Meta(gt=0)] = 10_000
    rope_grid_offset: float = 0
    rope_grid_indexing: Literal["ij", "xy"] = "ij"
    rope_rotate_half: bool = False
    ref_feat_shape: Sides | None = None
    attn_pool_num_heads: Positive | None = None
    attn_pool_mlp_ratio: Annotated[float, msgspec.Meta(gt=0)] | None = None
    # These stand for classes that a constructor is given.
    norm_eps: float = 1e-6
    patch_norm: bool = False
    swiglu: bool = False  # mlp_ratio counts both halves of fc1
    distilled: bool = False


class _Config(msgspec.Struct):
    architecture: str
    num_classes: int | None = None
    global_pool: str | None = None
    model_args: dict[str, Any] | None = None
    pretrained_cfg: dict[str, Any] | None = None


class _Labels(msgspec.Struct):
    label_names: list[str] | dict[int, str] | None = None
    label_descriptions: dict[str, str] | None = None
    id2label: dict[int, str] | None = None  # of transformers' wrapper
    labels: list[str] | None = None  # in old configs


def pretrained_cfg(config: Config) -> Config:
    """The preprocessing settings, which old configs keep at the top level."""
    parsed = settings(config, _Config)
    data = parsed.pretrained_cfg or config
    size = (parsed.model_args or {}).get("img_size")
    if size is not None and data.get("fixed_input_size", True):
        return data | {
            "input_size": [*data.get("input_size", [3])[:1], *(size if isinstance(size, list) else [size] * 2)]
        }
    return data


def describe(config: Config) -> Description:
    parsed = settings(config, _Config)
    arguments = arguments_of(parsed.architecture.partition(".")[0])
    if arguments is None:
        raise unsupported(f"The timm architecture '{parsed.architecture}'", lacks.by_name(parsed.architecture))
    data = pretrained_cfg(config)
    input_size = data.get("input_size")
    if not isinstance(input_size, list | tuple) or len(input_size) != 3:
        raise BadInput("The timm config has no valid input_size in its pretrained_cfg.")
    given = {"in_chans": input_size[0], "img_size": input_size[1:], "num_classes": parsed.num_classes}
    given |= {"global_pool": parsed.global_pool} | (parsed.model_args or {})
    given = {_EVAS_NAMES.get(key, key): value for key, value in given.items() if value is not None}
    for key, value in given.items():
        known = key in Arguments.__struct_fields__ or _WITHOUT_EFFECT.fullmatch(key)
        if not known and _ONLY_VALUE.get(key) != value:
            raise unsupported(f"timm's {key} = {value}")
    return from_arguments(settings(arguments | given, Arguments), parsed.architecture, data | config)


def from_arguments(args: Arguments, name: str, config: Config) -> Description:
    counts = {"cls_token": int(args.class_token), "dist_token": int(args.distilled), "reg_token": args.reg_tokens}
    prefix_tokens = sum(counts.values())
    fc_norm = args.final_norm and (args.global_pool == "avg" if args.fc_norm is None else args.fc_norm)
    no_bias = {"patch_embed": args.pre_norm, "attn.qkv": not args.qkv_bias}
    no_bias |= {"attn.k": args.qkv_bias and args.attn_type == "eva"}
    no_bias |= dict.fromkeys(("attn.proj", "mlp.fc1", "mlp.fc2"), not args.proj_bias)
    return Description(
        family="timm",
        layout=replace(makers.LAYOUT, renames=_RENAMES + (_FC_NORM if fc_norm else ())),
        architecture=_architecture(args, fc_norm, prefix_tokens),
        prefix=tuple((token, count) for token, count in counts.items() if count),
        prefix_positions=0 if args.no_embed_class else prefix_tokens,
        positions=args.use_abs_pos_emb,
        grey=is_grey(args.in_chans, "timm's in_chans"),
        resampling=Resampling(mode="bilinear") if name.startswith("flexivit") else Resampling(antialias=True),
        required=("head.weight",) if args.num_classes > 0 else (),
        no_bias=tuple(layer for layer, absent in no_bias.items() if absent),
        labels=_labels(config),
        imagenet=args.num_classes > 0 and bool(_ON_IMAGENET.search(str(config.get("tag")))),
    )


def _architecture(args: Arguments, fc_norm: bool, prefix_tokens: int) -> Architecture:
    gated, pool = args.swiglu or args.swiglu_mlp, _pool(args, fc_norm, prefix_tokens)
    if not gated and args.act_layer not in _ACTIVATIONS:
        raise unsupported(f"timm's act_layer = {args.act_layer}")
    if fc_norm and args.use_post_transformer_norm:
        raise unsupported("A timm model with a norm both before and after its pooling")
    if gated and pool == "attention":
        raise unsupported("A timm model with a gated MLP and attention pooling")
    hidden = int(args.embed_dim * args.mlp_ratio) // (2 if args.swiglu else 1)
    hidden += -hidden % (args.swiglu_align_to or 1) if args.swiglu_mlp else 0
    pool_hidden = int(args.embed_dim * (args.attn_pool_mlp_ratio or args.mlp_ratio))
    attends = pool == "attention"
    return Architecture(
        image_size=pair(args.img_size),
        patch_size=square_patch(args.patch_size),
        width=args.embed_dim,
        depth=args.depth,
        heads=args.num_heads,
        mlp_width=hidden,
        activation="swiglu" if gated else _ACTIVATIONS[args.act_layer],
        norm_eps=args.norm_eps,
        prefix_tokens=prefix_tokens,
        class_token=args.class_token,
        layer_scale=bool(args.init_values),
        pre_norm=args.pre_norm,
        norm_tokens=not fc_norm,
        pool=pool,
        head_pools=("cls", "dist") if args.distilled else (pool,),
        rms_norm=args.norm_layer == "rmsnorm",
        rotary=_rotary(args) if args.use_rot_pos_emb else None,
        qk_norm=args.qk_norm,
        patch_norm=args.patch_norm,
        attention_norm=args.scale_attn_norm,
        mlp_norm=args.scale_mlp_norm,
        final_norm=fc_norm or (args.final_norm and args.use_post_transformer_norm is not False),
        pool_heads=args.attn_pool_num_heads if attends and args.attn_pool_num_heads != args.num_heads else None,
        pool_mlp_width=pool_hidden if attends and pool_hidden != hidden else None,
    )


def _rotary(args: Arguments) -> Rotary:
    centred = args.rope_type == "dinov3"
    return Rotary(
        base=args.rope_temperature,
        centred=centred,
        offset=args.rope_grid_offset,
        grid=pair(args.ref_feat_shape) if args.ref_feat_shape and not centred else None,
        columns_first=args.rope_grid_indexing == "xy",
        interleaved=not args.rope_rotate_half,
    )


def _pool(args: Arguments, fc_norm: bool, prefix_tokens: int) -> Pool:
    # With no pooling timm returns the tokens; the embedding is then made the way the model was trained.
    pooling = args.global_pool or ("" if args.num_classes > 0 else "token" if args.class_token else "avg")
    if pooling == "token" and args.class_token:
        return "cls_dist_mean" if args.distilled else "cls"
    if pooling == "avg" and not (prefix_tokens and args.pool_include_prefix):
        return "mean_then_norm" if fc_norm else "mean"
    if pooling == "map" and not fc_norm and (args.pool_include_prefix or args.attn_type or not prefix_tokens):
        return "attention"
    detail = f" with {prefix_tokens} prefix tokens and pool_include_prefix = {args.pool_include_prefix}"
    raise unsupported(f"timm's global_pool = '{args.global_pool}'" + (detail if pooling in ("avg", "map") else ""))


def _labels(config: Config) -> tuple[str, ...]:
    parsed = settings(config, _Labels)
    names = parsed.label_names or parsed.id2label or parsed.labels or []
    if isinstance(names, dict):  # it may have gaps
        names = [names.get(index, str(index)) for index in range(max(len(names), config.get("num_classes") or 0))]
    return tuple((parsed.label_descriptions or {}).get(name, name) for name in names)
