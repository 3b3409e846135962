"""The Perception Encoder, from timm: its core, language and spatial forms."""

import re

from vit_deploy.reference.families.timm_names import sized
from vit_deploy.reference.repository import Config

_SIZES = {
    "tiny": sized(192, 12, 3),
    "small": sized(384, 12, 6),
    "base": sized(768, 12, 12),
    "large": sized(1024, 24, 16),
    "gigantic": sized(1536, 50, 16, 8960 / 1536),
}
_LANGUAGE_DEPTHS = {"large": 23, "gigantic": 47}


def _timm_arguments(name: re.Match[str]) -> Config:
    form, size = name["form"], name["size"]
    arguments = _SIZES[size] | {
        "attn_type": "rope",
        "class_token": size != "gigantic",
        "pre_norm": True,
        "norm_eps": 1e-5,
        "use_rot_pos_emb": True,
        "ref_feat_shape": int(name["side"]) // int(name["patch"]),
        "rope_grid_offset": int(size != "gigantic"),  # which leaves the first place to the class token
        "rope_grid_indexing": "xy",
    }
    if form == "core":
        return arguments | {"global_pool": "map", "attn_pool_num_heads": 8, "attn_pool_mlp_ratio": 4}
    arguments |= {"global_pool": "avg", "fc_norm": False, "use_post_transformer_norm": False}
    if form == "lang" and size in _LANGUAGE_DEPTHS:
        arguments["depth"] = _LANGUAGE_DEPTHS[size]
    return arguments | {"init_values": float(form == "lang" or size == "gigantic")}


_NAME = rf"vit_pe_(?P<form>core|lang|spatial)_(?P<size>{'|'.join(_SIZES)})_patch(?P<patch>1[46])_(?P<side>\d+)"
TIMM_NAMES = {_NAME: _timm_arguments}
