"""ONNX Runtime's own operators, which our INT8 graphs for the CPU use, in forms that OpenVINO has fast kernels for.

Left to itself, it would run the 8-bit products in float.
"""

from typing import Any

from vit_deploy.system.cpus import saturates_8_bit_sums


def extensions(openvino: Any) -> list[Any]:
    from openvino.frontend.onnx import ConversionExtension

    op = openvino.opset13
    operands: dict[str, list[Any]] = {}  # of each product, by its name

    def as_matrices(values: Any, weight: Any, weight_scales: Any, bias: Any) -> Any:
        return op.add(op.matmul(values, op.multiply(op.convert(weight, "f32"), weight_scales), False, False), bias)

    def as_convolution(values: Any, weight: Any, weight_scales: Any, bias: Any) -> Any:
        """Without VNNI, OpenVINO's 8-bit matrix product is slower than its float one, and its convolution is faster."""
        inputs, outputs = weight.get_shape()
        pixels = op.transpose(op.reshape(values, [1, 1, -1, inputs], False), [0, 3, 1, 2])
        codes = op.reshape(op.transpose(weight, [1, 0]), [outputs, inputs, 1, 1], False)
        kernel = op.multiply(op.convert(codes, "f32"), op.reshape(weight_scales, [-1, 1, 1, 1], False))
        sums = op.convolution(pixels, kernel, strides=[1, 1], pads_begin=[0, 0], pads_end=[0, 0], dilations=[1, 1])
        result = op.transpose(op.add(sums, op.reshape(bias, [1, -1, 1, 1], False)), [0, 2, 3, 1])
        rows = op.slice(op.shape_of(values), [0], [-1], [1])
        return op.reshape(result, op.concat([rows, op.constant([outputs], openvino.Type.i64)], 0), False)

    multiplied = as_convolution if saturates_8_bit_sums() else as_matrices

    def product(node: Any) -> list[Any]:
        codes, weight, scale, weight_scales, zero = (node.get_input(index) for index in range(5))
        values = op.multiply(op.subtract(op.convert(codes, "f32"), op.convert(zero, "f32")), scale)
        parts = [values, weight, weight_scales, node.get_input(6)]
        result = multiplied(*parts)
        operands[result.get_name()] = parts
        return result.outputs()

    def unsplit(part: Any, width: int) -> Any:
        """A share of one product as a product of its own, since a Split would copy it."""
        split = part.get_node()
        if "Split" not in split.get_type_name() or not (
            found := operands.get(split.input_value(0).get_node().get_name())
        ):
            return part
        columns = slice(part.get_index() * width, (part.get_index() + 1) * width)
        return multiplied(found[0], *(op.constant(each.get_node().data[..., columns].copy()) for each in found[1:]))

    def attention(node: Any) -> list[Any]:
        heads, swap = node.get_attribute("num_heads"), [0, 2, 1, 3]
        width = node.get_input(0).get_partial_shape()[2].get_length()
        q, k, v = (
            op.transpose(op.reshape(unsplit(node.get_input(index), width), [0, 0, heads, width // heads], True), swap)
            for index in range(3)
        )
        scores = op.matmul(q, k, False, True)
        if node.get_input_size() > 5:
            scores = op.add(scores, node.get_input(5))
        mixed = op.matmul(op.softmax(scores, 3), v, False, False)
        return op.reshape(op.transpose(mixed, swap), [0, 0, width], True).outputs()

    converters = {"MatMulIntegerToFloat": product, "MultiHeadAttention": attention}
    return [ConversionExtension(name, "com.microsoft", converter) for name, converter in converters.items()]
