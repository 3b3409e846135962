"""Attention in 8 bits, in the pattern that TensorRT fuses: Q/DQ on Q, on K transposed, on V and after the softmax.

The projection's own input quantizer is the last one that the pattern needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from vit_deploy.network.layers import Scores, attention_weights
from vit_deploy.network.vit import Network
from vit_deploy.quantize.balance import FP8_HEADROOM, HEADROOM, input_scale
from vit_deploy.quantize.formats import Format
from vit_deploy.quantize.linear import InputGrid
from vit_deploy.quantize.quantizer import Quantizer
from vit_deploy.quantize.statistics import first_order_error, observe

_IMAGES = 16
# In INT8 a step of 1/127 rounds most weights to zero, and a finer one clips the few that dominate.
_CEILINGS = (1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.125, 0.09, 0.06)


@dataclass(frozen=True)
class AttentionScales:
    q: float
    k: float
    v: float
    weights: float  # the softmax's output
    sensitivity: float  # the 1 - cosine that it adds, to first order


class QuantizedScores(Scores):
    def __init__(self, heads: int, scales: AttentionScales, format: Format) -> None:
        super().__init__(heads)
        self.q, self.k, self.v, self.weights = (
            Quantizer(InputGrid(scale), format) for scale in (scales.q, scales.k, scales.v, scales.weights)
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        # Calling `forward` itself keeps the quantizers' nodes in this layer.
        weights = attention_weights(self.q.forward(q), self.k.forward(k.transpose(2, 3)), bias)
        return self.weights.forward(weights) @ self.v.forward(v)


def calibrate_attention(
    network: Network, layers: Sequence[str], paths: Sequence[Path], format: Format
) -> dict[str, AttentionScales]:
    """On the smoothed network, whose V is centred: weight that rounding loses then pulls towards nothing."""
    ceilings = _CEILINGS if format.is_integer else _CEILINGS[:1]
    steps = [input_scale(ceiling / format.weight_limit, format) for ceiling in ceilings]
    headroom = HEADROOM if format.is_integer else FP8_HEADROOM
    reach = {name: torch.zeros(3) for name in layers}
    sensitivity = {name: torch.zeros(len(steps)) for name in layers}

    def scales(name: str) -> list[float]:
        return [input_scale(headroom * float(most) / format.weight_limit, format) for most in reach[name]]

    def add(name: str, packed: Tensor, y: Tensor, gradient: Tensor, _: None, sizes: Tensor | None) -> None:
        layer = network.get_submodule(name)
        assert isinstance(layer, Scores)
        parts = layer.by_head(packed, None)
        reach[name] = reach[name].maximum(torch.stack([part.abs().max() for part in parts]).cpu())
        q, k, v = (format.round_inputs(part / scale) * scale for part, scale in zip(parts, scales(name), strict=True))
        weights = attention_weights(q, k.transpose(2, 3), None if sizes is None else sizes.log().mT[:, None])
        for index, step in enumerate(steps):
            mixed = (format.round_inputs(weights / step) @ v * step).transpose(1, 2).flatten(2)
            sensitivity[name][index] += first_order_error(mixed - y, gradient) / len(paths[:_IMAGES])

    observers = {network.get_submodule(name): partial(add, name) for name in layers}
    observe(network, observers, paths[:_IMAGES], "Calibrating attention")
    found = {}
    for name in layers:
        (q, k, v), best = scales(name), int(sensitivity[name].argmin())
        found[name] = AttentionScales(q, k, v, steps[best], float(sensitivity[name][best]))
    return found
