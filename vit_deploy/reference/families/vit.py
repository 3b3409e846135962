"""transformers' ViT and DeiT."""

from vit_deploy.reference.description import Description, Layout
from vit_deploy.reference.families import hf
from vit_deploy.reference.repository import Config

ANCHOR = "embeddings.patch_embeddings.projection.weight"

# The key names of both transformers 4 and 5. DINOv2 shares them.
RENAMES = (
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed."),
    (r"^embeddings\.position_embeddings$", "pos_embed"),
    (r"^embeddings\.distillation_token$", "dist_token"),
    (r"^embeddings\.cls_token$", "cls_token"),
    (r"^(encoder\.)?layers?\.", "blocks."),
    (r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"^layernorm\.", "norm."),
    (r"^(cls_)?classifier\.", "head."),
    (r"^distillation_classifier\.", "head_dist."),
)

# Published checkpoints often hold an untrained pooler; the decoder serves masked pre-training only.
_UNUSED = r"^(pooler|decoder)\.|mask_token$"


def describe(config: Config) -> Description:
    family = config["model_type"]
    encoder = hf.encoder(config, hf.Encoder)
    prefix = (("cls_token", 1), ("dist_token", 1)) if family == "deit" else (("cls_token", 1),)
    teacher = hf.is_class(config, "WithTeacher")
    return Description(
        family=family,
        layout=Layout(library="transformers", anchor=ANCHOR, trunk=f"{family}.", renames=RENAMES, unused=_UNUSED),
        architecture=encoder.architecture(
            prefix_tokens=len(prefix), head_pools=("cls", "dist") if teacher else ("cls",)
        ),
        prefix=prefix,
        prefix_positions=len(prefix),
        required=hf.required_head(config),
        no_bias=encoder.no_bias,
        labels=hf.labels(config),
        pooler=str(config.get("pooler_act", "tanh")),
    )


MODEL_TYPES = dict.fromkeys(("vit", "deit"), describe)
