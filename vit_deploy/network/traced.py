"""The parts of a source's module that are not recognised, as layers that can be lowered and quantized.

Each operator goes into a layer named after the module that it ran in. Linear layers, norms and attention become our
own, so that the quantizer and TensorRT see the forms that they know.
"""

import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from vit_deploy.artefact.spec import TracedLayer
from vit_deploy.network.layers import Linear, LinearInput, Norm, attention_weights
from vit_deploy.reference.calls import find_norms, is_close, linear_of
from vit_deploy.reference.capture import (
    BATCH,
    Values,
    ancestors,
    argument,
    between,
    constant,
    follows_size,
    is_linear,
    op_of,
    path_of,
    shape_of,
    varies,
)

_CONVOLUTIONS = ("conv1d", "conv2d", "conv_transpose2d")
_PRODUCTS = ("matmul", "bmm", "mm", "baddbmm")
# Sums of many values, or of squares, overflow FP16 at ordinary sizes.
_SUMS = ("mean", "sum", "var", "std", "var_mean", "pow", "square", "cumsum", "norm", "linalg_vector_norm", "exp")
_NORMS = ("layer_norm", "group_norm", "instance_norm", "rms_norm", "adaptive_avg_pool1d", "adaptive_avg_pool2d")
_ELEMENTWISE = ("gelu", "relu", "silu", "mish", "hardswish", "sigmoid", "mul")
_ARITHMETIC = ("add", "sub", "mul", "div")
_REARRANGING = (
    *("reshape", "permute", "transpose", "flatten", "unflatten", "squeeze", "unsqueeze", "movedim", "expand"),
    *("slice", "select", "index", "chunk", "split", "split_with_sizes", "unbind", "getitem", "cat", "stack", "roll"),
)
_IN_A_GELU = (*_ARITHMETIC, "pow", "erf", "tanh", "sigmoid")
_STEPS_OF_A_GELU = 4
_FROM_SIZE = "from_size"  # the layer for what a module computes from the image's size alone
_MASKED = -1e4  # as good as minus infinity to a softmax, and inside FP16
_NARROWEST = 16  # a linear layer with fewer inputs or outputs gains nothing from 8 bits


class Operators(nn.Module):
    """Runs the operators that the source ran in one of its modules, and holds their constants."""

    origin: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.needs_fp32 = False
        self.register_buffer("origin", torch.empty(0), persistent=False)  # says which device this is on

    def forward(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs | ({"device": self.origin.device} if "device" in kwargs else {}))


class Attention(nn.Module):
    """MatMul, Softmax and MatMul with the scale on Q, which is the form that TensorRT fuses."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float) -> Tensor:
        if bias is not None and bias.dtype == torch.bool:
            bias = (1 - bias.float()) * _MASKED
        return attention_weights(q * scale, k.transpose(-2, -1), bias) @ v


class _Step(NamedTuple):
    node: Node
    layer: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Program:
    """The steps in order. Copies of a network share it, as it holds the source's graph and is never changed."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.steps: list[_Step] = []
        self.buffers: dict[Node, str] = {}
        self.last_read: dict[Node, Node] = {}

    def __deepcopy__(self, memo: object) -> "_Program":
        return self


class Traced(nn.Module):
    """Computes `outputs` from `inputs`, of which the first is the pixels.

    With `all_narrow`, FP16 is for everything but sums and norms. Otherwise it is only for matrix products.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], *, all_narrow: bool = False) -> None:
        super().__init__()
        self.program, self.constants = _Program(inputs, outputs), nn.Module()
        nodes = [node for node in ancestors(outputs, set(inputs)) if node.op != "get_attr"]
        paths = {
            node: path_of(node).removeprefix("module").lstrip(".") if all_narrow else path_of(node) for node in nodes
        }
        parents = {path.rsplit(".", up)[0] for path in paths.values() for up in range(1, path.count(".") + 1)}
        parents |= {paths[node] for node in nodes if follows_size(node)}
        counts, self._numbers = Counter(paths.values()), Counter[str]()
        for node in nodes:
            path = paths[node] or "glue"
            layer, args = _own_layer(node)
            if follows_size(node):  # FP16 cannot even count past 2048
                self._operators(path := f"{path}.{_FROM_SIZE}", all_narrow).needs_fp32 = True
                step = _Step(node, path, (node.target, *node.args), dict(node.kwargs))
            elif layer is None:
                layer = self._operators(path, all_narrow)
                layer.needs_fp32 |= op_of(node) in _SUMS and varies(node)
                step = _Step(node, path, (node.target, *node.args), dict(node.kwargs))
            else:
                name = path if counts[path] == 1 and path not in parents else self._numbered(path, node)
                parent, _, last = name.rpartition(".")
                self._operators(parent, all_narrow).add_module(last, layer)
                step = _Step(node, name, args, dict(node.kwargs) if isinstance(layer, Operators) else {})
            self.program.steps.append(step)
            fx.map_arg((step.args, step.kwargs), lambda read, node=node: self._will_read(read, node))  # type: ignore[misc]
        for output in outputs:
            self._will_read(output, output)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        program, values = self.program, dict(zip(self.program.inputs, inputs, strict=True))

        def read(node: Node) -> Any:
            if node in program.buffers:
                return getattr(self.constants, program.buffers[node])
            return node.meta["constant"] if node.op == "get_attr" else values[node]

        for node, layer, args, kwargs in program.steps:
            values[node] = self.get_submodule(layer)(*fx.map_arg(args, read), **fx.map_arg(kwargs, read))
            for earlier in node.all_input_nodes:
                if program.last_read.get(earlier) is node:
                    values.pop(earlier, None)
        return tuple(map(read, program.outputs))

    def _operators(self, path: str, all_narrow: bool) -> Any:
        holder: nn.Module = self
        for name in filter(None, path.split(".")):
            if name not in dict(holder.named_children()):
                holder.add_module(name, Operators())
                holder.get_submodule(name).needs_fp32 = not all_narrow  # type: ignore[assignment]
            holder = holder.get_submodule(name)
        return holder

    def _numbered(self, path: str, node: Node) -> str:
        stem = f"{path}.{'attention' if op_of(node).endswith('attention') else op_of(node)}"
        self._numbers[stem] += 1
        return f"{stem}_{self._numbers[stem] - 1}"

    def _will_read(self, read: Node, reader: Node) -> Node:
        self.program.last_read[read] = reader
        if (values := constant(read)) is not None and read not in self.program.buffers:
            name = self.program.buffers[read] = f"constant{len(self.program.buffers)}"
            is_mask = values.is_floating_point() and bool((values < -1e30).any())
            self.constants.register_buffer(name, values.clamp(min=_MASKED) if is_mask else values)
        return read

    def products(self, prefix: str) -> tuple[TracedLayer, ...]:
        """Returns the layers that multiply matrices, with their work for one image."""
        work: Counter[str] = Counter()
        for step in self.program.steps:
            work[step.layer] += _multiply_adds(step.node) // BATCH
        quantizable = {step.layer for step in self.program.steps if _is_quantizable(step.node)}
        return tuple(
            TracedLayer(f"{prefix}.{name}", count, name in quantizable) for name, count in work.items() if count
        )

    def linears(self) -> dict[str, LinearInput]:
        """Returns the layers that can be quantized, in order, each with the layer that makes its input."""
        names = {step.node: step.layer for step in self.program.steps}
        found = {}
        for node in filter(_is_quantizable, names):
            found[names[node]] = LinearInput(None, takes_factor=False, takes_offset=False)
            source = next(
                (each for each in reversed(ancestors(node.all_input_nodes[:1])) if _is_norm_or_linear(each)), None
            )
            # Whatever is folded into the source must reach this layer and nothing else.
            if source and _reaches_only(source, node, names):
                takes_factor, takes_offset = _passes(source, node, self.program.inputs[0])
                path = between({source}, node.all_input_nodes[0])
                takes_copies = _is_quantizable(source) and all(_is_elementwise(each) for each in path)
                has_bias = getattr(self.get_submodule(names[source]), "bias", None) is not None
                if takes_factor or takes_copies:
                    is_rectified = [op_of(each) for each in path] in (["gelu"], ["relu"])
                    found[names[node]] = LinearInput(
                        names[source], takes_factor, takes_offset and has_bias, is_rectified=is_rectified
                    )
        return found

    def int8_partners(self) -> dict[str, str | None]:
        """See `Network.int8_partners`. A traced model's attention always stays in float."""
        names = {step.node: step.layer for step in self.program.steps}
        partners: dict[str, str | None] = {}
        for node in filter(_is_quantizable, names):
            if any(map(_mixes_values, _makers(node.all_input_nodes[0]))):
                partners[names[node]] = None
            elif gelus := [reader for reader in _readers(node, names) if _is_gelu(reader)]:
                reader, *others = {each for gelu in gelus for each in _readers(gelu, names, _IN_A_GELU)}
                partners[names[node]] = names[reader] if not others and _is_quantizable(reader) else None
        return partners


def _makers(node: Node) -> list[Node]:
    """Returns the operators that computed these values, before they were rearranged or scaled."""
    inputs = list(filter(varies, node.all_input_nodes))
    if op_of(node) in _REARRANGING or (op_of(node) in _ARITHMETIC and len(inputs) == 1):
        return [maker for each in inputs for maker in _makers(each)]
    return [node]


def _readers(node: Node, nodes: Container[Node], through: Sequence[str] = ()) -> list[Node]:
    """Returns the operators that compute with a node's values, past any that rearrange them or are named."""
    found = []
    for user in node.users:
        if user.op == "output" or (user in nodes and varies(user)):
            found += _readers(user, nodes, through) if op_of(user) in (*_REARRANGING, *through) else [user]
    return found


def _mixes_values(node: Node) -> bool:
    """Returns whether this is attention, or its second product where it is spelt out."""
    is_product = op_of(node) in (*_PRODUCTS, "einsum") and sum(map(varies, node.all_input_nodes)) > 1
    return is_product or op_of(node).endswith("attention")


def _is_gelu(node: Node) -> bool:
    """Spelt out, a GELU first scales or cubes its input, and soon reaches an erf, a tanh or a sigmoid."""
    if op_of(node) not in (*_ARITHMETIC, "pow") or sum(map(varies, node.all_input_nodes)) > 1:
        return op_of(node) == "gelu"
    reached = {node}
    for _ in range(_STEPS_OF_A_GELU):
        reached |= {user for each in reached if op_of(each) in (*_ARITHMETIC, "pow") for user in each.users}
    return any(op_of(each) in ("erf", "tanh", "sigmoid") for each in reached)


def _own_layer(node: Node) -> tuple[nn.Module | None, tuple[Any, ...]]:
    """Returns the layer that this operator gets to itself, if any, and what that is called with."""
    if is_linear(node):
        linear = linear_of(node)
        return Linear(linear.weight.T.clone(), linear.bias), node.args[:1]
    if op_of(node) in _NORMS and (norms := find_norms([node])):
        return Norm(norms[0].layer), node.args[:1]
    if op_of(node) in (*_NORMS, *_CONVOLUTIONS):
        layer = Operators()
        layer.needs_fp32 = op_of(node) in _NORMS
        return layer, (node.target, *node.args)
    if op_of(node) == "scaled_dot_product_attention" and not argument(node, 5, "is_causal"):
        q, k, v = node.args[:3]
        if shape_of(q)[:-2] == shape_of(k)[:-2]:  # type: ignore[arg-type]
            return Attention(), (q, k, v, _mask(node), node.kwargs.get("scale") or shape_of(q)[-1] ** -0.5)  # type: ignore[arg-type]
    return None, ()


def _mask(attention: Node) -> Node | None:
    """Leaves out a mask that lets every token through, as transformers passes while it is traced."""
    mask = argument(attention, 3, "attn_mask")
    if mask is None or varies(mask):
        return mask
    (pixels,) = attention.graph.find_nodes(op="placeholder")
    for size in {shape_of(pixels)[2:], pixels.meta["traced_size"]}:  # padding may be masked at only one of the two
        values = Values({pixels: torch.zeros(*shape_of(pixels)[:2], *size)})[mask]
        if not values.all() if values.dtype == torch.bool else values.any():
            return mask
    return None


def _multiply_adds(node: Node) -> int:
    op, results = op_of(node), math.prod(shape_of(node))
    operands = [shape_of(each) for each in node.all_input_nodes]
    if op in ("linear", *_PRODUCTS):
        return results * operands[op == "baddbmm"][-1]
    if op in _CONVOLUTIONS:
        return math.prod(operands[0] if "transpose" in op else shape_of(node)) * math.prod(operands[1][1:])
    if op == "scaled_dot_product_attention":
        return (math.prod(operands[0]) + results) * operands[1][-2]
    return 0


def _is_quantizable(node: Node) -> bool:
    """A layer that reads one row of each image, such as a head, is too little work to matter."""
    if not is_linear(node):
        return False
    *rows, inputs = shape_of(node.all_input_nodes[0])
    return math.prod(rows) > BATCH and min(inputs, shape_of(node)[-1]) >= _NARROWEST


def _is_norm_or_linear(node: Node) -> bool:
    return is_linear(node) or (op_of(node) in _NORMS and bool(find_norms([node])))


def _is_elementwise(node: Node) -> bool:
    return op_of(node) in _ELEMENTWISE and all(map(varies, node.all_input_nodes))


def _reaches_only(source: Node, linear: Node, nodes: dict[Node, str]) -> bool:
    path = {source, *between({source}, linear)}
    readers = {user for node in path - {linear} for user in node.users if user in nodes or user.op == "output"}
    return readers <= path and not any(node.op == "placeholder" for node in path)


def _passes(source: Node, linear: Node, pixels: Node) -> tuple[bool, bool]:
    """Returns whether a factor, and an offset, on the source's last columns come out on the linear layer's input."""
    x, generator = linear.all_input_nodes[0], torch.Generator().manual_seed(0)
    width = shape_of(x)[-1]
    if shape_of(source)[-1] < width:
        return False, False
    plain = torch.randn(shape_of(source), generator=generator)
    factor, offset = 1 + torch.rand(width, generator=generator), torch.randn(width, generator=generator)

    def read(last_columns: Tensor) -> Tensor:
        given = torch.cat([plain[..., :-width], last_columns], dim=-1)
        return Values({pixels: torch.zeros(shape_of(pixels)), source: given})[x]

    before = read(plain[..., -width:])
    if not is_close(read(plain[..., -width:] * factor), before * factor):
        return False, False
    return True, is_close(read(plain[..., -width:] + offset), before + offset)
