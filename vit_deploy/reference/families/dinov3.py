"""DINOv3. transformers takes its class token, and timm the mean of its patches."""

import re
from typing import Annotated

import msgspec

from vit_deploy.artefact.spec import Rotary
from vit_deploy.reference.description import Description, Layout
from vit_deploy.reference.families import hf, makers
from vit_deploy.reference.families.timm_names import sized
from vit_deploy.reference.repository import Config

_RENAMES = (
    (r"^embeddings\.patch_embeddings\.", "patch_embed."),
    (r"^embeddings\.cls_token$", "cls_token"),
    (r"^embeddings\.register_tokens$", "reg_token"),
    (r"^(model\.)?layer\.", "blocks."),
    (r"\.attention\.([qkv])_proj\.", r".attn.\1."),
    (r"\.attention\.o_proj\.", ".attn.proj."),
    (r"\.layer_scale([12])\.lambda1$", r".ls\1.gamma"),
    (r"\.mlp\.down_proj\.", ".mlp.fc2."),
    (r"^classifier\.", "head."),
)


class _Encoder(hf.Encoder, kw_only=True):
    layer_norm_eps: float = 1e-5
    rope_theta: Annotated[float, msgspec.Meta(gt=0)] = 100
    num_register_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    use_gated_mlp: bool = False
    query_bias: bool = True
    key_bias: bool = False
    value_bias: bool = True
    proj_bias: bool = True
    mlp_bias: bool = True


def describe(config: Config) -> Description:
    encoder = hf.encoder(config, _Encoder, hidden_size=384, intermediate_size=1536, num_attention_heads=6)
    widening = (r"\.(gate|up)_proj\.", r".\1.") if encoder.use_gated_mlp else (r"\.up_proj\.", ".fc1.")
    biases = {"attn.q": encoder.query_bias, "attn.k": encoder.key_bias, "attn.v": encoder.value_bias}
    biases |= {"attn.qkv": any(biases.values()), "attn.proj": encoder.proj_bias}
    biases |= dict.fromkeys(("mlp.fc1", "mlp.fc2"), encoder.mlp_bias)
    return Description(
        family="dinov3",
        layout=Layout(
            library="transformers",
            anchor="embeddings.patch_embeddings.weight",
            trunk="dinov3_vit.",
            renames=(*_RENAMES, widening),
            unused="mask_token$",
        ),
        makers_layout=makers.LAYOUT,
        architecture=encoder.architecture(
            gated=encoder.use_gated_mlp,
            prefix_tokens=1 + encoder.num_register_tokens,
            layer_scale=True,
            rotary=Rotary(base=encoder.rope_theta, centred=True),
        ),
        prefix=(("cls_token", 1), ("reg_token", encoder.num_register_tokens)),
        prefix_positions=0,
        positions=False,
        no_bias=tuple(layer for layer, present in biases.items() if not present),
        labels=hf.labels(config),
    )


_GATED: Config = {"swiglu_mlp": True, "swiglu_align_to": 8}
_SIZES = {
    "tiny": sized(192, 12, 3),
    "small": sized(384, 12, 6),
    "small_plus": sized(384, 12, 6) | _GATED,
    "base": sized(768, 12, 12),
    "large": sized(1024, 24, 16),
    "huge_plus": sized(1280, 32, 20) | _GATED,
    "7b": sized(4096, 40, 32, 2) | _GATED | {"swiglu_align_to": 64},
}


def _timm_arguments(name: re.Match[str]) -> Config:
    rotary = {"use_rot_pos_emb": True, "rope_type": "dinov3", "rope_temperature": 100, "rope_rotate_half": True}
    return (
        _SIZES[name["size"]]
        | rotary
        | {
            "attn_type": "eva",
            "qkv_bias": bool(name["biased"]),
            "use_abs_pos_emb": False,
            "init_values": 1,
            "reg_tokens": 4,
            "global_pool": "avg",
            "fc_norm": False,
            "norm_eps": 1e-5,
        }
    )


MODEL_TYPES = {"dinov3_vit": describe}
TIMM_NAMES = {rf"vit_(?P<size>{'|'.join(_SIZES)})_patch(?P<patch>16)_dinov3(?P<biased>_qkvb)?": _timm_arguments}
