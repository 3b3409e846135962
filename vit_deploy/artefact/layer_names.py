"""The names that graphs, kernels and options share: `blocks.3.mlp.fc1` is the part `mlp.fc1` of block 3."""

LINEARS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
ATTENTION = "attn.scores"
RESIDUAL = "residual"
WHOLE_MODEL = "model"  # starts the name of each layer of a model that is traced whole


def in_block(index: int, part: str) -> str:
    return f"blocks.{index}.{part}"


def block_and_part(layer: str) -> tuple[int, str]:
    """A layer outside the blocks gives -1 and its whole name."""
    if not layer.startswith("blocks."):
        return -1, layer
    index, _, part = layer.removeprefix("blocks.").partition(".")
    return (int(index), part) if index.isdecimal() else (-1, layer)
