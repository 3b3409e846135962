"""The layers of the network that is traced. Their module names become the graph's layer names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.artefact.spec import Activation
from vit_deploy.reference.vit import activate

Packed = Tensor | tuple[Tensor, ...]  # side by side in one tensor, or apart


class TokenState(NamedTuple):
    """What travels beside the tokens, so that merging loses track of nothing."""

    sizes: Tensor | None = None  # [batch, tokens, 1], the patches in each; None until the first merge
    rotary: tuple[Tensor, ...] = ()  # rotary cosines and sines, [batch or 1, tokens, head]
    assignment: Tensor | None = None  # [batch, tokens, original tokens], where an output needs the originals back


class LinearInput(NamedTuple):
    """Where a linear layer's input comes from, and what can be folded into that layer without changing an answer."""

    source: str | None  # a norm, or a linear layer whose last columns make the input; None if there is neither
    takes_factor: bool = True
    takes_offset: bool = True
    other_readers: tuple[str, ...] = ()
    is_rectified: bool = False  # the activation between the two is ReLU, or is as good as that far from zero


class Linear(nn.Module):
    """Holds its weight as [in, out], so that the graph has a plain MatMul with no Transpose."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach().contiguous())
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    @classmethod
    def of(cls, linear: nn.Linear, output_scale: Tensor | None = None) -> "Linear":
        if output_scale is None:
            return cls(linear.weight.T, linear.bias)
        return cls(linear.weight.T * output_scale, linear.bias * output_scale)

    def forward(self, x: Tensor) -> Tensor:
        y = x @ self.weight
        return y if self.bias is None else y + self.bias


class Norm(nn.Module):
    needs_fp32 = True  # sums of squares overflow at ordinary values
    weight: Tensor
    bias: Tensor | None  # an RMS norm has none

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        assert isinstance(norm, nn.LayerNorm | nn.RMSNorm) and norm.eps is not None
        self.eps = norm.eps
        self.register_buffer("weight", norm.weight.detach().clone())
        self.register_buffer("bias", norm.bias.detach().clone() if isinstance(norm, nn.LayerNorm) else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return x / ((x * x).mean(-1, keepdim=True) + self.eps).sqrt() * self.weight
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def norm_like(layer: nn.Module) -> nn.Module:
    return nn.Identity() if isinstance(layer, nn.Identity) else Norm(layer)


def scale_output(layer: nn.Module, factor: float) -> None:
    """With new tensors, as the old may be shared."""
    assert isinstance(layer, Linear | Norm)
    layer.weight, layer.bias = layer.weight * factor, None if layer.bias is None else layer.bias * factor


class Activate(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return activate(x, self.activation)


class Scores(nn.Module):
    """MatMul, Softmax, MatMul on [batch, heads, tokens, head]: the form that TensorRT fuses. Q comes scaled."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.token_axis = 1

    def forward(self, packed: Packed, query: Tensor | None, sizes: Tensor | None) -> Tensor:
        """`packed` is Q, K and V; or K and V, if `query` is given."""
        q, k, v = self.by_head(packed, query)
        # A merged token counts for every patch in it; TensorRT fuses this as a mask.
        mixed = self.attend(q, k, v, None if sizes is None else sizes.log().reshape(-1, 1, 1, k.shape[2]))
        leading = (-1, q.shape[2]) if self.token_axis else (q.shape[2], -1)
        return mixed.permute((0, 2, 1, 3) if self.token_axis else (2, 0, 1, 3)).reshape(
            *leading, self.heads * q.shape[3]
        )

    def by_head(self, packed: Packed, query: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        def split(x: Tensor, heads: int) -> Tensor:
            # -1 for the batch keeps the shape a constant: no shape arithmetic, and no example batch frozen in.
            if self.token_axis:
                return x.reshape(-1, x.shape[1], heads, x.shape[2] // heads).transpose(1, 2)
            return x.reshape(x.shape[0], -1, heads, x.shape[2] // heads).permute(1, 2, 0, 3)

        if isinstance(packed, Tensor):  # transposed together, they cost TensorRT one copy kernel and not three
            *rest, k, v = split(packed, (3 if query is None else 2) * self.heads).split(self.heads, dim=1)
        else:
            *rest, k, v = (split(part, self.heads) for part in packed)
        return rest[0] if query is None else split(query, self.heads), k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        return attention_weights(q, k.transpose(2, 3), bias) @ v


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_axis = 1

    def forward(self, stream: Tensor, update: Tensor) -> Tensor:
        return leading_tokens(stream, update.shape[self.token_axis], self.token_axis) + update


def attention_weights(q: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
    return (q @ keys if bias is None else q @ keys + bias).softmax(-1)


def leading_tokens(x: Tensor, count: int, token_axis: int) -> Tensor:
    return x if count == x.shape[token_axis] else x[:, :count] if token_axis else x[:count]


def image_first(x: Tensor, token_axis: int) -> Tensor:
    """And back again."""
    return x if token_axis else x.transpose(0, 1)


def with_gradient(x: Tensor) -> Tensor:
    """No weight has one, so calibration's gradients reach back only as far as this."""
    return x.requires_grad_() if torch.is_grad_enabled() else x


def onnx_op(
    name: str, inputs: list[Tensor | None], shape: tuple[int, ...], dtype: torch.dtype, **attributes: int | float
) -> Tensor:
    """While tracing, stands for exactly one ONNX node: "Op", or "domain::Op"."""
    custom = "::" in name
    return torch.onnx.ops.symbolic(
        name if custom else f"::{name}",
        inputs,
        dict(attributes),
        dtype=dtype,
        shape=shape,
        version=1 if custom else None,
    )
