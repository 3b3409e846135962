"""Gives another tool's graph what our own traces have: our input and outputs, our opset, and layer names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import version_converter

from vit_deploy.artefact.layer_names import WHOLE_MODEL
from vit_deploy.artefact.spec import LUMA, Preprocessing, TensorSpec
from vit_deploy.errors import BadInput
from vit_deploy.graph.trace import OPSET, forget_the_tracer, layer_of, name_nodes

_INPUT = f"{WHOLE_MODEL}.input"
_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "LpNormalization", "GlobalAveragePool")
_SUMS = ("Pow", "Exp", "ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", "CumSum")
_AFTER_SUMS = ("Add", "Sqrt", "Reciprocal", "Clip", "Max", "Expand", "Div")  # the rest of a norm that is spelt out
_QUANTIZED = re.compile("Quant|QLinear|Integer")


def adopt(
    path: Path,
    input: TensorSpec,
    preprocessing: Preprocessing,
    shapes: Mapping[str, Sequence[int]],
    wanted: Sequence[str],
) -> ir.Model:
    """`shapes` has our name for each of the file's outputs, in order. Only the `wanted` ones are kept."""
    model = ir.external_data.load_to_model(ir.load(path, format="protobuf"))
    passes.InlinePass()(model)
    _require_plain(path, model)
    passes.RemoveInitializersFromInputsPass()(model)
    version_converter.convert_version(model, OPSET, fallback=True)
    if model.opset_imports[""] != OPSET:
        found = model.opset_imports[""]
        raise BadInput(f"{path} has opset {found}, and cannot be converted to {OPSET}.\nExport it again with that one.")
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    graph = model.graph
    for index, node in enumerate(graph):
        words = re.findall(r"[A-Za-z0-9_]+", node.name or "") or [f"{node.op_type}_{index}"]
        node.name = f"{WHOLE_MODEL}.{'.'.join(words)}/"
        for value in node.outputs:  # the file may leave the image's size open, and use our names for other things
            value.shape, value.name = None, f"{WHOLE_MODEL}.{value.name}"
    _replace_input(graph, input, preprocessing)
    passes.ShapeInferencePass()(model)
    _replace_outputs(graph, shapes, wanted)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    forget_the_tracer(model)
    name_nodes(model)
    return model


def fp32_layers(model: ir.Model) -> frozenset[str]:
    """Returns the layers that overflow FP16 at ordinary values: norms, sums, and what divides by a sum."""
    sums: set[ir.Node] = set()
    for node in model.graph:
        follows_sum = any(before in sums and before.op_type != "Div" for before in node.predecessors())
        if node.op_type in _SUMS or (node.op_type in _AFTER_SUMS and follows_sum):
            sums.add(node)
    return frozenset({_INPUT, *(layer_of(node) for node in model.graph if node in sums or node.op_type in _NORMS)})


def _require_plain(path: Path, model: ir.Model) -> None:
    for node in model.graph:
        has_branches = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
        if node.domain or has_branches or _QUANTIZED.search(node.op_type):
            raise BadInput(
                f"{path} has a {node.op_type} node. Only standard float operators with no branches can be lowered.\n"
                "Give `model` the graph as it was first exported, or its module."
            )
    if any(value.dtype == ir.DataType.FLOAT16 for value in model.graph.initializers.values()):
        raise BadInput(f"{path} is in FP16 already, so it cannot judge an export.\nGive `model` the FP32 graph.")


def _replace_input(graph: ir.Graph, spec: TensorSpec, preprocessing: Preprocessing) -> None:
    (theirs,), first = graph.inputs, graph[0]
    batch = 1 if theirs.shape and theirs.shape[0] == 1 else "batch"
    pixels = value = ir.val(spec.name, ir.DataType.from_numpy(np.dtype(spec.dtype)), [batch, *spec.shape])
    tape = ir.tape.Tape()
    if spec.dtype == "uint8":
        mean, std = (255 * np.array(levels, np.float32) for levels in (preprocessing.mean, preprocessing.std))
        value = tape.op("Cast", [pixels], {"to": ir.DataType.FLOAT})
        value = tape.op("Sub", [value, _constant(graph, f"{_INPUT}.mean", mean)])
        value = tape.op("Div", [value, _constant(graph, f"{_INPUT}.std", std)])
        value = tape.op("Transpose", [value], {"perm": [0, 3, 1, 2]})
    if preprocessing.channels == 1 and not preprocessing.is_deep:
        shares = _constant(graph, f"{_INPUT}.luma", np.array(LUMA, np.float32)[:, None, None])
        colours = _constant(graph, f"{_INPUT}.colours", np.array([1], np.int64))
        value = tape.op("ReduceSum", [tape.op("Mul", [value, shares]), colours])
    elif preprocessing.order == "bgr":
        value = tape.op(
            "Gather", [value, _constant(graph, f"{_INPUT}.bgr", np.array([2, 1, 0], np.int64))], {"axis": 1}
        )
    for node in tape.nodes:
        node.name, node.outputs[0].name = f"{_INPUT}/", f"{_INPUT}.{node.op_type}"
    graph.insert_before(first, tape.nodes)
    theirs.replace_all_uses_with(value)
    graph.inputs[0] = pixels


def _replace_outputs(graph: ir.Graph, shapes: Mapping[str, Sequence[int]], wanted: Sequence[str]) -> None:
    theirs, batch = dict(zip(shapes, graph.outputs, strict=True)), (graph.inputs[0].shape or ["batch"])[0]
    graph.outputs.clear()
    for name in wanted:
        dtype = (
            ir.DataType.FLOAT if (theirs[name].dtype or ir.DataType.FLOAT).is_floating_point() else ir.DataType.INT32
        )
        cast = ir.node("Cast", [theirs[name]], {"to": dtype}, outputs=[ir.val(f"{name}.cast", dtype)])
        shape = _constant(graph, f"{name}.shape", np.array([-1, *shapes[name]], np.int64))
        result = ir.val(name, dtype, ir.Shape([batch, *shapes[name]]))
        graph.extend([cast, ir.node("Reshape", [cast.outputs[0], shape], outputs=[result])])
        graph.outputs.append(result)


def _constant(graph: ir.Graph, name: str, values: np.ndarray) -> ir.Value:
    tensor = ir.tensor(values)
    graph.register_initializer(value := ir.val(name, tensor.dtype, values.shape, const_value=tensor))
    return value
