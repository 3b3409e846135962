"""timm's VisionTransformer, from its config.json or from a loaded model."""

import re
from typing import Annotated, Any

import msgspec

from vit_deploy.errors import BadInput
from vit_deploy.reference import lacks
from vit_deploy.reference.description import (
    Description,
    Layout,
    Positive,
    Resampling,
    Sides,
    pair,
    settings,
    square_patch,
    unsupported,
)
from vit_deploy.reference.families.timm_names import arguments_of
from vit_deploy.reference.repository import Config
from vit_deploy.spec import Activation, Architecture, Pool

_RENAMES = (
    (r"^patch_embed\.proj\.", "patch_embed."),
    # The training code of DINOv2 and DeiT III names these differently.
    (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),
    (r"\.gamma_([12])$", r".ls\1.gamma"),
    (r"\.mlp\.w12\.", ".mlp.fc1."),
    (r"\.mlp\.w3\.", ".mlp.fc2."),
)
# The final norm is `fc_norm` when it follows the pooling. A `norm` beside it must not be mistaken for it.
_FC_NORM = ((r"^norm\.", "norm_before_pooling."), (r"^fc_norm\.", "norm."))

_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}
_WITHOUT_EFFECT = re.compile(r".*drop.*_rate|weight_init|fix_init|dynamic_img_size|strict_img_size|device|dtype")
_ON_IMAGENET = re.compile(r"in(1|12|21|22)k")
_ONLY_VALUE = {
    "in_chans": 3,
    "pos_embed": "learn",
    "final_norm": True,
    "proj_bias": True,
    "qk_norm": False,
    "scale_attn_norm": False,
    "scale_mlp_norm": False,
    "dynamic_img_pad": False,
    "use_naflex": False,
    "norm_layer": "layernorm",
}


class _Arguments(msgspec.Struct, kw_only=True):
    """Those of timm's constructor; the last three stand for classes that it is given."""

    img_size: Sides
    patch_size: Sides = 16
    num_classes: int = 0
    global_pool: str = "token"
    embed_dim: Positive
    depth: Positive
    num_heads: Positive
    mlp_ratio: Annotated[float, msgspec.Meta(gt=0)]
    qkv_bias: bool = True
    init_values: float | None = None
    class_token: bool = True
    no_embed_class: bool = False
    reg_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    pre_norm: bool = False
    fc_norm: bool | None = None
    pool_include_prefix: bool = False
    act_layer: str = "gelu"
    norm_eps: float = 1e-6
    swiglu: bool = False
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
        return data | {"input_size": [3, *size] if isinstance(size, list) else [3, size, size]}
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
    for key, value in given.items():
        known = key in _Arguments.__struct_fields__ or _WITHOUT_EFFECT.fullmatch(key)
        if value is not None and not known and _ONLY_VALUE.get(key) != value:
            raise unsupported(f"timm's {key} = {value}")
    arguments |= {key: value for key, value in given.items() if value is not None}
    return _describe(settings(arguments, _Arguments), parsed.architecture, data | config)


def _describe(args: _Arguments, name: str, config: Config) -> Description:
    if args.act_layer not in _ACTIVATIONS:
        raise unsupported(f"timm's act_layer = {args.act_layer}")
    counts = {"cls_token": int(args.class_token), "dist_token": int(args.distilled), "reg_token": args.reg_tokens}
    prefix_tokens = sum(counts.values())
    fc_norm = args.global_pool == "avg" if args.fc_norm is None else args.fc_norm
    pool = _pool(args, fc_norm, prefix_tokens)
    no_bias = {"patch_embed": args.pre_norm, "attn.qkv": not args.qkv_bias}
    return Description(
        family="timm",
        layout=Layout(
            library="timm",
            anchor="patch_embed.proj.weight",
            renames=_RENAMES + (_FC_NORM if fc_norm else ()),
            unused="^mask_token$",
        ),
        architecture=Architecture(
            image_size=pair(args.img_size),
            patch_size=square_patch(args.patch_size),
            width=args.embed_dim,
            depth=args.depth,
            heads=args.num_heads,
            mlp_width=int(args.embed_dim * args.mlp_ratio) // (2 if args.swiglu else 1),
            activation="swiglu" if args.swiglu else _ACTIVATIONS[args.act_layer],
            norm_eps=args.norm_eps,
            prefix_tokens=prefix_tokens,
            class_token=args.class_token,
            layer_scale=bool(args.init_values),
            pre_norm=args.pre_norm,
            norm_tokens=not fc_norm,
            pool=pool,
            head_pools=("cls", "dist") if args.distilled else (pool,),
        ),
        prefix=tuple((token, count) for token, count in counts.items() if count),
        prefix_positions=0 if args.no_embed_class else prefix_tokens,
        resampling=Resampling(mode="bilinear") if name.startswith("flexivit") else Resampling(antialias=True),
        required=("head.weight",) if args.num_classes > 0 else (),
        no_bias=tuple(layer for layer, absent in no_bias.items() if absent),
        labels=_labels(config),
        imagenet=args.num_classes > 0 and bool(_ON_IMAGENET.search(str(config.get("tag")))),
    )


def _pool(args: _Arguments, fc_norm: bool, prefix_tokens: int) -> Pool:
    # With no pooling timm returns the tokens; the embedding is then made the way the model was trained.
    pooling = args.global_pool or ("" if args.num_classes > 0 else "token" if args.class_token else "avg")
    if pooling == "token" and args.class_token:
        return "cls_dist_mean" if args.distilled else "cls"
    if pooling == "avg" and not (prefix_tokens and args.pool_include_prefix):
        return "mean_then_norm" if fc_norm else "mean"
    if pooling == "map" and not fc_norm and (args.pool_include_prefix or not prefix_tokens):
        return "attention"
    detail = f" with {prefix_tokens} prefix tokens and pool_include_prefix = {args.pool_include_prefix}"
    raise unsupported(f"timm's global_pool = '{args.global_pool}'" + (detail if pooling in ("avg", "map") else ""))


def _labels(config: Config) -> tuple[str, ...]:
    parsed = settings(config, _Labels)
    names = parsed.label_names or parsed.id2label or parsed.labels or []
    if isinstance(names, dict):  # it may have gaps
        names = [names.get(index, str(index)) for index in range(max(len(names), config.get("num_classes") or 0))]
    return tuple((parsed.label_descriptions or {}).get(name, name) for name in names)


_MODULE_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "SiLU": "silu"}
_PLAIN_NORMS = re.compile(r"norm_pre|norm|fc_norm|attn_pool\.norm|blocks\.\d+\.norm[12]")
_PLAIN_MODULES = re.compile(
    "VisionTransformer(Distilled)?|PatchEmbed|Block|Attention|AttentionPoolLatent|Mlp|GluMlp|LayerScale|LayerNorm"
    "|Conv2d|Linear|Sequential|Identity|Dropout|DropPath|PatchDropout|" + "|".join(_MODULE_ACTIVATIONS)
)


def describe_loaded(model: Any, data: Config | None = None) -> Description:
    """Read from the layers themselves, since a loaded model may have been changed after it was made."""
    for name, module in model.named_modules():
        kind = type(module)
        if not (kind.__module__.startswith(("timm.", "torch.nn.")) and _PLAIN_MODULES.fullmatch(kind.__name__)):
            raise unsupported(
                f"{kind.__name__} (at {name})" if name else f"timm's {kind.__name__}",
                None if name else lacks.by_name(kind.__module__),
            )
    embed, mlp = model.patch_embed, model.blocks[0].mlp
    norms = {name: module.eps for name, module in model.named_modules() if type(module).__name__ == "LayerNorm"}
    heads = {module.num_heads for module in model.modules() if hasattr(module, "num_heads")}
    activations = {_activation(module.act) for module in model.modules() if type(module).__name__.endswith("Mlp")}
    swiglu = type(mlp).__name__ == "GluMlp"
    has_norm, has_fc_norm = (type(norm).__name__ == "LayerNorm" for norm in (model.norm, model.fc_norm))
    oddities = {
        "no learned positions": model.pos_embed is None,
        "no final norm": not (has_norm or has_fc_norm),
        "overlapping or padded patches": embed.proj.stride != embed.proj.kernel_size or embed.dynamic_img_pad,
        "input that is not RGB": embed.proj.in_channels != 3,
        "norms inside its attention, MLP or patch embedding": not all(map(_PLAIN_NORMS.fullmatch, norms)),
        "layers that differ in their settings": max(len(set(norms.values())), len(activations), len(heads)) > 1,
        "a gated MLP other than SwiGLU": swiglu and (mlp.gate_last or activations != {"silu"}),
    }
    if found := [oddity for oddity, present in oddities.items() if present]:
        raise unsupported(f"A timm model with {found[0]}")
    data = data or getattr(model, "pretrained_cfg", None) or {}
    args = _Arguments(
        img_size=list(embed.img_size),
        patch_size=list(embed.patch_size),
        num_classes=max((getattr(layer, "out_features", 0) for layer in model.head.modules()), default=0),
        global_pool=model.global_pool,
        embed_dim=model.embed_dim,
        depth=len(model.blocks),
        num_heads=heads.pop(),
        mlp_ratio=(mlp.fc1.out_features + 0.5) / model.embed_dim,  # it is truncated again
        qkv_bias=model.blocks[0].attn.qkv.bias is not None,
        init_values=float(hasattr(model.blocks[0].ls1, "gamma")),
        class_token=model.cls_token is not None,
        no_embed_class=model.no_embed_class,
        reg_tokens=model.num_reg_tokens,
        pre_norm=type(model.norm_pre).__name__ == "LayerNorm",
        fc_norm=has_fc_norm,
        pool_include_prefix=getattr(model, "pool_include_prefix", False),
        act_layer="gelu" if swiglu else activations.pop(),
        norm_eps=max(norms.values()),
        swiglu=swiglu,
        distilled=hasattr(model, "dist_token"),
    )
    return _describe(args, data.get("architecture", ""), data)


def _activation(module: Any) -> str:
    name = type(module).__name__
    return "gelu_tanh" if getattr(module, "approximate", "") == "tanh" else _MODULE_ACTIVATIONS.get(name, name)
