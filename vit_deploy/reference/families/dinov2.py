"""transformers' DINOv2, with and without registers."""

from typing import Annotated

import msgspec

from vit_deploy.reference.description import Description, Layout, Resampling
from vit_deploy.reference.families import hf, makers, vit
from vit_deploy.reference.repository import Config

_RENAMES = (
    *vit.RENAMES,
    (r"^embeddings\.register_tokens$", "reg_token"),
    (r"\.layer_scale([12])\.lambda1$", r".ls\1.gamma"),
    (r"\.mlp\.weights_in\.", ".mlp.fc1."),
    (r"\.mlp\.(gate|up)_proj\.", r".mlp.\1."),
    (r"\.mlp\.(weights_out|down_proj)\.", ".mlp.fc2."),
)


class _Encoder(hf.Encoder, kw_only=True):
    layer_norm_eps: float = 1e-6
    mlp_ratio: Annotated[float, msgspec.Meta(gt=0)] = 4
    use_swiglu_ffn: bool = False
    num_register_tokens: Annotated[int, msgspec.Meta(ge=0)] = 4


def describe(config: Config) -> Description:
    family = config["model_type"]
    with_registers = family == "dinov2_with_registers"
    encoder = hf.encoder(config, _Encoder, patch_size=16 if with_registers else 14)
    registers = encoder.num_register_tokens if with_registers else 0
    hidden = int(encoder.hidden_size * encoder.mlp_ratio)
    swiglu = {"activation": "swiglu", "mlp_width": (int(hidden * 2 / 3) + 7) // 8 * 8}
    return Description(
        family=family,
        layout=Layout(
            library="transformers", anchor=vit.ANCHOR, trunk=f"{family}.", renames=_RENAMES, unused="mask_token$"
        ),
        makers_layout=makers.LAYOUT,
        architecture=encoder.architecture(
            prefix_tokens=1 + registers,
            layer_scale=True,
            head_pools=("cls", "mean"),
            **(swiglu if encoder.use_swiglu_ffn else {"mlp_width": hidden}),
        ),
        prefix=(("cls_token", 1), ("reg_token", registers)) if with_registers else (("cls_token", 1),),
        resampling=Resampling(antialias=with_registers),
        required=hf.required_head(config),
        no_bias=encoder.no_bias,
        labels=hf.labels(config),
    )


MODEL_TYPES = dict.fromkeys(("dinov2", "dinov2_with_registers"), describe)
