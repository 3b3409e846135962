"""Writes the nodes that take the place of one old node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

_RESULT_TYPES = {"Shape": ir.DataType.INT64, "Equal": ir.DataType.BOOL}


class Replacement:
    """The new nodes join the old one's layer. A result has its first input's type, unless its operator sets one."""

    def __init__(self, graph: ir.Graph, replaced: ir.Node) -> None:
        self._graph, self._replaced = graph, replaced
        self._stem, self._count = f"{replaced.name}.{replaced.outputs[0].name}".replace("/", "."), 0

    def op(self, kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.ops(kind, inputs, attributes, 1)[0]

    def ops(self, kind: str, inputs: Sequence[ir.Value], attributes: dict[str, Any], count: int) -> list[ir.Value]:
        dtype = attributes["to"] if kind == "Cast" else _RESULT_TYPES.get(kind, inputs[0].dtype or ir.DataType.FLOAT)
        outputs = [ir.val(self._name(), dtype) for _ in range(count)]
        node = ir.node(kind, inputs, attributes, outputs=outputs, name=f"{self._replaced.name}.{self._count}")
        self._graph.insert_before(self._replaced, node)
        return outputs

    def constant(self, values: list[int] | float, dtype: type = np.int64) -> ir.Value:
        tensor = ir.tensor(np.array(values, dtype))
        self._graph.register_initializer(
            value := ir.val(self._name(), tensor.dtype, np.shape(values), const_value=tensor)
        )
        return value

    def number(self, value: float) -> ir.Value:
        return self.constant(value, np.float32)

    def times(self, value: ir.Value, factor: float) -> ir.Value:
        return self.op("Mul", value, self.number(factor))

    def plus(self, value: ir.Value, addend: float) -> ir.Value:
        return self.op("Add", value, self.number(addend))

    def finish(self, result: ir.Value) -> None:
        old = self._replaced.outputs[0]
        result.shape = old.shape
        if old.is_graph_output():
            result.name, old.name = old.name, result.name
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        self._graph.remove(self._replaced, safe=True)

    def _name(self) -> str:
        self._count += 1
        return f"{self._stem}.{self._count}"
