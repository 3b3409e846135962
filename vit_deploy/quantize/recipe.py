"""Prepares an 8-bit form of each block's four linear layers, and switches layers between it and float."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vit_deploy import progress
from vit_deploy.graph.judge import full_fp32
from vit_deploy.graph.layers import Linear
from vit_deploy.graph.network import Block, Network
from vit_deploy.graph.work import LINEARS
from vit_deploy.quantize.balance import Balance, balance_gelu_output, balance_linear_input
from vit_deploy.quantize.calibration import Statistics, calibrate, observe
from vit_deploy.quantize.formats import Format
from vit_deploy.quantize.linear import QuantizedLinear, Rounded, repeat_columns
from vit_deploy.quantize.rounding import round_weights


class Recipe:
    """Making one folds the smoothing into `network`, which changes none of its float answers."""

    def __init__(self, network: Network, paths: Sequence[Path], format: Format) -> None:
        self.network, self.format = network, format
        names = [f"blocks.{index}.{name}" for index in range(len(network.blocks)) for name in LINEARS]
        self._float = {name: _linear(network, name) for name in names}
        self._rounded: dict[str, Rounded] = {}
        self.kept_float = frozenset(names)
        statistics = calibrate(network, self._float, paths)
        with torch.no_grad(), full_fp32():
            # Backwards, because smoothing proj or fc2 rescales the outputs of the layer before it.
            for name in progress.track(names[::-1], "Rounding the weights"):
                self._rounded[name] = self._prepare(name, statistics.pop(name), statistics)

    @property
    def layers(self) -> list[str]:
        return list(self._float)

    @property
    def neuron_copies(self) -> dict[str, int]:
        quantized = (name for name in self._float if name not in self.kept_float)
        return {name: count for name in quantized if (count := len(self._rounded[name].grid.copies))}

    def apply(self, kept_float: Collection[str]) -> None:
        """Quantize every layer but these."""
        self.kept_float = frozenset(kept_float)
        for name, linear in self._float.items():
            fc2 = name.replace("fc1", "fc2")
            copies = self._rounded[fc2].grid.copies if fc2 != name and fc2 not in kept_float else ()
            assert linear.bias is not None
            self.network.set_submodule(
                name,
                Linear(repeat_columns(linear.weight, copies), repeat_columns(linear.bias, copies))
                if name in kept_float
                else QuantizedLinear(self._rounded[name].with_output_copies(copies)),
            )

    def measure_harm(self, paths: Sequence[Path]) -> dict[str, float]:
        """The 1 - cosine that quantizing each layer alone would add, to first order. One pass measures them all."""
        harm = dict.fromkeys(self._float, 0.0)

        def add(name: str, quantized: QuantizedLinear, x: Tensor, y: Tensor, gradient: Tensor) -> None:
            error = quantized(repeat_columns(x, self._rounded[name].grid.copies)) - y
            by_token = (error * gradient).sum(2)
            # Summing an image's tokens first sees errors that push them all one way; the other estimate is steadier.
            harm[name] += float(by_token.sum(1).square().sum() + by_token.square().sum()) / (2 * len(paths))

        kept_float = self.kept_float
        self.apply(self.layers)
        observers = {
            self.network.get_submodule(name): partial(add, name, QuantizedLinear(rounded))
            for name, rounded in self._rounded.items()
        }
        observe(self.network, observers, paths, "Ranking the layers")
        self.apply(kept_float)
        return harm

    def _prepare(self, name: str, seen: Statistics, earlier: dict[str, Statistics]) -> Rounded:
        linear = self._float[name]
        balance = self._balance(name, seen, earlier)
        _read_balanced(linear, balance)
        covariance = seen.covariance().div_(balance.divisor).div_(balance.divisor[:, None])
        codes, weight_scale = round_weights(linear.weight, covariance, self.format)
        mean = (seen.mean - balance.centre) / balance.divisor
        assert linear.bias is not None
        bias = linear.bias + mean @ (linear.weight - codes.float() * weight_scale)  # takes out the average error
        return Rounded(self.format, balance.grid, codes, weight_scale, bias)

    def _balance(self, name: str, seen: Statistics, earlier: dict[str, Statistics]) -> Balance:
        """Choose the layer's balance, and make whatever feeds the layer produce the balanced input."""
        _, index, kind = name.split(".", 2)
        block, weight = self.network.blocks[int(index)], self._float[name].weight
        assert isinstance(block, Block)
        if kind == "mlp.fc2" and self.network.arch.activation != "swiglu":
            return balance_gelu_output(weight, seen, self.format)
        balance = balance_linear_input(weight, seen, self.format, centred=kind != "mlp.fc2")
        if kind in ("attn.qkv", "mlp.fc1"):
            norm = block.norm1 if kind == "attn.qkv" else block.norm2
            norm.weight, norm.bias = norm.weight / balance.divisor, (norm.bias - balance.centre) / balance.divisor
            if kind == "attn.qkv" and block.attn.query is not None:
                _read_balanced(block.attn.query, balance)
        else:
            # V and SwiGLU's value are the last columns of their layers. Attention's weights sum to one, so an offset
            # passes through it too.
            feeder = f"blocks.{index}.{'attn.qkv' if kind == 'attn.proj' else 'mlp.fc1'}"
            linear, columns = self._float[feeder], slice(-len(weight), None)
            assert linear.bias is not None
            linear.weight[:, columns] /= balance.divisor
            linear.bias[columns] = (linear.bias[columns] - balance.centre) / balance.divisor
            earlier[feeder].sensitivity[columns] *= balance.divisor.square()
        return balance


def _read_balanced(linear: Linear, balance: Balance) -> None:
    assert linear.bias is not None
    linear.bias = linear.bias + balance.centre @ linear.weight
    linear.weight = linear.weight * balance.divisor[:, None]


def _linear(network: Network, name: str) -> Linear:
    layer = network.get_submodule(name)
    assert isinstance(layer, Linear)
    return layer
