"""open_clip's image towers: its own ViT, and timm's inside it."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from vit_deploy.artefact.spec import Architecture, Pool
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
from vit_deploy.reference.families import timm
from vit_deploy.reference.families.timm_loaded import describe_loaded as describe_loaded_timm
from vit_deploy.reference.repository import Config

CONFIG_NAME = "open_clip_config.json"
WEIGHT_NAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")

_TEXT = (
    r"^(text\.|transformer\.|token_embedding\.|ln_final\.|text_projection|logit_(scale|bias)$"
    r"|(positional_embedding|attn_mask|input_resolution|context_length|vocab_size)$)"
)
_RENAMES = (
    (r"^visual\.", ""),
    (r"^conv1\.", "patch_embed."),
    (r"^class_embedding$", "cls_token"),
    (r"^positional_embedding$", "pos_embed"),
    (r"^ln_pre\.", "norm_pre."),
    (r"^transformer\.resblocks\.", "blocks."),
    (r"\.ln_([12])\.", r".norm\1."),
    (r"\.ls_([12])\.", r".ls\1."),
    (r"\.attn\.in_proj_", ".attn.qkv."),
    (r"\.attn\.out_proj\.", ".attn.proj."),
    (r"\.mlp\.c_fc\.", ".mlp.fc1."),
    (r"\.mlp\.c_proj\.", ".mlp.fc2."),
    (r"^ln_post\.", "norm."),
    (r"^proj$", "projection.weight"),
)
_TOWER_ALONE = Layout(library="open_clip", anchor="conv1.weight", renames=_RENAMES, transposed=r"^projection\.")
_WITHOUT_EFFECT = {"patch_dropout", "output_tokens", "attn_pooler_queries", "attn_pooler_heads", "timm_drop"}
_WITHOUT_EFFECT |= {"timm_drop_path", "timm_model_pretrained"}


class _Tower(msgspec.Struct, kw_only=True):
    image_size: Sides = 224
    layers: Positive = 12
    width: Positive = 768
    head_width: Positive = 64
    mlp_ratio: Annotated[float, msgspec.Meta(gt=0)] = 4
    patch_size: Sides = 16
    ls_init_value: float | None = None
    no_ln_pre: bool = False
    pos_embed_type: Literal["learnable", "sin_cos_2d"] = "learnable"  # both are stored
    final_ln_after_pool: bool = False
    pool_type: Literal["tok", "avg"] = "tok"
    norm_kwargs: dict[Literal["eps"], float] | None = None
    act_kwargs: dict[Literal["approximate"], Literal["none", "tanh"]] | None = None
    timm_model_name: str | None = None
    timm_pool: str = "avg"
    timm_proj: Literal["linear", "none", ""] | None = "linear"
    timm_proj_bias: bool = False
    timm_model_kwargs: dict[str, Any] | None = None


class _Model(msgspec.Struct):
    vision_cfg: dict[str, Any]
    quick_gelu: bool = False


def describe(config: Config) -> Description:
    model = settings(config["model_cfg"], _Model, "open_clip config")
    if isinstance(model.vision_cfg.get("layers"), list | tuple):
        raise unsupported("open_clip's ResNet", "convolutions in place of attention")
    for key, value in model.vision_cfg.items():
        if value and key not in _Tower.__struct_fields__ and key not in _WITHOUT_EFFECT:
            raise unsupported(f"open_clip's {key} = {value}")
    tower = settings(model.vision_cfg, _Tower, "open_clip config")
    return _describe_timm(tower) if tower.timm_model_name else _describe_own(tower, model.quick_gelu)


def describe_loaded(visual: Any) -> Description:
    if hasattr(visual, "trunk"):
        return _inside_open_clip(describe_loaded_timm(visual.trunk))
    if type(visual).__name__ != "VisionTransformer" or visual.attn_pool is not None:
        raise unsupported(
            f"open_clip's {type(visual).__name__}" + " with attention pooling" * hasattr(visual, "attn_pool")
        )
    block, width = visual.transformer.resblocks[0], visual.conv1.out_channels
    tower = {
        "image_size": visual.image_size,
        "layers": len(visual.transformer.resblocks),
        "width": width,
        "head_width": width // block.attn.num_heads,
        "mlp_ratio": (block.mlp.c_fc.out_features + 0.5) / width,  # it is truncated again
        "patch_size": visual.patch_size,
        "ls_init_value": 1 if hasattr(block.ls_1, "gamma") else None,
        "no_ln_pre": not hasattr(visual.ln_pre, "weight"),
        "final_ln_after_pool": visual.final_ln_after_pool,
        "pool_type": visual.pool_type,
        "norm_kwargs": {"eps": block.ln_1.eps},
        "act_kwargs": {"approximate": getattr(block.mlp.gelu, "approximate", "none")},
    }
    return describe({"model_cfg": {"vision_cfg": tower, "quick_gelu": type(block.mlp.gelu).__name__ == "QuickGELU"}})


def _describe_own(tower: _Tower, quick_gelu: bool) -> Description:
    pool: Pool = "cls" if tower.pool_type == "tok" else "mean_then_norm" if tower.final_ln_after_pool else "mean"
    approximates = (tower.act_kwargs or {}).get("approximate") == "tanh"
    return Description(
        family="open_clip",
        layout=replace(_TOWER_ALONE, anchor="visual.conv1.weight", unused=_TEXT),
        makers_layout=_TOWER_ALONE,
        architecture=Architecture(
            image_size=pair(tower.image_size),
            patch_size=square_patch(tower.patch_size),
            width=tower.width,
            depth=tower.layers,
            heads=max(tower.width // tower.head_width, 1),
            mlp_width=int(tower.width * tower.mlp_ratio),
            activation="quick_gelu" if quick_gelu else "gelu_tanh" if approximates else "gelu",
            norm_eps=(tower.norm_kwargs or {}).get("eps", 1e-5),
            layer_scale=tower.ls_init_value is not None,
            pre_norm=not tower.no_ln_pre,
            norm_tokens=not tower.final_ln_after_pool,
            pool=pool,
            head_pools=(pool,),
        ),
        resampling=Resampling(antialias=True),
        defines_head=False,
        may_project=True,
        no_bias=("patch_embed",),
    )


def _describe_timm(tower: _Tower) -> Description:
    # With a projection of its own, open_clip makes timm's model first, and then changes what it pools.
    pooling = {"global_pool": tower.timm_pool} if tower.timm_pool or tower.timm_proj != "linear" else {}
    made = {"architecture": tower.timm_model_name, "pretrained_cfg": {"input_size": [3, *pair(tower.image_size)]}}
    made["model_args"] = arguments = tower.timm_model_kwargs or {}
    if tower.timm_proj == "linear":
        arguments = arguments | {"fc_norm": not timm.describe(made).architecture.norm_tokens}
    return _inside_open_clip(timm.describe(made | {"model_args": arguments | pooling}))


def _inside_open_clip(inner: Description) -> Description:
    renames = ((r"^visual\.(trunk\.head|head\.proj)\.", "projection."), (r"^visual\.trunk\.", ""))
    layout = Layout(
        library="open_clip",
        anchor=f"visual.trunk.{inner.layout.anchor}",
        renames=(*renames, *inner.layout.renames),
        unused=_TEXT,
    )
    return replace(
        inner, family="open_clip", layout=layout, required=(), defines_head=False, may_project=True, labels=()
    )
