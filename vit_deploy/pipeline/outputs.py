"""Which tensors an export returns, and which of them the budget binds."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from vit_deploy import progress
from vit_deploy.artefact.metrics import FEW_CLASSES
from vit_deploy.artefact.spec import OUTPUT_NAMES, Architecture, Outputs, Pool
from vit_deploy.errors import BadInput
from vit_deploy.pipeline.options import Listed, check_choice, listed

if TYPE_CHECKING:
    from vit_deploy.reference.own_module import OwnModule


def choose_outputs(
    arch: Architecture, asked: Collection[str] = (), pool: str | None = None, token_block: Listed = None
) -> Outputs:
    for name in asked:
        check_choice("outputs", name, OUTPUT_NAMES)
    if "logits" in asked and not arch.classes:
        raise BadInput("This checkpoint has no classifier (one trained linear layer). Use `outputs='embedding'`.")
    blocks = _blocks(arch, token_block)
    asked = asked or (["tokens"] if len(blocks) > 1 else [])
    judged = set(asked) or {"logits" if arch.classes else "embedding"}
    # Cosine says little about a few logits, or about zero-shot ones, which are all nearly alike.
    if "logits" in judged and (arch.zero_shot or (arch.classes or 0) < FEW_CLASSES):
        judged.add("embedding")
    names = judged if asked else judged | {"embedding"}
    if blocks and "tokens" not in names:
        raise BadInput("`token_block` chooses where the tokens output comes from. Add tokens to `outputs`.")
    if pool is not None and "embedding" not in names:
        raise BadInput("`pool` chooses how the embedding is made. Add embedding to `outputs`.")

    def in_order(chosen: set[str]) -> tuple[str, ...]:
        spelt = {"tokens": [f"tokens_{block}" for block in blocks]} if len(blocks) > 1 else {}
        return tuple(each for name in OUTPUT_NAMES if name in chosen for each in spelt.get(name, [name]))

    return Outputs(
        names=in_order(names),
        judged=in_order(judged),
        pool=_pool(arch, pool),
        token_block=blocks[0] if len(blocks) == 1 else None,
        token_blocks=blocks if len(blocks) > 1 else (),
    )


def outputs_of_module(arch: Architecture, own: "OwnModule", asked: Collection[str]) -> Outputs:
    """`asked` chooses among the tensors that it returns, or names the only one."""
    reads = own.reads
    if own.unnamed and len(asked) == 1:
        reads = replace(reads, names=tuple(asked))
        if len(own.shapes[0]) > 1:
            check_choice("outputs", reads.names[0], ("output", "tokens"))
        else:
            check_choice("outputs", reads.names[0], ("logits", "embedding", "output"))
    elif own.unnamed and not asked:
        progress.note(f"The module returns one tensor, which is exported as {reads.names[0]}. `outputs` renames it.")
    for name in asked:
        check_choice("outputs", name, reads.names)
    shapes = {name: shape for name, shape in zip(reads.names, own.shapes, strict=True) if not asked or name in asked}
    if all(math.prod(shape) < FEW_CLASSES for shape in shapes.values()):  # as for a classifier with few classes
        shapes.setdefault("embedding", (arch.width,))
    return Outputs(names=tuple(shapes), judged=tuple(shapes), pool=arch.pool, module=reads)


def _blocks(arch: Architecture, token_block: Listed) -> tuple[int, ...]:
    parts = listed(token_block)
    if not all(re.fullmatch(r"-?[0-9]{1,9}", part) and -arch.depth <= int(part) < arch.depth for part in parts):
        raise BadInput(f"`token_block` must be from 0 to {arch.depth - 1}, or negative to count from the end.")
    blocks = tuple(int(part) % arch.depth for part in parts)
    if len(set(blocks)) < len(blocks):
        raise BadInput(f"`token_block` names a block twice: {', '.join(map(str, blocks))}.")
    return blocks


def _pool(arch: Architecture, pool: str | None) -> Pool:
    if pool == "cls" and not arch.class_token:
        raise BadInput("This model has no class token. Leave `pool` out, or use `pool='mean'`.")
    if pool is None or (pool == "mean" and arch.pool in ("mean_then_norm", "raw_mean")):
        return arch.pool
    return "cls" if pool == "cls" else "mean"
