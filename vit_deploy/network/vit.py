"""The reference ViT, rewritten for deployment. But for token merging, which is opt-in, every rewrite is exact:

1. Normalisation is folded into the patch embedding, which becomes one matrix product on uint8 pixels.
2. Its bias, the positions and the class token become one table.
3. The attention scale is folded into Q, and layer scales into proj and fc2.
4. The last block computes only the tokens that an output reads, and blocks that none reads are dropped.
5. Attention pooling reads the tokens directly instead of projecting each to a key and a value.
6. A residual stream that would overflow FP16 is divided by a power of two.

A stem or ends that were not recognised are traced, and a model with no recognised blocks is all traced ends.
"""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from vit_deploy.artefact.layer_names import OWN_ENDS, WHOLE_MODEL, in_block
from vit_deploy.artefact.spec import Outputs, Pool, TensorSpec
from vit_deploy.network.block import Block
from vit_deploy.network.convolutions import ChannelGroup, ConvMaps
from vit_deploy.network.ends import (
    AttentionPool,
    Mean,
    PatchEmbed,
    PatchTokens,
    Rescale,
    TracedStem,
    UnitLength,
    Unmerge,
)
from vit_deploy.network.layers import (
    Linear,
    LinearInput,
    Norm,
    TokenState,
    image_first,
    norm_like,
    scale_output,
    with_gradient,
)
from vit_deploy.network.merging import Merge
from vit_deploy.network.positions import RotaryTables
from vit_deploy.network.remainder import remainder
from vit_deploy.network.rotary import rotary_tables
from vit_deploy.network.traced import Traced
from vit_deploy.network.work import blocks_needed, reads_class_token, rows_needed
from vit_deploy.reference import vit
from vit_deploy.reference.capture import batch_axes
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.sources.pixels import normalise


class Network(nn.Module):
    def __init__(self, checkpoint: Checkpoint, input: TensorSpec, outputs: Outputs):
        super().__init__()
        model = checkpoint.model
        self.arch, self.input, self.outputs = model.arch, input, outputs
        self.preprocessing = checkpoint.preprocessing
        depth = blocks_needed(self.arch, outputs)
        stem = PatchEmbed if self.arch.traced_patches is None else TracedStem
        self.patch_embed = stem(checkpoint, input) if depth else None
        self.norm_pre = norm_like(model.norm_pre)
        self.blocks = nn.ModuleList(
            Block(block, self.arch, rows_needed(self.arch, outputs) if index == depth - 1 else None)
            for index, block in enumerate(model.blocks[:depth])
        )
        self.norm = norm_like(model.norm)
        self.restore: nn.Module = nn.Identity()
        self.pool = Mean()
        self.tokens = PatchTokens(self.arch.prefix_tokens)
        self.attn_pool = AttentionPool(model.attn_pool, self.arch) if model.attn_pool else None
        self.pooler = nn.Sequential(Linear.of(model.pooler), nn.Tanh()) if model.pooler else nn.Identity()
        self.projection = Linear.of(model.projection) if isinstance(model.projection, nn.Linear) else nn.Identity()
        self.head = Linear.of(model.head) if model.head else None
        self.unit = UnitLength()
        self.unmerge = Unmerge()
        self._traced_name, self._batch_axis = OWN_ENDS if self.arch.depth else WHOLE_MODEL, 0
        if outputs.module and (found := checkpoint.found):
            self.add_module(self._traced_name, remainder(found, outputs.module))
            self._batch_axis = batch_axes(found.streams[0])[0] if found.streams else 0
        self.rotary = RotaryTables(self.arch) if self.arch.rotary and self.preprocessing.sizes else nn.Module()
        if self.arch.rotary and not self.preprocessing.sizes:
            for name, table in zip(("cos", "sin"), rotary_tables(self.arch), strict=True):
                self.rotary.register_buffer(name, table)
        self.stream_scale = 1
        self._originals = [block for block in model.blocks if isinstance(block, vit.Block)]  # not submodules
        self.schedule: tuple[int, ...] = ()
        self.token_axis = 1  # of the tensors between the blocks
        self.eval()

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def traced(self) -> Traced | None:
        """The source's own layers that make the outputs, if ours do not."""
        return getattr(self, self._traced_name, None)

    def linears(self) -> dict[str, LinearInput]:
        """Returns the layers that can be quantized, in order, with where their inputs come from."""
        return {
            f"{holder}.{name}": input._replace(
                source=input.source and f"{holder}.{input.source}",
                other_readers=tuple(f"{holder}.{reader}" for reader in input.other_readers),
            )
            for holder, layers in self._holders().items()
            for name, input in layers.linears().items()
        }

    def int8_partners(self) -> dict[str, str | None]:
        """Returns the linear layers that TensorRT gets right in INT8 only while another layer is in INT8 too.

        Each comes with that layer, or with None if it has none that could be. `engine/faults.py` has the reasons.
        """
        return {
            f"{holder}.{name}": partner and f"{holder}.{partner}"
            for holder, layers in self._holders().items()
            for name, partner in layers.int8_partners().items()
        }

    def convolutions(self) -> dict[str, ConvMaps]:
        """Returns the convolutions that can be quantized, in order."""
        return {
            f"{holder}.{name}": maps.within(holder)
            for holder, layers in self._holders().items()
            if isinstance(layers, Traced)
            for name, maps in layers.program.convolutions.items()
        }

    def channel_groups(self) -> list[ChannelGroup]:
        traced = {holder: layers for holder, layers in self._holders().items() if isinstance(layers, Traced)}
        return [group.within(holder) for holder, layers in traced.items() for group in layers.program.channel_groups]

    def _holders(self) -> dict[str, Block | Traced]:
        return {name: layers for name, layers in self.named_modules() if isinstance(layers, Block | Traced)}

    def with_layers(self, layers: Mapping[str, nn.Module | None]) -> "Network":
        """A copy that shares this one's tensors, with these layers in place of its own."""
        network = copy.deepcopy(self, {id(shared): shared for shared in (*self.buffers(), self._originals)})
        for name, layer in layers.items():
            holder, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(holder), attribute, layer)
        return network.eval()

    def merged(self, schedule: Sequence[int]) -> "Network":
        """A copy whose blocks each remove so many tokens."""
        module, rows = self.outputs.module, rows_needed(self.arch, self.outputs)
        reversible = module is not None and (rows is None or module.blocks != (len(self.blocks) - 1,))
        options = {"by_class_token": reads_class_token(self.arch, self.outputs), "reversible": reversible}
        merges: dict[int, Merge | None] = dict.fromkeys(range(len(self.blocks)))
        for index, count in enumerate(schedule):
            if count:
                merge = Merge(self._originals[index], self.arch, count, **options)
                merges[index] = merge.to(self.device)
        network = self.with_layers({in_block(index, "merge"): merge for index, merge in merges.items()})
        network.schedule = tuple(schedule) if any(schedule) else ()
        return network

    def with_stream_divided(self, scale: int) -> "Network":
        """A copy whose residual stream is smaller by this power of two. No norm can tell, so no answer changes."""
        if scale == 1:
            return self
        network = self.with_layers({"restore": Rescale(scale)})
        embed, network.stream_scale = network.patch_embed, scale
        assert embed is not None
        if isinstance(embed, TracedStem):
            embed.rescale = Rescale(1 / scale)
        elif self.arch.pre_norm:
            scale_output(network.norm_pre, 1 / scale)
        elif self.arch.patch_norm:
            scale_output(embed.norm, 1 / scale)
            embed.divide_table(scale)
        else:
            embed.weight = embed.weight / scale
            embed.divide_table(scale)
        readers = [network.norm]
        for block in network.blocks:
            assert isinstance(block, Block)
            readers += [block.norm1, block.norm2]
            scale_output(block.attn.proj, 1 / scale)
            scale_output(block.mlp.fc2, 1 / scale)
        for norm in readers:
            if isinstance(norm, Norm):
                norm.eps /= scale**2
        return network

    def always_fp32(self) -> frozenset[str]:
        names = {name for name, layer in self.named_modules() if getattr(layer, "needs_fp32", False)}
        names |= {name for name, layer in self.named_modules() if isinstance(layer, TracedStem)}
        return frozenset(names | ({"head"} if self.arch.zero_shot else set()))  # it multiplies cosines by about 100

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        results = self.results(pixels)
        return tuple(results[name] for name in self.outputs.names)

    def guides(self, pixels: Tensor) -> list[Tensor]:
        """Returns what calibration should keep true, with a gradient to follow."""
        results = self.results(pixels, guides=True)
        return [results[name] for name in self.outputs.judged if results[name].requires_grad]

    def results(self, pixels: Tensor, *, guides: bool = False) -> dict[str, Tensor]:
        results, given = self._backbone(pixels) if self.patch_embed else ({}, {})
        if self.traced and self.outputs.module:
            values = with_gradient(normalise(pixels, self.preprocessing) if self.input.dtype == "uint8" else pixels)
            streams = [tokens.transpose(0, 1) if self._batch_axis else tokens for tokens in given.values()]
            results |= dict(zip(self.outputs.module.names, self.traced(values, *streams, guides=guides), strict=True))
        return results

    def _backbone(self, pixels: Tensor) -> tuple[dict[str, Tensor], dict[int, Tensor]]:
        assert self.patch_embed is not None
        x = self.patch_embed(pixels)
        count = x.shape[1]
        x = self.norm_pre(image_first(with_gradient(x), self.token_axis))
        state, module = TokenState(rotary=self._rotary_tables(pixels)), self.outputs.module
        results, given = {}, {}
        for index, block in enumerate(self.blocks):
            x, state = block(x, state)
            if index in self.outputs.tapped:
                results[self.outputs.tapped[index]] = self.restore(self.tokens(image_first(x, self.token_axis)))
            if module and index in module.blocks:
                given[index] = self.restore(self.unmerge(image_first(x, self.token_axis), state.assignment, count))
        names = set(self.outputs.names) - {*results, *(module.names if module else ())}
        return results | self._ends(image_first(x, self.token_axis), state.sizes, names), given

    def _rotary_tables(self, pixels: Tensor) -> tuple[Tensor, ...]:
        if not isinstance(self.rotary, RotaryTables):
            return tuple(self.rotary.buffers())
        height, width = pixels.shape[1:3] if self.input.dtype == "uint8" else pixels.shape[2:]
        return self.rotary((height // self.arch.patch_size, width // self.arch.patch_size))

    def _ends(self, x: Tensor, sizes: Tensor | None, names: set[str]) -> dict[str, Tensor]:
        results = {}
        if "tokens" in names:
            normed = self.arch.norm_tokens and self.arch.final_norm
            results["tokens"] = self.tokens(self.norm(x)) if normed else self.restore(self.tokens(x))
        head_pools = self.arch.head_pools if "logits" in names else ()
        pools = dict.fromkeys([*head_pools, *([self.outputs.pool] if "embedding" in names else [])])
        x = x if self.arch.final_norm else self.restore(x)
        pooled = {kind: self._pooled(x, sizes, kind) for kind in pools}
        if "embedding" in names:
            results["embedding"] = self.projection(pooled[self.outputs.pool])
        if self.head is not None and head_pools:
            parts = [pooled[kind] for kind in head_pools]
            features = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            features = self.projection(features) if self.arch.zero_shot or self.arch.head_reads_projection else features
            results["logits"] = self.head(self.unit(features) if self.arch.zero_shot else features)
        return results

    def _pooled(self, x: Tensor, sizes: Tensor | None, kind: Pool) -> Tensor:
        first = self.arch.prefix_tokens
        restore = self.restore if self.arch.final_norm else nn.Identity()  # with no norm, `x` is restored already
        match kind:
            case "cls":
                return self.norm(x[:, 0])
            case "raw_cls":
                return restore(x[:, 0])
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
                return restore(self.pool(x, sizes, first))
            case "attention":
                assert self.attn_pool is not None
                return self.attn_pool(self.norm(x), sizes)
