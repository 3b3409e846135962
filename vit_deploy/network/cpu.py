"""ONNX Runtime's own attention kernel, for graphs that are bound to its CPU provider anyway."""

import torch
from torch import Tensor

from vit_deploy.artefact.layer_names import ATTENTION, in_block
from vit_deploy.network.layers import Packed, Scores, onnx_op
from vit_deploy.network.vit import Network


class FusedScores(Scores):
    """Traces to one node, which saves four transposes and keeps each head's scores in the cache."""

    def forward(self, packed: Packed, query: Tensor | None, sizes: Tensor | None) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return super().forward(packed, query, sizes)
        parts = 3 if query is None else 2
        *rest, k, v = packed.split(packed.shape[2] // parts, dim=-1) if isinstance(packed, Tensor) else packed
        q = rest[0] if query is None else query
        inputs: list[Tensor | None] = [q, k, v]
        if sizes is not None:  # the kernel wants the bias once for each query
            inputs += [None, None, sizes.log().reshape(-1, 1, 1, k.shape[1]) + torch.zeros(q.shape[1], 1)]
        return onnx_op("com.microsoft::MultiHeadAttention", inputs, q.shape, q.dtype, num_heads=self.heads, scale=1.0)


def fuse_for_cpu(network: Network) -> Network:
    blocks = range(len(network.blocks))
    return network.with_layers({in_block(index, ATTENTION): FusedScores(network.arch.heads) for index in blocks})
