"""A loaded timm model, read from its layers, since it may have been changed after it was made."""

import re
from typing import Any

from vit_deploy.reference import lacks
from vit_deploy.reference.description import Description, settings, unsupported
from vit_deploy.reference.families.timm import Arguments, from_arguments
from vit_deploy.reference.repository import Config

CLASSES = ("VisionTransformer", "VisionTransformerDistilled", "Eva")
_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "SiLU": "silu"}
_NORMS = {"LayerNorm": "layernorm", "RmsNorm": "rmsnorm"}
_ATTENTIONS = {"Attention": None, "EvaAttention": "eva", "AttentionRope": "rope"}
_ROTARIES = {"RotaryEmbeddingCat": "cat", "RotaryEmbeddingDinoV3": "dinov3"}
_MLPS = ("Mlp", "GluMlp", "SwiGLU")
_KNOWN = re.compile(
    "PatchEmbed|(Eva)?Block|AttentionPoolLatent|LayerScale|Conv2d|Linear|Sequential|ModuleList|Identity|Dropout|DropPath|"
    + "|".join(["PatchDropout(WithIndices)?", *CLASSES, *_ACTIVATIONS, *_NORMS, *_ATTENTIONS, *_ROTARIES, *_MLPS])
)


def describe_loaded(model: Any, data: Config | None = None) -> Description:
    _refuse_the_unknown(model)
    embed, block, pool = model.patch_embed, model.blocks[0], getattr(model, "attn_pool", None)
    attention, mlp, norm, width = block.attn, block.mlp, block.norm1, model.embed_dim
    has_norm, has_fc_norm = _has_norm(model, "norm"), _has_norm(model, "fc_norm")
    biases = (attention.qkv or attention.q_proj).bias, getattr(attention, "q_bias", None)
    arguments = {
        "img_size": embed.img_size,
        "patch_size": embed.patch_size,
        "in_chans": embed.proj.in_channels,
        "num_classes": max((getattr(layer, "out_features", 0) for layer in model.head.modules()), default=0),
        "global_pool": model.global_pool,
        "embed_dim": width,
        "depth": len(model.blocks),
        "num_heads": attention.num_heads,
        "mlp_ratio": (mlp.fc2.in_features + 0.5) / width,  # it is truncated again
        "qkv_bias": any(bias is not None for bias in biases),
        "proj_bias": attention.proj.bias is not None,
        "qk_norm": _has_norm(attention, "q_norm"),
        "scale_attn_norm": _has_norm(attention, "norm"),
        "scale_mlp_norm": _has_norm(mlp, "norm"),
        "init_values": float(any("gamma" in name for name, _ in block.named_parameters())),
        "class_token": model.cls_token is not None,
        "no_embed_class": model.no_embed_class,
        "reg_tokens": 0 if model.reg_token is None else model.reg_token.shape[1],
        "pre_norm": _has_norm(model, "norm_pre"),
        "fc_norm": has_fc_norm,
        "use_post_transformer_norm": has_norm,
        "pool_include_prefix": getattr(model, "pool_include_prefix", False),
        "act_layer": _activation(mlp.act),
        "norm_layer": _NORMS[_kind(norm)],
        "attn_type": _ATTENTIONS[_kind(attention)],
        "swiglu_mlp": _kind(mlp) != "Mlp",
        "use_abs_pos_emb": model.pos_embed is not None,
        "attn_pool_num_heads": pool and pool.num_heads,
        "attn_pool_mlp_ratio": pool and (pool.mlp.fc2.in_features + 0.5) / width,
        "norm_eps": norm.eps,
        "patch_norm": _has_norm(embed, "norm"),
        "distilled": hasattr(model, "dist_token"),
    }
    if rope := getattr(model, "rope", None):
        arguments |= {
            "use_rot_pos_emb": True,
            "rope_type": _ROTARIES[_kind(rope)],
            "rope_temperature": rope.temperature,
            "rope_grid_offset": rope.grid_offset,
            "rope_grid_indexing": rope.grid_indexing,
            "rope_rotate_half": getattr(attention, "rotate_half", False),
            "ref_feat_shape": getattr(rope, "ref_feat_shape", None),
        }
    data = data or getattr(model, "pretrained_cfg", None) or {}
    return from_arguments(settings(arguments, Arguments), data.get("architecture", ""), data)


def _refuse_the_unknown(model: Any) -> None:
    for name, module in model.named_modules():
        kind = type(module)
        if not (kind.__module__.startswith(("timm.", "torch.nn.")) and _KNOWN.fullmatch(kind.__name__)):
            raise unsupported(
                f"{kind.__name__} (at {name})" if name else f"timm's {kind.__name__}",
                None if name else lacks.by_name(kind.__module__),
            )
    embed, mlp = model.patch_embed, model.blocks[0].mlp
    settings_of_layers = (
        {(_kind(module), module.eps) for module in model.modules() if _kind(module) in _NORMS},
        {block.attn.num_heads for block in model.blocks},
        {_activation(module.act) for module in model.modules() if _kind(module) in _MLPS},
    )
    oddities = {
        "no positions": model.pos_embed is None and getattr(model, "rope", None) is None,
        "overlapping or padded patches": embed.proj.stride != embed.proj.kernel_size or embed.dynamic_img_pad,
        "blocks that have no norm": not _has_norm(model.blocks[0], "norm1"),
        "layers that differ in their settings": max(map(len, settings_of_layers)) > 1,
        "fewer heads for K than for Q": any(getattr(block.attn, "num_kv_groups", 1) > 1 for block in model.blocks),
        "a gated MLP other than SwiGLU": _kind(mlp) != "Mlp"
        and (getattr(mlp, "gate_last", False) or _activation(mlp.act) != "silu"),
    }
    if found := [oddity for oddity, present in oddities.items() if present]:
        raise unsupported(f"A timm model with {found[0]}")


def _kind(module: Any) -> str:
    return type(module).__name__


def _has_norm(module: Any, name: str) -> bool:
    return _kind(getattr(module, name, None)) in _NORMS


def _activation(module: Any) -> str:
    return (
        "gelu_tanh" if getattr(module, "approximate", "") == "tanh" else _ACTIVATIONS.get(_kind(module), _kind(module))
    )
