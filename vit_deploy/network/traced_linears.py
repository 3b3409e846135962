"""A traced model's linear layers: which can be quantized, what can be folded into their inputs, and their partners."""

import math
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Node

from vit_deploy.network.convolutions import NARROWEST
from vit_deploy.network.layers import LinearInput
from vit_deploy.reference.calls import find_norms, is_close
from vit_deploy.reference.capture import BATCH, Values, ancestors, between, is_linear, op_of, shape_of, varies

PRODUCTS = ("matmul", "bmm", "mm", "baddbmm")
NORMS = ("layer_norm", "group_norm", "instance_norm", "rms_norm", "adaptive_avg_pool1d", "adaptive_avg_pool2d")
_ELEMENTWISE = ("gelu", "relu", "silu", "mish", "hardswish", "sigmoid", "mul")
_ARITHMETIC = ("add", "sub", "mul", "div")
_REARRANGING = (
    *("reshape", "permute", "transpose", "flatten", "unflatten", "squeeze", "unsqueeze", "movedim", "expand"),
    *("slice", "select", "index", "chunk", "split", "split_with_sizes", "unbind", "getitem", "cat", "stack", "roll"),
)
_IN_A_GELU = (*_ARITHMETIC, "pow", "erf", "tanh", "sigmoid")
_STEPS_OF_A_GELU = 4


def linear_inputs(names: Mapping[Node, str], layers: nn.Module, pixels: Node) -> dict[str, LinearInput]:
    """Returns the layers that can be quantized, in order, each with the layer that makes its input."""
    found = {}
    for node in filter(is_quantizable, names):
        found[names[node]] = LinearInput(None, takes_factor=False, takes_offset=False)
        source = next(
            (each for each in reversed(ancestors(node.all_input_nodes[:1])) if _is_norm_or_linear(each)), None
        )
        # Whatever is folded into the source must reach this layer and nothing else.
        if source and _reaches_only(source, node, names):
            takes_factor, takes_offset = _passes(source, node, pixels)
            path = between({source}, node.all_input_nodes[0])
            takes_copies = is_quantizable(source) and all(_is_elementwise(each) for each in path)
            has_bias = getattr(layers.get_submodule(names[source]), "bias", None) is not None
            if takes_factor or takes_copies:
                is_rectified = [op_of(each) for each in path] in (["gelu"], ["relu"])
                found[names[node]] = LinearInput(
                    names[source], takes_factor, takes_offset and has_bias, is_rectified=is_rectified
                )
    return found


def int8_partners(names: Mapping[Node, str]) -> dict[str, str | None]:
    """See `Network.int8_partners`. A traced model's attention always stays in float."""
    partners: dict[str, str | None] = {}
    for node in filter(is_quantizable, names):
        if any(map(_mixes_values, _makers(node.all_input_nodes[0]))):
            partners[names[node]] = None
        elif gelus := [reader for reader in _readers(node, names) if _is_gelu(reader)]:
            reader, *others = {each for gelu in gelus for each in _readers(gelu, names, _IN_A_GELU)}
            partners[names[node]] = names[reader] if not others and is_quantizable(reader) else None
    return partners


def is_quantizable(node: Node) -> bool:
    """A layer that reads one row of each image, such as a head, is too little work to matter."""
    if not is_linear(node):
        return False
    *rows, inputs = shape_of(node.all_input_nodes[0])
    return math.prod(rows) > BATCH and min(inputs, shape_of(node)[-1]) >= NARROWEST


def _is_norm_or_linear(node: Node) -> bool:
    return is_linear(node) or (op_of(node) in NORMS and bool(find_norms([node])))


def _is_elementwise(node: Node) -> bool:
    return op_of(node) in _ELEMENTWISE and all(map(varies, node.all_input_nodes))


def _reaches_only(source: Node, linear: Node, nodes: Container[Node]) -> bool:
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
    is_product = op_of(node) in (*PRODUCTS, "einsum") and sum(map(varies, node.all_input_nodes)) > 1
    return is_product or op_of(node).endswith("attention")


def _is_gelu(node: Node) -> bool:
    """Spelt out, a GELU first scales or cubes its input, and soon reaches an erf, a tanh or a sigmoid."""
    if op_of(node) not in (*_ARITHMETIC, "pow") or sum(map(varies, node.all_input_nodes)) > 1:
        return op_of(node) == "gelu"
    reached = {node}
    for _ in range(_STEPS_OF_A_GELU):
        reached |= {user for each in reached if op_of(each) in (*_ARITHMETIC, "pow") for user in each.users}
    return any(op_of(each) in ("erf", "tanh", "sigmoid") for each in reached)
