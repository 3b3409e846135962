"""Compiler faults to plant in the simulated device. Each spoils the nodes of a graph that have some form."""

from fnmatch import fnmatchcase

import numpy as np
from onnx import TensorProto, helper, numpy_helper

ANY_TYPE = None
FP16 = TensorProto.FLOAT16


def spoiling(*patterns, dtype=ANY_TYPE, factor=-8.0):
    """Returns a `Device.miscompile` that multiplies the results of the nodes with such names and of that type."""

    def miscompile(model):
        graph, nodes = model.graph, []
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            nodes.append(node)
            result = node.output[0]
            if any(fnmatchcase(node.name, pattern) for pattern in patterns) and dtype in (ANY_TYPE, types[result]):
                node.output[0], name = f"{result}.right", f"{result}.factor"
                value = np.array(factor, helper.tensor_dtype_to_np_dtype(types[result]))
                graph.initializer.append(numpy_helper.from_array(value, name))
                nodes.append(helper.make_node("Mul", [node.output[0], name], [result]))
        graph.ClearField("node")
        graph.node.extend(nodes)

    return miscompile


def together(*faults):
    def miscompile(model):
        for fault in faults:
            fault(model)

    return miscompile
