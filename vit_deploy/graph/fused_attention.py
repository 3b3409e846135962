"""Rewrites attention into the arithmetic of TensorRT's fused kernel, so that a CPU run meets the same dangers.

The kernel sums V under weights whose largest is 1, and divides by their total only at the end, so its sum can be as
many times V as there are tokens. In FP16 it also accumulates both products in FP16.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from vit_deploy.artefact.layer_names import ATTENTION
from vit_deploy.graph.trace import layer_of

_TENSOR_CORE_DEPTH = 16  # products that one instruction adds before it rounds


def attention_softmaxes(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    """Those in float. The 8-bit kernel has its own arithmetic, which the Q/DQ nodes spell out."""
    return [
        node
        for node in model.graph
        if node.op_type == "Softmax" and layer_of(node).endswith(ATTENTION) and node.outputs[0].dtype == dtype
        if node.successors()[0].op_type != "QuantizeLinear"
    ]


def as_fused(model: ir.Model, softmaxes: Collection[ir.Node], *, in_fp16: bool) -> None:
    """In place, on nodes that compute in FP32. Casts may stand between them."""
    for softmax in softmaxes:
        scores, mixing = softmax.inputs[0], _product_after(softmax)
        assert scores is not None and mixing.inputs[1] is not None
        steps = _Steps(model.graph, mixing)
        last = steps.constant([-1])
        weights = steps.op("Exp", steps.op("Sub", scores, steps.op("ReduceMax", scores, last)))
        if in_fp16:
            sums = steps.accumulated(steps.rounded(weights), mixing.inputs[1], _size(scores, -1))
        else:
            sums = steps.op("MatMul", weights, mixing.inputs[1])
        steps.finish(steps.op("Div", sums, steps.op("ReduceSum", weights, last)))
        if in_fp16:
            scoring = _product_before(softmax)
            q, k = scoring.inputs
            assert q is not None and k is not None
            steps = _Steps(model.graph, scoring)
            steps.finish(steps.accumulated(q, k, _size(q, -1)))


class _Steps:
    """New FP32 nodes that take the place of one old node, in its layer."""

    def __init__(self, graph: ir.Graph, replaced: ir.Node) -> None:
        self._graph, self._replaced, self._count = graph, replaced, 0

    def op(self, kind: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        return self._add(kind, inputs, attributes, 1)[0]

    def constant(self, values: list[int]) -> ir.Value:
        value = ir.val(self._name(), const_value=ir.tensor(np.array(values, np.int64)))
        self._graph.register_initializer(value)
        return value

    def rounded(self, value: ir.Value) -> ir.Value:
        narrow = self.op("Cast", value, to=ir.DataType.FLOAT16)
        narrow.dtype = ir.DataType.FLOAT16
        return self.op("Cast", narrow, to=ir.DataType.FLOAT)

    def accumulated(self, left: ir.Value, right: ir.Value, depth: int) -> ir.Value:
        sizes = [min(_TENSOR_CORE_DEPTH, depth - start) for start in range(0, depth, _TENSOR_CORE_DEPTH)]
        lefts, rights = (
            self._add("Split", (value, self.constant(sizes)), {"axis": axis}, len(sizes))
            for value, axis in ((left, -1), (right, -2))
        )
        total = self.rounded(self.op("MatMul", lefts[0], rights[0]))
        for pair in zip(lefts[1:], rights[1:], strict=True):
            total = self.rounded(self.op("Add", total, self.op("MatMul", *pair)))
        return total

    def finish(self, result: ir.Value) -> None:
        result.shape = self._replaced.outputs[0].shape
        self._replaced.outputs[0].replace_all_uses_with(result)
        self._graph.remove(self._replaced, safe=True)

    def _add(self, kind: str, inputs: tuple[ir.Value, ...], attributes: dict[str, int], count: int) -> list[ir.Value]:
        outputs = [ir.val(self._name(), ir.DataType.FLOAT) for _ in range(count)]
        self._graph.insert_before(self._replaced, ir.node(kind, inputs, attributes, outputs=outputs, name=self._name()))
        return outputs

    def _name(self) -> str:
        self._count += 1
        return f"{self._replaced.name}.fused{self._count}"


def _product_after(node: ir.Node) -> ir.Node:
    while node.op_type != "MatMul":
        node = node.successors()[0]
    return node


def _product_before(node: ir.Node) -> ir.Node:
    while node.op_type != "MatMul":
        node = node.predecessors()[0]  # the scores come first in the Add of a merged graph's bias
    return node


def _size(value: ir.Value, axis: int) -> int:
    assert value.shape is not None
    size = value.shape[axis]
    assert isinstance(size, int)
    return size
