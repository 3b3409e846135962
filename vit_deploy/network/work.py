"""Which work the outputs need, and how many multiply-adds it takes per image."""

from collections.abc import Collection, Mapping, Sequence

from vit_deploy.artefact.layer_names import ATTENTION, LINEARS, in_block
from vit_deploy.artefact.spec import GATED, Architecture, Outputs

_ROWS_READ = {"cls": 1, "raw_cls": 1, "pooler": 1, "dist": 2, "cls_dist_mean": 2}
_COMPARED_CHANNELS = 256  # more find hardly better matches


def _pools(arch: Architecture, outputs: Outputs) -> list[str]:
    names = set(outputs.names) - set(outputs.module.names if outputs.module else ())
    return [*(arch.head_pools if "logits" in names else ()), *([outputs.pool] if "embedding" in names else ())]


def blocks_needed(arch: Architecture, outputs: Outputs) -> int:
    made = (*outputs.tapped.values(), *(outputs.module.names if outputs.module else ()))
    if set(outputs.names) <= set(made):
        return max([*outputs.tapped, *(outputs.module.blocks if outputs.module else ())], default=-1) + 1
    return arch.depth


def rows_needed(arch: Architecture, outputs: Outputs) -> int | None:
    """How many leading tokens of the last block are read; None if all are."""
    rows, last = [_ROWS_READ.get(kind) for kind in _pools(arch, outputs)], blocks_needed(arch, outputs) - 1
    if outputs.module:
        if last in outputs.module.blocks:
            rows.append(None if outputs.module.patches else arch.prefix_tokens)
    elif last in outputs.tapped or ("tokens" in outputs.names and outputs.token_block is None):
        return None
    return None if None in rows else max(filter(None, rows), default=None)


def reads_class_token(arch: Architecture, outputs: Outputs) -> bool:
    if outputs.module:
        return arch.class_token and outputs.module.prefix
    return any(kind in _ROWS_READ for kind in _pools(arch, outputs))


def compared_channels(arch: Architecture) -> int:
    """How many of a token's channels merging compares."""
    return min(arch.width, _COMPARED_CHANNELS)


def layer_work(
    arch: Architecture, outputs: Outputs, schedule: Sequence[int] = (), neuron_copies: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Multiply-adds of each matrix product in the rewritten network, merging's included."""
    width, depth = arch.width, blocks_needed(arch, outputs)
    traced = {layer.name: layer.multiply_adds for layer in arch.traced_layers}
    if not arch.depth:
        return traced
    work = {"patch_embed": _patch_work(arch)}
    tokens = arch.tokens
    for index in range(depth):
        merged = schedule[index] if index < len(schedule) else 0
        block = block_work(arch, outputs, index, tokens, merged)
        if copies := sum((neuron_copies or {}).get(in_block(index, part), 0) for part in LINEARS):
            block["mlp.copies"] = 2 * block[LINEARS[-1]] // arch.mlp_width * copies
        work |= {in_block(index, name): count for name, count in block.items()}
        tokens -= merged
    if "attention" in (pools := _pools(arch, outputs)):
        work["attn_pool"] = 2 * tokens * (arch.pool_heads or arch.heads) * width + _pool_work(arch)
    if pools and arch.projection and ("embedding" in outputs.names or arch.zero_shot or arch.head_reads_projection):
        work["projection"] = width * arch.projection
    if "logits" in outputs.names and not outputs.module:
        work["head"] = _head_work(arch)
    return work | traced


def block_work(arch: Architecture, outputs: Outputs, index: int, tokens: int, merged: int = 0) -> dict[str, int]:
    rows = (rows_needed(arch, outputs) if index == blocks_needed(arch, outputs) - 1 else None) or tokens
    work = _block_work(arch, tokens, rows, rows - merged)
    return work | {"merge": _merge_work(arch, tokens, merged)} if merged else work


def quantizable_work(arch: Architecture, outputs: Outputs, schedule: Sequence[int] = ()) -> dict[str, int]:
    """The linear layers and convolutions of `layer_work` that can be quantized."""
    traced = {layer.name: layer.quantizable for layer in arch.traced_layers}
    work = layer_work(arch, outputs, schedule)
    return {name: count for name, count in work.items() if traced.get(name, name.endswith(LINEARS))}


def share_of_work(layers: Collection[str], arch: Architecture, outputs: Outputs, schedule: Sequence[int]) -> float:
    work = layer_work(arch, outputs, schedule)
    return sum(work[name] for name in layers) / sum(work.values())


def stock_work(arch: Architecture) -> int:
    """Multiply-adds of the unmodified model."""
    total, width = sum(layer.multiply_adds for layer in arch.traced_layers), arch.width
    if not arch.depth:
        return total
    total += _patch_work(arch) + _head_work(arch) + width * (arch.projection or 0)
    if "attention" in (arch.pool, *arch.head_pools):
        total += 2 * arch.tokens * width * (width + 1) + _pool_work(arch)
    return total + arch.depth * sum(_block_work(arch, arch.tokens, arch.tokens, arch.tokens).values())


def _patch_work(arch: Architecture) -> int:
    return 0 if arch.traced_patches else arch.patches * arch.channels * arch.patch_size**2 * arch.width


def _block_work(arch: Architecture, keys: int, queries: int, mlp_rows: int) -> dict[str, int]:
    width, inner = arch.width, arch.attention_width
    qkv, proj, fc1, fc2 = LINEARS
    return {
        qkv: (2 * keys + queries) * width * inner,
        ATTENTION: 2 * keys * queries * inner,
        proj: queries * inner * width,
        fc1: mlp_rows * width * arch.mlp_width * (2 if arch.activation in GATED else 1),
        fc2: mlp_rows * width * arch.mlp_width,
    }


def _merge_work(arch: Architecture, tokens: int, merged: int) -> int:
    return tokens**2 * compared_channels(arch) + ((tokens - merged) * tokens + arch.width) * arch.width


def _pool_work(arch: Architecture) -> int:
    return 2 * arch.width * (arch.width + (arch.mlp_width if arch.pool_mlp_width is None else arch.pool_mlp_width))


def _head_work(arch: Architecture) -> int:
    return arch.head_width * (arch.classes or 0) + arch.width**2 * ("pooler" in arch.head_pools)
