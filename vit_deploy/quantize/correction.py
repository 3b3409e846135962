"""Measures the part of each INT8 layer's error that its bias can take back.

A token that is much the same in every image, as the class token is in early blocks, is rounded the same way each time.
So is the dip of GELU below zero, where a step is coarse. Such errors add up over the tokens instead of averaging out.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from vit_deploy.network.vit import Network
from vit_deploy.quantize.statistics import observe

_IMAGES = 16


def mean_errors(
    network: Network, in_8_bits: Mapping[str, Callable[..., Tensor]], paths: Sequence[Path]
) -> dict[str, Tensor]:
    """Returns, for each of the float network's layers, the mean error of what stands for it in 8 bits.

    The tokens are weighted so that taking the mean away leaves the least `first_order_error`.
    """
    sums: dict[str, Tensor] = {}
    totals = dict.fromkeys(in_8_bits, 1e-30)

    def add(name: str, x: Tensor, y: Tensor, gradient: Tensor, *others: Tensor | None) -> None:
        weights = (gradient * (gradient + gradient.sum(1, keepdim=True))).sum(2, keepdim=True)
        sums[name] = (weights * (in_8_bits[name](x, *others) - y)).sum((0, 1)) + sums.get(name, 0)
        totals[name] += float(weights.sum())

    observers = {network.get_submodule(name): partial(add, name) for name in in_8_bits}
    observe(network, observers, paths[:_IMAGES], "Correcting the biases")
    return {name: total / totals[name] for name, total in sums.items()}
