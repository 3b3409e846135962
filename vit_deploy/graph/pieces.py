"""Cuts a graph into pieces that run alone, with one batch of rows in and one out."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from vit_deploy.artefact.precisions import FloatType
from vit_deploy.graph.narrow import with_rounding
from vit_deploy.graph.storage import Scratch
from vit_deploy.graph.trace import name_nodes

FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Cut:
    """A tensor through which everything before it reaches everything after it."""

    tensor: str
    order: tuple[int, ...]  # of its axes, with the batch first


def find_cuts(model: ir.Model, float_type: FloatType, batch: NDArray[Any], scratch: Scratch) -> list[Cut]:
    """Returns them in order. The `batch` is run, to tell its axis from one of windows."""
    found = [Cut(str(value.name), order) for value in _only_live_tensors(model.graph) if (order := _batch_first(value))]
    if not found:
        return []
    probed = model.clone()
    _end_at(probed.graph, {cut.tensor + ".rows": cut for cut in found})
    name_nodes(probed)
    values = scratch.open(with_rounding(probed, float_type))(batch)
    return [cut for cut, value in zip(found, values.values(), strict=True) if len(value) == len(batch)]


def piece(model: ir.Model, start: Cut | None, end: Cut | None) -> ir.Model:
    """Returns a copy of the nodes between two cuts. None stands for the graph's own input, or its outputs."""
    model = model.clone()
    if end:
        _end_at(model.graph, {"piece_output": end})
    if start:
        _start_at(model.graph, start)
    passes.RemoveUnusedNodesPass()(model)
    if start:
        del model.graph.inputs[0]
    name_nodes(model)
    return model


def _only_live_tensors(graph: ir.Graph) -> list[ir.Value]:
    unread = {value: {*value.consumers()} for value in graph.inputs}  # by each tensor that depends on the input
    found = []
    for node in graph:
        if read := unread.keys() & set(node.inputs):
            for value in read:
                unread[value].remove(node)
            unread |= {value: {*value.consumers()} for value in node.outputs}
            unread = {value: readers for value, readers in unread.items() if readers or value.is_graph_output()}
            if len(unread) == 1:
                found += [value for value in unread if not value.is_graph_output()]
    return [
        value for value in dict.fromkeys(found) if value.dtype in (FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    ]


def _batch_first(value: ir.Value) -> tuple[int, ...]:
    sizes = list(value.shape or ())
    free = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    is_usable = len(free) == 1 and len(sizes) > 1
    return (*free, *(axis for axis in range(len(sizes)) if axis not in free)) if is_usable else ()


def _rows_like(name: str, value: ir.Value, cut: Cut) -> ir.Value:
    assert value.shape is not None
    return ir.val(name, FLOAT, ir.Shape(["batch", *(value.shape[axis] for axis in cut.order[1:])]))


def _end_at(graph: ir.Graph, cuts: dict[str, Cut]) -> None:
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs.clear()
    for name, cut in cuts.items():
        value, wide = values[cut.tensor], ir.val(f"{name}.fp32", FLOAT)
        graph.append(ir.node("Cast", [value], {"to": FLOAT}, outputs=[wide]))
        graph.append(ir.node("Transpose", [wide], {"perm": cut.order}, outputs=[_rows_like(name, value, cut)]))
        graph.outputs.append(graph[-1].outputs[0])


def _start_at(graph: ir.Graph, cut: Cut) -> None:
    value = ir.convenience.create_value_mapping(graph)[cut.tensor]
    rows, arranged = _rows_like("piece_input", value, cut), ir.val("piece_input.arranged", FLOAT)
    typed = ir.val("piece_input.typed", value.dtype, value.shape)
    back = [cut.order.index(axis) for axis in range(len(cut.order))]
    graph.inputs.append(rows)
    graph.insert_before(
        graph[0],
        [
            ir.node("Transpose", [rows], {"perm": back}, outputs=[arranged]),
            ir.node("Cast", [arranged], {"to": value.dtype}, outputs=[typed]),
        ],
    )
    value.replace_all_uses_with(typed)
