"""The reference Vision Transformer: the plain statement of what we recognise in a module, and then optimise.

Parameter names are timm's wherever timm has one.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy.artefact.spec import GATED, Activation, Architecture, Outputs, Pool


class ViT(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        pools = {arch.pool, *(arch.head_pools if arch.classes else ())}
        if arch.traced_patches is None:
            self.patch_embed = nn.Conv2d(arch.channels, arch.width, arch.patch_size, stride=arch.patch_size)
            self.patch_norm = _norm(arch) if arch.patch_norm else nn.Identity()
            # The class, distillation and register tokens, each with its position (if it has one) already added.
            self.prefix = nn.Parameter(torch.zeros(1, arch.prefix_tokens, arch.width))
            self.pos_embed = nn.Parameter(torch.zeros(1, arch.patches, arch.width))
        self.norm_pre = _norm(arch) if arch.pre_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(arch) for _ in range(arch.depth))
        self.norm = _norm(arch) if arch.final_norm else nn.Identity()
        self.attn_pool = AttentionPool(arch) if "attention" in pools else None
        self.pooler = nn.Linear(arch.width, arch.width) if "pooler" in pools else None
        self.projection = (
            nn.Linear(arch.width, arch.projection, bias=arch.projection_bias) if arch.projection else nn.Identity()
        )
        self.head = nn.Linear(arch.head_width, arch.classes) if arch.classes else None

    def forward(self, pixel_values: Tensor, outputs: Outputs, taps: list[Tensor] | None = None) -> dict[str, Tensor]:
        """Normalised [batch, 3, height, width] pixels to the named outputs. `taps` collects each block's output."""
        x, results = self.embed(pixel_values), {}
        for index, block in enumerate(self.blocks):
            x = block(x)
            if taps is not None:
                taps.append(x)
            if index in outputs.tapped:
                results[outputs.tapped[index]] = x[:, self.arch.prefix_tokens :]
        results |= self.ends(x, outputs)
        return {name: results[name] for name in outputs.names}

    def embed(self, pixel_values: Tensor) -> Tensor:
        x = self.patch_norm(self.patch_embed(pixel_values).flatten(2).transpose(1, 2)) + self.pos_embed
        return self.norm_pre(torch.cat([self.prefix.expand(x.shape[0], -1, -1), x], dim=1))

    def ends(self, x: Tensor, outputs: Outputs) -> dict[str, Tensor]:
        """Returns the outputs that are made from the last block's tokens."""
        results = {}
        if outputs.token_block is None and "tokens" in outputs.names:
            results["tokens"] = (self.norm(x) if self.arch.norm_tokens else x)[:, self.arch.prefix_tokens :]
        if "embedding" in outputs.names:
            results["embedding"] = self.projection(self.pool(x, outputs.pool))
        if self.head is not None:
            results["logits"] = self.head(self.head_input(x))
        return results

    def head_input(self, x: Tensor) -> Tensor:
        features = torch.cat([self.pool(x, kind) for kind in self.arch.head_pools], dim=1)
        if self.arch.zero_shot:
            return F.normalize(self.projection(features), dim=1)
        return self.projection(features) if self.arch.head_reads_projection else features

    def pool(self, x: Tensor, kind: Pool) -> Tensor:
        patches = x[:, self.arch.prefix_tokens :]
        match kind:
            case "cls":
                return self.norm(x[:, 0])
            case "raw_cls":
                return x[:, 0]
            case "pooler":
                assert self.pooler is not None
                return self.pooler(self.norm(x[:, 0])).tanh()
            case "dist":
                return self.norm(x[:, 1])
            case "cls_dist_mean":
                return self.norm(x[:, :2]).mean(1)
            case "mean":
                return self.norm(patches).mean(1)
            case "mean_then_norm":
                return self.norm(patches.mean(1))
            case "raw_mean":
                return patches.mean(1)
            case "attention":
                assert self.attn_pool is not None
                return self.attn_pool(self.norm(x))


class Block(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.norm1 = _norm(arch)
        self.attn = Attention(arch)
        self.ls1 = LayerScale(arch) if arch.layer_scale else nn.Identity()
        self.norm2 = _norm(arch)
        self.mlp = Mlp(arch)
        self.ls2 = LayerScale(arch) if arch.layer_scale else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.ls1(self.attn(self.norm1(x)))
        return x + self.ls2(self.mlp(self.norm2(x)))


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.qkv = nn.Linear(arch.width, 3 * arch.attention_width)
        self.q_norm, self.k_norm = (_norm(arch, arch.head) if arch.qk_norm else nn.Identity() for _ in range(2))
        self.norm = _norm(arch, arch.attention_width) if arch.attention_norm else nn.Identity()
        self.proj = nn.Linear(arch.attention_width, arch.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (_by_head(part, self.arch.heads) for part in self.qkv(x).chunk(3, dim=-1))
        q, k = rotated(self.q_norm(q), self.arch), rotated(self.k_norm(k), self.arch)
        return self.proj(self.norm(_attend(q, k, v)))


class Mlp(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.activation = arch.activation
        self.fc1 = nn.Linear(arch.width, arch.mlp_width * (2 if arch.activation in GATED else 1))
        self.norm = _norm(arch, arch.mlp_width) if arch.mlp_norm else nn.Identity()
        self.fc2 = nn.Linear(arch.mlp_width, arch.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.norm(activate(self.fc1(x), self.activation)))


class LayerScale(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(arch.width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class AttentionPool(nn.Module):
    """One learned query reads all tokens; an MLP refines its answer."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.heads, hidden = arch.pool_heads or arch.heads, arch.pool_mlp_width
        self.latent = nn.Parameter(torch.zeros(1, 1, arch.width))
        self.q = nn.Linear(arch.width, arch.width)
        self.kv = nn.Linear(arch.width, 2 * arch.width)
        self.proj = nn.Linear(arch.width, arch.width)
        self.norm = None if hidden == 0 else _norm(arch)
        self.mlp = None if hidden == 0 else Mlp(replace(arch, mlp_width=hidden or arch.mlp_width, mlp_norm=False))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.q(self.latent).expand(x.shape[0], -1, -1), *self.kv(x).chunk(2, dim=-1)
        x = self.proj(_attend(*(_by_head(part, self.heads) for part in parts)))[:, 0]
        return x + self.mlp(self.norm(x)) if self.mlp and self.norm else x


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation in GATED:
        gate, value = x.chunk(2, dim=-1)
        return activate(gate, GATED[activation]) * value
    match activation:
        case "gelu":
            return F.gelu(x)
        case "gelu_tanh":
            return F.gelu(x, approximate="tanh")
        case "quick_gelu":
            return x * torch.sigmoid(1.702 * x)
        case "squared_relu":
            return F.relu(x) * x
        case _:
            return getattr(F, activation)(x)


def rotary_angles(
    arch: Architecture, device: torch.device | None = None, grid: tuple[int, int] | None = None
) -> Tensor:
    """[tokens, half a head], and zero for the prefix. `grid` is for another size than the architecture's."""
    rotary, bands = arch.rotary, arch.head // 4
    assert rotary is not None
    axes, grid = [], grid or arch.grid
    for size, span in zip(grid, rotary.grid or grid, strict=True):
        counts = torch.arange(size, device=device) + rotary.offset
        axes.append(2 * math.pi * ((2 * counts + 1) / size - 1) if rotary.centred else counts / size * span)
    planes = axes[0][:, None].expand(grid), axes[1].expand(grid)
    places = torch.stack(planes[::-1] if rotary.columns_first else planes, dim=2).reshape(-1, 2)
    frequencies = rotary.base ** -(torch.arange(bands, device=device) / bands)
    angles = places[..., None] * frequencies
    return F.pad(angles.flatten(1), (0, 0, arch.prefix_tokens, 0))


def rotated(x: Tensor, arch: Architecture) -> Tensor:
    """Returns Q or K, as [batch, heads, tokens, head], with the rotary positions if the model has any."""
    if arch.rotary is None:
        return x
    angles, interleaved = rotary_angles(arch, x.device), arch.rotary.interleaved
    axis, cos, sin = -1 if interleaved else -2, angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # [batch, heads, tokens, head]


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def _norm(arch: Architecture, width: int | None = None) -> nn.LayerNorm | nn.RMSNorm:
    return (nn.RMSNorm if arch.rms_norm else nn.LayerNorm)(width or arch.width, eps=arch.norm_eps)
