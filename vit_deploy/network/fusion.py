"""In which blocks TensorRT can fuse 8-bit attention."""

import math
from collections.abc import Sequence

from vit_deploy.artefact.precisions import Precision
from vit_deploy.artefact.spec import Architecture, Outputs, SizeRange
from vit_deploy.artefact.targets import Target
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.engine.library import version_numbers
from vit_deploy.network.work import blocks_needed, rows_needed


def target_obstacle(target: Target, precision: Precision) -> str | None:
    limits = precision.attention
    if limits is None:
        return f"{precision} has no 8-bit attention"
    if not target.builder:
        return f"only TensorRT fuses 8-bit attention, and the target is {target.name}"
    newest = None if target.builds_anywhere else limits.newest_gpu
    if newest and (gpu := gpu_for(target)) and version_numbers(gpu.compute_capability) > version_numbers(newest):
        return f"{precision} attention is known to fuse up to compute capability {newest}, not on {gpu}"
    return None


def block_obstacles(
    arch: Architecture, outputs: Outputs, schedule: Sequence[int], precision: Precision, sizes: SizeRange | None = None
) -> dict[int, str | None]:
    """For each block in which every token asks, the limit that it breaks. A range must keep it at both of its ends."""
    if not arch.depth:
        return {-1: "the model is traced whole, so its attention stays in float"}
    limits, head = precision.attention, arch.head
    assert limits is not None

    def obstacle(tokens: int) -> str | None:
        if arch.attention_norm:
            return f"{precision} attention fuses only straight into a projection, and this model has a norm between"
        if head not in limits.head_sizes:
            return f"{precision} attention fuses at head sizes {', '.join(map(str, limits.head_sizes))}, not {head}"
        if limits.most_tokens and tokens > limits.most_tokens:
            return f"{precision} attention fuses up to {limits.most_tokens} tokens, not {tokens}"
        if tokens < limits.fewest_tokens:
            return f"{precision} attention fuses from {limits.fewest_tokens} tokens up, not {tokens}"
        return None

    full_blocks = blocks_needed(arch, outputs) - (rows_needed(arch, outputs) is not None)
    if sizes:
        others = arch.tokens - math.prod(arch.grid)
        ends = [others + math.prod(side // arch.patch_size for side in end) for end in (sizes.largest, sizes.smallest)]
        return dict.fromkeys(range(full_blocks), obstacle(ends[0]) or obstacle(ends[1]))
    return {block: obstacle(arch.tokens - sum(schedule[:block])) for block in range(full_blocks)}
