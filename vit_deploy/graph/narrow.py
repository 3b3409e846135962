"""Writes a narrow float type into a graph, and evaluates such a graph with that type's real rounding and overflow."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common as passes

from vit_deploy.artefact.precisions import FloatType
from vit_deploy.graph.accumulation import as_fused, attention_softmaxes, linear_products, sum_in_fp16
from vit_deploy.graph.storage import read, tensor_of
from vit_deploy.graph.trace import layer_of, name_nodes

FLOAT = ir.DataType.FLOAT
_ALWAYS_FP32 = ("Constant", "ConstantOfShape", "Range")  # an attribute sets their type, or they have no narrow form


def narrowed(model: ir.Model, float_type: FloatType, keep_fp32: Collection[str]) -> ir.Model:
    """A copy in which every layer but `keep_fp32` computes in that type. Inputs and outputs keep their types."""
    model = model.clone()
    graph = model.graph
    narrow, converter = ir.DataType[float_type.onnx_type], _Converter(graph, float_type)
    for node in list(graph):
        dtype = FLOAT if layer_of(node) in keep_fp32 or node.op_type in _ALWAYS_FP32 else narrow
        if node.op_type == "Cast":  # takes either float type as it comes
            if dtype == ir.DataType.BFLOAT16 and node.inputs[0] in graph.inputs:
                continue  # TensorRT converts uint8 only to FP32 or FP16
            if node.attributes["to"].as_int() == FLOAT:
                node.attributes["to"] = ir.AttrInt64("to", dtype)
        else:
            converter.convert_inputs(node, dtype)
        for output in node.outputs:
            if output.dtype == FLOAT:
                output.type = ir.TensorType(dtype)
    for index, output in enumerate(list(graph.outputs)):
        if output.dtype == narrow:
            name, output.name = output.name, f"{output.name}.{float_type.precision}"
            graph.outputs[index] = converter.converted(output, FLOAT)
            graph.outputs[index].name = name
    passes.RemoveUnusedNodesPass()(model)
    name_nodes(model)
    return model


def widen(model: ir.Model, float_type: FloatType, layers: Collection[str]) -> None:
    """Makes these layers of a narrowed graph compute in FP32, in place. Their weights keep their rounding."""
    graph, narrow = model.graph, ir.DataType[float_type.onnx_type]
    converter = _Converter(graph, float_type)
    widened: set[ir.Value] = set()
    for node in list(graph):
        if layer_of(node) not in layers:
            for index, value in enumerate(node.inputs):
                if value is not None and value in widened and node.op_type != "Cast":
                    node.replace_input_with(index, converter.converted(value, narrow, node))
            continue
        if node.op_type != "Cast":
            converter.convert_inputs(node, FLOAT)
        elif node.attributes["to"].as_int() == narrow:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
        for output in node.outputs:
            if output.dtype == narrow:
                output.type = ir.TensorType(FLOAT)
                widened.add(output)
    passes.RemoveUnusedNodesPass()(model)


def with_rounding(model: ir.Model, float_type: FloatType) -> ir.Model:
    """A copy that computes each node in FP32 and rounds its result, and in FP16 each product's running sum too.

    ONNX Runtime's CPU provider would otherwise carry FP32 from node to node and hide overflow. Run it unoptimised.
    """
    if not float_type.is_narrow:
        return model
    model = model.clone()
    graph = model.graph
    narrow = ir.DataType[float_type.onnx_type]
    fused = attention_softmaxes(model, narrow)
    linears = linear_products(model, ir.DataType.FLOAT16)
    converter = _Converter(graph, float_type, convert_weights=False)
    for node in list(graph):
        if node.op_type == "Cast":
            continue
        converter.convert_inputs(node, FLOAT)
        for output in node.outputs:
            if output.dtype == narrow:
                readers = list(output.uses())
                output.type = ir.TensorType(FLOAT)
                rounded = converter.converted(output, narrow)
                for reader, index in readers:
                    reader.replace_input_with(index, rounded)
    as_fused(model, fused, in_fp16=narrow == ir.DataType.FLOAT16)
    sum_in_fp16(model, linears)
    passes.RemoveUnusedNodesPass()(model)
    name_nodes(model)
    return model


class _Converter:
    """Makes at most one copy of a value in the other float type."""

    def __init__(self, graph: ir.Graph, float_type: FloatType, *, convert_weights: bool = True) -> None:
        self._names = {FLOAT: "fp32", ir.DataType[float_type.onnx_type]: float_type.precision}
        self._graph = graph
        self._convert_weights = convert_weights
        self._copies: dict[ir.Value, ir.Value] = {}
        self._taken = {*graph.initializers, *(output.name for node in graph for output in node.outputs)}

    def convert_inputs(self, node: ir.Node, dtype: ir.DataType) -> None:
        for index, value in enumerate(node.inputs):
            wanted = FLOAT if node.op_type == "Resize" and index else dtype  # its scales have no other type
            if value is not None and value.dtype in self._names and value.dtype != wanted:
                node.replace_input_with(index, self.converted(value, wanted, node))

    def converted(self, value: ir.Value, dtype: ir.DataType, reader: ir.Node | None = None) -> ir.Value:
        if value not in self._copies:
            name = f"{value.name}.{self._names[dtype]}"
            while name in self._taken:  # by an earlier conversion of this graph
                name += "_"
            self._taken.add(name)
            copy = self._copies[value] = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
            if value.is_initializer() and self._convert_weights:
                source = tensor_of(value)
                copy.const_value = ir.LazyTensor(
                    lambda: ir.tensor(read(source, dtype.numpy())), dtype, ir.Shape(source.shape.numpy())
                )
                self._graph.register_initializer(copy)
            elif reader is not None:
                self._graph.insert_before(reader, ir.node("Cast", [value], {"to": dtype}, outputs=[copy]))
            else:
                producer = value.producer()
                assert producer is not None
                self._graph.insert_after(producer, ir.node("Cast", [value], {"to": dtype}, outputs=[copy]))
        return self._copies[value]
