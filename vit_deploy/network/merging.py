"""Token merging (after Bolya et al., "Token Merging: Your ViT But Faster"), with static shapes and standard operators.

The paper pairs odd tokens with even ones by their keys. Here any token may join any other, and the attention that a
token gets decides which ones go and how much each counts. That loses far less for the same work.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.network.layers import onnx_op, split_heads
from vit_deploy.network.work import compared_channels
from vit_deploy.spec import Architecture

_TINY = 1e-12
_TIE_BREAK = 1e-6  # a few FP32 steps
_PREFIX_COST = 1e5  # above that of any patch


class TokenWeights(NamedTuple):
    """What each token stands for, once some have been merged. Both are [batch, tokens, 1]."""

    sizes: Tensor  # in patches
    importance: Tensor  # its share of the attention, in this block and fading back through the earlier ones


class Merge(nn.Module):
    """The submodules stay in FP32: FP16 is too coarse to rank similarities, and too narrow for sums of squares."""

    def __init__(self, arch: Architecture, count: int, *, by_class_token: bool) -> None:
        super().__init__()
        self.weigh = Weigh(arch.heads, by_class_token)
        self.choose = Choose(arch, count)
        self.blend = Blend()

    def forward(self, x: Tensor, weights: TokenWeights | None, q: Tensor, k: Tensor) -> tuple[Tensor, TokenWeights]:
        importance = self.weigh(weights, q.detach(), k.detach())
        members, belongs, sources = self.choose(x.detach(), importance)
        groups, weights = self.blend(rows(x, members), weights, importance, members, belongs, sources)
        return rows(torch.cat([x, groups], dim=1), sources), weights


class Weigh(nn.Module):
    """The attention of the class token, or of the mean token. It is computed apart, so that attention stays fused."""

    needs_fp32 = True

    def __init__(self, heads: int, by_class_token: bool) -> None:
        super().__init__()
        self.heads, self.by_class_token = heads, by_class_token

    def forward(self, weights: TokenWeights | None, q: Tensor, k: Tensor) -> Tensor:
        if self.by_class_token:
            query = q[:, :1]
        elif weights is None:
            query = q.mean(1, keepdim=True)
        else:
            query = weights.sizes.transpose(1, 2) @ q / weights.sizes.sum(1, keepdim=True)
        scores = split_heads(k * query, self.heads).sum(-1)  # [batch, tokens, heads]
        if weights is not None:
            scores = scores + weights.sizes.log()
        attention = scores.softmax(1).mean(-1, keepdim=True)
        return attention.clamp(min=_TINY) if weights is None else (attention + weights.importance) * 0.5


class Choose(nn.Module):
    """Removes the tokens whose importance, times the distance to the nearest more important one, is least.

    Of two alike tokens only the lesser is cheap, so a token never leaves together with all that could stand for it.
    Each one that leaves joins the nearest that stays.
    """

    needs_fp32 = True

    def __init__(self, arch: Architecture, count: int) -> None:
        super().__init__()
        self.count, self.first, self.channels = count, arch.prefix_tokens, compared_channels(arch)

    def forward(self, x: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """There is one group for each token that leaves; those that join the same token have equal groups.

        members [batch, 2 count]: the tokens that are joined, then those that leave.
        belongs [batch, count, 2 count]: 1 where a member counts in a group.
        sources [batch, tokens - count]: where each remaining token is, among the tokens followed by the groups.
        """
        tokens, count, first, channels = x.shape[1], self.count, self.first, self.channels
        positions = torch.arange(tokens, dtype=torch.float32, device=x.device)
        features = F.layer_norm(x[..., :channels], (channels,), eps=_TINY)
        similarity = features @ features.transpose(1, 2)  # the correlation times `channels`
        rank = importance * ((positions >= first) * (1 + _TIE_BREAK * positions))[:, None]  # 0 for the prefix
        barred = (rank >= rank.transpose(1, 2)).float() * (4 * channels)
        distance = channels - (similarity - barred).amax(-1, keepdim=True)
        cost = (distance * rank).reshape(-1, tokens) + (first - positions).clamp(min=0) * _PREFIX_COST
        kept, leaving = cost.topk(tokens).indices.split([tokens - count, count], dim=1)  # the prefix leads, in order

        patches = kept[:, first:]
        joined = patches.gather(1, (rows(features, leaving) @ rows(features, patches).transpose(1, 2)).argmax(-1))
        targets, remaining = joined.float(), kept.float()
        slots = torch.arange(2 * count, device=x.device)
        once = ((slots[:count, None] == slots) | (slots >= count)).float()  # a token joined twice counts once
        belongs = (targets[:, :, None] == torch.cat([targets, targets], dim=1)[:, None]).float() * once
        in_group = (remaining[:, :, None] == targets[:, None]).float() * (tokens + positions[:count])
        return torch.cat([joined, leaving], dim=1), belongs, torch.maximum(remaining, in_group.amax(-1)).long()


class Blend(nn.Module):
    """Averages each group, and gives the average its members' length: a shorter one would be swayed more later."""

    needs_fp32 = True

    def forward(
        self,
        x: Tensor,
        weights: TokenWeights | None,
        importance: Tensor,
        members: Tensor,
        belongs: Tensor,
        sources: Tensor,
    ) -> tuple[Tensor, TokenWeights]:
        sizes = importance * 0 + 1 if weights is None else weights.sizes  # ones_like would ask for the batch size
        both = torch.cat([sizes, importance], dim=2)
        of_members = rows(both, members)
        member_sizes, member_importance = of_members.split(1, dim=2)
        pull = belongs * (member_sizes * member_importance).sqrt().transpose(1, 2)
        shares = pull / pull.sum(-1, keepdim=True)
        groups = shares @ x
        totals = rows(torch.cat([both, belongs @ of_members], dim=1), sources)
        return groups * (shares @ _lengths(x) / _lengths(groups)), TokenWeights(*totals.split(1, dim=2))


def rows(x: Tensor, indices: Tensor) -> Tensor:
    """x[b, indices[b]] for each image b."""
    if torch.onnx.is_in_onnx_export():
        return onnx_op("GatherND", [x, indices[..., None]], (*indices.shape, x.shape[2]), x.dtype, batch_dims=1)
    return x.gather(1, indices[..., None].expand(-1, -1, x.shape[2]))


def _lengths(x: Tensor) -> Tensor:
    return (x * x).sum(-1, keepdim=True).clamp(min=_TINY).sqrt()
