"""A graph's matrix products: how much work each is, and how a small one does without a matrix kernel."""

import math
from collections import Counter

import onnx_ir as ir

from vit_deploy.graph.replacement import Replacement
from vit_deploy.graph.trace import layer_of, name_nodes

SMALL_PRODUCT = 2**23  # multiply-adds for each image. A head of 10,000 classes is about so many.
_PRODUCTS = ("MatMul", "Gemm")


def work_by_layer(model: ir.Model) -> Counter[str]:
    """Returns multiply-adds for one image, as far as the graph states its shapes."""
    work: Counter[str] = Counter()
    for node in model.graph:
        work[layer_of(node)] += _multiply_adds(node)
    return +work


def spell_out_fp32_products(model: ir.Model) -> list[str]:
    """Turns each small FP32 product into a Mul and a sum, in place. Returns the layers of those that are too large."""
    large = []
    for node in [node for node in model.graph if node.op_type in _PRODUCTS]:
        if node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        is_small = _multiply_adds(node) <= SMALL_PRODUCT and not _grows_with_the_image(node, model.graph.inputs[0])
        if all(len(_sizes(value)) > 1 for value in node.inputs[:2]) and is_small:
            _spell_out(model.graph, node)
        else:
            large.append(layer_of(node))
    name_nodes(model)
    return list(dict.fromkeys(large))


def _grows_with_the_image(node: ir.Node, pixels: ir.Value) -> bool:
    batch, *image = pixels.shape or (1,)
    sides = [side for value in (*node.inputs[:2], *node.outputs) for side in (value and value.shape) or ()]
    has_free_sides = not all(isinstance(side, int) for side in image)
    return has_free_sides and any(not isinstance(side, int) and side != batch for side in sides)


def _spell_out(graph: ir.Graph, node: ir.Node) -> None:
    new, (left, right, *bias) = Replacement(graph, node), filter(None, node.inputs)
    left, right = (
        new.op("Transpose", value) if node.attributes.get_int(flag, 0) else value
        for value, flag in ((left, "transA"), (right, "transB"))
    )
    terms = new.op("Mul", new.op("Unsqueeze", left, new.constant([-1])), new.op("Unsqueeze", right, new.constant([-3])))
    total = new.op("ReduceSum", terms, new.constant([-2]), keepdims=0)
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        total = new.times(total, alpha)
    for addend in bias:
        total = new.op("Add", total, new.times(addend, node.attributes.get_float("beta", 1.0)))
    new.finish(total)


def _multiply_adds(node: ir.Node) -> int:
    results = math.prod(_sizes(node.outputs[0]))
    if node.op_type == "Conv":
        return results * math.prod(_sizes(node.inputs[1])[1:])
    if node.op_type in _PRODUCTS and (left := _sizes(node.inputs[0])):
        return results * left[0 if node.attributes.get_int("transA", 0) else -1]
    return 0


def _sizes(value: ir.Value | None) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in (value and value.shape) or ()]
