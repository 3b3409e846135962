"""What timm's model names stand for, as arguments of its VisionTransformer.

A timm config holds only the name. Weights do not show the number of heads or the activation, so a name that is not
listed here or by another family is refused.
The tests compare every name that matches with timm's own model.
"""

import re

from vit_deploy.reference.families import declared
from vit_deploy.reference.repository import Config

_SIZES = {  # width, depth, heads, MLP ratio
    "tiny": (192, 12, 3, 4),
    "xsmall": (256, 10, 4, 4),
    "wee": (256, 14, 4, 5),
    "little": (320, 14, 5, 5.6),
    "small": (384, 12, 6, 4),
    "medium": (512, 12, 8, 4),
    "mediumd": (512, 20, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "base": (768, 12, 12, 4),
    "so150m": (896, 18, 14, 2.572),
    "so150m2": (832, 21, 13, 34 / 13),
    "large": (1024, 24, 16, 4),
    "so400m": (1152, 27, 16, 3.7362),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "giantopt": (1536, 40, 16, 4),
    "gigantic": (1664, 48, 16, 64 / 13),
}

_CLIP = {"pre_norm": True, "norm_eps": 1e-5}
_SCALED = {"init_values": 1}
_AVERAGE = {"class_token": False, "global_pool": "avg"}
_NORM_THEN_AVERAGE = _AVERAGE | {"fc_norm": False}
_PLUS = {"embed_dim": 896, "num_heads": 14}

_KINDS: dict[str, Config] = {
    r"vit_(tiny|small|base|large|huge|giant|gigantic)_patch\d+_(224|384)": {},
    r"vit_base_patch16_224_miil": {"qkv_bias": False},
    r"vit_small_patch16_36x1_224": _SCALED | {"depth": 36},
    r"vit_base_patch(16_plus_240|32_plus_256)": _SCALED | _PLUS,
    r"vit_base_patch16_plus_clip_240": _CLIP | _PLUS,
    r"vit_(xsmall|medium|betwixt|base|large|huge|giant|gigantic)_patch\d+_clip(_quickgelu)?_\d+": _CLIP,
    r"vit_(small|base|large|giant)_patch14_dinov2": _SCALED,
    r"vit_(small|base|large|giant)_patch14_reg4_dinov2": _SCALED | {"no_embed_class": True},
    r"vit_(base|large|so400m|giant)_patch14_reg1_tipsv2": _SCALED | {"no_embed_class": True},
    r"vit_(base|large|so400m|giantopt)_patch\d+_siglip_\d+": {"class_token": False, "global_pool": "map"},
    r"vit_(base|large|so400m|giantopt)_patch\d+_siglip_gap_\d+": _NORM_THEN_AVERAGE,
    r"vit_base_patch16_gap_224": _NORM_THEN_AVERAGE | {"num_heads": 16},
    r"vit_(huge|giant)_patch\d+_gap_\d+": _NORM_THEN_AVERAGE,
    r"vit_(medium|betwixt)_patch16_gap_\d+": _NORM_THEN_AVERAGE | _SCALED | {"qkv_bias": False},
    r"vit_(wee|little|mediumd?|betwixt)_patch16_reg\d_gap_\d+": _AVERAGE | _SCALED | {"no_embed_class": True},
    r"vit_base_patch16_reg4_gap_256": _AVERAGE | {"no_embed_class": True},
    r"vit_so150m_patch16_reg4_gap_\d+": _NORM_THEN_AVERAGE,
    r"vit_so150m2_patch16_reg1_gap_\d+": _AVERAGE | _SCALED | {"qkv_bias": False},
    r"deit_(tiny|small|base)_patch16_\d+": {},
    r"deit_(tiny|small|base)_distilled_patch16_\d+": {"distilled": True},
    r"deit3_(small|medium|base|large|huge)_patch\d+_\d+": _SCALED | {"no_embed_class": True},
    r"eva_large_patch14_(196|336)": {"global_pool": "avg"},
    r"flexivit_(small|base|large)": {"no_embed_class": True},
}

# Differences that cut across the kinds above.
_EXTRAS: dict[str, Config] = {
    r"_quickgelu_": {"act_layer": "quick_gelu"},
    r"(base_patch32|so400m_patch16|giantopt_patch16)_siglip|large_patch16_siglip.*_512": {"act_layer": "gelu_tanh"},
    r"giant_.*_(dinov2|tipsv2)": {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 5.33334, "swiglu": True},
}


def sized(width: int, depth: int, heads: int, mlp_ratio: float = 4) -> Config:
    return {"embed_dim": width, "depth": depth, "num_heads": heads, "mlp_ratio": mlp_ratio}


def arguments_of(name: str) -> Config | None:
    for pattern, arguments_for in declared("TIMM_NAMES").items():
        if match := re.fullmatch(pattern, name):
            return {"patch_size": int(match["patch"])} | arguments_for(match)
    kind = next((arguments for pattern, arguments in _KINDS.items() if re.fullmatch(pattern, name)), None)
    if kind is None:
        return None
    arguments = sized(*_SIZES[name.split("_")[1]]) | kind
    for word, argument in (("patch", "patch_size"), ("reg", "reg_tokens")):
        if number := re.search(rf"_{word}(\d+)_", name):
            arguments[argument] = int(number[1])
    for pattern, extra in _EXTRAS.items():
        if re.search(pattern, name):
            arguments |= extra
    return arguments
