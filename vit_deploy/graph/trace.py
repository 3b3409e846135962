"""Traces the network to ONNX and names every node after its layer."""

import ast
import logging
import operator
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import INT64, opset21
from torch import Tensor, nn

from vit_deploy import __version__
from vit_deploy.artefact.spec import FREE
from vit_deploy.errors import MachineLacks
from vit_deploy.network.vit import Network
from vit_deploy.sources.sizes import traced_size
from vit_deploy.system.packages import install_command

OPSET = 21
_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules that a node was traced in
_IR_VERSION = 10  # the one that came with opset 21; older runtimes refuse anything newer


def trace(network: Network) -> ir.Model:
    spec, sides = network.input, iter(traced_size(network.preprocessing))
    shape = [next(sides) if side == FREE else side for side in spec.shape]
    example = torch.zeros(2, *shape, dtype=getattr(torch, spec.dtype))  # a batch of 1 would be frozen in
    free = [axis for axis, side in enumerate(spec.shape, 1) if side == FREE]
    # Of axes that are given by name, PyTorch does not ask that every length would do.
    axes = dict(zip((0, *free), ("batch", "height", "width"), strict=True)) if free else {0: torch.export.Dim("batch")}
    translations = {operator.floordiv: _floor_divide} if free else None
    with _quiet():
        program = _export(network, example, spec.name, network.outputs.names, axes, translations)
        for node in program.model.graph:
            scopes = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))
            module = scopes[-2] if len(scopes) > 1 else ""  # scopes end with the node's own name
            is_glue = module.endswith(".attn") or module.startswith("_")  # the second is PyTorch's name for no module
            node.name = "" if is_glue else f"{module}/"
        _require_layer_names(network, program.model)
        name_nodes(program.model)
        program.optimize()
    return _tidied(program.model)


def trace_text(tower: nn.Module, ids: Tensor, *, any_length: bool) -> ir.Model:
    """Traces a text tower as its library has it."""
    axes = dict.fromkeys(range(1 + any_length), torch.export.Dim.DYNAMIC)
    with _quiet():
        program = _export(tower, ids, "input_ids", ["embedding"], axes)
        program.optimize()
    return _tidied(program.model)


@torch.no_grad()
def _export(
    module: nn.Module,
    example: Tensor,
    input: str,
    outputs: Sequence[str],
    axes: dict[int, Any],
    translations: Any = None,
) -> Any:
    return torch.onnx.export(
        module,
        (example,),
        input_names=[input],
        output_names=list(outputs),
        dynamic_shapes=(axes,),
        opset_version=OPSET,
        dynamo=True,
        custom_translation_table=translations,
        optimize=False,
        verbose=False,
    )


def _floor_divide(side: INT64, divisor: INT64) -> Any:
    """The exporter's own rounds towards zero, which is wrong for a side that is rounded up as `-(-side // n)`."""
    op: Any = opset21
    zero, one = op.Constant(value_int=0), op.Constant(value_int=1)
    below_zero = op.Min(op.Max(op.Sub(zero, side), zero), one)
    return op.Div(op.Sub(side, op.Mul(below_zero, op.Sub(divisor, one))), divisor)


def _tidied(model: ir.Model) -> ir.Model:
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    forget_the_tracer(model)
    name_nodes(model)
    return model


def layer_of(node: ir.Node) -> str:
    return (node.name or "").rpartition("/")[0]


def name_nodes(model: ir.Model) -> None:
    """Name nodes `layer/Op_n`. One that has no layer, as after a rewrite, joins that of a neighbour."""
    nodes = list(model.graph)
    layers = {node: layer_of(node) for node in nodes}
    for node in reversed(nodes):  # glue such as a Split belongs with what reads it
        layers[node] = layers[node] or next((layers[after] for after in node.successors() if layers[after]), "")
    counts: Counter[str] = Counter()
    for node in nodes:
        layer = layers[node] = layers[node] or next((layers[before] for before in node.predecessors()), "output")
        stem = f"{layer}/{node.op_type}"
        node.name = f"{stem}_{counts[stem]}"
        counts[stem] += 1


def _require_layer_names(network: Network, model: ir.Model) -> None:
    """Precisions are assigned by layer, so without the names a norm would be lowered along with its neighbours."""
    traced = set(map(layer_of, model.graph))
    blocks = (name for name, _ in network.blocks.named_modules(prefix="blocks"))
    if missing := [name for name in blocks if name in network.always_fp32() and name not in traced]:
        raise MachineLacks(
            f"The ONNX exporter of PyTorch {torch.__version__} did not say which nodes belong to {missing[0]}.\n"
            f'Install a release that does, such as with: {install_command("export")} "torch<2.15"'
        )


def forget_the_tracer(model: ir.Model) -> None:
    """Stack traces would put this machine's paths in the artefact, and make equal exports differ."""
    passes.ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    for value in (*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)):
        value.metadata_props.clear()
    model.producer_name, model.producer_version, model.ir_version = "vit-deploy", __version__, _IR_VERSION


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about optional packages and its own deprecations; the parity gate judges its work."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
