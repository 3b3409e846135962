"""A transformer block as it is exported, and what it tells quantization and lowering about its layers."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from vit_deploy.artefact.layer_names import ATTENTION, LINEARS
from vit_deploy.artefact.spec import GATED, Architecture
from vit_deploy.engine.faults import has_gelu
from vit_deploy.network.layers import (
    Activate,
    Linear,
    LinearInput,
    Norm,
    Residual,
    Scores,
    TokenState,
    leading_tokens,
    norm_like,
)
from vit_deploy.network.merging import Merge
from vit_deploy.network.rotary import QkNormAndRotary, channel_order
from vit_deploy.reference import vit

QKV, PROJ, FC1, FC2 = LINEARS
QUERY = "attn.query"
_RECTIFIERS = ("gelu", "gelu_tanh", "quick_gelu", "relu")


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

    def linears(self) -> dict[str, LinearInput]:
        """The layers that can be quantized, in order."""
        activation = self.mlp.act.activation
        inputs = {
            QKV: LinearInput(
                "norm1", takes_offset=self._has_bias("norm1"), other_readers=(QUERY,) if self.attn.query else ()
            ),
            PROJ: LinearInput(QKV),  # attention's weights sum to one, so an offset passes through it
            FC1: LinearInput("norm2", takes_offset=self._has_bias("norm2")),
            FC2: LinearInput(
                FC1, takes_factor=activation in GATED, takes_offset=False, is_rectified=activation in _RECTIFIERS
            ),
        }
        inner = {PROJ: "attn.norm", FC2: "mlp.norm"}
        normed = {name: norm for name, norm in inner.items() if isinstance(self.get_submodule(norm), Norm)}
        return inputs | {name: LinearInput(norm, takes_offset=self._has_bias(norm)) for name, norm in normed.items()}

    def int8_partners(self) -> dict[str, str | None]:
        """See `Network.int8_partners`."""
        partners: dict[str, str | None] = {} if isinstance(self.attn.norm, Norm) else {PROJ: ATTENTION}
        if has_gelu(self.mlp.act.activation):
            partners[FC1] = None if isinstance(self.mlp.norm, Norm) else FC2
        return partners

    def _has_bias(self, norm: str) -> bool:
        return self.get_submodule(norm).bias is not None

    def forward(self, x: Tensor, state: TokenState) -> tuple[Tensor, TokenState]:
        # Normalised again, because a slice of the norm's result would split TensorRT's kernel in two.
        queries = self.norm1(leading_tokens(x, self.rows, self.token_axis)) if self.rows else None
        x = self.residual(x, self.attn(self.norm1(x), queries, state))
        if self.merge is not None:
            x, state = self.merge(x, state)
        return self.residual(x, self.mlp(self.norm2(x))), state


class Attention(nn.Module):
    """With `rows`, only that many leading tokens ask: `query` makes their Q, and `qkv` makes K and V alone."""

    def __init__(self, attn: vit.Attention, arch: Architecture, layer_scale: Tensor | None, rows: int | None) -> None:
        super().__init__()
        scale, columns = (
            torch.ones(3 * arch.attention_width),
            torch.arange(3 * arch.attention_width).reshape(3, arch.heads, -1),
        )
        scale[: arch.attention_width] = 1 if arch.qk_norm else arch.head**-0.5
        columns[:2] = columns[:2, :, channel_order(arch)]
        weight, bias = attn.qkv.weight[columns.flatten()].T * scale, attn.qkv.bias[columns.flatten()] * scale
        first = arch.attention_width if rows else 0
        self.query = Linear(weight[:, :first], bias[:first]) if rows else None
        self.qkv: nn.Module = Linear(weight[:, first:], bias[first:])
        self.qk_norm_rotary = QkNormAndRotary(attn, arch) if arch.rotary or arch.qk_norm else None
        self.scores: nn.Module = Scores(arch.heads)
        self.norm = norm_like(attn.norm)
        self.proj: nn.Module = Linear.of(attn.proj, layer_scale)

    def forward(self, x: Tensor, queries: Tensor | None, state: TokenState) -> Tensor:
        packed, query = self.qkv(x), self.query(queries) if self.query else None
        if self.qk_norm_rotary:
            packed, query = self.qk_norm_rotary(packed, query, state.rotary)
        return self.proj(self.norm(self.scores(packed, query, state.sizes)))


class Mlp(nn.Module):
    def __init__(self, mlp: vit.Mlp, layer_scale: Tensor | None = None) -> None:
        super().__init__()
        self.fc1: nn.Module = Linear.of(mlp.fc1)
        self.act = Activate(mlp.activation)
        self.norm = norm_like(mlp.norm)
        self.fc2: nn.Module = Linear.of(mlp.fc2, layer_scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.norm(self.act(self.fc1(x))))
