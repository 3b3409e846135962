"""Reads what a library's model does after its blocks: the final norm, pooling, projection and head."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn import functional as F

from vit_deploy.artefact.spec import Outputs, Pool
from vit_deploy.reference import vit
from vit_deploy.reference.accounted import ACTIVATIONS, UNIT_LENGTH, among, require_accounted
from vit_deploy.reference.blocks import batch_first
from vit_deploy.reference.calls import (
    Unrecognised,
    find_attention,
    find_norms,
    holding,
    is_close,
    linear_layer,
    linear_of,
    scores_of,
    with_parts,
)
from vit_deploy.reference.capture import Capture, Values, ancestors, between, is_linear, op_of

_POOLS: tuple[Pool, ...] = (
    "cls",
    "mean",
    "mean_then_norm",
    "cls_dist_mean",
    "raw_cls",
    "raw_mean",
    "attention",
    "pooler",
)
_JOINED: tuple[tuple[Pool, ...], ...] = (("cls", "mean"), ("raw_cls", "raw_mean"))


def read_ends(model: vit.ViT, capture: Capture, stream: Node, values: Values) -> vit.ViT:
    """Returns a copy of `model` whose ends give the source's outputs. `values` holds the last block's tokens."""
    outputs, x = capture.outputs, batch_first(values[stream], stream)
    nodes = between({stream}, *outputs.values())
    if capture.pixels in nodes or not {"embedding", "tokens"} <= outputs.keys() <= {"logits", "embedding", "tokens"}:
        raise Unrecognised("its outputs are not those of a classifier or an encoder")
    model = copy.deepcopy(model, {id(part): part for part in (model.blocks, *model.parameters())})
    norms = find_norms(nodes)
    if norms and len(norms[0].layer.weight) == model.arch.width:
        _change(model, {"norm": norms[0].layer}, final_norm=True)
    pooling = _read_attention_pool(model, nodes, values) if find_attention(nodes) else []
    normed = is_close(model.norm(x)[:, model.arch.prefix_tokens :], values[outputs["tokens"]])

    pooled = outputs["embedding"]
    if is_linear(pooled) and pooled not in pooling:
        projection, has_bias = linear_of(pooled), any(pooled.args[2:])
        projection.bias = projection.bias if has_bias else None  # type: ignore[assignment]
        _change(model, {"projection": projection}, projection=projection.out_features, projection_bias=has_bias)
        pooled = pooled.all_input_nodes[0]
    (pool,) = _pools_that_give(values[pooled], [(kind,) for kind in _POOLS], model, x)
    _change(model, {}, norm_tokens=normed, pool=pool, head_pools=(pool,))
    if "logits" in outputs:
        _read_head(model, outputs["logits"], values[outputs["embedding"]], values, x)

    activation = among(between({pooling[2]}, pooling[3]), ACTIVATIONS) if len(pooling) == 4 else []
    unit_length = among(nodes, UNIT_LENGTH) if model.arch.zero_shot else []
    pooler = [node for node in among(nodes, ["tanh"]) if model.pooler and is_linear(node.all_input_nodes[0])][:1]
    require_accounted(nodes, "ends", [*activation, *unit_length, *pooler])
    ours = model.ends(x, Outputs(names=tuple(outputs), judged=(), pool=pool))
    for name, node in outputs.items():
        # A few logits may nearly cancel, so the sizes of their terms bound the rounding.
        terms = model.head_input(x).abs() @ model.head.weight.abs().T if model.head and name == "logits" else x[:0]
        if not is_close(ours[name], values[node], rounding=1e-6 * float(terms.norm())):
            raise Unrecognised(f"its {name} are made in another way than ours")
    return model


def _change(model: vit.ViT, parts: dict[str, nn.Module], **settings: Any) -> None:
    model.arch = replace(model.arch, **settings)
    for name, part in parts.items():
        setattr(model, name, part)


def _pools_that_give(features: Tensor, ways: Iterable[tuple[Pool, ...]], model: vit.ViT, x: Tensor) -> tuple[Pool, ...]:
    lacking = {"attention": model.attn_pool is None, "pooler": model.pooler is None}
    lacking |= dict.fromkeys(("cls", "raw_cls", "cls_dist_mean"), not model.arch.prefix_tokens)
    for pools in ways:
        if not any(map(lacking.get, pools)) and is_close(torch.cat([model.pool(x, p) for p in pools], 1), features):
            return pools
    raise Unrecognised("it pools its tokens in another way than ours")


def _read_head(model: vit.ViT, logits: Node, embedding: Tensor, values: Values, x: Tensor) -> None:
    if not is_linear(logits):  # a distilled DeiT takes the mean of two heads, which is one head on both tokens
        heads = [linear_of(node) for node in logits.all_input_nodes[0].all_input_nodes if is_linear(node)]
        if len(heads) != 2 or {head.weight.shape for head in heads} != {(heads[0].out_features, model.arch.width)}:
            raise Unrecognised("its head is not one linear layer")
        head = linear_layer(torch.cat([each.weight for each in heads], dim=1) / 2, (heads[0].bias + heads[1].bias) / 2)
        _change(model, {"head": head}, classes=head.out_features, head_pools=("cls", "dist"))
        return
    head, source = linear_of(logits), logits.all_input_nodes[0]
    _change(model, {"head": head}, classes=head.out_features)
    is_pooler = op_of(source) == "tanh" and is_linear(dense := source.all_input_nodes[0])
    if is_pooler and linear_of(dense).weight.shape == (model.arch.width,) * 2:
        _change(model, {"pooler": linear_of(dense)})
    if model.arch.projection and is_close(embedding, values[source]):
        _change(model, {}, head_reads_projection=True)
    elif not is_close(embedding, values[source]) and is_close(F.normalize(embedding, dim=1), values[source]):
        _change(model, {}, zero_shot=True)
    else:
        ways = [*((kind,) for kind in _POOLS), *_JOINED]
        _change(model, {}, head_pools=_pools_that_give(values[source], ways, model, x))


def _read_attention_pool(model: vit.ViT, nodes: list[Node], values: Values) -> list[Node]:
    """Gives the model its attention pooling, and returns the linear layers that this takes."""
    arch, call = model.arch, find_attention(nodes)[0]
    norm = next((each.layer for each in find_norms(nodes) if each.output > call.node), None)
    linears = list(filter(is_linear, nodes))[: 4 if norm else 2]
    layers = dict(zip(("kv", "proj", "mlp.fc1", "mlp.fc2"), map(linear_of, linears), strict=False))
    asking = [node for node in ancestors([call.query]) if op_of(node) == "linear"]
    latent = values[asking[0].all_input_nodes[0] if asking else call.query]
    query = linear_of(asking[0]) if len(asking) == 1 else linear_layer(torch.eye(arch.width), None)
    heads = scores_of(call, values, len(values[nodes[-1]]), 1).shape[1]
    hidden = layers["mlp.fc2"].in_features if "mlp.fc2" in layers else 0
    arch = replace(
        arch,
        pool_heads=None if heads == arch.heads else heads,
        pool_mlp_width=None if hidden == arch.mlp_width else hidden,
    )
    with torch.device("meta"):
        pool = vit.AttentionPool(arch)
    expected = {name: part.shape for name, part in pool.named_parameters()}
    holding(with_parts(pool, {**layers, "q": query, "norm": norm}), latent=latent.flatten()[None, None, : arch.width])
    if {name: part.shape for name, part in pool.named_parameters() if not part.is_meta} != expected:
        raise Unrecognised("its attention pooling has other layers than ours")
    model.arch, model.attn_pool = arch, pool
    return linears
