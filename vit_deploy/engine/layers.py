"""What a plan's kernels say of the model: the precision in which each linear layer runs, and if attention fused."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from vit_deploy.artefact.layer_names import (
    ATTENTION,
    LINEARS,
    OWN_ENDS,
    TRACED_STEM,
    WHOLE_MODEL,
    block_and_part,
    in_block,
)
from vit_deploy.artefact.manifest import Kernel
from vit_deploy.artefact.precisions import FLOAT32

_NODE = re.compile(rf"((?:blocks|{WHOLE_MODEL}|{OWN_ENDS}|{TRACED_STEM})\.[\w.]+)/([A-Za-z]*)")


@dataclass(frozen=True, kw_only=True)
class EngineLayers:
    count: int
    precisions: dict[str, int]  # kernels by precision; empty for a plan built without detailed profiling
    linear_precisions: dict[str, str]  # of the blocks' linear layers, and of traced ones and convolutions
    fused_attention: int  # kernels that run a whole attention
    fused_blocks: tuple[int, ...]  # the blocks which those name
    unfused_blocks: tuple[int, ...]
    attention_precisions: dict[str, str]  # of the fused ones, by layer


def summarize(kernels: Sequence[Kernel]) -> EngineLayers | None:
    if not kernels:
        return None
    fused = [kernel for kernel in kernels if kernel.kind == "attention"]
    return EngineLayers(
        count=len(kernels),
        precisions=dict(Counter(kernel.precision for kernel in kernels if kernel.precision).most_common()),
        linear_precisions={
            name: kernel.precision
            for kernel in kernels
            if kernel.kind == "product" and kernel.precision
            for name, operator in _nodes(kernel)
            if block_and_part(name)[1] in LINEARS or block_and_part(name)[0] < 0
            if operator in ("MatMul", "Gemm", "Conv")
        },
        fused_attention=len(fused),
        fused_blocks=tuple(sorted(_blocks(fused))),
        unfused_blocks=tuple(sorted(_blocks(kernels) - _blocks(fused))),
        attention_precisions={
            in_block(block, ATTENTION): kernel.precision
            for kernel in fused
            if kernel.precision
            for block in _blocks([kernel])
        },
    )


def slowdowns(layers: EngineLayers, asked: Mapping[str, str]) -> Iterator[str]:
    """Where the plan is slower than its graph, whose precisions are `asked`, was made to be."""
    narrow = {layer for layer, precision in asked.items() if precision != FLOAT32.precision}
    if unfused := [str(block) for block in layers.unfused_blocks if in_block(block, ATTENTION) in narrow]:
        yield f"Attention did not fuse in block {', '.join(unfused)}. It is right, but slower."
    real = layers.linear_precisions | layers.attention_precisions
    if others := [f"{name} in {real[name]}" for name in real if asked.get(name, real[name]) != real[name]]:
        yield f"TensorRT runs these in another precision than the graph asks for: {', '.join(others)}."


def _blocks(kernels: Sequence[Kernel]) -> set[int]:
    """Not by any other node: the bias of merged tokens is named after one block, and fused into the later ones too."""
    nodes = (node for kernel in kernels for node in _nodes(kernel))
    parts = (block_and_part(layer) for layer, operator in nodes if operator in ("MatMul", "Softmax"))
    return {block for block, part in parts if part == ATTENTION}


def _nodes(kernel: Kernel) -> list[tuple[str, str]]:
    """The layer and the operator of each."""
    return _NODE.findall(" ".join((kernel.name, *kernel.nodes)))
