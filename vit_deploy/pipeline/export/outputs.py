"""Which tensors an export returns. The budget binds them all."""

import re
from collections.abc import Collection
from dataclasses import replace

from vit_deploy.artefact.outputs import FEW_CLASSES
from vit_deploy.artefact.spec import OUTPUT_NAMES, Architecture, ModuleReads, Outputs, Pool
from vit_deploy.errors import BadInput
from vit_deploy.network.remainder import module_reads, traced_layers
from vit_deploy.pipeline.options import Listed, check_choice, listed
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.sources.outputs import default_outputs


def outputs_for(
    checkpoint: Checkpoint, asked: Collection[str] = (), pool: str | None = None, token_block: Listed = None
) -> Outputs:
    """Returns the outputs. The architecture then lists the traced layers that they need."""
    if not checkpoint.has_traced_outputs:
        outputs = choose_outputs(checkpoint.model.arch, asked, pool, token_block)
    elif pool is not None or token_block is not None:
        raise BadInput("`pool` and `token_block` are not for this model, whose own forward makes the outputs.")
    else:
        outputs = _traced_outputs(checkpoint, asked)
    if checkpoint.found:
        layers = traced_layers(checkpoint.found, outputs.module)
        checkpoint.model.arch = replace(checkpoint.model.arch, traced_layers=layers)
    specs = checkpoint.specs(outputs).values()
    return replace(
        outputs,
        kinds={spec.name: spec.kind for spec in specs},
        maps={spec.name: spec.covers for spec in specs if spec.covers},
        decodings={spec.name: spec.decoding for spec in specs if spec.decoding},
    )


def choose_outputs(
    arch: Architecture, asked: Collection[str] = (), pool: str | None = None, token_block: Listed = None
) -> Outputs:
    for name in asked:
        check_choice("outputs", name, OUTPUT_NAMES)
    if "logits" in asked and not arch.classes:
        raise BadInput("This checkpoint has no classifier (one trained linear layer). Use `outputs='embedding'`.")
    blocks = _blocks(arch, token_block)
    asked = asked or (["tokens"] if len(blocks) > 1 else [])
    names = set(asked) or ({"logits", "embedding"} if arch.classes else {"embedding"})
    # Cosine says little about a few logits, or about zero-shot ones, which are all nearly alike.
    if "logits" in names and (arch.zero_shot or (arch.classes or 0) < FEW_CLASSES):
        names.add("embedding")
    if blocks and "tokens" not in names:
        raise BadInput("`token_block` chooses where the tokens output comes from. Add tokens to `outputs`.")
    if pool is not None and "embedding" not in names:
        raise BadInput("`pool` chooses how the embedding is made. Add embedding to `outputs`.")

    def in_order(chosen: set[str]) -> tuple[str, ...]:
        spelt = {"tokens": [f"tokens_{block}" for block in blocks]} if len(blocks) > 1 else {}
        return tuple(each for name in OUTPUT_NAMES if name in chosen for each in spelt.get(name, [name]))

    return Outputs(
        names=in_order(names),
        judged=in_order(names),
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
    names = {*(asked or default_outputs(source.outputs, is_own=source.is_own))}
    if "embedding" in source.outputs and (
        source.origin.templates or all(source.outputs[name].is_few_values for name in names)
    ):
        names.add("embedding")
    decodings = [source.outputs[name].decoding for name in names]
    names |= {decoding.paired for decoding in decodings if decoding and decoding.paired}
    in_order = tuple(name for name in source.outputs if name in names)
    reads = ModuleReads(blocks=(), prefix=False, patches=False, names=in_order)
    if found:
        reads = module_reads(found, in_order)
    return Outputs(names=in_order, judged=in_order, pool=arch.pool, module=reads)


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
