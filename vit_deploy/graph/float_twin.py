"""An INT8 graph for the CPU with its layers in FP32 again, to be timed beside it. Its answers are not proved."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from vit_deploy.graph.replacement import Replacement
from vit_deploy.graph.storage import read, tensor_of


def to_float(model: ir.Model) -> None:
    """Changes the graph in place."""
    for node in list(model.graph):
        if node.op_type == "MatMulIntegerToFloat":
            codes, weight, _, scale, _, _, bias = node.inputs
            assert bias is not None
            new = Replacement(model.graph, node)
            new.finish(
                new.op("Add", new.op("MatMul", _unrounded(codes), _scaled(model.graph, weight, scale, -1)), bias)
            )
        elif node.op_type == "DequantizeLinear":
            codes, scale = node.inputs[:2]
            is_stored = codes is not None and codes.is_initializer()
            node.outputs[0].replace_all_uses_with(
                _scaled(model.graph, codes, scale, 0) if is_stored else _unrounded(codes)
            )
    passes.RemoveUnusedNodesPass()(model)


def _unrounded(codes: ir.Value | None) -> ir.Value:
    quantizer = codes.producer() if codes else None
    assert quantizer is not None and quantizer.inputs[0] is not None
    return quantizer.inputs[0]


def _scaled(graph: ir.Graph, codes: ir.Value | None, scale: ir.Value | None, axis: int) -> ir.Value:
    assert codes is not None and scale is not None
    stored, factors = tensor_of(codes), tensor_of(scale)

    def compute() -> ir.TensorProtocol:
        values = read(stored, np.float32).swapaxes(axis, -1) * read(factors)
        return ir.tensor(np.ascontiguousarray(values.swapaxes(axis, -1)))

    tensor = ir.LazyTensor(compute, ir.DataType.FLOAT, ir.Shape(stored.shape.numpy()))
    weight = ir.val(f"float_weight_{len(graph.initializers)}", tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(weight)
    return weight
