"""A source's module as a graph of PyTorch operators, in one normal form however the module spells them.

The graph has no in-place operators, no copies and no work on constants. Every product with a weight is a `linear` with
its bias, and linear layers that read the same tokens, as Q, K and V do, are one.
"""

import operator
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from vit_deploy.reference.symbolic import (
    Symbols,
    is_same_side,
    remainders_as_divisions,
    symbolic_builtins,
    symbolic_factories,
)
from vit_deploy.sources.any_size import keeping_attributes
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.sizes import ONE_SIZE, traced_size
from vit_deploy.sources.source import Size, Source

BATCH = 3  # of the example. A batch of 1 would be frozen into the graph.
CANNOT_TRACE = "Its forward must not branch on values, leave PyTorch, or assume a batch size."

aten = torch.ops.aten
_COPIES = ("alias", "clone", "contiguous", "detach", "lift_fresh_copy")
CASTS = ("to", "_to_copy", "type_as")
_NEW_TENSORS = ("conv2d", "batch_norm", "group_norm", "linear", "add", "mul", "relu", "silu", "hardswish", "hardtanh")
_RESHAPES = ("view", "_unsafe_view", "reshape")


@dataclass(frozen=True)
class Capture:
    pixels: Node
    outputs: dict[str, Node]
    has_free_sides: bool = False
    doubtful_sizes: tuple[Size, ...] = ()  # see `Symbols.doubtful_sizes`

    def __deepcopy__(self, memo: object) -> "Capture":
        """Returns this one, as it is never changed."""
        return self

    def constants(self) -> list[Tensor]:
        found = (node.meta.get("constant") for node in self.pixels.graph.nodes)
        return [value for value in found if isinstance(value, Tensor)]


class Values(dict[Node, Any]):
    """The values of nodes. Those that were not given are computed when they are first read."""

    def __missing__(self, wanted: Node) -> Any:
        device = next((value.device for value in self.values() if isinstance(value, Tensor)), None)
        for node in ancestors([wanted], self):
            if node.op == "get_attr":
                value = node.meta["constant"]
                self[node] = value.detach().to(device) if isinstance(value, Tensor) else value
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), self.__getitem__)
                self[node] = node.target(*args, **kwargs | ({"device": device} if "device" in kwargs else {}))  # type: ignore[operator]
        return self[wanted]


def ancestors(nodes: Iterable[Node], stop: Container[Node] = (), *, varying: bool = False) -> list[Node]:
    """Returns these nodes and all that they need, in the graph's order, short of those in `stop`."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and node not in stop and (varies(node) or not varying):
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)


def between(start: Container[Node], *ends: Node) -> list[Node]:
    """Returns the nodes that depend on the image, from after `start` to `ends`."""
    return ancestors(ends, start, varying=True)


def op_of(node: Any) -> str:
    """Returns the operator's name without its overload, such as "add"."""
    is_call = isinstance(node, Node) and node.op == "call_function"
    return node.target.__name__.partition(".")[0] if is_call else ""


def varies(node: Any) -> bool:
    """Returns whether it depends on the pixels' values, and not only on how many images there are."""
    return isinstance(node, Node) and node.meta["varies"]


def constant(node: Any) -> Tensor | None:
    value = node.meta.get("constant") if isinstance(node, Node) else None
    return value.detach() if isinstance(value, Tensor) else None


def shape_of(node: Node) -> tuple[int, ...]:
    """Returns its shape for a batch of `BATCH`, at the typical size."""
    return node.meta["shape"]


def batch_axes(node: Node) -> list[int]:
    """Returns the axes whose length depends on the batch size."""
    return node.meta["batch_axes"]


def size_axes(node: Node) -> list[int]:
    """Returns the axes whose length depends on the image's size."""
    return node.meta.get("size_axes", [])


def follows_size(node: Node) -> bool:
    """Returns whether it is computed from the image's size and not from its pixels, as a grid of positions is."""
    return node.meta.get("follows_size", False)


def path_of(node: Node) -> str:
    """Returns the name of the innermost module that the operator ran in."""
    return next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def is_linear(node: Node) -> bool:
    """With a vector for its weight, as in D-FINE, it is a weighted sum and no layer."""
    if op_of(node) != "linear" or not varies(node):
        return False
    weight, *bias = (constant(each) for each in node.args[1:] if each)
    return weight is not None and weight.ndim == 2 and all(each is not None for each in bias)


@torch.no_grad()
def capture(source: Source) -> Capture:
    """With a range of sizes, the height and the width are free as well as the batch."""
    preprocessing, is_free = source.preprocessing, source.preprocessing.sizes is not None
    action = "be traced with a free height and width" if is_free else "be traced"
    with blaming(source.module.module, action, ONE_SIZE if is_free else CANNOT_TRACE), quietly():
        program = _exported(source)
        module = program.module(check_guards=False)
        for node in module.graph.nodes:
            _make_out_of_place(node)
        if any(_is_in_place(node) or op_of(node).startswith("wrap_with") for node in module.graph.nodes):
            # This rewrites any in-place operator and `with` blocks, and takes longer than the trace did.
            module = program.run_decompositions({}).module(check_guards=False)
        graph = module.graph
        (pixels,) = graph.find_nodes(op="placeholder")
        symbols = Symbols(pixels.meta["val"], BATCH, preprocessing.size)
        _record_shapes(module, symbols)
        pixels.meta["traced_size"] = traced_size(preprocessing)
    needed = {*ancestors(graph.output_node().all_input_nodes), pixels, graph.output_node()}
    for node in reversed(graph.nodes):
        if node not in needed:
            graph.erase_node(node)
    _simplify(graph)
    for node in list(graph.nodes):
        if op_of(node) in ("matmul", "mm", "add"):
            _make_linear(node)
    for node in list(graph.nodes):
        _join_linears(node, share=not source.borrowed)
    results: Any = graph.output_node().args[0]
    return Capture(
        pixels, dict(zip(source.shapes, results, strict=True)), is_free, tuple(symbols.doubtful_sizes(preprocessing))
    )


def _exported(source: Source) -> torch.export.ExportedProgram:
    preprocessing = source.preprocessing
    example = torch.zeros(BATCH, preprocessing.input_channels, *traced_size(preprocessing))
    axes = dict.fromkeys((0, 2, 3) if preprocessing.sizes else (0,), torch.export.Dim.DYNAMIC)

    def export() -> torch.export.ExportedProgram:
        if preprocessing.sizes is None:
            return torch.export.export(source.module, (example,), dynamic_shapes=(axes,))
        with keeping_attributes(source.module), remainders_as_divisions(), symbolic_factories():
            return torch.export.export(source.module, (example,), dynamic_shapes=(axes,))

    # Code that needs the real `int`, as in `dtype=int`, is traced as it is written. So is the error that is shown.
    with suppress(Exception), symbolic_builtins(source.module):
        return export()
    return export()


def _is_in_place(node: Node) -> bool:
    """`a &= b` is `__iand__`. `a & b` is `__and__`, which changes nothing."""
    op = op_of(node)
    return op.startswith("__i") if op.endswith("__") else op.endswith("_")


def _make_out_of_place(node: Node) -> None:
    """Does so where the operator overwrites a new tensor that nothing else reads, as in a residual block."""
    if not _is_in_place(node) or (op := op_of(node)[:-1]) not in _NEW_TENSORS:
        return
    changed: Any = node.args[0]
    readers = [user for user in changed.users if op_of(user) != "sym_size"]
    types = {getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes}
    if op_of(changed) in _NEW_TENSORS and readers == [node] and types == {torch.float32}:
        node.target = getattr(getattr(aten, op), str(node.target).rpartition(".")[2])


def _record_shapes(module: fx.GraphModule, symbols: Symbols) -> None:
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.op == "get_attr":
            value = node.meta["constant"] = operator.attrgetter(node.target)(module)
        sides = node.meta["sides"] = value.shape if isinstance(value, Tensor) else ()
        node.meta["dtype"] = getattr(value, "dtype", None)
        node.meta["batch_axes"] = [axis for axis, side in enumerate(sides) if symbols.follows_batch(side)]
        node.meta["size_axes"] = [axis for axis, side in enumerate(sides) if symbols.follows_size(side)]
        node.meta["shape"] = tuple(map(symbols.value, sides))
        reads_values = op_of(node) not in ("sym_size", "new_ones", "new_zeros", "ones_like", "zeros_like")
        node.meta["varies"] = node.op == "placeholder" or (reads_values and any(map(varies, node.all_input_nodes)))
        is_number = isinstance(value, torch.SymInt | torch.SymFloat)
        reads_size = symbols.follows_size(value) if is_number else any(map(follows_size, node.all_input_nodes))
        node.meta["follows_size"] = not varies(node) and (reads_size or bool(size_axes(node)))


def _simplify(graph: fx.Graph) -> None:
    """Removes copies, folds constants, and keeps one of each set of equal calls."""
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        op, first = op_of(node), node.args[0] if node.args else None
        if not op:
            continue
        free = {*batch_axes(node), *size_axes(node)}
        if op in _RESHAPES and len(free) == 1:  # -1 needs no arithmetic on shapes
            sides = [-1 if axis in free else side for axis, side in enumerate(shape_of(node))]
            node.args = (first, sides)
        if op in _RESHAPES:
            node.target = aten.reshape.default
        same: Any = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
        if _changes_nothing(node):
            same = first
        elif same is node and all(each.op == "get_attr" for each in node.all_input_nodes):
            node.meta["constant"] = Values()[node]
            node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}
        if same is not node:
            node.replace_all_uses_with(same)
            graph.erase_node(node)


def _changes_nothing(node: Node) -> bool:
    op, first = op_of(node), node.args[0] if node.args else None
    if not isinstance(first, Node):
        return False
    if "dropout" in op and op != "native_dropout":
        return not node.args[1] or not node.args[2]
    if op in ("reshape", "slice", "pad", "constant_pad_nd"):
        sides = node.meta["sides"], first.meta["sides"]
        is_same = len(sides[0]) == len(sides[1]) and all(map(is_same_side, *sides))
        return is_same and (op in ("reshape", "slice") or not any(node.args[1]))  # type: ignore[arg-type]
    return op in _COPIES or (op in CASTS and node.meta["dtype"] == first.meta["dtype"])


def _make_linear(node: Node) -> None:
    """Rewrites `x @ weight` as a linear layer, and gives one that has no bias the vector that is added to it."""
    x, other = node.args[:2]
    if (values := constant(other)) is None or not isinstance(x, Node):
        return
    if op_of(node) != "add":
        if values.ndim == 2 and varies(x):
            node.target, node.args = aten.linear.default, (x, _add_constant(node, values.T))
        return
    lacks_bias = is_linear(x) and not any(x.args[2:]) and len(x.users) == 1
    if lacks_bias and values.shape == shape_of(x)[-1:] and not node.kwargs:
        x.args = (*x.args[:2], _add_constant(x, values))
        node.replace_all_uses_with(x)
        node.graph.erase_node(node)


def _join_linears(tokens: Node, *, share: bool) -> None:
    """With `share`, the module's own weights become views of the joined ones, so that no memory is added."""
    parts = sorted(user for user in tokens.users if is_linear(user))
    if len(parts) < 2 or len(shape_of(tokens)) < 3 or len({path_of(part).rpartition(".")[0] for part in parts}) > 1:
        return
    weights = [part.args[1].meta["constant"] for part in parts]  # type: ignore[union-attr]
    biases = [constant(argument(part, 2, "bias")) for part in parts]
    weight, widths = torch.cat(weights), [len(each) for each in weights]
    bias = torch.cat([torch.zeros(n) if each is None else each for n, each in zip(widths, biases, strict=True)])
    inputs = tokens, _add_constant(parts[0], weight), _add_constant(parts[0], bias)
    with tokens.graph.inserting_before(parts[0]):
        joined = tokens.graph.call_function(aten.linear.default, inputs)
        pieces = tokens.graph.call_function(aten.split_with_sizes.default, (joined, widths, -1))
    joined.meta = parts[0].meta | {"shape": (*shape_of(parts[0])[:-1], len(weight))}
    pieces.meta = parts[0].meta | {"shape": (), "batch_axes": [], "size_axes": []}
    for index, (part, own, rows) in enumerate(zip(parts, weights, weight.split(widths), strict=True)):
        part.target, part.args, part.kwargs = operator.getitem, (pieces, index), {}
        if share:
            own.data = rows


def _add_constant(reader: Node, value: Tensor) -> Node:
    with reader.graph.inserting_before(reader):
        node = reader.graph.create_node("get_attr", "constant")
    node.meta = {"constant": value, "shape": tuple(value.shape), "batch_axes": [], "varies": False}
    return node
