"""The names that graphs, kernels and options share: `blocks.3.mlp.fc1` is the part `mlp.fc1` of block 3."""

from collections.abc import Sequence

LINEARS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
ATTENTION = "attn.scores"
RESIDUAL = "residual"
WHOLE_MODEL = "model"  # starts the name of each layer of a model that is traced whole
TRACED_STEM, OWN_ENDS = "patch_embed.stem", "own"  # likewise, before and after recognised blocks
_MOST_NAMES = 6  # that are shown of layers outside our blocks; the manifest lists them all


def in_block(index: int, part: str) -> str:
    return f"blocks.{index}.{part}"


def block_and_part(layer: str) -> tuple[int, str]:
    """A layer outside the blocks gives -1 and its whole name."""
    if not layer.startswith("blocks."):
        return -1, layer
    index, _, part = layer.removeprefix("blocks.").partition(".")
    return (int(index), part) if index.isdecimal() else (-1, layer)


def by_block(layers: Sequence[str]) -> str:
    """blocks.0.norm1, blocks.1.norm1, blocks.2.norm1 becomes blocks.[0-2].norm1."""
    blocks: dict[str, list[int]] = {}
    for layer in layers:
        index, kind = block_and_part(layer)
        if index >= 0:
            blocks.setdefault(kind, []).append(index)
    names = []
    for kind, found in blocks.items():
        found.sort()
        consecutive = len(found) > 1 and found == list(range(found[0], found[-1] + 1))
        names += [f"blocks.[{found[0]}-{found[-1]}].{kind}"] if consecutive else [f"blocks.{i}.{kind}" for i in found]
    others = [layer for layer in layers if block_and_part(layer)[0] < 0]
    more = f" and {len(others) - _MOST_NAMES} more" if len(others) > _MOST_NAMES else ""
    return ", ".join([*names, *others[:_MOST_NAMES]]) + more
