"""A quantized linear layer. It simulates itself in PyTorch, and traces to the operators of its target."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from vit_deploy.engine.scales import common_scale
from vit_deploy.network.layers import onnx_op
from vit_deploy.quantize.formats import LOWEST_CODE, Format
from vit_deploy.quantize.integer_product import integer_product, is_exact_here


@dataclass(frozen=True)
class InputGrid:
    """How a layer's input is rounded: code = round(x / scale) + zero_code. Only a CPU's graph has a zero code.

    A neuron whose values pass the top code is fed to the layer again, once for each further range that it needs. Copy n
    is lowered by n whole ranges, so it starts counting where the one before it saturates, and their sum is the code
    that a wider integer would have given.

    A CPU's graph lowers the copies as the layer reads them. TensorRT must have nothing between the activation and the
    quantizer, so there they are lowered ahead of the activation, which then cuts them off at zero.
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
    correction: Tensor | None = None  # the part of the bias that is there only for the rounding of the input
    divisor: Tensor | None = None  # [in], for smoothing that the layer before cannot take over

    def corrected(self, error: Tensor) -> "Rounded":
        correction = -error if self.correction is None else self.correction - error
        return replace(self, bias=self.bias - error, correction=correction)

    def with_output_copies(self, reader: "Rounded") -> "Rounded":
        copies = reader.grid.copies
        return replace(
            self,
            codes=repeat_columns(self.codes.view(torch.int8), copies).view(self.format.dtype),
            weight_scale=repeat_columns(self.weight_scale, copies),
            bias=reader.source_bias(self.bias),
            correction=None if self.correction is None else repeat_columns(self.correction, copies),
        )

    def source_bias(self, bias: Tensor) -> Tensor:
        """Returns the bias of the layer before this one, with the neurons that this one reads again."""
        return repeat_columns(bias, self.grid.copies) - self._lowered_by_source()

    def with_input_copies(self, x: Tensor) -> Tensor:
        """Returns about what that layer and its activation then make of this input."""
        wide, lowered = repeat_columns(x, self.grid.copies), self._lowered_by_source()
        return torch.where(lowered > 0, (wide - lowered).relu(), wide)

    def _lowered_by_source(self) -> Tensor:
        laps = self.grid.laps(len(self.codes)).to(self.codes.device)
        return laps * (0.0 if self.format.for_cpu else self.format.codes_in_a_range * self.grid.scale)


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
    factor: Tensor | None
    bias: Tensor

    def __init__(self, rounded: Rounded) -> None:
        super().__init__()
        self.format, grid, codes = rounded.format, rounded.grid, rounded.codes
        device = codes.device
        self.zero_code = grid.zero_code
        self.correction = None if rounded.correction is None else rounded.correction.cpu().numpy()  # for a repair
        if grid.copies:
            codes = torch.cat([codes, codes[list(grid.copies)]])
        shift, bias = None, rounded.bias
        if grid.copies and self.format.for_cpu:  # a copy then rests at the lowest code, which the bias takes back
            laps = grid.laps(len(rounded.codes)).to(device)
            shift = (laps * self.format.codes_in_a_range).float() * grid.scale
            at_rest = torch.where(laps == 0, 0, LOWEST_CODE - grid.zero_code)
            bias = bias - at_rest.double() @ codes.double() * rounded.weight_scale * grid.scale

        self.register_buffer("weight", codes.contiguous())
        common = 1.0 if self.format.for_cpu else common_scale(rounded.weight_scale.cpu().numpy())
        self.register_buffer("weight_scale", torch.tensor(common, device=device))
        self.register_buffer("channel_scale", rounded.weight_scale / common)
        self.register_buffer("weight_zero", torch.zeros((), device=device).to(self.format.dtype))
        self.register_buffer("input_scale", torch.tensor(grid.scale, device=device))
        self.register_buffer("input_zero", self.format.zero_point(self.zero_code).to(device))
        self.register_buffer("shift", shift)
        self.register_buffer("factor", None if rounded.divisor is None else 1 / rounded.divisor)
        self.register_buffer("bias", bias.float())

    def forward(self, x: Tensor) -> Tensor:
        if self.shift is not None:
            x = x - self.shift
        if self.factor is not None:
            x = x * self.factor
        if not torch.onnx.is_in_onnx_export():
            scales = self.channel_scale * self.weight_scale
            if is_exact_here(self.format, x.device):
                return integer_product(x, self.input_scale, self.zero_code, self.weight, scales, self.bias)
            codes = self.format.round_inputs(x / self.input_scale, self.zero_code)
            return (codes @ self.weight.float()).mul_(scales * self.input_scale).add_(self.bias)
        scale, zero = self.input_scale, self.input_zero
        codes = onnx_op("QuantizeLinear", [x, scale, zero], x.shape, zero.dtype)
        if self.format.for_cpu:
            inputs = [codes, self.weight, scale, self.channel_scale, zero, None, self.bias]
            return onnx_op("com.microsoft::MatMulIntegerToFloat", inputs, (*x.shape[:-1], len(self.bias)), x.dtype)
        x = onnx_op("DequantizeLinear", [codes, scale, zero], x.shape, x.dtype)
        stored: list[Tensor | None] = [self.weight, self.weight_scale, self.weight_zero]
        return x @ onnx_op("DequantizeLinear", stored, self.weight.shape, x.dtype) * self.channel_scale + self.bias
