"""State dicts as the makers of DINOv2, DINOv3, MAE and DeiT III release them. Their names are nearly timm's."""

from dataclasses import replace

import torch

from vit_deploy.reference.description import Description, Layout, unsupported
from vit_deploy.reference.unwrap import Tensors

LAYOUT = Layout(
    library="timm",
    anchor="patch_embed.proj.weight",
    renames=(
        (r"^patch_embed\.proj\.", "patch_embed."),
        (r"^(register|storage)_tokens$", "reg_token"),
        (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),
        (r"\.gamma_([12])$", r".ls\1.gamma"),
        (r"\.mlp\.w12\.", ".mlp.fc1."),
        (r"\.mlp\.w1\.", ".mlp.gate."),
        (r"\.mlp\.w2\.", ".mlp.up."),
        (r"\.mlp\.w3\.", ".mlp.fc2."),
    ),
    unused=r"^(mask_token$|decoder_|local_cls_norm\.)",  # they serve training only
)
_BF16_STEP = 2**-7


def settle(description: Description, tensors: Tensors) -> Description:
    """Takes in the tensors that only the originals have."""
    state, arch = tensors.values, description.architecture
    for name in [name for name in state if name.endswith(".qkv.bias_mask")]:
        if (bias := state.get(name.removesuffix("_mask"))) is not None and bias.shape == state[name].shape:
            bias *= state.pop(name)
    if arch.rotary and (periods := state.pop("rope_embed.periods", None)) is not None:
        bands = arch.width // arch.heads // 4
        expected = arch.rotary.base ** (torch.arange(bands) / bands)
        # They were stored in BF16. Both libraries compute them afresh, as we do.
        if periods.shape != expected.shape or not torch.allclose(periods, expected, rtol=_BF16_STEP):
            raise unsupported(f"rope_embed.periods other than those of base {arch.rotary.base:g}")
    if tensors.keys.get("reg_token") == "register_tokens":  # timm has moved the class token's position into it
        return replace(description, prefix_positions=1)
    return description
