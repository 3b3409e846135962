"""Token merging (after Bolya et al., "Token Merging: Your ViT But Faster"), with static shapes and standard operators.

The paper pairs odd tokens with even ones by their keys. Here any token may join any other, and the attention that a
token gets decides which ones go and how much each counts. That loses far less for the same work. The result is one
matrix that the tokens are multiplied by, which takes a GPU far fewer kernels than moving them about.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.artefact.spec import Architecture
from vit_deploy.network.layers import Linear, TokenState, image_first, leading_tokens, onnx_op
from vit_deploy.network.work import compared_channels
from vit_deploy.reference import vit

_TINY = 1e-12
_CLOSEST = 1e-3  # FP16 cannot tell smaller distances apart
_SCORE_LIMIT = 30.0  # keeps exponentials inside FP32
_TIE_BREAK = 1e-5  # a few FP32 steps at that limit
_PREFIX_COST = 1e3  # above that of any patch
_SHARPNESS = 128.0  # a token that is as near to two is shared, so rounding changes little
_FAINTEST = 1e-7
_LENGTHENING = 0.7


class Merge(nn.Module):
    def __init__(
        self, block: vit.Block, arch: Architecture, count: int, *, by_class_token: bool, reversible: bool = False
    ) -> None:
        super().__init__()
        self.describe = Describe(compared_channels(arch))
        self.weigh = Weigh(block, arch, by_class_token)
        self.match = Product()
        self.choose = Choose(arch.prefix_tokens, count)
        self.blend = Product()
        self.reversible, self.token_axis = reversible, 1

    def forward(self, x: Tensor, state: TokenState) -> tuple[Tensor, TokenState]:
        scores, x = self.weigh(x.detach(), state.sizes), image_first(x, self.token_axis)
        features = self.describe(x.detach())
        shares, sizes, kept, belongs = self.choose(self.match(features, features.transpose(1, 2)), scores, state.sizes)
        # A merged token is where the token that the others joined was.
        rotary = [F.embedding(kept, table[0]) if state.sizes is None else rows(table, kept) for table in state.rotary]
        assignment = (
            None if not self.reversible else belongs if state.assignment is None else belongs @ state.assignment
        )
        return image_first(self.blend(shares, x), self.token_axis), TokenState(sizes, tuple(rotary), assignment)


class Product(nn.Module):
    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right


class Describe(nn.Module):
    """Vectors whose products are correlations."""

    needs_fp32 = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x[..., : self.channels], (self.channels,), eps=_TINY) * self.channels**-0.5


class Weigh(nn.Module):
    """The score that the class token, or the mean token, would now give each token in this block, over all heads.

    The norm, Q and K fold into one matrix. Reading the block's own Q and K would cost TensorRT three more kernels.
    Rotary positions are left out.
    """

    needs_fp32 = True
    offset: Tensor

    def __init__(self, block: vit.Block, arch: Architecture, by_class_token: bool) -> None:
        super().__init__()
        self.by_class_token, self.token_axis = by_class_token, 1
        norm, qkv, width = block.norm1, block.attn.qkv, arch.attention_width
        weights, bias = qkv.weight[: 2 * width] * norm.weight, qkv.bias[: 2 * width]
        if isinstance(norm, nn.LayerNorm):
            weights, bias = weights - weights.mean(1, True), bias + qkv.weight[: 2 * width] @ norm.bias
        if arch.qk_norm:  # as it would act on an average token
            lengths = (weights.square().sum(1) + bias.square()).reshape(2, arch.heads, -1).mean(2, True).sqrt()
            gains = torch.stack([part.get_parameter("weight") for part in (block.attn.q_norm, block.attn.k_norm)])
            factors = (gains[:, None] / (lengths + _TINY)).flatten()
            weights, bias = weights * factors[:, None], bias * factors
        to_query, to_key = weights.split(width)
        to_key = to_key / (width * arch.heads) ** 0.5  # the attention's scale, and the mean over the heads
        self.probe = Linear(to_query.T @ to_key, None)
        self.register_buffer("offset", bias[:width] @ to_key)

    def forward(self, x: Tensor, sizes: Tensor | None) -> Tensor:
        axis, lengths = self.token_axis, ((x * x).mean(-1, keepdim=True) + _TINY).sqrt()
        if self.by_class_token:  # dividing after the product saves a kernel
            probe = self.probe(leading_tokens(x, 1, axis)) / leading_tokens(lengths, 1, axis)
        elif sizes is None:
            probe = self.probe((x / lengths).mean(axis, keepdim=True))
        else:
            shares = image_first(sizes / sizes.sum(1, keepdim=True), axis)
            probe = self.probe((x * (shares / lengths)).sum(axis, keepdim=True))
        return image_first((x * (probe + self.offset)).sum(-1, keepdim=True) / lengths, axis)


class Choose(nn.Module):
    """Removes the tokens whose importance, times the distance to the nearest more important one, is least.

    Of two alike tokens only the lesser is cheap, so a token never leaves together with all that could stand for it.
    Each one that leaves joins the nearest that stays.
    """

    needs_fp32 = True

    def __init__(self, first: int, count: int) -> None:
        super().__init__()
        self.first, self.count = first, count

    def forward(self, similarity: Tensor, scores: Tensor, sizes: Tensor | None) -> tuple[Tensor, ...]:
        """For the tokens that stay: every token's weight in them, their sizes, their indices, and who joins them."""
        tokens = similarity.shape[1]
        positions = torch.arange(tokens, dtype=torch.float32, device=similarity.device)
        prefix = (self.first - positions).clamp(min=0) * _PREFIX_COST  # it leads the result, in order
        scores = (scores - scores[:, -1:]).clamp(-_SCORE_LIMIT, _SCORE_LIMIT)
        importance = scores if sizes is None else scores + sizes.log()
        rank = importance + (_TIE_BREAK * positions - prefix)[:, None]
        barred = (rank >= rank.transpose(1, 2)).float() * 4
        distance = (1 - (similarity - barred).amax(-1)).clamp(min=_CLOSEST)
        kept = (distance.log() + importance.reshape(-1, tokens) + prefix).topk(tokens - self.count).indices

        nearness = rows(similarity, kept)
        own = (kept.float()[..., None] == positions).float() * 8
        closed = (positions[: tokens - self.count, None] < self.first).float() * 4
        # The faintest shares would be subnormal numbers, which an Intel CPU multiplies a hundred times more slowly.
        belongs = (((nearness + own - closed) * _SHARPNESS).softmax(1) - _FAINTEST).clamp(min=0)
        members = belongs if sizes is None else belongs * sizes.transpose(1, 2)
        weights = members * (0.5 * scores).exp().transpose(1, 2)
        total = weights.sum(-1, keepdim=True)
        # An average is shorter than its members, by about this much, and a shorter token would be swayed more later.
        likeness = ((weights * nearness).sum(-1, keepdim=True) / total).clamp(min=0.25)
        return weights / (total * likeness**_LENGTHENING), members.sum(-1, keepdim=True), kept, belongs


def rows(x: Tensor, indices: Tensor) -> Tensor:
    """x[b, indices[b]] for each image b."""
    if torch.onnx.is_in_onnx_export():
        return onnx_op("GatherND", [x, indices[..., None]], (*indices.shape, x.shape[2]), x.dtype, batch_dims=1)
    return x.gather(1, indices[..., None].expand(-1, -1, x.shape[2]))
