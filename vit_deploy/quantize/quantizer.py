"""Rounds a tensor to 8 bits and back. It traces to QuantizeLinear and DequantizeLinear, which a compiler then fuses."""

import torch
from torch import Tensor, nn

from vit_deploy.network.layers import onnx_op
from vit_deploy.quantize.formats import Format
from vit_deploy.quantize.linear import InputGrid


class Quantizer(nn.Module):
    scale: Tensor
    zero: Tensor

    def __init__(self, grid: InputGrid, format: Format) -> None:
        super().__init__()
        self.format, self.zero_code = format, grid.zero_code
        self.register_buffer("scale", torch.tensor(grid.scale))
        self.register_buffer("zero", format.zero_point(grid.zero_code))

    def forward(self, x: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return self.format.round_inputs(x / self.scale, self.zero_code).mul_(self.scale)
        codes = onnx_op("QuantizeLinear", [x, self.scale, self.zero], x.shape, self.zero.dtype)
        return onnx_op("DequantizeLinear", [codes, self.scale, self.zero], x.shape, x.dtype)
