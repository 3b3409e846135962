"""A quantized linear layer. It simulates itself in PyTorch, and traces to the operators of its target."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from vit_deploy.engine.scales import common_scale
from vit_deploy.network.layers import onnx_op
from vit_deploy.quantize.formats import LOWEST_CODE, SPAN, Format


@dataclass(frozen=True)
class InputGrid:
    """How a layer's input is rounded: code = round(x / scale) + zero_code.

    A neuron whose values pass the top code is fed to the layer again, once for each further range that it needs. Copy n
    is lowered by n whole ranges, so it starts counting where the one before it saturates, and their sum is the code
    that a wider integer would have given.
    """

    scale: float
    zero_code: int = 0
    copies: tuple[int, ...] = ()  # the neuron behind each extra input, in ascending order

    def laps(self, inputs: int) -> Tensor:
        """For each input, extra ones included, by how many ranges it is lowered."""
        extra = [self.copies[: position + 1].count(neuron) for position, neuron in enumerate(self.copies)]
        return torch.tensor([0] * inputs + extra)


@dataclass(frozen=True)
class Rounded:
    format: Format
    grid: InputGrid
    codes: Tensor  # [in, out]
    weight_scale: Tensor  # [out]
    bias: Tensor

    def with_output_copies(self, copies: tuple[int, ...]) -> "Rounded":
        return replace(
            self,
            codes=repeat_columns(self.codes.view(torch.int8), copies).view(self.format.dtype),
            weight_scale=repeat_columns(self.weight_scale, copies),
            bias=repeat_columns(self.bias, copies),
        )


def repeat_columns(values: Tensor, copies: tuple[int, ...]) -> Tensor:
    return torch.cat([values, values[..., list(copies)]], dim=-1) if copies else values


class QuantizedLinear(nn.Module):
    weight: Tensor
    weight_scale: Tensor
    channel_scale: Tensor
    weight_zero: Tensor
    input_scale: Tensor
    input_zero: Tensor
    shift: Tensor | None
    bias: Tensor

    def __init__(self, rounded: Rounded) -> None:
        super().__init__()
        self.format, grid, codes = rounded.format, rounded.grid, rounded.codes
        device = codes.device
        # TensorRT has no zero point: the input is shifted by whole steps instead, and the bias takes the shift back.
        self.zero_code = grid.zero_code if self.format.for_cpu else 0
        laps = grid.laps(len(codes)).to(device)
        if grid.copies:
            codes = torch.cat([codes, codes[list(grid.copies)]])
        steps = laps * SPAN + self.zero_code - grid.zero_code
        code_at_rest = torch.where(laps == 0, grid.zero_code, LOWEST_CODE)
        taken_back = (self.zero_code - code_at_rest).double() @ codes.double() * rounded.weight_scale * grid.scale
        shift = (steps if grid.copies else steps[0]).float() * grid.scale

        self.register_buffer("weight", codes.contiguous())
        common = 1.0 if self.format.for_cpu else common_scale(rounded.weight_scale.cpu().numpy())
        self.register_buffer("weight_scale", torch.tensor(common, device=device))
        self.register_buffer("channel_scale", rounded.weight_scale / common)
        self.register_buffer("weight_zero", torch.zeros((), device=device).to(self.format.dtype))
        self.register_buffer("input_scale", torch.tensor(grid.scale, device=device))
        zero = torch.tensor(self.zero_code - LOWEST_CODE if self.format.for_cpu else 0, device=device)
        self.register_buffer("input_zero", zero.to(torch.uint8 if self.format.for_cpu else self.format.dtype))
        self.register_buffer("shift", shift if steps.any() else None)
        self.register_buffer("bias", (rounded.bias + taken_back).float())

    def forward(self, x: Tensor) -> Tensor:
        if self.shift is not None:
            x = x - self.shift
        if not torch.onnx.is_in_onnx_export():
            codes = self.format.round_inputs(x / self.input_scale, self.zero_code)
            scales = self.channel_scale * self.weight_scale * self.input_scale
            return (codes @ self.weight.float()).mul_(scales).add_(self.bias)
        scale, zero = self.input_scale, self.input_zero
        codes = onnx_op("QuantizeLinear", [x, scale, zero], x.shape, zero.dtype)
        if self.format.for_cpu:
            inputs = [codes, self.weight, scale, self.channel_scale, zero, None, self.bias]
            return onnx_op("com.microsoft::MatMulIntegerToFloat", inputs, (*x.shape[:-1], len(self.bias)), x.dtype)
        x = onnx_op("DequantizeLinear", [codes, scale, zero], x.shape, x.dtype)
        stored: list[Tensor | None] = [self.weight, self.weight_scale, self.weight_zero]
        return x @ onnx_op("DequantizeLinear", stored, self.weight.shape, x.dtype) * self.channel_scale + self.bias
