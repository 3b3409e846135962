"""The outputs of a model whose ends are traced: which of our blocks they read, and the layers that make them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from vit_deploy.artefact.layer_names import OWN_ENDS, TRACED_STEM, WHOLE_MODEL
from vit_deploy.artefact.spec import ModuleReads, TracedLayer
from vit_deploy.network.traced import Traced
from vit_deploy.reference.blocks import batch_first
from vit_deploy.reference.capture import Values, ancestors, shape_of
from vit_deploy.reference.recognise import Recognised


@torch.no_grad()
def module_reads(found: Recognised, names: Sequence[str]) -> ModuleReads:
    """What is read of the last block is what changes an answer when it is replaced."""
    outputs, ends = [found.capture.outputs[name] for name in names], set(found.streams[1:])
    read = {*outputs, *(each for node in ancestors(outputs, ends) for each in node.all_input_nodes)}
    blocks = tuple(index for index, stream in enumerate(found.streams[1:]) if stream in read)
    if not blocks:
        return ModuleReads(blocks=(), prefix=False, patches=False, names=tuple(names))
    generator, last = torch.Generator().manual_seed(0), found.streams[blocks[-1] + 1]
    given = {node: torch.randn(shape_of(node), generator=generator) for node in _inputs(found, blocks)}

    def answers(rows: slice) -> list[Tensor]:
        spoilt = given[last].clone()
        batch_first(spoilt, last)[:, rows] = torch.nan
        values = Values(given | {last: spoilt})
        return [values[output] for output in outputs]

    first, usual = found.model.arch.prefix_tokens, answers(slice(0))
    prefix, patches = (not all(map(torch.equal, answers(rows), usual)) for rows in (slice(first), slice(first, None)))
    return ModuleReads(blocks=blocks, prefix=prefix, patches=patches or not prefix, names=tuple(names))


def remainder(found: Recognised, reads: ModuleReads) -> Traced:
    """Returns the layers that take the pixels and those blocks' tokens. Of a model with no blocks, that is all."""
    outputs = [found.capture.outputs[name] for name in reads.names]
    return Traced(_inputs(found, reads.blocks), outputs, all_narrow=not found.streams)


def traced_stem(found: Recognised) -> Traced:
    return Traced([found.capture.pixels], [found.streams[0]])


def traced_layers(found: Recognised, reads: ModuleReads | None) -> tuple[TracedLayer, ...]:
    """Returns the matrix products outside the recognised parts, by the names that they have in a `Network`."""
    stem = traced_stem(found).products(TRACED_STEM) if found.model.arch.traced_patches else ()
    ends = remainder(found, reads).products(OWN_ENDS if found.streams else WHOLE_MODEL) if reads else ()
    return (*stem, *ends) if not reads or reads.blocks else ends


def _inputs(found: Recognised, blocks: Sequence[int]) -> list[Node]:
    return [found.capture.pixels, *(found.streams[index + 1] for index in blocks)]
