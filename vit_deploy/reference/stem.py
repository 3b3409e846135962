"""Reads what comes before the blocks, if it is a patch convolution with positions and prefix tokens."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.fx import Node

from vit_deploy.artefact.spec import LUMA, Architecture
from vit_deploy.reference import vit
from vit_deploy.reference.accounted import require_accounted
from vit_deploy.reference.blocks import batch_first
from vit_deploy.reference.calls import Unrecognised, find_norms, holding, is_close, with_parts
from vit_deploy.reference.capture import Values, argument, between, constant, op_of, shape_of


def read_stem(pixels: Node, stream: Node, values: Values, *, traced: bool = False) -> vit.ViT:
    """Returns a ViT with no blocks yet. Where the stem is of another kind, it has none, and that is traced."""
    tokens = batch_first(values[stream], stream)
    (height, width), count = shape_of(pixels)[2:], tokens.shape[1]
    arch = Architecture(image_size=(height, width), patch_size=0, width=tokens.shape[2], depth=0, heads=0, mlp_width=0)
    arch = replace(arch, final_norm=False, channels=shape_of(pixels)[1])
    model = None if traced else _patch_embedding(pixels, stream, values, arch)
    if model is not None and is_close(model.embed(values[pixels]), tokens):
        return model
    moved = (tokens != tokens[:1]).any(0).any(1)  # no pixel moves a class token or a register
    prefix = int(moved.int().argmax())
    patch = round(math.sqrt(height * width / (count - prefix)))
    return vit.ViT(replace(arch, patch_size=max(patch, 1), prefix_tokens=prefix, traced_patches=count - prefix))


def _patch_embedding(pixels: Node, stream: Node, values: Values, arch: Architecture) -> vit.ViT | None:
    nodes = between({pixels}, stream)
    convolutions, norms = [node for node in nodes if op_of(node) == "conv2d"], find_norms(nodes)
    if len(convolutions) != 1 or (weight := constant(convolutions[0].args[1])) is None:
        return None
    try:
        require_accounted(nodes, "stem")
    except Unrecognised:
        return None
    pre_norm = norms.pop() if norms and norms[-1].output is stream else None
    patch_norm, bias = norms[0] if norms else None, constant(argument(convolutions[0], 2, "bias"))
    weight = weight * torch.tensor(LUMA)[:, None, None] if (weight.shape[1], arch.channels) == (1, 3) else weight
    arch = replace(arch, patch_size=weight.shape[3], pre_norm=bool(pre_norm), patch_norm=bool(patch_norm))

    # With no patches, what is left is the table. Adding -0.0 changes no bit of it, which the weights' hash needs.
    patches = patch_norm.output if patch_norm else convolutions[0]
    blank = Values({pixels: values[pixels], patches: torch.full(shape_of(patches), -0.0)})
    table: Tensor = blank[pre_norm.input if pre_norm else stream]
    if table.shape != shape_of(stream) or weight.shape != (arch.width, arch.channels, arch.patch_size, arch.patch_size):
        return None
    table = batch_first(table, stream)[:1]
    if (prefix := table.shape[1] - arch.patches) < 0 or any(len(n.layer.weight) != arch.width for n in norms):
        return None
    with torch.device("meta"):
        model = vit.ViT(replace(arch, prefix_tokens=prefix))
    positions = table[:, prefix:].clone() if table[:, prefix:].any() else torch.zeros(1, arch.patches, arch.width)
    holding(model, prefix=table[:, :prefix].clone(), pos_embed=positions)
    holding(model.patch_embed, weight=weight, bias=torch.zeros(arch.width) if bias is None else bias)
    parts: dict[str, nn.Module | None] = {"patch_norm": patch_norm and patch_norm.layer}
    return with_parts(model, parts | {"norm_pre": pre_norm and pre_norm.layer})
