"""The image tower of transformers' CLIP."""

from vit_deploy.reference.description import Description, Layout
from vit_deploy.reference.families import hf
from vit_deploy.reference.repository import Config

LAYOUT = Layout(
    library="transformers' CLIP or SigLIP",
    anchor="embeddings.patch_embedding.weight",
    trunk="vision_model.",
    renames=(
        (r"^embeddings\.patch_embedding\.", "patch_embed."),
        (r"^embeddings\.class_embedding$", "cls_token"),
        (r"^embeddings\.position_embedding\.weight$", "pos_embed"),
        (r"^pre_layrnorm\.", "norm_pre."),
        (r"^encoder\.layers\.", "blocks."),
        (r"\.self_attn\.([qkv])_proj\.", r".attn.\1."),
        (r"\.self_attn\.out_proj\.", ".attn.proj."),
        (r"\.layer_norm([12])\.", r".norm\1."),
        (r"^post_layernorm\.", "norm."),
        (r"^visual_projection\.", "projection."),
        (r"^classifier\.", "head."),
    ),
    unused=r"^(text_model\.|text_projection\.|logit_scale$|logit_bias$)|position_ids$",
)


class _Encoder(hf.Encoder, kw_only=True):
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5


def describe(config: Config) -> Description:
    encoder = hf.encoder(config, _Encoder, patch_size=32)
    projects = hf.is_class(config, "CLIPModel", "WithProjection")
    return Description(
        family="clip",
        layout=LAYOUT,
        architecture=encoder.architecture(pre_norm=True, norm_tokens=False, head_pools=("raw_mean",)),
        required=("projection.weight",) if projects else hf.required_head(config),
        may_project=True,
        no_bias=("patch_embed",),
        labels=hf.labels(config),
    )


MODEL_TYPES = dict.fromkeys(("clip", "clip_vision_model"), describe)
