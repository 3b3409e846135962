"""Prepares an 8-bit form of each linear layer and convolution, from which `quantized` makes a network."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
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
from vit_deploy.quantize.convolution import RoundedConv, feature_maps, quantized_convolutions, round_convolutions
from vit_deploy.quantize.correction import mean_errors
from vit_deploy.quantize.formats import INT8, Format
from vit_deploy.quantize.linear import QuantizedLinear, Rounded, repeat_columns
from vit_deploy.quantize.rounding import round_weights
from vit_deploy.quantize.statistics import Statistics, first_order_error, gather, observe


@dataclass(frozen=True)
class Calibration:
    network: Network  # in float, with the smoothing folded in, which changes none of its answers
    rounded: Mapping[str, Rounded]  # by linear layer
    convolutions: Mapping[str, RoundedConv]
    attention: Mapping[str, AttentionScales]  # of the blocks in which it may be quantized
    format: Format
    always_float: frozenset[str] = frozenset()  # whatever a search finds
    # These two are only for TensorRT's INT8.
    partners: Mapping[str, str | None] = field(default_factory=dict)  # see `Network.int8_partners`
    attention_errors: Mapping[str, Tensor] = field(default_factory=dict)  # their means, by the projection after

    @property
    def layers(self) -> list[str]:
        """All that have an 8-bit form."""
        return [*self.rounded, *self.convolutions, *self.attention]

    def in_float(self, kept_float: Collection[str]) -> frozenset[str]:
        """Returns these layers, and those that TensorRT would get wrong in 8 bits without them."""
        return with_dependants({*kept_float, *self.always_float}, self.partners, self.layers)

    def in_8_bits(self, kept_float: Collection[str]) -> list[str]:
        products = [name for name in (*self.rounded, *self.convolutions) if name not in kept_float]
        return [*products, *self.attention_in_8_bits(kept_float)]

    def attention_in_8_bits(self, kept_float: Collection[str]) -> list[str]:
        """It fuses only with a quantized projection after it."""
        return [name for name in self.attention if not {name, projection_after(name)} & set(kept_float)]

    def neuron_copies(self, kept_float: Collection[str]) -> dict[str, tuple[int, ...]]:
        """By the layer that reads them."""
        return {name: r.grid.copies for name, r in self.rounded.items() if r.grid.copies and name not in kept_float}


def with_dependants(
    layers: Collection[str], partners: Mapping[str, str | None], quantizable: Collection[str]
) -> frozenset[str]:
    """Returns the layers, and each one whose partner is among them or cannot be quantized."""
    found = set(layers)
    for name, partner in reversed(list(partners.items())):  # a partner that has its own comes later in the network
        if partner in found or partner not in quantizable:
            found.add(name)
    return frozenset(found)


def projection_after(attention: str) -> str:
    return in_block(block_and_part(attention)[0], PROJ)


def calibrate(network: Network, paths: Sequence[Path], format: Format) -> Calibration:
    """Calibrates the linear layers and convolutions with no merging, so that the result serves every schedule.

    It takes `network` over: a copy would double the memory.
    """
    network = network.merged(())
    inputs, maps = network.linears(), feature_maps(network, format)
    watched = {name: network.get_submodule(name) for name in (*inputs, *chain(*maps.values()))}
    statistics = {name: seen for name, seen in gather(network, watched, paths).items() if seen.has_gradient}
    inputs, rounded = {name: input for name, input in inputs.items() if name in statistics}, {}
    with torch.no_grad(), full_fp32():
        convolutions = round_convolutions(network, maps, statistics, format)
        # Backwards, because smoothing a layer may rescale the outputs of the layer before it.
        for name in progress.track(list(inputs)[::-1], "Rounding the weights"):
            linear, seen, input = _linear(network, name), statistics.pop(name), inputs[name]
            if input.takes_factor:
                balance = balance_linear_input(linear.weight, seen, format, centred=input.takes_offset)
                _fold_into_source(network, input, balance, statistics)
            elif input.source is None and format.is_integer and _is_signed(seen):
                rounded[name] = _smoothed_in_place(linear, seen, format)
                continue
            else:
                may_copy = input.source is not None and (format.for_cpu or input.is_rectified)
                balance = balance_gelu_output(linear.weight, seen, format, may_copy=may_copy)
            for reader in (name, *input.other_readers):
                _read_balanced(_linear(network, reader), balance)
            rounded[name] = _rounded(linear, seen, balance, format)
    always_float = frozenset({*network.linears(), *network.convolutions()} - {*rounded, *convolutions})
    return Calibration(network, {name: rounded[name] for name in inputs}, convolutions, {}, format, always_float)


def for_schedule(
    calibration: Calibration, paths: Sequence[Path], schedule: Sequence[int], attention_blocks: Sequence[int] = ()
) -> Calibration:
    """Adds what depends on the merging: attention's scales, and the corrections for TensorRT's INT8."""
    network, format = calibration.network.merged(schedule), calibration.format
    attention = calibrate_attention(network, [in_block(index, ATTENTION) for index in attention_blocks], paths, format)
    calibration = replace(calibration, network=network, attention=attention)
    return replace(_corrected(calibration, paths), partners=network.int8_partners()) if format == INT8 else calibration


def _corrected(calibration: Calibration, paths: Sequence[Path]) -> Calibration:
    layers: dict[str, Callable[..., Tensor]] = {name: _stand_in(each) for name, each in calibration.rounded.items()}
    layers |= {name: _scores(calibration, name) for name in calibration.attention}
    errors = mean_errors(calibration.network, layers, paths)
    return replace(
        calibration,
        rounded={
            name: each.corrected(errors[name]) if name in errors else each for name, each in calibration.rounded.items()
        },
        attention_errors={projection_after(name): errors[name] for name in calibration.attention if name in errors},
    )


def _stand_in(rounded: Rounded) -> Callable[[Tensor], Tensor]:
    """Returns the layer in 8 bits, for the input that it has in the float network."""
    layer = QuantizedLinear(rounded)
    return lambda x: layer(rounded.with_input_copies(x))


def _scores(calibration: Calibration, name: str) -> QuantizedScores:
    network = calibration.network
    return QuantizedScores(network.arch.heads, calibration.attention[name], calibration.format).to(network.device)


def quantized(calibration: Calibration, kept_float: Collection[str]) -> Network:
    """A network with every layer in 8 bits but these, and those that go with them."""
    kept_float = calibration.in_float(kept_float)
    network, inputs = calibration.network, calibration.network.linears()
    readers = {inputs[name].source: calibration.rounded[name] for name in calibration.neuron_copies(kept_float)}
    layers: dict[str, nn.Module] = {}
    for name, rounded in calibration.rounded.items():
        linear, reader = _linear(network, name), readers.get(name)
        assert linear.bias is not None
        if name not in kept_float:
            if (error := calibration.attention_errors.get(name)) is not None:  # its attention is in 8 bits too
                rounded = rounded.corrected(error @ linear.weight)
            layers[name] = QuantizedLinear(rounded.with_output_copies(reader) if reader else rounded)
        elif reader:
            layers[name] = Linear(repeat_columns(linear.weight, reader.grid.copies), reader.source_bias(linear.bias))
    layers |= quantized_convolutions(
        network, {name: each for name, each in calibration.convolutions.items() if name not in kept_float}
    )
    layers |= {name: _scores(calibration, name) for name in calibration.attention_in_8_bits(kept_float)}
    return network.with_layers(layers)


def layer_sensitivities(calibration: Calibration, paths: Sequence[Path]) -> dict[str, float]:
    """Returns the 1 - cosine that quantizing each layer alone would add, to first order, from one pass."""
    network, convolutions = calibration.network, calibration.convolutions
    layers = {name: _stand_in(rounded) for name, rounded in calibration.rounded.items()}
    layers |= {
        name: partial(_as_tokens, layer) for name, layer in quantized_convolutions(network, convolutions).items()
    }
    sensitivity = dict.fromkeys(layers, 0.0)

    def add(name: str, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        sensitivity[name] += first_order_error(layers[name](x).reshape(y.shape) - y, gradient) / len(paths)

    observe(network, {network.get_submodule(name): partial(add, name) for name in layers}, paths, "Ranking the layers")
    sharing = Counter(chain(*(conv.grids for conv in convolutions.values())))
    for name, conv in convolutions.items():
        sensitivity[name] += sum(sensitivity[each] / sharing[each] for each in conv.grids)
    return sensitivity | {name: scales.sensitivity for name, scales in calibration.attention.items()}


def _as_tokens(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x).movedim(1, -1)


def _rounded(linear: Linear, seen: Statistics, balance: Balance, format: Format) -> Rounded:
    covariance = seen.covariance().div_(balance.divisor).div_(balance.divisor[:, None])
    weight_scale = format.valid_scale(linear.weight.abs().amax(0) / format.weight_limit)
    codes = round_weights(linear.weight, weight_scale, covariance, format)
    mean = (seen.mean - balance.centre) / balance.divisor
    assert linear.bias is not None
    bias = linear.bias + mean @ (linear.weight - codes.float() * weight_scale)  # takes out the average error
    return Rounded(format, balance.grid, codes, weight_scale, bias)


def _is_signed(seen: Statistics) -> bool:
    """Unlike what an activation makes."""
    return bool(-4 * seen.lowest.min() > seen.highest.max())


def _smoothed_in_place(linear: Linear, seen: Statistics, format: Format) -> Rounded:
    """For an input that others read too, as after a norm in DETR. The factor fuses with the rounding."""
    balance, own = balance_linear_input(linear.weight, seen, format, centred=False), Linear(linear.weight, linear.bias)
    _read_balanced(own, balance)
    return replace(_rounded(own, seen, balance, format), divisor=balance.divisor)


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
