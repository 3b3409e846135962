"""What happens to Q and K between their product and attention: QK norm and rotary positions."""

import torch
from torch import Tensor, nn

from vit_deploy.artefact.spec import Architecture
from vit_deploy.network.layers import Norm, Packed, image_first, norm_like, scale_output
from vit_deploy.reference import vit


def rotary_tables(
    arch: Architecture, device: torch.device | None = None, grid: tuple[int, int] | None = None
) -> tuple[Tensor, Tensor]:
    """Factors for a head's channels and for their partners', which are half a head away."""
    angles = vit.rotary_angles(arch, device, grid)[None]
    return torch.cat([angles.cos()] * 2, dim=2), torch.cat([-angles.sin(), angles.sin()], dim=2)


def channel_order(arch: Architecture) -> Tensor:
    """Of a head's Q and K. Reordering both changes no score, and halves swap more cheaply than neighbours."""
    order = torch.arange(arch.head)
    return torch.cat([order[::2], order[1::2]]) if arch.rotary and arch.rotary.interleaved else order


class QkNormAndRotary(nn.Module):
    def __init__(self, attn: vit.Attention, arch: Architecture) -> None:
        super().__init__()
        self.heads, self.head, self.token_axis = arch.heads, arch.head, 1
        self.q_norm, self.k_norm = norm_like(attn.q_norm), norm_like(attn.k_norm)
        for norm in (self.q_norm, self.k_norm):
            for name, values in list(norm.named_buffers()):
                setattr(norm, name, values[channel_order(arch)])
        if isinstance(self.q_norm, Norm):  # which would undo a scale in Q's weights
            scale_output(self.q_norm, self.head**-0.5)

    def forward(self, packed: Packed, query: Tensor | None, rotary: tuple[Tensor, ...]) -> tuple[Packed, Tensor | None]:
        *rest, k, v = packed.split(self.heads * self.head, dim=-1) if isinstance(packed, Tensor) else packed
        k = self.prepared(k, self.k_norm, rotary)
        if query is not None:  # only the prefix asks, and it does not turn
            return (k, v), self.prepared(query, self.q_norm, ())
        return (self.prepared(rest[0], self.q_norm, rotary), k, v), None

    def prepared(self, x: Tensor, norm: nn.Module, rotary: tuple[Tensor, ...]) -> Tensor:
        leading = (-1, x.shape[1]) if self.token_axis else (x.shape[0], -1)
        x = norm(x.reshape(*leading, self.heads, self.head))
        if rotary:
            cos, sin = (image_first(table, self.token_axis)[:, :, None] for table in rotary)
            x = x * cos + torch.cat([x[..., self.head // 2 :], x[..., : self.head // 2]], dim=-1) * sin
        return x.reshape(*leading, self.heads * self.head)
