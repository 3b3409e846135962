"""The form in which TensorRT needs an 8-bit weight's scales: one for the tensor, and the channels' ratios afterwards.

Given a scale for each channel, TensorRT-RTX writes the product's unscaled sums to an FP16 tensor, which they overflow,
and runs a product that feeds a Split in FP16.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.engine.library import Library

_LARGEST_RATIO = 1024
_SMALLEST_NORMAL_FP16 = 2.0**-14


def common_scale(scales: NDArray[Any]) -> float:
    """A power of two, so that the ratios are exact; near a typical channel's, so that the product is of usual size."""
    wide = scales.astype(np.float64)
    return 2.0 ** math.floor(math.log2(max(np.median(wide), wide.max() / _LARGEST_RATIO, _SMALLEST_NORMAL_FP16)))


def split_channel_scales(library: Library, network: Any) -> list[NDArray[Any]]:
    """Bring a parsed graph with a scale for each channel into that form. The build needs the returned arrays alive."""
    trt = library.trt
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    writers = {layer.get_output(0).name: layer for layer in layers if layer.num_outputs}
    readers = defaultdict(list)
    for layer in layers:
        for index in range(layer.num_inputs):
            if (tensor := layer.get_input(index)) is not None:
                readers[tensor.name].append((layer, index))
    held = []

    def constant(values: NDArray[Any]) -> Any:
        held.append(values)
        return library.checked(network.add_constant(values.shape, trt.Weights(values)), "add a scale").get_output(0)

    def replace(old: Any, new: Any) -> None:
        for reader, index in readers[old.get_output(0).name]:
            reader.set_input(index, library.checked(new, f"rescale {old.name}").get_output(0))

    for layer in layers:
        if layer.type != trt.LayerType.DEQUANTIZE or not len(layer.get_input(1).shape):
            continue
        if readers[layer.get_output(0).name][0][0].type == trt.LayerType.CONVOLUTION:  # its kernel scales each channel
            continue
        stored, product = writers[layer.get_input(1).name], layer
        stored.__class__ = trt.IConstantLayer  # the bindings' way to cast a layer
        scales = np.array(stored.weights)
        common = common_scale(scales)
        while product.type != trt.LayerType.MATRIX_MULTIPLY:  # the parser broadcasts the weight on the way
            product = readers[product.get_output(0).name][0][0]
        sums = product.get_output(0)
        ratios = (scales / common).astype(scales.dtype).reshape(*[1] * (len(sums.shape) - 1), -1)
        replace(layer, network.add_dequantize(layer.get_input(0), constant(np.array(common, scales.dtype)), sums.dtype))
        replace(product, network.add_elementwise(sums, constant(ratios), trt.ElementWiseOperation.PROD))
    return held
