"""A transformer block as it is exported, and what it tells quantization and lowering about its layers."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from vit_deploy.artefact.layer_names import ATTENTION, LINEARS
from vit_deploy.artefact.spec import Architecture
from vit_deploy.network.layers import (
    Activate,
    Linear,
    Norm,
    Residual,
    Scores,
    Trail,
    leading_tokens,
    norm_like,
)
from vit_deploy.network.merging import Merge
from vit_deploy.network.rotary import Aim, channel_order
from vit_deploy.reference import vit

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
        centred = self.norm1.bias is not None
        feeds = {
            QKV: Feed("norm1", takes_offset=centred, other_readers=(QUERY,) if self.attn.query else ()),
            PROJ: Feed(QKV),  # attention's weights sum to one, so an offset passes through it
            FC1: Feed("norm2", takes_offset=centred),
            FC2: Feed(FC1, takes_factor=self.mlp.act.activation == "swiglu", takes_offset=False),
        }
        inner = {PROJ: "attn.norm", FC2: "mlp.norm"}
        normed = {name: norm for name, norm in inner.items() if isinstance(self.get_submodule(norm), Norm)}
        return feeds | {name: Feed(norm, takes_offset=centred) for name, norm in normed.items()}

    def forward(self, x: Tensor, trail: Trail) -> tuple[Tensor, Trail]:
        # Normalised again, because a slice of the norm's result would split TensorRT's kernel in two.
        asking = self.norm1(leading_tokens(x, self.rows, self.token_axis)) if self.rows else None
        x = self.residual(x, self.attn(self.norm1(x), asking, trail))
        if self.merge is not None:
            x, trail = self.merge(x, trail)
        return self.residual(x, self.mlp(self.norm2(x))), trail


class Attention(nn.Module):
    """With `rows`, only that many leading tokens ask: `query` makes their Q, and `qkv` makes K and V alone."""

    def __init__(self, attn: vit.Attention, arch: Architecture, layer_scale: Tensor | None, rows: int | None) -> None:
        super().__init__()
        scale, columns = torch.ones(3 * arch.width), torch.arange(3 * arch.width).reshape(3, arch.heads, -1)
        scale[: arch.width] = 1 if arch.qk_norm else (arch.width // arch.heads) ** -0.5
        columns[:2] = columns[:2, :, channel_order(arch)]
        weight, bias = attn.qkv.weight[columns.flatten()].T * scale, attn.qkv.bias[columns.flatten()] * scale
        first = arch.width if rows else 0
        self.query = Linear(weight[:, :first], bias[:first]) if rows else None
        self.qkv: nn.Module = Linear(weight[:, first:], bias[first:])
        self.aim = Aim(attn, arch) if arch.rotary or arch.qk_norm else None
        self.scores: nn.Module = Scores(arch.heads)
        self.norm = norm_like(attn.norm)
        self.proj: nn.Module = Linear.of(attn.proj, layer_scale)

    def forward(self, x: Tensor, asking: Tensor | None, trail: Trail) -> Tensor:
        packed, query = self.qkv(x), self.query(asking) if self.query else None
        if self.aim:
            packed, query = self.aim(packed, query, trail.turns)
        return self.proj(self.norm(self.scores(packed, query, trail.sizes)))


class Mlp(nn.Module):
    def __init__(self, mlp: vit.Mlp, layer_scale: Tensor | None = None) -> None:
        super().__init__()
        self.fc1: nn.Module = Linear.of(mlp.fc1)
        self.act = Activate(mlp.activation)
        self.norm = norm_like(mlp.norm)
        self.fc2: nn.Module = Linear.of(mlp.fc2, layer_scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.norm(self.act(self.fc1(x))))
