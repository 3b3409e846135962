"""The layers before and after the blocks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.artefact.spec import Architecture, TensorSpec
from vit_deploy.network.block import Mlp
from vit_deploy.network.layers import Linear, Norm, norm_like, with_gradient
from vit_deploy.network.positions import ResizedPositions
from vit_deploy.network.remainder import traced_stem
from vit_deploy.reference import vit
from vit_deploy.reference.capture import batch_axes
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.sources.pixels import normalise


class PatchEmbed(nn.Module):
    weight: Tensor
    bias: Tensor | None
    table: Tensor

    def __init__(self, checkpoint: Checkpoint, input: TensorSpec) -> None:
        super().__init__()
        model, preprocessing = checkpoint.model, checkpoint.preprocessing
        self.arch = model.arch
        self.takes_bytes = input.dtype == "uint8"
        assert model.patch_embed.bias is not None
        weight, bias = model.patch_embed.weight.double(), model.patch_embed.bias.double()
        if self.takes_bytes:
            # The graph inputs (pixel - 128) / 128: exact in FP16, and it keeps the weights clear of FP16's subnormals.
            mean, std = (torch.tensor(v, dtype=torch.float64) for v in (preprocessing.mean, preprocessing.std))
            weight = weight.permute(0, 2, 3, 1)  # [width, row, column, colour], as the pixels come
            bias = bias + (weight * (128 / 255 - mean) / std).sum((1, 2, 3))
            weight = weight * (128 / 255) / std
        self.register_buffer("weight", weight.flatten(1).T.float().contiguous())
        self.norm = norm_like(model.patch_norm)
        self.register_buffer("bias", bias.float() if self.arch.patch_norm else None)  # else it joins the table
        self.sizes, fitted = preprocessing.sizes, checkpoint.found and checkpoint.found.positions
        self.positions = ResizedPositions(fitted) if fitted else None
        # With a range of sizes, the table has one row that stands for every patch, and the positions come on top.
        positions = torch.zeros(1, 1, self.arch.width) if self.sizes else model.pos_embed
        positions = positions if self.arch.patch_norm else positions + bias
        self.register_buffer("table", torch.cat([model.prefix, positions.float()], dim=1).detach())

    def forward(self, pixels: Tensor) -> Tensor:
        (rows, columns), size = self.grid(pixels), self.arch.patch_size
        x = self.scaled(pixels) if self.takes_bytes else pixels
        if self.sizes.multiple % size if self.sizes else (rows * size, columns * size) != self.arch.image_size:
            # A convolution ignores the ragged edge too
            x = x[:, : rows * size, : columns * size] if self.takes_bytes else x[..., : rows * size, : columns * size]
        if self.takes_bytes:
            x = x.reshape(-1, rows, size, columns, size * 3).transpose(2, 3)
        else:
            x = x.reshape(-1, self.arch.channels, rows, size, columns, size).permute(0, 2, 4, 1, 3, 5)
        x = x.reshape(-1, rows * columns, self.arch.channels * size * size) @ self.weight
        if self.bias is not None:
            x = self.norm(x + self.bias)
        if self.arch.prefix_tokens:  # padding makes room for them without queries for the batch size
            x = F.pad(x, (0, 0, self.arch.prefix_tokens, 0))
        return x + (self.table_for(rows, columns) if self.sizes else self.table)

    def grid(self, pixels: Tensor) -> tuple[int, int]:
        height, width = pixels.shape[1:3] if self.takes_bytes else pixels.shape[2:]
        return height // self.arch.patch_size, width // self.arch.patch_size

    def table_for(self, rows: int, columns: int) -> Tensor:
        prefix, patch = self.table[:, :-1], self.table[:, -1:]
        patches = self.positions(rows, columns) + patch if self.positions else patch.expand(-1, rows * columns, -1)
        return torch.cat([prefix, patches], dim=1) if self.arch.prefix_tokens else patches

    def divide_table(self, scale: int) -> None:
        self.table = self.table / scale
        if self.positions:
            self.positions.table = self.positions.table / scale

    def scaled(self, pixels: Tensor) -> Tensor:
        return (pixels.float() - 128) * (1 / 128)


class TracedStem(nn.Module):
    """What a module does before its blocks, where that is more than a patch convolution and positions."""

    def __init__(self, checkpoint: Checkpoint, input: TensorSpec) -> None:
        super().__init__()
        assert checkpoint.found is not None
        self.preprocessing = checkpoint.preprocessing if input.dtype == "uint8" else None
        self.stem, self.batch_axis = traced_stem(checkpoint.found), batch_axes(checkpoint.found.streams[0])[0]
        self.rescale: nn.Module = nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        (tokens,) = self.stem(with_gradient(normalise(pixels, self.preprocessing) if self.preprocessing else pixels))
        return self.rescale(tokens.transpose(0, 1) if self.batch_axis else tokens)


class PatchTokens(nn.Module):
    def __init__(self, first: int) -> None:
        super().__init__()
        self.first = first

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.first :]


class Unmerge(nn.Module):
    """Every original token again: a merged one has the value of what it joined, and one not computed is zero."""

    def forward(self, x: Tensor, assignment: Tensor | None, tokens: int) -> Tensor:
        if assignment is not None and assignment.shape[1] == x.shape[1]:
            return assignment.transpose(1, 2) @ x
        return F.pad(x, (0, 0, 0, tokens - x.shape[1])) if x.shape[1] < tokens else x


class Mean(nn.Module):
    needs_fp32 = True  # a sum over all tokens can overflow

    def forward(self, x: Tensor, sizes: Tensor | None, first: int) -> Tensor:
        if sizes is None:
            return x[:, first:].mean(1)
        return (x * sizes)[:, first:].sum(1) / sizes[:, first:].sum(1)


class Rescale(nn.Module):
    """Converts between the residual stream's own scale and ours, where no weight or norm of ours can."""

    needs_fp32 = True

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = float(scale)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


class UnitLength(nn.Module):
    needs_fp32 = True

    def forward(self, x: Tensor) -> Tensor:
        return x / (x * x).sum(-1, keepdim=True).sqrt()


class AttentionPool(nn.Module):
    """The query is a constant, so it folds into K's weights; V's projection moves after the weighted sum."""

    value_weight: Tensor

    def __init__(self, pool: vit.AttentionPool, arch: Architecture) -> None:
        super().__init__()
        self.heads, head = pool.heads, arch.width // pool.heads
        query = pool.q(pool.latent).reshape(self.heads, head, 1) * head**-0.5
        key_weight, value_weight = pool.kv.weight.reshape(2, self.heads, head, arch.width)
        self.scores = Linear((key_weight * query).sum(1).T, None)  # K's bias moves all scores alike
        self.register_buffer("value_weight", value_weight.transpose(1, 2).detach().contiguous())
        self.proj = Linear(pool.proj.weight.T, pool.proj(pool.kv.bias[arch.width :]))
        self.norm = Norm(pool.norm) if pool.norm else None
        self.mlp = Mlp(pool.mlp) if pool.mlp else None

    def forward(self, x: Tensor, sizes: Tensor | None) -> Tensor:
        scores = self.scores(x) if sizes is None else self.scores(x) + sizes.log()
        read = scores.transpose(1, 2).softmax(-1) @ x  # [batch, heads, width]
        x = self.proj((read.transpose(0, 1) @ self.value_weight).transpose(0, 1).reshape(-1, x.shape[2]))
        return x + self.mlp(self.norm(x)) if self.mlp and self.norm else x
