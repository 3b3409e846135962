"""A transformer block as it is exported, and what it tells quantization and lowering about its layers."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from vit_deploy.layer_names import ATTENTION, LINEARS
from vit_deploy.network.layers import (
    Activate,
    Linear,
    Norm,
    Residual,
    Scores,
    leading_tokens,
)
from vit_deploy.network.merging import Merge
from vit_deploy.reference import vit
from vit_deploy.spec import Architecture

QKV, PROJ, FC1, FC2 = LINEARS
QUERY = "attn.query"


class Feed(NamedTuple):
    """Where a linear layer's input comes from, and what can be folded into that layer without changing an answer."""

    source: str  # a norm, or a linear layer whose last columns make the input
    takes_factor: bool = True
    takes_offset: bool = True
    other_readers: tuple[str, ...] = ()


class Block(nn.Module):
    # Softmax reads differences of scores, so scores that need FP32 also need Q and K unrounded.
    fp32_along_with: ClassVar = {ATTENTION: (QKV, QUERY)}

    def __init__(self, block: nn.Module, arch: Architecture, rows: int | None) -> None:
        super().__init__()
        assert isinstance(block, vit.Block)
        self.rows, self.token_axis = rows, 1
        self.norm1 = Norm(block.norm1)
        self.attn = Attention(block.attn, arch, getattr(block.ls1, "gamma", None), rows)
        self.merge: Merge | None = None
        self.norm2 = Norm(block.norm2)
        self.mlp = Mlp(block.mlp, getattr(block.ls2, "gamma", None))
        self.residual = Residual()

    def linears(self) -> dict[str, Feed]:
        """The layers that can be quantized, in order."""
        return {
            QKV: Feed("norm1", other_readers=(QUERY,) if self.attn.query else ()),
            PROJ: Feed(QKV),  # attention's weights sum to one, so an offset passes through it
            FC1: Feed("norm2"),
            FC2: Feed(FC1, takes_factor=self.mlp.act.activation == "swiglu", takes_offset=False),
        }

    def forward(self, x: Tensor, sizes: Tensor | None) -> tuple[Tensor, Tensor | None]:
        # Normalised again, because a slice of the norm's result would split TensorRT's kernel in two.
        asking = self.norm1(leading_tokens(x, self.rows, self.token_axis)) if self.rows else None
        x = self.residual(x, self.attn(self.norm1(x), asking, sizes))
        if self.merge is not None:
            x, sizes = self.merge(x, sizes)
        return self.residual(x, self.mlp(self.norm2(x))), sizes


class Attention(nn.Module):
    """With `rows`, only that many leading tokens ask: `query` makes their Q, and `qkv` makes K and V alone."""

    def __init__(self, attn: vit.Attention, arch: Architecture, layer_scale: Tensor | None, rows: int | None) -> None:
        super().__init__()
        scale = torch.ones(3 * arch.width)
        scale[: arch.width] = (arch.width // arch.heads) ** -0.5
        weight, bias = attn.qkv.weight.T * scale, attn.qkv.bias * scale
        first = arch.width if rows else 0
        self.query = Linear(weight[:, :first], bias[:first]) if rows else None
        self.qkv: nn.Module = Linear(weight[:, first:], bias[first:])
        self.scores: nn.Module = Scores(arch.heads)
        self.proj: nn.Module = Linear.of(attn.proj, layer_scale)

    def forward(self, x: Tensor, asking: Tensor | None, sizes: Tensor | None) -> Tensor:
        return self.proj(self.scores(self.qkv(x), self.query(asking) if self.query else None, sizes))


class Mlp(nn.Module):
    def __init__(self, mlp: vit.Mlp, layer_scale: Tensor | None = None) -> None:
        super().__init__()
        self.fc1: nn.Module = Linear.of(mlp.fc1)
        self.act = Activate(mlp.activation)
        self.fc2: nn.Module = Linear.of(mlp.fc2, layer_scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))
