"""The layers of the network that is traced. Their module names become the graph's layer names."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.reference.vit import activate
from vit_deploy.spec import Activation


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
    bias: Tensor

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        assert isinstance(norm, nn.LayerNorm)
        self.eps = norm.eps
        self.register_buffer("weight", norm.weight.detach().clone())
        self.register_buffer("bias", norm.bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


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

    def forward(self, packed: Tensor, query: Tensor | None, sizes: Tensor | None) -> Tensor:
        """`packed` is Q, K and V side by side; or K and V, if `query` is given."""
        # Transposing them together and splitting afterwards costs TensorRT one copy kernel, not three.
        parts = 3 if query is None else 2
        *rest, k, v = split_heads(packed, parts * self.heads).transpose(1, 2).split(self.heads, dim=1)
        q = rest[0] if query is None else split_heads(query, self.heads).transpose(1, 2)
        # A merged token counts for every patch in it; TensorRT fuses this as a mask.
        mixed = self.attend(q, k, v, None if sizes is None else sizes.log().reshape(-1, 1, 1, k.shape[2]))
        return mixed.transpose(1, 2).reshape(-1, q.shape[2], self.heads * q.shape[3])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        scores = q @ k.transpose(2, 3)
        return (scores if bias is None else scores + bias).softmax(-1) @ v


class Residual(nn.Module):
    def forward(self, stream: Tensor, update: Tensor) -> Tensor:
        if update.shape[1] < stream.shape[1]:
            stream = stream[:, : update.shape[1]]
        return stream + update


def unpack(packed: Tensor, query: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V, each [batch, tokens, width]."""
    *rest, k, v = packed.split(packed.shape[2] // (3 if query is None else 2), dim=-1)
    return rest[0] if query is None else query, k, v


def split_heads(x: Tensor, heads: int) -> Tensor:
    # -1 for the batch keeps the shape a constant: no shape arithmetic, and no example batch frozen in.
    return x.reshape(-1, x.shape[1], heads, x.shape[2] // heads)  # [batch, tokens, heads, head]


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
