"""Finds transformer blocks in a captured graph by what they compute, and reads them into the reference's blocks.

The graph only suggests what a block might be. It is recognised when ours gives its numbers.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.fx import Node

from vit_deploy.artefact.spec import GATED, Activation, Architecture
from vit_deploy.reference import vit
from vit_deploy.reference.accounted import ACTIVATIONS, among, require_accounted
from vit_deploy.reference.calls import (
    TOLERANCE,
    AttentionCall,
    NormCall,
    Unrecognised,
    factor_of,
    find_attention,
    find_norms,
    holding,
    is_close,
    linear_layer,
    linear_of,
    precedes,
    scores_of,
    with_parts,
)
from vit_deploy.reference.capture import (
    BATCH,
    Capture,
    Values,
    ancestors,
    batch_axes,
    between,
    is_linear,
    op_of,
    shape_of,
    varies,
)
from vit_deploy.reference.rotary import fit_rotary

Parts = dict[str, nn.Module | None]


class Residual(NamedTuple):
    """`result = stream + update`, where `nodes` make the update from the stream alone."""

    stream: Node
    update: Node
    result: Node
    nodes: list[Node]


def find_blocks(capture: Capture) -> list[tuple[Residual, Residual]]:
    """Returns the first unbroken run of attention and MLP residuals."""
    nodes = ancestors(capture.outputs.values())
    residuals = {found.stream: found for node in nodes if (found := _residual(node, capture.pixels))}
    blocks = {
        first.stream: (first, second)
        for first in residuals.values()
        if (second := residuals.get(first.result)) and find_attention(first.nodes) and not find_attention(second.nodes)
    }
    if not blocks:
        raise Unrecognised("it has no blocks in which attention and then an MLP add to one sequence of tokens")
    run = [next(iter(blocks.values()))]
    while following := blocks.get(run[-1][1].result):
        run.append(following)
    if 2 * len(run) < len(blocks):
        raise Unrecognised(f"the tokens are changed after block {len(run) - 1}")
    return run


def _residual(node: Node, pixels: Node) -> Residual | None:
    if op_of(node) != "add" or node.kwargs or len(operands := sorted(filter(varies, node.all_input_nodes))) != 2:
        return None
    stream, update = operands
    is_sequence = len(shape_of(stream)) == 3 and batch_axes(stream) in ([0], [1])
    if not is_sequence or shape_of(update) != shape_of(stream) or shape_of(stream)[batch_axes(stream)[0]] != BATCH:
        return None
    nodes = between({stream}, update)
    return Residual(stream, update, node, nodes) if pixels not in nodes and any(map(is_linear, nodes)) else None


def batch_first(tokens: Tensor, node: Node) -> Tensor:
    """Converts between a stream's own layout and [batch, tokens, width], in either direction."""
    return tokens.transpose(0, batch_axes(node)[0])


def read_block(
    attention: Residual, mlp: Residual, values: Values, arch: Architecture
) -> tuple[vit.Block, Architecture]:
    """Returns our block, and `arch` with that block's settings. `values` holds the tokens that enter it."""
    tokens = [batch_first(values[each.stream], each.stream) for each in (attention, mlp)]
    first, arch = _read_attention(attention, tokens[0], values, arch)
    second, arch = _read_mlp(mlp, values, arch)
    scales = {"ls1": factor_of(attention.update), "ls2": factor_of(mlp.update)}
    arch = replace(arch, layer_scale=any(gamma is not None for gamma in scales.values()))
    with torch.device("meta"):
        block = with_parts(vit.Block(arch), first | second)
    for name, gamma in scales.items() if arch.layer_scale else ():
        holding(block.get_submodule(name), gamma=torch.ones(arch.width) if gamma is None else gamma)

    # The updates are compared and not the sums, in which a small layer scale would hide any difference.
    halves = nn.Sequential(block.norm1, block.attn, block.ls1), nn.Sequential(block.norm2, block.mlp, block.ls2)
    for name, half, x, residual in zip(("attention", "MLP"), halves, tokens, (attention, mlp), strict=True):
        ours, theirs = half(x), batch_first(values[residual.update], residual.stream)
        if not is_close(ours, theirs):
            exact = copy.deepcopy(half).double()(x.double())  # huge scores round coarsely, and FP64 shows by how much
            if not is_close(ours, theirs, rounding=4 * float((ours - exact).norm())):
                raise Unrecognised(f"differs from ours in its {name}, by {(ours - theirs).norm() / theirs.norm():.2g}")
    return block, arch


def _layers(residual: Residual, name: str) -> tuple[Node, Node, NormCall, list[NormCall]]:
    """Returns its two linear layers, the norm ahead of them, and the norms between them."""
    linears, norms = list(filter(is_linear, residual.nodes)), find_norms(residual.nodes)
    if len(linears) != 2:
        raise Unrecognised(f"has {len(linears)} linear layers in its {name}, where ours has two")
    if not norms or norms[0].output > linears[0] or norms[-1].output > linears[1]:
        raise Unrecognised(f"does not have its norm ahead of its {name}")
    return linears[0], linears[1], norms[0], norms[1:]


def _read_attention(residual: Residual, x: Tensor, values: Values, arch: Architecture) -> tuple[Parts, Architecture]:
    first, last, norm, inner = _layers(residual, "attention")
    require_accounted(residual.nodes, "attention")
    call, qkv, proj = find_attention(residual.nodes)[0], linear_of(first), linear_of(last)
    scores = scores_of(call, values, *x.shape[:2])
    heads, width = scores.shape[1], proj.in_features
    if scores.shape[3] != arch.tokens:
        raise Unrecognised("does not let every token attend to every other")
    if (qkv.in_features, qkv.out_features, proj.out_features) != (arch.width, 3 * width, arch.width) or width % heads:
        raise Unrecognised("does not make Q, K and V of one size")
    after = [each.layer for each in inner if each.output > call.node]
    ahead = [each for each in inner if each.output < call.node]
    ahead.sort(key=lambda each: not precedes(each.output, call.query, first))
    if [len(each.layer.weight) for each in ahead] not in ([], [width // heads] * 2) or len(after) > 1:
        raise Unrecognised("has norms inside its attention that ours lacks")
    if any(len(layer.weight) != size for layer, size in zip((norm.layer, *after), (arch.width, width), strict=False)):
        raise Unrecognised("has a norm that does not span a token")
    q_norm, k_norm = [each.layer for each in ahead] or (None, None)
    arch = replace(
        arch,
        heads=heads,
        head_size=None if width == arch.width else width // heads,
        norm_eps=norm.layer.eps or 0,
        rms_norm=isinstance(norm.layer, nn.RMSNorm),
        qk_norm=bool(ahead),
        attention_norm=bool(after),
    )
    rows, arch, scale = _fit_scores(qkv(norm.layer(x)), (q_norm, k_norm), call, values, scores, arch)
    if not rows.equal(torch.arange(len(rows))):
        qkv = linear_layer(qkv.weight[rows], qkv.bias[rows])
    if abs(scale - 1) > TOLERANCE:  # ours is always 1 / sqrt(head size), so Q takes the rest
        for name, parameter in list((q_norm or qkv).named_parameters()):
            holding(q_norm or qkv, **{name: torch.cat([parameter[:width] * scale, parameter[width:]])})
    parts = {"qkv": qkv, "q_norm": q_norm, "k_norm": k_norm, "norm": next(iter(after), None), "proj": proj}
    return {"norm1": norm.layer} | {f"attn.{name}": part for name, part in parts.items()}, arch


def _fit_scores(
    packed: Tensor, norms: tuple[Any, Any], call: AttentionCall, values: Values, scores: Tensor, arch: Architecture
) -> tuple[Tensor, Architecture, float]:
    """Returns the order of qkv's rows, the rotary positions and the factor on our scale that give these scores."""
    for rows in _row_orders(arch.heads, arch.head):
        q, k = (packed[..., part].transpose(1, 2) for part in rows[:2])
        q, k = (norm(part) if norm else part for norm, part in zip(norms, (q, k), strict=True))
        fitted = replace(arch, rotary=fit_rotary(q, values[call.query], arch))
        ours = vit.rotated(q, fitted)[:, :, : scores.shape[2]] @ vit.rotated(k, fitted).mT * arch.head**-0.5
        scale = float((ours.double() * scores).sum() / ours.double().square().sum())
        if scale > 0 and is_close(ours * scale, scores):
            return rows.flatten(), fitted, scale
    raise Unrecognised("has attention scores that ours lacks, such as a position bias or a mask")


def _row_orders(heads: int, head: int) -> Iterator[Tensor]:
    """Yields each way to pack Q, K and V into one layer, as its rows by [part, head, channel]. The usual is first."""
    sizes = (3, heads, head)
    for axes in permutations(range(3)):
        rows = torch.arange(math.prod(sizes)).reshape([sizes[axis] for axis in axes])
        for parts in permutations(range(3)):
            yield rows.permute([axes.index(axis) for axis in range(3)])[list(parts)]


def _read_mlp(residual: Residual, values: Values, arch: Architecture) -> tuple[Parts, Architecture]:
    first, last, norm, inner = _layers(residual, "MLP")
    fc1, fc2 = linear_of(first), linear_of(last)
    widths = [len(each.layer.weight) for each in (norm, *inner)]
    if (fc1.in_features, fc2.out_features) != (arch.width,) * 2 or widths != [arch.width, fc2.in_features][
        : len(widths)
    ]:
        raise Unrecognised("has an MLP of another shape than ours")
    # Values of every size tell apart activations that agree on these tokens, such as ReLU and ReLU6.
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(shape_of(first), generator=generator)
    given = {node: value for node, value in values.items() if node.op == "placeholder"}
    end = inner[0].input if inner else last.all_input_nodes[0]
    probes = [(x, Values(given | {first: x})[end]) for x in (noise * 0.1, noise * 2, noise * 50, noise * 1e5)]
    for activation in get_args(Activation):
        for swapped in (False, True)[: 1 + (activation in GATED)]:
            shift = fc2.in_features * swapped  # ours has the gate first
            fits = fc1.out_features == fc2.in_features * (1 + (activation in GATED))
            if fits and all(is_close(vit.activate(x.roll(shift, -1), activation), y) for x, y in probes):
                require_accounted(residual.nodes, "MLP", among(between({first}, end), ACTIVATIONS))
                fc1 = linear_layer(fc1.weight.roll(shift, 0), fc1.bias.roll(shift)) if swapped else fc1
                parts = {"norm2": norm.layer, "mlp.fc1": fc1, "mlp.norm": inner[0].layer if inner else None}
                arch = replace(arch, mlp_width=fc2.in_features, activation=activation, mlp_norm=bool(inner))
                return parts | {"mlp.fc2": fc2}, arch
    raise Unrecognised("has an activation that ours lacks")
