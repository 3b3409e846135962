"""Spells GridSample out in gathers, for a TensorRT whose own kernel is silently wrong (NVIDIA/TensorRT#4813).

Each output is a weighted sum of the pixels near its place. The places and weights are worked out in FP32.
"""

from collections.abc import Collection
from functools import partial, reduce
from itertools import product

import onnx_ir as ir

from vit_deploy.graph.replacement import Replacement
from vit_deploy.graph.trace import layer_of

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
# Keys' kernel with a = -0.75, as polynomials in the distance with the highest power first: up to 1, and from 1 to 2.
_CUBIC_NEAR, _CUBIC_FAR = (1.25, -2.25, 0, 1), (-0.75, 3.75, -6, 3)

_Tap = tuple[ir.Value, ir.Value]  # along one axis: a pixel's index, and its weight


def sampling_layers(model: ir.Model) -> list[str]:
    return list(dict.fromkeys(layer_of(node) for node in model.graph if node.op_type == "GridSample"))


def gather_samples(model: ir.Model, layers: Collection[str]) -> None:
    """Replaces these layers' GridSample nodes, in place. TensorRT takes only those on images."""
    for node in [node for node in model.graph if node.op_type == "GridSample" and layer_of(node) in layers]:
        new = Replacement(model.graph, node)
        image, grid = (new.op("Cast", value, to=FLOAT) for value in node.inputs if value is not None)
        height, width = (new.op("Shape", image, start=axis, end=axis + 1) for axis in (2, 3))
        x, y = new.ops("Split", [grid], {"axis": -1, "num_outputs": 2}, 2)  # each is [batch, rows, columns, 1]
        pixels = new.op("Transpose", new.op("Reshape", image, new.constant([0, 0, -1])), perm=[0, 2, 1])
        terms = []
        for (row, down), (column, across) in product(_taps(new, node, y, height), _taps(new, node, x, width)):
            index = new.op("Add", new.op("Mul", row, width), column)
            terms.append(new.op("Mul", new.op("GatherND", pixels, index, batch_dims=1), new.op("Mul", down, across)))
        total = new.op("Transpose", reduce(partial(new.op, "Add"), terms), perm=[0, 3, 1, 2])
        new.finish(new.op("Cast", total, to=node.outputs[0].dtype or FLOAT))


def _taps(new: Replacement, node: ir.Node, normalised: ir.Value, length: ir.Value) -> list[_Tap]:
    padding, aligned = node.attributes.get_string("padding_mode", "zeros"), node.attributes.get_int("align_corners", 0)
    size = new.op("Cast", length, to=FLOAT)
    last, span = new.plus(size, -1), new.plus(size, -1 if aligned else 0)
    place = new.plus(new.op("Mul", new.times(new.plus(normalised, 1), 0.5), span), 0 if aligned else -0.5)
    taps = []
    for index, weight in _neighbours(new, place, node.attributes.get_string("mode", "linear")):
        if padding == "reflection":
            period = new.op("Max", new.times(span, 2), new.number(1))
            laps = new.op("Floor", new.op("Div", new.plus(index, 0.5), period))  # the half keeps clear of rounding
            ahead = new.op("Sub", index, new.op("Mul", laps, period))
            index = new.op("Min", ahead, new.op("Sub", new.plus(period, 0 if aligned else -1), ahead))
        inside = new.op("Min", new.op("Max", index, new.number(0)), last)
        if padding == "zeros":
            weight = new.op("Mul", weight, new.op("Cast", new.op("Equal", inside, index), to=FLOAT))
        taps.append((new.op("Cast", inside, to=INT64), weight))
    return taps


def _neighbours(new: Replacement, place: ir.Value, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [(new.op("Round", place), new.number(1))]
    below = new.op("Floor", place)
    past = new.op("Sub", place, below)
    short = new.op("Sub", new.number(1), past)
    if mode == "linear":
        return [(below, short), (new.plus(below, 1), past)]
    distances = {-1: new.plus(past, 1), 0: past, 1: short, 2: new.plus(short, 1)}
    return [
        (new.plus(below, step), _polynomial(new, _CUBIC_NEAR if step in (0, 1) else _CUBIC_FAR, distance))
        for step, distance in distances.items()
    ]


def _polynomial(new: Replacement, coefficients: tuple[float, ...], x: ir.Value) -> ir.Value:
    value = new.number(coefficients[0])
    for coefficient in coefficients[1:]:
        value = new.plus(new.op("Mul", x, value), coefficient)
    return value
