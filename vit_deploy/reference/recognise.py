"""Recognises a ViT in a source's module: its stem, its blocks and its ends. What is not recognised is traced."""

import hashlib
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from vit_deploy.artefact.spec import Architecture
from vit_deploy.reference.blocks import batch_first, find_blocks, read_block
from vit_deploy.reference.calls import Unrecognised
from vit_deploy.reference.capture import BATCH, Capture, Values, capture
from vit_deploy.reference.ends import read_ends
from vit_deploy.reference.exportable import require_exportable
from vit_deploy.reference.onednn import fast_products
from vit_deploy.reference.positions import Positions
from vit_deploy.reference.stem import read_stem
from vit_deploy.reference.vit import ViT
from vit_deploy.sources.pixels import sample_pixels
from vit_deploy.sources.source import Source


@dataclass(frozen=True, kw_only=True)
class Recognised:
    model: ViT  # with no blocks, if the module is traced whole
    capture: Capture
    streams: tuple[Node, ...] = ()  # the tokens that enter the first block, and those that leave each
    stream_peak: float = 0  # the largest value that leaves a block, on two photographs
    has_ends: bool = False  # `model` makes the outputs; otherwise they are traced
    obstacle: str | None = None  # why no blocks were recognised
    positions: Positions | None = None  # for a range of sizes, if the stem was recognised and adds any

    def __deepcopy__(self, memo: object) -> "Recognised":
        """Returns this one, as it is never changed."""
        return self

    def block_outputs(self, pixel_values: Tensor) -> list[Tensor]:
        """Returns the tokens that leave each block, as the source's own operators make them."""
        found: list[Tensor] = []
        last: dict[Node, Tensor] = {}
        for stream in self.streams[1:]:
            last = {stream: Values({self.capture.pixels: pixel_values} | last)[stream]}
            found.append(batch_first(last[stream], stream))
        return found


@torch.no_grad()
def recognise(source: Source) -> Recognised:
    captured = capture(source)
    require_exportable(source, captured)
    try:
        return read_vit(source, captured)
    except Unrecognised as obstacle:
        return Recognised(model=no_vit(source), capture=captured, obstacle=str(obstacle))


def no_vit(source: Source) -> ViT:
    """Returns a ViT with no layers, which stands for a model that is taken whole."""
    sizes: Any = dict.fromkeys(("patch_size", "width", "depth", "heads", "mlp_width", "prefix_tokens"), 0)
    sizes |= {"image_size": source.preprocessing.size, "channels": source.preprocessing.input_channels}
    return ViT(Architecture(**sizes, traced_patches=0, final_norm=False, class_token=False))


def read_vit(source: Source, captured: Capture, *, traced_stem: bool = False) -> Recognised:
    blocks = find_blocks(captured)
    streams = (blocks[0][0].stream, *(mlp.result for _, mlp in blocks))
    given = {captured.pixels: sample_pixels(source.preprocessing, BATCH)}
    values, generator, peak = Values(given), torch.Generator().manual_seed(0), 0.0
    model = read_stem(captured.pixels, streams[0], values, traced=traced_stem)
    model.arch = replace(model.arch, class_token=source.class_token and model.arch.prefix_tokens > 0)

    def with_noise(stream: Node) -> Values:
        """The last image's tokens become random ones, which show differences that photographs might not."""
        tokens = values[stream].clone()
        row = batch_first(tokens, stream)[-1]
        row.copy_(torch.randn(row.shape, generator=generator))
        return Values(given | {stream: tokens})

    for index, (attention, mlp) in enumerate(blocks):
        values = with_noise(attention.stream)
        try:
            with fast_products():
                block, arch = read_block(attention, mlp, values, model.arch)
        except Unrecognised as difference:
            raise Unrecognised(f"block {index} {difference}") from None
        if index and (unlike := [f.name for f in fields(arch) if getattr(arch, f.name) != getattr(model.arch, f.name)]):
            raise Unrecognised(f"block {index} differs from block 0 in its {unlike[0]}")
        model.blocks.append(block)
        model.arch = replace(arch, depth=index + 1)
        peak = max(peak, float(batch_first(values[mlp.result], mlp.result)[:-1].abs().max()))

    found = Recognised(model=model.eval(), capture=captured, streams=streams, stream_peak=peak)
    if source.is_own:  # the module's forward names its outputs, and they are kept as it makes them
        return found
    try:
        return replace(found, model=read_ends(model, captured, streams[-1], with_noise(streams[-1])), has_ends=True)
    except Unrecognised:
        return found


@torch.no_grad()
def weight_hash(source: Source, found: Recognised) -> str:
    """Returns the SHA-256 that manifests record. Every release must give the same one for the same model.

    Where the whole model was read it covers the reference's parameters, which no library's renaming changes, with the
    positions as they are stored and not as they are resized. Otherwise it covers the module's own tensors.
    """
    arch = found.model.arch
    if not found.has_ends or arch.traced_patches:
        return source.module_hash()
    state = found.model.state_dict()
    if stored := source.at_stored_size():
        captured = capture(stored)
        values = Values({captured.pixels: sample_pixels(stored.preprocessing, BATCH)})
        state |= read_stem(captured.pixels, find_blocks(captured)[0][0].stream, values).state_dict()
    if arch.zero_shot:  # that head is made of the labels
        del state["head.weight"], state["head.bias"]
    elif arch.head_reads_projection:
        state["head.weight"] = (state["head.weight"].double() @ state["projection.weight"].double()).float()
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(f"{name}{list(state[name].shape)}".encode())
        digest.update(state[name].contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()
