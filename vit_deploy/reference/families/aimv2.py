"""AIMv2, from transformers and from timm."""

import re

from vit_deploy.reference.description import Description, Layout, unsupported
from vit_deploy.reference.families import hf
from vit_deploy.reference.families.timm_names import sized
from vit_deploy.reference.repository import Config

_LAYOUT = Layout(
    library="transformers",
    anchor="embeddings.patch_embed.weight",
    trunk="vision_model.",
    renames=(
        (r"^embeddings\.patch_embed\.", "patch_embed."),
        (r"^embeddings\.rms_norm\.", "patch_norm."),
        (r"^embeddings\.position_embedding\.weight$", "pos_embed"),
        (r"^encoder\.layers\.", "blocks."),
        (r"\.attention\.([qkv])_proj\.", r".attn.\1."),
        (r"\.attention\.out_proj\.", ".attn.proj."),
        (r"\.ffn\.(gate|up)_proj\.", r".mlp.\1."),
        (r"\.ffn\.down_proj\.", ".mlp.fc2."),
        (r"(^|\.)rms_norm", r"\1norm"),
        (r"^head\.cls_token$", "attn_pool.latent"),
        (r"^head\.([kv])_proj\.", r"attn_pool.\1."),
        (r"^head\.output_proj\.", "attn_pool.proj."),
        (r"^visual_projection\.", "projection."),
    ),
    unused=r"^(text_model\.|text_projection\.|logit_scale$)|position_ids$",
)


class _Encoder(hf.Encoder, kw_only=True):
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-5
    qkv_bias: bool = False
    mlp_bias: bool = False
    use_head: bool = True
    is_native: bool = False


def describe(config: Config) -> Description:
    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 24, "num_attention_heads": 8}
    encoder = hf.encoder(config, _Encoder, **shape, patch_size=14)
    if encoder.is_native:
        raise unsupported("is_native = true, for images of any size,")
    unbiased = ["attn.qkv", "attn.proj", "attn_pool.kv"] * (not encoder.qkv_bias)
    return Description(
        family="aimv2",
        layout=_LAYOUT,
        architecture=encoder.architecture(
            gated=True,
            rms_norm=True,
            norm_eps=encoder.rms_norm_eps,
            patch_norm=True,
            prefix_tokens=0,
            class_token=False,
            pool="attention" if encoder.use_head else "mean",
            pool_mlp_width=0 if encoder.use_head else None,
            head_pools=("mean",),
        ),
        prefix=(),
        prefix_positions=0,
        may_project=True,
        pools_without_query=encoder.use_head,
        no_bias=(*unbiased, *["mlp.fc1", "mlp.fc2"] * (not encoder.mlp_bias)),
    )


_SIZES = {
    "large": sized(1024, 24, 8, 2.75),
    "huge": sized(1536, 24, 12, 2.6667),
    "1b": sized(2048, 24, 16, 2.75),
    "3b": sized(3072, 24, 24, 2.6667),
}


def _timm_arguments(name: re.Match[str]) -> Config:
    norms = {"norm_layer": "rmsnorm", "norm_eps": 1e-5, "patch_norm": True, "fc_norm": False}
    plain = dict.fromkeys(("class_token", "qkv_bias", "proj_bias"), False)
    return _SIZES[name["size"]] | norms | plain | {"global_pool": "avg", "swiglu_mlp": True}


MODEL_TYPES = dict.fromkeys(("aimv2", "aimv2_vision_model"), describe)
TIMM_NAMES = {rf"aimv2_(?P<size>{'|'.join(_SIZES)})_patch(?P<patch>14)_\d+": _timm_arguments}
