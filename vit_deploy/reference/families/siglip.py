"""The image tower of transformers' SigLIP, which is also that of fixed-resolution SigLIP 2."""

from dataclasses import replace

from vit_deploy.reference.description import Description
from vit_deploy.reference.families import clip, hf
from vit_deploy.reference.repository import Config

_LAYOUT = replace(
    clip.LAYOUT,
    renames=(
        (r"^head\.probe$", "attn_pool.latent"),
        (r"^head\.attention\.in_proj_", "attn_pool.qkv."),
        (r"^head\.attention\.out_proj\.", "attn_pool.proj."),
        (r"^head\.layernorm\.", "attn_pool.norm."),
        (r"^head\.mlp\.", "attn_pool.mlp."),
        *clip.LAYOUT.renames,
    ),
)


class _Encoder(hf.Encoder, kw_only=True):
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    vision_use_head: bool = True


def describe(config: Config) -> Description:
    encoder = hf.encoder(config, _Encoder)
    return Description(
        family="siglip",
        layout=_LAYOUT,
        architecture=encoder.architecture(
            prefix_tokens=0,
            class_token=False,
            pool="attention" if encoder.vision_use_head else "mean",
            head_pools=("mean",),
        ),
        prefix=(),
        prefix_positions=0,
        required=hf.required_head(config),
        labels=hf.labels(config),
    )


MODEL_TYPES = dict.fromkeys(("siglip", "siglip_vision_model"), describe)
