"""Reads single layers out of a captured graph: linear layers, norms and attention. Callers check them by numbers."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node

from vit_deploy.reference.capture import Values, ancestors, argument, constant, op_of, shape_of, varies

M = TypeVar("M", bound=nn.Module)

TOLERANCE = 2e-5  # relative, for one step from the same input; the two forms of GELU differ by ten times this
PRODUCTS = ("matmul", "bmm", "einsum", "baddbmm")
_QUERIES = 64  # whose scores are compared, since all of them can take gigabytes


class Unrecognised(Exception):
    """Says how a part of the module differs from the reference ViT."""


class NormCall(NamedTuple):
    input: Node
    output: Node
    layer: nn.LayerNorm | nn.RMSNorm


class AttentionCall(NamedTuple):
    node: Node  # the softmax, or the fused operator
    query: Node


def is_close(actual: Tensor, expected: Tensor, rounding: float = 0) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).double().norm() <= TOLERANCE * expected.double().norm() + rounding)


def linear_layer(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    return holding(layer, weight=weight, bias=torch.zeros(len(weight)) if bias is None else bias)


def linear_of(node: Node) -> nn.Linear:
    weight = constant(node.args[1])
    assert weight is not None
    return linear_layer(weight, constant(argument(node, 2, "bias")))


def holding(layer: M, **parameters: Tensor) -> M:
    for name, values in parameters.items():
        setattr(layer, name, nn.Parameter(values, requires_grad=False))
    return layer


def with_parts(module: M, parts: Mapping[str, nn.Module | None]) -> M:
    for name, part in parts.items():
        if part is not None:
            module.set_submodule(name, part)
    return module


def factor_of(node: Node, op: str = "mul") -> Tensor | None:
    """Returns what this node multiplies by, or with `op="add"` adds, if that is one constant for each channel."""
    if op_of(node) != op or len(others := [each for each in node.args if not varies(each)]) != 1:
        return None
    values, width = constant(others[0]), shape_of(node)[-1]
    values = torch.tensor(float(others[0])) if isinstance(others[0], int | float) else values
    return values.reshape(-1).expand(width) if values is not None and values.numel() in (1, width) else None


def find_norms(nodes: Iterable[Node]) -> list[NormCall]:
    return [norm for node in nodes if (norm := _fused_norm(node) or _spelt_out_norm(node))]


def _fused_norm(node: Node) -> NormCall | None:
    if op_of(node) not in ("layer_norm", "rms_norm") or len(node.args[1]) != 1:  # type: ignore[arg-type]
        return None
    weight = constant(argument(node, 2, "weight"))
    if op_of(node) == "rms_norm":
        eps = argument(node, 3, "eps")
        return _norm(node.args[0], node, False, torch.finfo().eps if eps is None else eps, weight, None)
    return _norm(node.args[0], node, True, argument(node, 4, "eps", 1e-5), weight, constant(argument(node, 3, "bias")))


def _spelt_out_norm(node: Node) -> NormCall | None:
    """Starts from `variance + eps`, and follows the steps on either side of it."""
    variance, eps = (*node.args, None, None)[:2]
    if op_of(node) != "add" or op_of(variance) not in ("mean", "var") or not isinstance(eps, int | float):
        return None
    start: Any = node.all_input_nodes[0].args[0]
    centred = op_of(variance) == "var"
    while op_of(start) in ("pow", "square", "sub") or (op_of(start) == "mul" and start.args[0] is start.args[1]):
        start, centred = start.args[0], centred or op_of(start) == "sub"
    while len(node.users) == 1 and op_of(node) not in ("mul", "div"):
        (node,) = node.users
    affine: dict[str, Tensor | None] = {}
    for op in ("mul", "add"):
        affine[op] = factor_of(next(iter(node.users)), op) if len(node.users) == 1 else None
        node = node if affine[op] is None else next(iter(node.users))
    return _norm(start, node, centred, eps, affine["mul"], affine["add"])


def _norm(start: object, end: Node, centred: bool, eps: float, weight: Tensor | None, bias: Tensor | None) -> NormCall:
    assert isinstance(start, Node)
    width = shape_of(start)[-1]
    layer = nn.LayerNorm(width, eps) if centred else nn.RMSNorm(width, eps)
    given = {name: values for name, values in (("weight", weight), ("bias", bias)) if values is not None}
    return NormCall(start, end, holding(layer.requires_grad_(False), **given))


def find_attention(nodes: Iterable[Node]) -> list[AttentionCall]:
    calls = []
    for node in nodes:
        if op_of(node) == "scaled_dot_product_attention":
            calls.append(AttentionCall(node, node.all_input_nodes[0]))
        elif op_of(node).endswith("softmax") and "log" not in op_of(node):
            product = node.all_input_nodes[0]
            while op_of(product) not in PRODUCTS and len(inputs := list(filter(varies, product.all_input_nodes))) == 1:
                product = inputs[0]
            if op_of(product) in PRODUCTS and len(product.all_input_nodes) > 1:
                calls.append(AttentionCall(node, product.all_input_nodes[-2]))
    return calls


def scores_of(call: AttentionCall, values: Values, batch: int, queries: int) -> Tensor:
    """Returns what the softmax reads for the first queries, as [batch, heads, queries, keys]."""
    node = call.node
    if op_of(node).endswith("softmax"):
        scores = values[node.all_input_nodes[0]]
    else:
        q, k = (values[each] for each in node.all_input_nodes[:2])
        if q.shape[:-2] != k.shape[:-2]:
            raise Unrecognised("has fewer heads for K than for Q")
        scores = q[..., :_QUERIES, :] @ k.mT * (node.kwargs.get("scale") or q.shape[-1] ** -0.5)
    if scores.shape[-2] not in (queries, min(queries, _QUERIES)) or math.prod(scores.shape[:-2]) % batch:
        raise Unrecognised("does not let every token attend to every other")
    return scores.reshape(batch, -1, *scores.shape[-2:])[:, :, :_QUERIES]


def precedes(earlier: Node, later: Node, start: Node) -> bool:
    """Returns whether `later` needs `earlier`, on the way from `start`."""
    return earlier in ancestors([later], {start})
