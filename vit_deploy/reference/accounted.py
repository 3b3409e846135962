"""Checks that a part of a graph holds no operation beyond those that our layers stand for.

Equal numbers on a few inputs cannot show that: a clamp changes nothing until some image reaches it.
"""

from collections.abc import Collection, Sequence

from torch.fx import Node

from vit_deploy.reference.calls import PRODUCTS, Unrecognised, find_attention, find_norms
from vit_deploy.reference.capture import between, op_of, varies

# These move values, or are linear in them, so what they do to a few inputs they do to all.
_LINEAR = """
    reshape view unflatten flatten transpose permute t mT numpy_T movedim swapaxes squeeze unsqueeze expand expand_as
    repeat slice select narrow getitem split split_with_sizes tensor_split chunk unbind cat concat stack flip roll
    index_select slice_scatter select_scatter copy to _to_copy type_as add sub rsub neg mean sum adaptive_avg_pool1d
""".split()  # noqa: SIM905 (a list would take a line for each)
# These are linear if only their first operand depends on the image.
_LINEAR_IN_FIRST = ("linear", "conv2d", "div", "masked_fill", "index")
_IN_NORMS = ("layer_norm", "rms_norm", "var", "pow", "square", "sqrt", "rsqrt", "reciprocal", "mul", "div")

ACTIVATIONS = (
    "gelu", "relu", "silu", "mish", "hardswish", "sigmoid", "tanh", "erf", "softplus", "glu", "pow", "square", "mul",
)  # fmt: skip
UNIT_LENGTH = ("linalg_vector_norm", "norm", "clamp_min", "div")


def require_accounted(nodes: Sequence[Node], where: str, also: Collection[Node] = ()) -> None:
    """Linear steps, norms and attention are accounted for, and so are the nodes in `also`."""
    known = set(also)
    for norm in find_norms(nodes):
        known.update(among(between({norm.input}, norm.output), _IN_NORMS))
    for call in find_attention(nodes):
        if not any(map(varies, [*call.node.args[3:], *call.node.kwargs.values()])):  # such as a mask
            known.update([call.node, *among(nodes, PRODUCTS)])
    for node in nodes:
        if node not in known and not _is_linear(node):
            raise Unrecognised(f"has a {op_of(node)} in its {where} that ours lacks")


def among(nodes: Sequence[Node], operators: Collection[str]) -> list[Node]:
    return [node for node in nodes if op_of(node) in operators]


def _is_linear(node: Node) -> bool:
    op, operands = op_of(node), [each for each in node.args if varies(each)]
    if op in ("mul", *PRODUCTS):
        return len(operands) < 2 and len(list(filter(varies, node.all_input_nodes))) < 2
    if op in _LINEAR_IN_FIRST:
        return list(filter(varies, node.all_input_nodes)) == operands == [node.args[0]] and not node.kwargs.get(
            "rounding_mode"
        )
    is_cast = op in ("to", "_to_copy", "type_as")
    return op in _LINEAR and not (is_cast and node.meta["dtype"].itemsize < 4)  # FP16 would overflow
