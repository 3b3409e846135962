"""The parts of a source's module that are not recognised, as layers that can be lowered and quantized.

Each operator goes into a layer named after the module that it ran in. Linear layers, convolutions, norms and attention
become our own, so that the quantizer and TensorRT see the forms that they know.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from vit_deploy.artefact.spec import TracedLayer
from vit_deploy.network.convolutions import ChannelGroup, ConvMaps, Convolutions, FeatureMap, is_conv
from vit_deploy.network.layers import Linear, LinearInput, Norm, attention_weights
from vit_deploy.network.traced_linears import NORMS, PRODUCTS, int8_partners, is_quantizable, linear_inputs
from vit_deploy.reference.calls import find_norms, linear_of
from vit_deploy.reference.capture import (
    BATCH,
    CASTS,
    Values,
    ancestors,
    argument,
    constant,
    follows_size,
    is_linear,
    op_of,
    path_of,
    shape_of,
    varies,
)

_CONVOLUTIONS = ("conv1d", "conv2d", "conv_transpose2d")
# Sums of many values, or of squares, overflow FP16 at ordinary sizes.
_SUMS = ("mean", "sum", "var", "std", "var_mean", "pow", "square", "cumsum", "norm", "linalg_vector_norm", "exp")
_FROM_SIZE = "from_size"  # the layer for what a module computes from the image's size alone
_MASKED = -1e4  # as good as minus infinity to a softmax, and inside FP16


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
        self.guides = [_last_in_float(output) for output in outputs]
        self.feature_maps: dict[Node, str] = {}
        self.convolutions: dict[str, ConvMaps] = {}
        self.channel_groups: list[ChannelGroup] = []
        self.steps: list[_Step] = []
        self.buffers: dict[Node, str] = {}
        self.last_read: dict[Node, Node] = {}

    def __deepcopy__(self, memo: object) -> "_Program":
        return self


class Traced(nn.Module):
    """Computes `outputs` from `inputs`, of which the first is the pixels.

    With `all_narrow`, FP16 is for everything but sums and norms. Otherwise it is only for matrix products, and
    for what is fused with a convolution.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], *, all_narrow: bool = False) -> None:
        super().__init__()
        self.program, self.constants, self.all_narrow = _Program(inputs, outputs), nn.Module(), all_narrow
        nodes = [node for node in ancestors(outputs, set(inputs)) if node.op != "get_attr"]
        paths = {
            node: path_of(node).removeprefix("module").lstrip(".") if all_narrow else path_of(node) for node in nodes
        }
        parents = {path.rsplit(".", up)[0] for path in paths.values() for up in range(1, path.count(".") + 1)}
        parents |= {paths[node] for node in nodes if follows_size(node)}
        counts, self._numbers = Counter(paths.values()), Counter[str]()
        convolutions = Convolutions(nodes, outputs)
        for node in nodes:
            path = paths[node] or "glue"
            layer, args = _own_layer(node, convolutions, all_narrow)
            if follows_size(node):  # FP16 cannot even count past 2048
                self._operators(path := f"{path}.{_FROM_SIZE}").needs_fp32 = True
                step = _Step(node, path, (node.target, *node.args), dict(node.kwargs))
            elif node in convolutions.folded:
                self._operators(path)
                step = _Step(node, path, (_unchanged, *filter(varies, node.all_input_nodes)), {})
            elif layer is None:
                layer = self._operators(path)
                layer.needs_fp32 |= op_of(node) in _SUMS and varies(node)
                step = _Step(node, path, (node.target, *node.args), dict(node.kwargs))
            else:
                name = path if counts[path] == 1 and path not in parents else self._numbered(path, node)
                parent, _, last = name.rpartition(".")
                self._operators(parent).add_module(last, layer)
                step = _Step(node, name, args, dict(node.kwargs) if isinstance(layer, Operators) else {})
            self.program.steps.append(step)
            fx.map_arg((step.args, step.kwargs), lambda read, node=node: self._will_read(read, node))  # type: ignore[misc]
        for output in (*outputs, *self.program.guides):
            self._will_read(output, output)
        self._mark_feature_maps(convolutions)

    def forward(self, *inputs: Tensor, guides: bool = False) -> tuple[Tensor, ...]:
        """With `guides`, an output of integers gives way to the floats that it is made from, which have a gradient."""
        program = self.program

        def marked(node: Node, value: Any) -> Any:
            return self.get_submodule(program.feature_maps[node])(value) if node in program.feature_maps else value

        values = {node: marked(node, value) for node, value in zip(program.inputs, inputs, strict=True)}

        def read(node: Node) -> Any:
            if node in program.buffers:
                return getattr(self.constants, program.buffers[node])
            return node.meta["constant"] if node.op == "get_attr" else values[node]

        for node, layer, args, kwargs in program.steps:
            values[node] = marked(node, self.get_submodule(layer)(*fx.map_arg(args, read), **fx.map_arg(kwargs, read)))
            for earlier in node.all_input_nodes:
                if program.last_read.get(earlier) is node:
                    values.pop(earlier, None)
        return tuple(map(read, program.guides if guides else program.outputs))

    def _mark_feature_maps(self, convolutions: Convolutions) -> None:
        """Each is named after the first convolution that makes or reads it."""
        names, maps = self._names(), self.program.feature_maps
        for node, (input, output, *in_a_sum) in convolutions.quantizable().items():
            for tensor, role in ((input, "input"), (output, "output")):
                if tensor not in maps:
                    maps[tensor] = f"{names[node]}_{role}"
                    parent, _, last = maps[tensor].rpartition(".")
                    self._operators(parent).add_module(last, FeatureMap(shape_of(tensor)[1]))
            self.program.convolutions[names[node]] = ConvMaps(maps[input], maps[output], *in_a_sum)
        for tensors, *ends in convolutions.channel_groups():
            if marked := tuple(maps[each] for each in tensors if each in maps):
                writers, readers = (tuple(names[node] for node in nodes) for nodes in ends)
                self.program.channel_groups.append(ChannelGroup(marked, writers, readers))

    def _names(self) -> dict[Node, str]:
        return {step.node: step.layer for step in self.program.steps}

    def _operators(self, path: str) -> Any:
        holder: nn.Module = self
        for name in filter(None, path.split(".")):
            if name not in dict(holder.named_children()):
                holder.add_module(name, Operators())
                holder.get_submodule(name).needs_fp32 = not self.all_narrow  # type: ignore[assignment]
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
        linears = {step.layer for step in self.program.steps if self.all_narrow and is_quantizable(step.node)}
        quantizable = {*linears, *self.program.convolutions}
        return tuple(
            TracedLayer(f"{prefix}.{name}", count, name in quantizable) for name, count in work.items() if count
        )

    def linears(self) -> dict[str, LinearInput]:
        """Returns the linear layers that can be quantized. Beside recognised blocks they are too little work."""
        return linear_inputs(self._names(), self, self.program.inputs[0]) if self.all_narrow else {}

    def int8_partners(self) -> dict[str, str | None]:
        return int8_partners(self._names()) if self.all_narrow else {}


def _unchanged(x: Tensor) -> Tensor:
    return x


def _last_in_float(node: Node) -> Node:
    dtype, inputs = node.meta.get("dtype"), list(filter(varies, node.all_input_nodes))
    is_float = dtype is not None and dtype.is_floating_point and op_of(node) not in CASTS
    return node if is_float or not inputs else _last_in_float(inputs[0])


def _own_layer(node: Node, convolutions: Convolutions, all_narrow: bool) -> tuple[nn.Module | None, tuple[Any, ...]]:
    """Returns the layer that this operator gets to itself, if any, and what that is called with."""
    if is_linear(node):
        linear = linear_of(node)
        return Linear(linear.weight.T.clone(), linear.bias), node.args[:1]
    if is_conv(node):
        return convolutions.layer(node), node.args[:1]
    if not all_narrow and convolutions.is_fused(node):
        return Operators(), (node.target, *node.args)
    if op_of(node) in NORMS and (norms := find_norms([node])):
        return Norm(norms[0].layer), node.args[:1]
    if op_of(node) in (*NORMS, *_CONVOLUTIONS):
        layer = Operators()
        layer.needs_fp32 = op_of(node) in NORMS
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
    if op in ("linear", *PRODUCTS):
        return results * operands[op == "baddbmm"][-1]
    if op in _CONVOLUTIONS:
        return math.prod(operands[0] if "transpose" in op else shape_of(node)) * math.prod(operands[1][1:])
    if op == "scaled_dot_product_attention":
        return (math.prod(operands[0]) + results) * operands[1][-2]
    return 0
