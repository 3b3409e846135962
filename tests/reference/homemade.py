"""ViTs as people write them themselves. No source file names any of these."""

import timm
import torch
import vit_pytorch
from torch import nn
from torch.nn import functional as F

from tests.reference.tiny import DEPTH, HEADS, MEAN, PATCH, SIZE, STD, WIDTH

PREPROCESSING = {"size": SIZE, "mean": MEAN, "std": STD}
CLASSES = 20
TOKENS = (SIZE // PATCH) ** 2 + 1
ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "silu": F.silu,
}


class Around(nn.Module):
    """A patch convolution, a class token and a linear head, around any blocks."""

    def __init__(self, blocks):
        super().__init__()
        self.patches, self.blocks = nn.Conv2d(3, WIDTH, PATCH, PATCH), blocks
        self.first, self.places = nn.Parameter(torch.zeros(1, 1, WIDTH)), nn.Parameter(torch.zeros(1, TOKENS, WIDTH))
        self.last, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.repeat(images.shape[0], 1, 1), x], dim=1) + self.places
        return self.out(self.last(self.blocks(x))[:, 0])


def on_transformer_encoder(norm_first=True):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, activation="gelu", batch_first=True, norm_first=norm_first)
    return Around(nn.TransformerEncoder(layer, DEPTH, enable_nested_tensor=False))


class OnMultiheadAttention(nn.Module):
    """Tokens first, as the tutorials have it."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.attend = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, HEADS)
        self.rest = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, WIDTH))

    def forward(self, x):
        normed = self.a(x)
        x = x + self.attend(normed, normed, normed)[0]
        return x + self.rest(self.b(x))


class Swap(nn.Module):
    def forward(self, x):
        return x.transpose(0, 1)


class Block(nn.Module):
    """One block, spelt in the way that its options say. `planted` makes it something that ours is not."""

    def __init__(
        self, *, spelling="softmax", packing="fused", bias=True, activation="gelu", gated=False, scaled=False,
        rms=False, planted=None,
    ):  # fmt: skip
        super().__init__()
        self.spelling, self.packing, self.activation, self.gated = spelling, packing, activation, gated
        self.planted = planted
        self.norms = nn.ModuleList((nn.RMSNorm if rms else nn.LayerNorm)(WIDTH, eps=1e-5) for _ in range(2))
        parts = 3 if packing == "apart" else 1
        self.inputs = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH // parts, bias=bias) for _ in range(parts))
        self.mix = nn.Linear(WIDTH, WIDTH, bias=bias)
        self.up, self.down = nn.Linear(WIDTH, 48 * (1 + gated), bias=bias), nn.Linear(48, WIDTH, bias=bias)
        self.gamma = nn.Parameter(torch.ones(2, WIDTH)) if scaled else None
        self.table = nn.Parameter(torch.zeros(TOKENS, TOKENS))

    def forward(self, x):
        for index, half in enumerate((self.attention, self.mlp)):
            update = half(self.norms[index](x))
            stream = 0.98 * x if self.planted == "damped stream" else x
            x = stream + (update if self.gamma is None else update * self.gamma[index])
        return x

    def attention(self, x):
        if self.packing == "apart":
            q, k, v = (layer(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for layer in self.inputs)
        elif self.packing == "by head":
            q, k, v = self.inputs[0](x).unflatten(2, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        else:
            q, k, v = self.inputs[0](x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q = F.normalize(q, dim=-1) if self.planted == "unit queries" else q
        v = v.roll(1, 1) if self.planted == "other head's values" else v
        bias = 0.05 * self.table if self.planted == "position bias" else None
        if self.spelling == "fused":
            mixed = F.scaled_dot_product_attention(q, k, v, bias, is_causal=self.planted == "causal")
        else:
            scores = torch.einsum("bhid,bhjd->bhij", q, k) if self.spelling == "einsum" else q @ k.transpose(-2, -1)
            scores = scores / q.shape[-1] ** 0.5 if bias is None else scores / q.shape[-1] ** 0.5 + bias
            if self.planted == "causal":
                scores = scores.masked_fill(torch.ones(TOKENS, TOKENS).tril() == 0, -torch.inf)
            weights = scores.softmax(-1)
            mixed = torch.einsum("bhij,bhjd->bhid", weights, v) if self.spelling == "einsum" else weights @ v
        return self.mix(mixed.transpose(1, 2).flatten(2))

    def mlp(self, x):
        hidden, activate = self.up(x), ACTIVATIONS[self.activation]
        hidden = activate(hidden[..., 48:]) * hidden[..., :48] if self.gated else activate(hidden)
        return self.down(hidden.clamp(max=6) if self.planted == "clamped activation" else hidden)


class LikeMetasDinov2(nn.Module):
    """Chunks of blocks with layer scales, registers that have no positions, and a dictionary of features."""

    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.cls_token, self.register_tokens = (nn.Parameter(torch.zeros(1, count, WIDTH)) for count in (1, 4))
        self.pos_embed, self.norm = nn.Parameter(torch.zeros(1, 37, WIDTH)), nn.LayerNorm(WIDTH)
        chunks = ([*[nn.Identity()] * index, Block(scaled=True)] for index in range(DEPTH))
        self.blocks = nn.ModuleList(nn.Sequential(*chunk) for chunk in chunks)

    def forward(self, images):
        x = self.patch_embed(images).flatten(2).transpose(1, 2)
        grid = F.interpolate(self.pos_embed[:, 1:].reshape(1, 6, 6, -1).permute(0, 3, 1, 2), (4, 4), mode="bicubic")
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], 1)
        x = x + torch.cat([self.pos_embed[:, :1], grid.flatten(2).transpose(1, 2)], 1)
        x = torch.cat([x[:, :1], self.register_tokens.expand(x.shape[0], -1, -1), x[:, 1:]], 1)
        for chunk in self.blocks:
            x = chunk(x)
        return {"x_norm_clstoken": self.norm(x)[:, 0]}


class LikeMae(timm.models.VisionTransformer):
    """Its own forward_features pools the patches, and norms them afterwards."""

    def __init__(self):
        super().__init__(SIZE, PATCH, num_classes=CLASSES, embed_dim=WIDTH, depth=DEPTH, num_heads=HEADS)
        self.fc_norm = nn.LayerNorm(WIDTH)
        del self.norm

    def forward_features(self, x):
        x = self.patch_embed(x)
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], dim=1) + self.pos_embed
        for block in self.blocks:
            x = block(x)
        return self.fc_norm(x[:, 1:].mean(1))

    def forward(self, x):
        return self.head(self.forward_features(x))


def hybrid():
    stem = timm.models.vision_transformer_hybrid.ConvStem(3, 2, (16, 16), stride=(2, 2), kernel_size=3, padding=1)
    embed = lambda **settings: timm.layers.HybridEmbed(stem, **settings)  # noqa: E731
    shape = {"embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEADS, "num_classes": CLASSES}
    return timm.models.VisionTransformer(SIZE, 2, embed_layer=embed, **shape)


HOMEMADE = {
    "TransformerEncoder": on_transformer_encoder,
    "MultiheadAttention": lambda: Around(nn.Sequential(Swap(), OnMultiheadAttention(), OnMultiheadAttention(), Swap())),
    "vit-pytorch": lambda: vit_pytorch.ViT(
        image_size=SIZE, patch_size=PATCH, num_classes=CLASSES, dim=WIDTH, depth=DEPTH, heads=3, mlp_dim=64, dim_head=16
    ),
    "Meta's DINOv2": LikeMetasDinov2,
    "MAE": LikeMae,
    "hybrid": hybrid,
}
