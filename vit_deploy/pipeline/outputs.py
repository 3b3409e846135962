"""Which tensors an export returns, and which of them the budget binds."""

import math
import re
from collections.abc import Collection
from dataclasses import replace

from vit_deploy.artefact.layer_names import WHOLE_MODEL
from vit_deploy.artefact.metrics import FEW_CLASSES
from vit_deploy.artefact.spec import OUTPUT_NAMES, Architecture, Covers, ModuleReads, Outputs, Pool, is_map
from vit_deploy.errors import BadInput
from vit_deploy.network.remainder import module_reads, remainder
from vit_deploy.pipeline.options import Listed, check_choice, listed
from vit_deploy.reference.checkpoint import Checkpoint


def outputs_for(
    checkpoint: Checkpoint, asked: Collection[str] = (), pool: str | None = None, token_block: Listed = None
) -> Outputs:
    """Returns the outputs. For a model that is traced whole, its architecture then lists the layers that they need."""
    if not checkpoint.has_traced_outputs:
        return choose_outputs(checkpoint.model.arch, asked, pool, token_block)
    if pool is not None or token_block is not None:
        raise BadInput("`pool` and `token_block` are not for this model, whose own forward makes the outputs.")
    return _traced_outputs(checkpoint, asked)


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


def _traced_outputs(checkpoint: Checkpoint, asked: Collection[str]) -> Outputs:
    """`asked` chooses among the tensors that the source returns. A library's `tokens` come only when asked for."""
    source, found, arch = checkpoint.source, checkpoint.found, checkpoint.model.arch
    assert source is not None
    for name in asked:
        check_choice("outputs", name, tuple(source.shapes))
    is_encoder = not source.is_own and "embedding" in source.shapes
    usual = {"logits", "embedding"} & source.shapes.keys() if is_encoder else source.shapes.keys()
    names = {*(asked or usual)}
    judged = {"logits"} if is_encoder and not asked and "logits" in names else set(names)
    if "embedding" in source.shapes and (
        source.origin.templates or all(math.prod(source.shapes[name]) < FEW_CLASSES for name in judged)
    ):
        judged.add("embedding")
    in_order = tuple(name for name in source.shapes if name in names | judged)
    reads = ModuleReads(blocks=(), prefix=False, patches=False, names=in_order)
    if found:
        reads = module_reads(found, in_order)
    if found and not arch.depth:
        checkpoint.model.arch = replace(arch, traced_layers=remainder(found, reads).products(WHOLE_MODEL))
    covers: Covers = "crop" if source.preprocessing.crops else "image"
    return Outputs(
        names=in_order,
        judged=tuple(name for name in in_order if name in judged),
        pool=arch.pool,
        module=reads,
        maps={name: covers for name in in_order if is_map(name, source.shapes[name], source.preprocessing.size)},
    )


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
