"""What a plan's kernels say of the model: the precision in which each linear layer runs, and if attention fused."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from vit_deploy.manifest import Kernel

_LINEAR = re.compile(r"(blocks\.\d+\.(?:attn\.(?:qkv|proj)|mlp\.fc[12]))/(?:MatMul|Gemm)")
_ATTENTION = re.compile(r"blocks\.(\d+)\.attn\.scores/")


@dataclass(frozen=True, kw_only=True)
class EngineLayers:
    count: int
    precisions: dict[str, int]  # kernels by precision; empty for a plan built without detailed profiling
    linear_precisions: dict[str, str]  # the blocks' linear layers, by the reference's names
    fused_attention: int  # kernels that run a whole attention
    fused_blocks: tuple[int, ...]  # the blocks which those name
    unfused_blocks: tuple[int, ...]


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
            for name in _named(_LINEAR, kernel)
        },
        fused_attention=len(fused),
        fused_blocks=tuple(sorted(_blocks(fused))),
        unfused_blocks=tuple(sorted(_blocks(kernels) - _blocks(fused))),
    )


def surprises(layers: EngineLayers, asked: Mapping[str, str]) -> Iterator[str]:
    """Where the plan is slower than its graph, whose precisions are `asked`, was made to be."""
    if unfused := [str(block) for block in layers.unfused_blocks if asked.get(f"blocks.{block}.attn.scores") == "fp16"]:
        yield f"Attention did not fuse in block {', '.join(unfused)}. It is right, but slower."
    real = layers.linear_precisions
    if others := [f"{name} in {real[name]}" for name in real if asked.get(name, real[name]) != real[name]]:
        yield f"TensorRT runs these in another precision than the graph asks for: {', '.join(others)}."


def _blocks(kernels: Sequence[Kernel]) -> set[int]:
    return {int(block) for kernel in kernels for block in _named(_ATTENTION, kernel)}


def _named(pattern: re.Pattern[str], kernel: Kernel) -> list[str]:
    return pattern.findall(" ".join((kernel.name, *kernel.nodes)))
