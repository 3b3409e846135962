"""torchvision's vit_* state dicts. They come with no config, so the model's name stands for one."""

import msgspec

from vit_deploy.artefact.spec import Architecture
from vit_deploy.errors import BadInput
from vit_deploy.reference.description import Description, Layout, Positive, Resampling, pair, settings
from vit_deploy.reference.repository import Config

_LAYOUT = Layout(
    library="torchvision",
    anchor="conv_proj.weight",
    renames=(
        (r"^conv_proj\.", "patch_embed."),
        (r"^class_token$", "cls_token"),
        (r"^encoder\.pos_embedding$", "pos_embed"),
        (r"^encoder\.layers\.encoder_layer_", "blocks."),
        (r"\.ln_([12])\.", r".norm\1."),
        (r"\.self_attention\.in_proj_", ".attn.qkv."),
        (r"\.self_attention\.out_proj\.", ".attn.proj."),
        (r"\.mlp\.(0|linear_1)\.", ".mlp.fc1."),
        (r"\.mlp\.(3|linear_2)\.", ".mlp.fc2."),
        (r"^encoder\.ln\.", "norm."),
        (r"^heads\.(?:head\.)?(?:\d+\.)?(weight|bias)$", r"head.\1"),  # fine-tuners replace `heads` or `heads.head`
    ),
)


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    patch_size: Positive
    num_layers: Positive
    num_heads: Positive
    hidden_dim: Positive
    mlp_dim: Positive
    image_size: Positive


MODELS = {
    "vit_b_16": (16, 12, 12, 768, 3072),
    "vit_b_32": (32, 12, 12, 768, 3072),
    "vit_l_16": (16, 24, 16, 1024, 4096),
    "vit_l_32": (32, 24, 16, 1024, 4096),
    "vit_h_14": (14, 32, 16, 1280, 5120),
}

# The transform of each set of published weights: resize, crop, filter. A model's first is torchvision's default.
_TRANSFORMS = {
    "vit_b_16.IMAGENET1K_V1": (256, 224, "bilinear"),
    "vit_b_16.IMAGENET1K_SWAG_E2E_V1": (384, 384, "bicubic"),
    "vit_b_16.IMAGENET1K_SWAG_LINEAR_V1": (224, 224, "bicubic"),
    "vit_b_32.IMAGENET1K_V1": (256, 224, "bilinear"),
    "vit_l_16.IMAGENET1K_V1": (242, 224, "bilinear"),
    "vit_l_16.IMAGENET1K_SWAG_E2E_V1": (512, 512, "bicubic"),
    "vit_l_16.IMAGENET1K_SWAG_LINEAR_V1": (224, 224, "bicubic"),
    "vit_l_32.IMAGENET1K_V1": (256, 224, "bilinear"),
    "vit_h_14.IMAGENET1K_SWAG_E2E_V1": (518, 518, "bicubic"),
    "vit_h_14.IMAGENET1K_SWAG_LINEAR_V1": (224, 224, "bicubic"),
}


def is_model(name: str) -> bool:
    return name.partition(".")[0] in MODELS


def full_name(name: str) -> str:
    """The model and its set of weights, as in vit_b_16.IMAGENET1K_V1."""
    model = name.partition(".")[0]
    choices = [choice for choice in _TRANSFORMS if choice.startswith(f"{model}.")]
    if name != model and name not in choices:
        raise BadInput(f"torchvision has no weights called {name}.\nChoose from: {', '.join(choices)}.")
    return choices[0] if name == model else name


def transform(name: str) -> Config:
    return dict(zip(("resize_size", "crop_size", "interpolation"), _TRANSFORMS[name], strict=True))


def describe(name: str, changes: Config) -> Description:
    values = (*MODELS[name.partition(".")[0]], transform(name)["crop_size"])
    args = settings(dict(zip(_Arguments.__struct_fields__, values, strict=True)) | changes, _Arguments)
    return Description(
        family="torchvision",
        layout=_LAYOUT,
        architecture=Architecture(
            image_size=pair(args.image_size),
            patch_size=args.patch_size,
            width=args.hidden_dim,
            depth=args.num_layers,
            heads=args.num_heads,
            mlp_width=args.mlp_dim,
        ),
        resampling=Resampling(align_corners=True),
    )
