"""Prepares an 8-bit form of each linear layer, from which `quantized` makes a network."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.accuracy.check import full_fp32
from vit_deploy.artefact.layer_names import ATTENTION, block_and_part, in_block
from vit_deploy.network.block import PROJ
from vit_deploy.network.layers import Linear, LinearInput, Norm
from vit_deploy.network.vit import Network
from vit_deploy.quantize.attention import AttentionScales, QuantizedScores, calibrate_attention
from vit_deploy.quantize.balance import Balance, balance_gelu_output, balance_linear_input
from vit_deploy.quantize.formats import Format
from vit_deploy.quantize.linear import QuantizedLinear, Rounded, repeat_columns
from vit_deploy.quantize.rounding import round_weights
from vit_deploy.quantize.statistics import Statistics, first_order_error, gather, observe


@dataclass(frozen=True)
class Calibration:
    network: Network  # in float, with the smoothing folded in, which changes none of its answers
    rounded: Mapping[str, Rounded]  # by layer
    attention: Mapping[str, AttentionScales]  # of the blocks in which it may be quantized
    format: Format

    def attention_in_8_bits(self, kept_float: Collection[str]) -> list[str]:
        """It fuses only with a quantized projection after it."""
        return [name for name in self.attention if not {name, projection_after(name)} & set(kept_float)]

    def neuron_copies(self, kept_float: Collection[str]) -> dict[str, tuple[int, ...]]:
        """By the layer that reads them."""
        return {name: r.grid.copies for name, r in self.rounded.items() if r.grid.copies and name not in kept_float}


def projection_after(attention: str) -> str:
    return in_block(block_and_part(attention)[0], PROJ)


def calibrate(
    network: Network, paths: Sequence[Path], format: Format, attention_blocks: Sequence[int] = ()
) -> Calibration:
    """The result takes `network` over: a copy would double the memory."""
    inputs = network.linears()
    statistics = gather(network, {name: _linear(network, name) for name in inputs}, paths)
    rounded = {}
    with torch.no_grad(), full_fp32():
        # Backwards, because smoothing a layer may rescale the outputs of the layer before it.
        for name in progress.track(list(inputs)[::-1], "Rounding the weights"):
            linear, seen, input = _linear(network, name), statistics.pop(name), inputs[name]
            if input.takes_factor:
                balance = balance_linear_input(linear.weight, seen, format, centred=input.takes_offset)
                _fold_into_source(network, input, balance, statistics)
            else:
                balance = balance_gelu_output(linear.weight, seen, format, may_copy=input.source is not None)
            for reader in (name, *input.other_readers):
                _read_balanced(_linear(network, reader), balance)
            rounded[name] = _rounded(linear, seen, balance, format)
    attention = calibrate_attention(network, [in_block(index, ATTENTION) for index in attention_blocks], paths, format)
    return Calibration(network, {name: rounded[name] for name in inputs}, attention, format)


def quantized(calibration: Calibration, kept_float: Collection[str]) -> Network:
    """A network with every layer but these in 8 bits."""
    network, inputs = calibration.network, calibration.network.linears()
    repeated = {inputs[reader].source: copies for reader, copies in calibration.neuron_copies(kept_float).items()}
    layers: dict[str, nn.Module] = {}
    for name, rounded in calibration.rounded.items():
        linear, copies = _linear(network, name), repeated.get(name, ())
        assert linear.bias is not None
        if name in kept_float:
            layers[name] = Linear(repeat_columns(linear.weight, copies), repeat_columns(linear.bias, copies))
        else:
            layers[name] = QuantizedLinear(rounded.with_output_copies(copies))
    for name in calibration.attention_in_8_bits(kept_float):
        scores = QuantizedScores(network.arch.heads, calibration.attention[name], calibration.format)
        layers[name] = scores.to(network.device)
    return network.with_layers(layers)


def layer_sensitivities(calibration: Calibration, paths: Sequence[Path]) -> dict[str, float]:
    """Returns the 1 - cosine that quantizing each layer alone would add, to first order, from one pass."""
    sensitivity = dict.fromkeys(calibration.rounded, 0.0)

    def add(name: str, layer: QuantizedLinear, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        error = layer(repeat_columns(x, calibration.rounded[name].grid.copies)) - y
        sensitivity[name] += first_order_error(error, gradient) / len(paths)

    observers = {
        calibration.network.get_submodule(name): partial(add, name, QuantizedLinear(rounded))
        for name, rounded in calibration.rounded.items()
    }
    observe(calibration.network, observers, paths, "Ranking the layers")
    return sensitivity | {name: scales.sensitivity for name, scales in calibration.attention.items()}


def _rounded(linear: Linear, seen: Statistics, balance: Balance, format: Format) -> Rounded:
    covariance = seen.covariance().div_(balance.divisor).div_(balance.divisor[:, None])
    codes, weight_scale = round_weights(linear.weight, covariance, format)
    mean = (seen.mean - balance.centre) / balance.divisor
    assert linear.bias is not None
    bias = linear.bias + mean @ (linear.weight - codes.float() * weight_scale)  # takes out the average error
    return Rounded(format, balance.grid, codes, weight_scale, bias)


def _fold_into_source(
    network: Network, input: LinearInput, balance: Balance, statistics: Mapping[str, Statistics]
) -> None:
    source, columns = network.get_submodule(str(input.source)), slice(-len(balance.divisor), None)
    assert isinstance(source, Norm | Linear)
    source.weight[..., columns] /= balance.divisor
    if source.bias is not None:
        source.bias[columns] = (source.bias[columns] - balance.centre) / balance.divisor
    if input.source and input.source in statistics:
        statistics[input.source].sensitivity[columns] *= balance.divisor.square()


def _read_balanced(linear: Linear, balance: Balance) -> None:
    assert linear.bias is not None
    linear.bias = linear.bias + balance.centre @ linear.weight
    linear.weight = linear.weight * balance.divisor[:, None]


def _linear(network: Network, name: str) -> Linear:
    layer = network.get_submodule(name)
    assert isinstance(layer, Linear)
    return layer
