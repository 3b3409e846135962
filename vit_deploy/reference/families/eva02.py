"""EVA-02, from timm."""

import re

from vit_deploy.reference.families.timm_names import sized
from vit_deploy.reference.repository import Config

_SIZES = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}


def _timm_arguments(name: re.Match[str]) -> Config:
    return sized(*_SIZES[name["size"]], 4 * 2 / 3) | {
        "attn_type": "eva",
        "swiglu_mlp": True,
        "scale_mlp_norm": name["size"] in ("base", "large"),
        "scale_attn_norm": bool(name["clip"]),
        "global_pool": "token" if name["clip"] else "avg",
        "use_rot_pos_emb": True,
        "ref_feat_shape": 16,
    }


TIMM_NAMES = {rf"eva02_(?P<size>{'|'.join(_SIZES)})_patch(?P<patch>\d+)(?P<clip>_clip)?_\d+": _timm_arguments}
