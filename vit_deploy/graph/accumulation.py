"""Rewrites matrix products into the arithmetic of TensorRT's kernels, so that a CPU run meets the same dangers.

In FP16, TensorRT may keep a product's running sum in FP16 too. Its fused attention also sums V under weights whose
largest is 1, and divides by their total only at the end, so that sum can be as many times V as there are tokens.
"""

import math
from collections.abc import Collection
from itertools import pairwise

import onnx_ir as ir

from vit_deploy.artefact.layer_names import ATTENTION, WHOLE_MODEL
from vit_deploy.graph.replacement import Replacement
from vit_deploy.graph.storage import tensor_of
from vit_deploy.graph.trace import layer_of

_TENSOR_CORE_DEPTH = 16  # products that one instruction adds before it rounds
_LINEAR_STEP = 256  # rounding a linear layer after every 16 would make the simulation twice as slow
_FREE_STEPS = 8


def attention_softmaxes(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    """Those in float. The 8-bit kernel has its own arithmetic, which the Q/DQ nodes spell out."""
    return [
        node
        for node in model.graph
        if node.op_type == "Softmax" and node.outputs[0].dtype == dtype
        if layer_of(node).endswith(ATTENTION) or (layer_of(node).startswith(WHOLE_MODEL) and _is_attention(node))
        if node.successors()[0].op_type != "QuantizeLinear"
    ]


def _is_attention(softmax: ir.Node) -> bool:
    """In a model that is taken whole no name says so, but the products on either side do."""
    scores, before = softmax.inputs[0], softmax.predecessors()[0]
    while before.op_type in ("Add", "Mul", "Div") and before.predecessors():
        before = before.predecessors()[0]
    readers = [(node.op_type, index) for node, index in softmax.outputs[0].uses()]
    is_sized = all(value and value.shape and value.shape.is_static(-1) for value in before.inputs[:1])
    is_last_axis = scores and scores.shape and softmax.attributes.get_int("axis", -1) in (-1, len(scores.shape) - 1)
    return bool(before.op_type == "MatMul" and readers == [("MatMul", 0)] and is_sized and is_last_axis)


def linear_products(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    """Returns the products whose weights have that type. That leaves out 8-bit ones, which sum in 32 bits."""
    return [
        node
        for node in model.graph
        if node.op_type in ("MatMul", "Gemm") and (weight := node.inputs[1]) is not None
        if weight.is_initializer() and weight.dtype == dtype and len(tensor_of(weight).shape) == 2
    ]


def sum_in_fp16(model: ir.Model, products: Collection[ir.Node]) -> None:
    """Makes linear layers that compute in FP32 round their running sums to FP16, in place."""
    for product in products:
        left, right, *bias = product.inputs
        assert left is not None and right is not None
        steps = _Steps(model.graph, product)
        if product.attributes.get_int("transA", 0):
            left = steps.op("Transpose", left)
        transposed = product.attributes.get_int("transB", 0)
        depth = _size(right, -1 if transposed else -2)
        total = steps.accumulated(left, steps.op("Transpose", right) if transposed else right, depth, _LINEAR_STEP)
        if (alpha := product.attributes.get_float("alpha", 1.0)) != 1:
            total = steps.times(total, alpha)
        for addend in filter(None, bias):
            total = steps.op("Add", total, steps.times(addend, product.attributes.get_float("beta", 1.0)))
        steps.finish(total)


def as_fused(model: ir.Model, softmaxes: Collection[ir.Node], *, in_fp16: bool) -> None:
    """Rewrites attention that computes in FP32 as the fused kernel runs it, in place. Casts may lie within it."""
    for softmax in softmaxes:
        scores, mixing = softmax.inputs[0], _product_after(softmax)
        assert scores is not None and mixing.inputs[1] is not None
        steps = _Steps(model.graph, mixing)
        last = steps.constant([-1])
        weights = steps.op("Exp", steps.op("Sub", scores, steps.op("ReduceMax", scores, last)))
        if in_fp16 and not (scores.shape and scores.shape.is_static(-1)):
            sums = steps.accumulated_over_any_depth(steps.rounded(weights), mixing.inputs[1])
        elif in_fp16:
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


class _Steps(Replacement):
    """FP32 nodes that round as FP16 arithmetic does."""

    def rounded(self, value: ir.Value) -> ir.Value:
        return self.op("Cast", self.op("Cast", value, to=ir.DataType.FLOAT16), to=ir.DataType.FLOAT)

    def accumulated(self, left: ir.Value, right: ir.Value, depth: int, step: int = _TENSOR_CORE_DEPTH) -> ir.Value:
        """Multiplies `step` terms at a time, and rounds the sum to FP16 after each step.

        A step that stands for n instructions gets sqrt(n) times its own rounding error, which is what n independent
        roundings add up to. Its sign is reversed, or rounding the result would take much of it back.
        """
        sizes = [min(step, depth - start) for start in range(0, depth, step)]
        lefts, rights = (
            self.ops("Split", (value, self.constant(sizes)), {"axis": axis}, len(sizes))
            for value, axis in ((left, -1), (right, -2))
        )
        total = None
        for size, *pair in zip(sizes, lefts, rights, strict=True):
            exact = self.op("MatMul", *pair)
            exact = exact if total is None else self.op("Add", total, exact)
            total = self.rounded(exact)
            if (roundings := math.ceil(size / _TENSOR_CORE_DEPTH)) > 1:
                total = self.op("Add", exact, self.times(self.op("Sub", exact, total), math.sqrt(roundings)))
        assert total is not None
        return total

    def accumulated_over_any_depth(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Does the same where the depth follows the image's size, in a fixed number of steps that grow with it."""
        depth, count = self.op("Shape", left, start=-1), self.constant([_FREE_STEPS])
        instructions = self.times(self.op("Cast", depth, to=ir.DataType.FLOAT), 1 / _TENSOR_CORE_DEPTH / _FREE_STEPS)
        spread = self.op("Sqrt", instructions)
        ends = [self.op("Div", self.op("Mul", depth, self.constant([n])), count) for n in range(_FREE_STEPS + 1)]
        total = None
        for start, end in pairwise(ends):
            pair = (
                self.op("Slice", value, start, end, self.constant([axis])) for value, axis in ((left, -1), (right, -2))
            )
            exact = self.op("MatMul", *pair)
            exact = exact if total is None else self.op("Add", total, exact)
            total = self.op("Add", exact, self.op("Mul", self.op("Sub", exact, self.rounded(exact)), spread))
        assert total is not None
        return total


def attention_layers(softmax: ir.Node) -> tuple[str, ...]:
    """Returns the layers of the nodes from one of attention's products to the other. Most graphs give them all one."""
    nodes = [_product_after(softmax), softmax]
    while nodes[-1].op_type != "MatMul":
        nodes.append(nodes[-1].predecessors()[0])
    return tuple(dict.fromkeys(map(layer_of, reversed(nodes))))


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
