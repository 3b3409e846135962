"""ONNX Runtime's own operators, which our INT8 graphs for the CPU use, in forms that OpenVINO has fast kernels for.

Left to itself, it would run the 8-bit products in float.
"""

from typing import Any

import numpy as np


def extensions(openvino: Any) -> list[Any]:
    from openvino.frontend.onnx import ConversionExtension

    op = openvino.opset13

    def product(node: Any) -> list[Any]:
        codes, weight, scale, weight_scales, zero = (node.get_input(index) for index in range(5))
        values = op.multiply(op.subtract(op.convert(codes, "f32"), op.convert(zero, "f32")), scale)
        weights = op.multiply(op.convert(weight, "f32"), weight_scales)
        return op.add(op.matmul(values, weights, False, False), node.get_input(6)).outputs()

    def attention(node: Any) -> list[Any]:
        heads, swap = node.get_attribute("num_heads"), [0, 2, 1, 3]
        width = node.get_input(0).get_partial_shape()[2].get_length()
        q, k, v = (
            op.transpose(op.reshape(node.get_input(index), [0, 0, heads, width // heads], True), swap)
            for index in range(3)
        )
        scores = op.matmul(q, k, False, True)
        if node.get_input_size() > 5:
            scores = op.add(scores, node.get_input(5))
        mixed = op.matmul(op.softmax(scores, 3), v, False, False)
        return op.reshape(op.transpose(mixed, swap), np.array([0, 0, width]), True).outputs()

    converters = {"MatMulIntegerToFloat": product, "MultiHeadAttention": attention}
    return [ConversionExtension(name, "com.microsoft", converter) for name, converter in converters.items()]
