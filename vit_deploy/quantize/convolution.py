"""A quantized convolution, in the Q/DQ form that ONNX Runtime, OpenVINO and TensorRT all fuse.

Its quantizers are at the feature maps beside it, which its neighbours and the residual sums share. So values stay in 8
bits from one convolution to the next.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from vit_deploy.network.convolutions import ChannelGroup, Conv, FeatureMap, convolve
from vit_deploy.network.layers import onnx_op
from vit_deploy.network.vit import Network
from vit_deploy.quantize.balance import feature_map_grid
from vit_deploy.quantize.formats import Format
from vit_deploy.quantize.linear import InputGrid
from vit_deploy.quantize.quantizer import Quantizer
from vit_deploy.quantize.rounding import round_weights
from vit_deploy.quantize.statistics import Statistics

_EQUALISING = 0.75  # at 1, every channel would fill the range, and leave no room for other images
_LEAST_SHARE = 1 / 16  # of the largest range. A channel that was quieter still may only be rarely active.
_LARGEST_BIAS_CODE = 2**30  # a CPU adds the bias to 32-bit sums


@dataclass(frozen=True)
class RoundedConv:
    format: Format
    grids: Mapping[str, InputGrid]  # of the feature maps that it needs in 8 bits, its input first
    codes: Tensor  # [out, in, height, width]
    weight_scale: Tensor  # [out]
    bias: Tensor


def feature_maps(network: Network, format: Format) -> dict[str, tuple[str, ...]]:
    """Returns the maps that each convolution needs in 8 bits, its input first.

    A CPU's kernels write only 8 bits. TensorRT's write any type, and on the way add an 8-bit shortcut.
    """
    return {
        name: (maps.input, maps.output) if format.for_cpu or maps.is_shortcut else (maps.input,)
        for name, maps in network.convolutions().items()
    }


def round_convolutions(
    network: Network, maps: Mapping[str, Sequence[str]], statistics: Mapping[str, Statistics], format: Format
) -> dict[str, RoundedConv]:
    """Equalises the network's channels first, which changes none of its answers."""
    for group in _groups(network, maps) if format.is_integer else ():
        if seen := [statistics[name] for name in group.maps if name in statistics]:
            _equalise(network, group, seen)
    grids = {name: feature_map_grid(statistics[name], format) for name in {*chain(*maps.values())} & {*statistics}}
    return {
        name: _rounded(_conv(network, name), statistics[needed[0]], {each: grids[each] for each in needed}, format)
        for name, needed in maps.items()
        if all(each in grids for each in needed)
    }


def quantized_convolutions(network: Network, rounded: Mapping[str, RoundedConv]) -> dict[str, nn.Module]:
    """Returns the layers that take the place of these convolutions, and of their feature maps."""
    layers: dict[str, nn.Module] = {}
    for name, conv in rounded.items():
        layers[name] = QuantizedConv(_conv(network, name), conv)
        for each, grid in conv.grids.items():
            plain = _feature_map(network, each)
            layers[each] = marked = FeatureMap(plain.channels)
            marked.quantizer, marked.factor = Quantizer(grid, conv.format).to(network.device), plain.factor
    return layers


def _groups(network: Network, maps: Mapping[str, Sequence[str]]) -> list[ChannelGroup]:
    """An output that only float layers read is a group by itself, and is multiplied again after its rounding."""
    groups = network.channel_groups()
    taken = {*chain(*(group.maps for group in groups)), *(needed[0] for needed in maps.values())}
    summed = {name for name, each in network.convolutions().items() if each.is_summed}
    outputs = {name: needed[-1] for name, needed in maps.items() if needed[-1] not in taken and name not in summed}
    return [*groups, *(ChannelGroup((output,), (name,), (output,)) for name, output in outputs.items())]


def _equalise(network: Network, group: ChannelGroup, seen: Sequence[Statistics]) -> None:
    """A map has one step for all of its channels, so those with a small range are stretched towards the largest."""
    reaches = torch.stack([torch.maximum(each.highest[:, 0], -each.lowest[:, 0]) for each in seen])
    shares = (reaches / reaches.amax(1, keepdim=True).clamp(min=1e-30)).amax(0)
    divisor = shares.clamp(min=_LEAST_SHARE) ** _EQUALISING
    for each in seen:
        each.divide(divisor)
    for conv in (_conv(network, name) for name in group.writers):
        conv.weight, conv.bias = conv.weight / divisor[:, None, None, None], conv.bias / divisor
    for reader in map(network.get_submodule, group.readers):
        if isinstance(reader, Conv):
            reader.weight = reader.weight * divisor[:, None, None]
        else:
            reader.factor = divisor[:, None, None]


def _rounded(conv: Conv, seen: Statistics, grids: Mapping[str, InputGrid], format: Format) -> RoundedConv:
    """Rounds it as a linear layer from the input's channels to each output at each of the kernel's positions."""
    weight, input_scale = conv.weight, next(iter(grids.values())).scale
    scale = weight.abs().amax((1, 2, 3)) / format.weight_limit
    scale = format.valid_scale(scale.maximum(conv.bias.abs() / (input_scale * _LARGEST_BIAS_CODE)))
    by_input = weight.transpose(0, 1)
    columns = round_weights(
        by_input.flatten(1), scale.repeat_interleave(weight[0, 0].numel()), seen.covariance(), format
    )
    codes = columns.reshape(by_input.shape).transpose(0, 1).contiguous()
    error = weight - codes.float() * scale[:, None, None, None]
    return RoundedConv(format, grids, codes, scale, conv.bias + error.sum((2, 3)) @ seen.mean)


class QuantizedConv(nn.Module):
    weight: Tensor
    weight_scale: Tensor
    weight_zero: Tensor
    bias: Tensor
    bias_scale: Tensor | None

    def __init__(self, conv: Conv, rounded: RoundedConv) -> None:
        super().__init__()
        self.settings, self.feature_maps = conv.settings, tuple(rounded.grids)
        bias, bias_scale = rounded.bias, None
        if rounded.format.for_cpu:
            bias_scale = rounded.weight_scale * next(iter(rounded.grids.values())).scale
            bias = (bias / bias_scale).round().to(torch.int32)
        self.register_buffer("weight", rounded.codes)
        self.register_buffer("weight_scale", rounded.weight_scale)
        self.register_buffer("weight_zero", torch.zeros_like(rounded.weight_scale).to(rounded.format.dtype))
        self.register_buffer("bias", bias)
        self.register_buffer("bias_scale", bias_scale)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.bias if self.bias_scale is None else _dequantized(self.bias, self.bias_scale)
        return convolve(x, _dequantized(self.weight, self.weight_scale, self.weight_zero), bias, self.settings)


def _conv(network: Network, name: str) -> Conv:
    layer = network.get_submodule(name)
    assert isinstance(layer, Conv)
    return layer


def _feature_map(network: Network, name: str) -> FeatureMap:
    layer = network.get_submodule(name)
    assert isinstance(layer, FeatureMap)
    return layer


def _dequantized(codes: Tensor, scale: Tensor, *zero: Tensor) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        return onnx_op("DequantizeLinear", [codes, scale, *zero], codes.shape, scale.dtype, axis=0)
    return codes.float() * scale.reshape(-1, *[1] * (codes.ndim - 1))
