"""Two exact changes that are there for TensorRT's compiler. Together they leave no copy kernel around attention.

1. Tensors between the blocks are [tokens, batch, width], the order in which the fused attention reads and writes.
2. Q, K and V come from three products with no bias. It runs those as one kernel, whose result attention reads in place.
"""

import torch
from torch import Tensor, nn

from vit_deploy.network.block import Block
from vit_deploy.network.layers import Linear
from vit_deploy.network.vit import Network


class SeparateProducts(nn.Module):
    def __init__(self, weight: Tensor, width: int) -> None:
        super().__init__()
        for index, part in enumerate(weight.split(width, dim=1)):
            self.register_buffer(f"weight{index}", part.contiguous())

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x @ weight for weight in self.buffers())


def arrange_for_tensorrt(network: Network) -> Network:
    network = network.with_layers({})
    for layer in network.modules():
        if hasattr(layer, "token_axis"):
            layer.token_axis = 0  # type: ignore[assignment]
    for block in network.blocks:
        assert isinstance(block, Block)
        qkv = block.attn.qkv
        if not isinstance(qkv, Linear) or qkv.bias is None:  # an 8-bit product needs a kernel after it anyway
            continue
        if not qkv.bias.any():
            block.attn.qkv = SeparateProducts(qkv.weight, network.arch.attention_width)
        elif block.norm1.bias is not None:
            _fold_biases_into_weights(block, qkv, network.arch.attention_width)
    return network


def _fold_biases_into_weights(block: Block, qkv: Linear, width: int) -> None:
    """A normalised token sums to zero, so one channel follows from the others. It is freed to hold a constant 1."""
    norm = block.norm1
    assert norm.bias is not None
    gain, offset = norm.weight.double(), norm.bias.double()
    # With the channel that contributes least, no row of the weights grows to more than twice its length.
    spare = int((gain.abs() * qkv.weight.norm(dim=1)).argmin())
    ratios = (gain[spare] / gain).nan_to_num(0, 0, 0)
    ratios[spare] = 1

    def folded(linear: Linear) -> Tensor:
        assert linear.bias is not None
        row = linear.weight[spare].double()
        weight = linear.weight - torch.outer(ratios, row)
        weight[spare] = linear.bias + (ratios @ offset) * row
        return weight.float()

    block.attn.qkv = SeparateProducts(folded(qkv), width)
    if block.attn.query is not None:
        block.attn.query = Linear(folded(block.attn.query), None)
    norm.weight, norm.bias = norm.weight.clone(), norm.bias.clone()
    norm.weight[spare], norm.bias[spare] = 0, 1
