"""Meta's own state dicts of DINOv2 and DINOv3, under the names that transformers gave them. It has no converter."""

import re

import torch

from vit_deploy.errors import BadInput
from vit_deploy.sources.weights.state_dicts import Tensors

FIRST_LAYER = "patch_embed.proj.weight"
FOR_PRETRAINING = r"^(mask_token$|local_cls_norm\.)"

_SHARED = {
    r"^blocks\.\d+\.(\d+\.)": r"blocks.\1",
    r"^(register|storage)_tokens$": "embeddings.register_tokens",
    r"^cls_token$": "embeddings.cls_token",
    r"\.ls([12])\.gamma$": r".layer_scale\1.lambda1",
    r"^head\.": "classifier.",
}
_DINOV2 = {
    r"^patch_embed\.proj\.": "embeddings.patch_embeddings.projection.",
    r"^pos_embed$": "embeddings.position_embeddings",
    r"^blocks\.": "encoder.layer.",
    r"\.attn\.(query|key|value)\.": r".attention.attention.\1.",
    r"\.attn\.proj\.": ".attention.output.dense.",
    r"\.mlp\.w12\.": ".mlp.weights_in.",
    r"\.mlp\.w3\.": ".mlp.weights_out.",
    r"^norm\.": "layernorm.",
}
_DINOV3 = {
    r"^patch_embed\.proj\.": "embeddings.patch_embeddings.",
    r"^blocks\.": "layer.",
    r"\.attn\.([qkv])(uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attn\.proj\.": ".attention.o_proj.",
    r"\.mlp\.w1\.": ".mlp.gate_proj.",
    r"\.mlp\.(w2|fc1)\.": ".mlp.up_proj.",
    r"\.mlp\.(w3|fc2)\.": ".mlp.down_proj.",
}


def drop_periods(tensors: Tensors) -> None:
    """DINOv3 stores its rotary periods. Both libraries make their own, and would pass over any others."""
    if (periods := tensors.pop("rope_embed.periods", None)) is not None:
        usual = 100 ** (torch.arange(len(periods)) / len(periods))
        if not periods.allclose(usual, rtol=0.01):
            raise BadInput("The weights have rotary periods other than those of base 100.\nPass the loaded model.")


def for_transformers(tensors: Tensors, model_type: str) -> Tensors:
    drop_periods(tensors)
    renames, result = _SHARED | (_DINOV3 if model_type.startswith("dinov3") else _DINOV2), {}
    for key, tensor in tensors.items():
        if key.endswith("bias_mask"):
            continue
        tensor = tensor * tensors[f"{key}_mask"] if f"{key}_mask" in tensors else tensor
        parts = zip(("query", "key", "value"), tensor.chunk(3), strict=True) if ".qkv." in key else [("qkv", tensor)]
        for role, part in parts:
            name = key.replace("qkv", role)
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            if part.any() or not name.endswith("k_proj.bias"):  # DINOv3's K has none, and its mask says so
                result[name] = part
    return result
