"""Merge schedules: how many tokens each block removes."""

from collections.abc import Callable, Sequence

from vit_deploy.artefact.spec import Architecture, Outputs, SizeRange
from vit_deploy.artefact.targets import Target
from vit_deploy.errors import BadInput
from vit_deploy.network.work import blocks_needed, rows_needed


def merging_obstacle(arch: Architecture, target: Target, sizes: SizeRange | None = None) -> str | None:
    if not arch.depth:
        return "The model is traced whole, so it has no blocks of ours in which to merge tokens."
    if sizes:
        return "Merging removes a fixed number of tokens, so it needs one size, and this export has a range."
    if target.most_ranked and arch.tokens > target.most_ranked:
        return f"Merging ranks all {arch.tokens:,} tokens, and {target.title} can rank {target.most_ranked:,} at most."
    return None


def blocks_that_can_merge(arch: Architecture, outputs: Outputs) -> int:
    return blocks_needed(arch, outputs) - (rows_needed(arch, outputs) is not None)


def _granted(arch: Architecture, outputs: Outputs, wanted: Callable[[int, int], int]) -> tuple[int, ...]:
    """Ask `wanted(block, patches left)` for each block that can merge, and grant at most half of those patches."""
    schedule, left = [], arch.patches
    for block in range(blocks_that_can_merge(arch, outputs)):
        schedule.append(min(wanted(block, left), left // 2))
        left -= schedule[-1]
    return tuple(schedule) if any(schedule) else ()


def resolve_schedule(arch: Architecture, outputs: Outputs, counts: Sequence[int]) -> tuple[int, ...]:
    """One number holds for every block, as far as the tokens last. A list is taken literally."""
    if not any(counts):
        return ()
    if outputs.tapped or ("tokens" in outputs.names and not outputs.module):
        raise BadInput("`merge_tokens` removes patch tokens, so it cannot go with the tokens output. Drop one of them.")
    if len(counts) > arch.depth:
        raise BadInput(f"`merge_tokens` lists {len(counts)} blocks, and this model has {arch.depth}.")

    def literally(block: int, left: int) -> int:
        count = counts[block] if block < len(counts) else 0
        if count > left // 2:
            raise BadInput(
                f"`merge_tokens` asks block {block} to remove {count} of the {left} patch tokens that are left; "
                f"a block can remove at most half, {left // 2}."
            )
        return count

    schedule = _granted(arch, outputs, literally if len(counts) > 1 else lambda block, left: counts[0])
    if not schedule:
        raise BadInput(
            "`merge_tokens` would merge nothing: the last block computes only the class token, and a block needs two "
            "patch tokens to merge one. Name an earlier block, or leave the option out."
        )
    return schedule
