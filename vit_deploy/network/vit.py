"""The reference ViT, rewritten for deployment. But for token merging, which is opt-in, every rewrite is exact:

1. Normalisation is folded into the patch embedding, which becomes one matrix product on uint8 pixels.
2. Its bias, the positions and the class token become one table.
3. The attention scale is folded into Q, and layer scales into proj and fc2.
4. The last block computes only the tokens that an output reads, and blocks that none reads are dropped.
5. Attention pooling reads the tokens directly instead of projecting each to a key and a value.
"""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.layer_names import in_block
from vit_deploy.network.block import Block, Mlp
from vit_deploy.network.layers import Linear, Norm, image_first
from vit_deploy.network.merging import Merge
from vit_deploy.network.work import blocks_needed, reads_class_token, rows_needed
from vit_deploy.reference import vit
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.spec import Architecture, Outputs, Pool, TensorSpec


class Network(nn.Module):
    def __init__(self, checkpoint: Checkpoint, input: TensorSpec, outputs: Outputs):
        super().__init__()
        model = checkpoint.model
        self.arch, self.input, self.outputs = model.arch, input, outputs
        self.preprocessing = checkpoint.preprocessing
        depth = blocks_needed(self.arch, outputs)
        self.patch_embed = PatchEmbed(checkpoint, input)
        self.norm_pre = Norm(model.norm_pre) if self.arch.pre_norm else nn.Identity()
        self.blocks = nn.ModuleList(
            Block(block, self.arch, rows_needed(self.arch, outputs) if index == depth - 1 else None)
            for index, block in enumerate(model.blocks[:depth])
        )
        self.norm = Norm(model.norm)
        self.pool = Mean()
        self.tokens = PatchTokens(self.arch.prefix_tokens)
        self.attn_pool = AttentionPool(model.attn_pool, self.arch) if model.attn_pool else None
        self.pooler = nn.Sequential(Linear.of(model.pooler), nn.Tanh()) if model.pooler else nn.Identity()
        self.projection = Linear.of(model.projection) if isinstance(model.projection, nn.Linear) else nn.Identity()
        self.head = Linear.of(model.head) if model.head else None
        self._originals = [block for block in model.blocks if isinstance(block, vit.Block)]  # not submodules
        self.schedule: tuple[int, ...] = ()
        self.token_axis = 1  # of the tensors between the blocks
        self.eval()

    def with_layers(self, layers: Mapping[str, nn.Module | None]) -> "Network":
        """A copy that shares this one's tensors, with these layers in place of its own."""
        network = copy.deepcopy(self, {id(shared): shared for shared in (*self.buffers(), self._originals)})
        for name, layer in layers.items():
            holder, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(holder), attribute, layer)
        return network.eval()

    def merged(self, schedule: Sequence[int]) -> "Network":
        """A copy whose blocks each remove so many tokens."""
        by_class_token, device = reads_class_token(self.arch, self.outputs), self.patch_embed.weight.device
        merges: dict[int, Merge | None] = dict.fromkeys(range(len(self.blocks)))
        for index, count in enumerate(schedule):
            if count:
                merges[index] = Merge(self._originals[index], self.arch, count, by_class_token=by_class_token).to(
                    device
                )
        network = self.with_layers({in_block(index, "merge"): merge for index, merge in merges.items()})
        network.schedule = tuple(schedule) if any(schedule) else ()
        return network

    def always_fp32(self) -> frozenset[str]:
        return frozenset(name for name, layer in self.named_modules() if getattr(layer, "needs_fp32", False))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        x, sizes = self.norm_pre(image_first(self.patch_embed(pixels), self.token_axis)), None
        results = {}
        for index, block in enumerate(self.blocks):
            x, sizes = block(x, sizes)
            if index == self.outputs.token_block:
                results["tokens"] = self.tokens(image_first(x, self.token_axis))
        x, names = image_first(x, self.token_axis), self.outputs.names
        if "tokens" in names and self.outputs.token_block is None:
            results["tokens"] = self.tokens(self.norm(x) if self.arch.norm_tokens else x)
        head_pools = self.arch.head_pools if "logits" in names else ()
        pools = dict.fromkeys([*head_pools, *([self.outputs.pool] if "embedding" in names else [])])
        pooled = {kind: self._pooled(x, sizes, kind) for kind in pools}
        if "embedding" in names:
            results["embedding"] = self.projection(pooled[self.outputs.pool])
        if self.head is not None and head_pools:
            features = [pooled[kind] for kind in head_pools]
            results["logits"] = self.head(torch.cat(features, dim=1) if len(features) > 1 else features[0])
        return tuple(results[name] for name in names)

    def _pooled(self, x: Tensor, sizes: Tensor | None, kind: Pool) -> Tensor:
        first = self.arch.prefix_tokens
        match kind:
            case "cls":
                return self.norm(x[:, 0])
            case "raw_cls":
                return x[:, 0]
            case "pooler":
                return self.pooler(self.norm(x[:, 0]))
            case "dist":
                return self.norm(x[:, 1])
            case "cls_dist_mean":
                return self.norm(x[:, :2]).mean(1)
            case "mean":
                return self.pool(self.norm(x), sizes, first)
            case "mean_then_norm":
                return self.norm(self.pool(x, sizes, first))
            case "raw_mean":
                return self.pool(x, sizes, first)
            case "attention":
                assert self.attn_pool is not None
                return self.attn_pool(self.norm(x), sizes)


class PatchEmbed(nn.Module):
    weight: Tensor
    table: Tensor

    def __init__(self, checkpoint: Checkpoint, input: TensorSpec) -> None:
        super().__init__()
        model, preprocessing = checkpoint.model, checkpoint.preprocessing
        self.arch = model.arch
        self.takes_bytes = input.dtype == "uint8"
        assert model.patch_embed.bias is not None
        weight, bias = model.patch_embed.weight.double(), model.patch_embed.bias.double()
        if self.takes_bytes:
            # The graph feeds (pixel - 128) / 128: exact in FP16, and it keeps the weights clear of FP16's subnormals.
            mean, std = (torch.tensor(v, dtype=torch.float64) for v in (preprocessing.mean, preprocessing.std))
            weight = weight.permute(0, 2, 3, 1)  # [width, row, column, colour], as the pixels come
            bias = bias + (weight * (128 / 255 - mean) / std).sum((1, 2, 3))
            weight = weight * (128 / 255) / std
        self.register_buffer("weight", weight.flatten(1).T.float().contiguous())
        self.register_buffer("table", torch.cat([model.prefix, (model.pos_embed + bias).float()], dim=1).detach())

    def forward(self, pixels: Tensor) -> Tensor:
        (rows, columns), size = self.arch.grid, self.arch.patch_size
        x = self.scaled(pixels) if self.takes_bytes else pixels
        if (rows * size, columns * size) != self.arch.image_size:  # a convolution ignores the ragged edge too
            x = x[:, : rows * size, : columns * size] if self.takes_bytes else x[..., : rows * size, : columns * size]
        if self.takes_bytes:
            x = x.reshape(-1, rows, size, columns, size * 3).transpose(2, 3)
        else:
            x = x.reshape(-1, 3, rows, size, columns, size).permute(0, 2, 4, 1, 3, 5)
        x = x.reshape(-1, rows * columns, 3 * size * size) @ self.weight
        if self.arch.prefix_tokens:  # padding makes room for them without asking for the batch size
            x = F.pad(x, (0, 0, self.arch.prefix_tokens, 0))
        return x + self.table

    def scaled(self, pixels: Tensor) -> Tensor:
        return (pixels.float() - 128) * (1 / 128)


class Mean(nn.Module):
    needs_fp32 = True  # a sum over all tokens can overflow

    def forward(self, x: Tensor, sizes: Tensor | None, first: int) -> Tensor:
        if sizes is None:
            return x[:, first:].mean(1)
        return (x * sizes)[:, first:].sum(1) / sizes[:, first:].sum(1)


class PatchTokens(nn.Module):
    def __init__(self, first: int) -> None:
        super().__init__()
        self.first = first

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.first :]


class AttentionPool(nn.Module):
    """The query is a constant, so it folds into K's weights; V's projection moves after the weighted sum."""

    value_weight: Tensor

    def __init__(self, pool: vit.AttentionPool, arch: Architecture) -> None:
        super().__init__()
        self.heads, head = arch.heads, arch.width // arch.heads
        query = pool.q(pool.latent).reshape(self.heads, head, 1) * head**-0.5
        key_weight, value_weight = pool.kv.weight.reshape(2, self.heads, head, arch.width)
        self.scores = Linear((key_weight * query).sum(1).T, None)  # K's bias moves all scores alike
        self.register_buffer("value_weight", value_weight.transpose(1, 2).detach().contiguous())
        self.proj = Linear(pool.proj.weight.T, pool.proj(pool.kv.bias[arch.width :]))
        self.norm = Norm(pool.norm)
        self.mlp = Mlp(pool.mlp)

    def forward(self, x: Tensor, sizes: Tensor | None) -> Tensor:
        scores = self.scores(x) if sizes is None else self.scores(x) + sizes.log()
        read = scores.transpose(1, 2).softmax(-1) @ x  # [batch, heads, width]
        x = self.proj((read.transpose(0, 1) @ self.value_weight).transpose(0, 1).reshape(-1, x.shape[2]))
        return x + self.mlp(self.norm(x))
