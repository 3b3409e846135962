"""Takes layers of a finished graph out of 8 bits. Their weights keep their rounding, and their inputs lose theirs."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from vit_deploy.graph.storage import Arrays, read, tensor_of
from vit_deploy.graph.trace import layer_of


def dequantize(model: ir.Model, layers: Collection[str], neuron_copies: Mapping[str, int], corrections: Arrays) -> None:
    """Changes the graph in place. The `corrections` are the parts of the biases that made up for the rounding."""
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear" and layer_of(node) in layers]:
        codes = node.inputs[0]
        assert codes is not None
        if quantizer := codes.producer():
            assert quantizer.inputs[0] is not None
            node.outputs[0].replace_all_uses_with(quantizer.inputs[0])
        elif any(reader.op_type == "Conv" for reader in node.successors()):
            _store_conv_in_float(model.graph, node)
        else:
            result = _store_in_float(model.graph, node, neuron_copies.get(layer_of(node), 0))
            if (correction := corrections.get(layer_of(node))) is not None:
                _take_from_bias(model.graph, result, correction)
    passes.RemoveUnusedNodesPass()(model)


def _store_conv_in_float(graph: ir.Graph, node: ir.Node) -> None:
    codes, scale = (tensor_of(value) for value in node.inputs[:2] if value is not None)
    values = (read(codes, np.float32) * read(scale, np.float32)[:, None, None, None]).astype(scale.dtype.numpy())
    weight = ir.val(f"{layer_of(node)}.float_weight", scale.dtype, values.shape, const_value=ir.tensor(values))
    graph.register_initializer(weight)
    node.outputs[0].replace_all_uses_with(weight)


def _store_in_float(graph: ir.Graph, node: ir.Node, copies: int) -> ir.Value:
    """The channels' scales move into the weight, so that the product can absorb its bias like any in float."""
    codes, scale = node.inputs[:2]
    (product,) = node.successors()
    (scaling,) = product.successors()
    ratios = next(value for value in scaling.inputs if value is not product.outputs[0])
    assert codes is not None and scale is not None and ratios is not None and scaling.op_type == "Mul"
    stored, *factors = map(tensor_of, (codes, scale, ratios))
    dtype, shape = factors[0].dtype, ir.Shape(stored.shape.numpy())

    def compute() -> ir.TensorProtocol:
        weight = read(stored, np.float32) * read(factors[0], np.float32) * read(factors[1], np.float32)
        weight[len(weight) - copies :] = 0  # a neuron that no longer saturates needs no copies
        return ir.tensor(weight.astype(dtype.numpy()))

    weight = ir.val(f"{layer_of(node)}.float_weight", dtype, shape, const_value=ir.LazyTensor(compute, dtype, shape))
    graph.register_initializer(weight)
    node.outputs[0].replace_all_uses_with(weight)
    scaling.outputs[0].replace_all_uses_with(product.outputs[0])
    graph.remove(scaling, safe=True)
    return product.outputs[0]


def _take_from_bias(graph: ir.Graph, sums: ir.Value, correction: NDArray[Any]) -> None:
    (adding,) = sums.consumers()
    index, bias = next((index, value) for index, value in enumerate(adding.inputs) if value is not sums)
    assert bias is not None and adding.op_type == "Add"
    stored = tensor_of(bias)
    plain = ir.tensor((read(stored, np.float32) - correction).astype(stored.dtype.numpy()))
    value = ir.val(f"{layer_of(adding)}.float_bias", stored.dtype, bias.shape, const_value=plain)
    graph.register_initializer(value)
    adding.replace_input_with(index, value)
