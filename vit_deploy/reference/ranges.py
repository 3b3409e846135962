"""Recognises a model for a range of sizes, and refuses one whose trace holds for only some of them."""

from contextlib import suppress
from dataclasses import replace

import torch

from vit_deploy.artefact.spec import FREE, Architecture
from vit_deploy.errors import BadInput
from vit_deploy.images.sizes import corners
from vit_deploy.reference import taps, vit
from vit_deploy.reference.calls import Unrecognised, is_close
from vit_deploy.reference.capture import Capture, Values, capture, size_axes
from vit_deploy.reference.exportable import difference_when_traced, require_exportable, require_one_answer_each
from vit_deploy.reference.positions import fit_positions
from vit_deploy.reference.recognise import Recognised, no_vit, read_vit
from vit_deploy.sources.any_size import source_at
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.pixels import sample_pixels
from vit_deploy.sources.sizes import ONE_SIZE, small_size, spelt, traced_size, unseen_sizes
from vit_deploy.sources.source import Size, Source

_ENCODERS = ({"embedding", "tokens"}, {"logits", "embedding", "tokens"})


@torch.no_grad()
def recognise_range(source: Source) -> Recognised:
    """A ViT that is recognised from end to end needs no trace with free sides, which timm's would not allow."""
    _shapes_at(source, small_size(source.preprocessing))
    if not source.is_own and source.outputs.keys() in _ENCODERS and source.patch_size:
        with suppress(Unrecognised):
            return _plain_vit(source)
    captured = capture(source)
    _require_every_size(source, captured)
    require_exportable(source, captured)
    try:
        found = _with_rotary(source, read_vit(source, captured))
    except Unrecognised as obstacle:
        return Recognised(model=no_vit(source), capture=captured, obstacle=str(obstacle))
    with suppress(Unrecognised):
        return _with_positions(source, found)
    return _with_rotary(source, read_vit(source, captured, traced_stem=True))


@torch.no_grad()
def with_free_sides(source: Source, found: Recognised | None) -> Source:
    """Returns the source with FREE for each side of an output that follows the image's size."""
    sizes = source.preprocessing.sizes
    assert sizes is not None
    if found is None:  # another tool's graph says nothing that can be trusted about its shapes
        shapes = [source.shapes, *(_shapes_at(source, size) for size in corners(sizes))]
        free = {
            name: [axis for axis, side in enumerate(shape) if any(each[name][axis] != side for each in shapes)]
            for name, shape in source.shapes.items()
        }
    elif found.capture.has_free_sides:
        free = {name: [axis - 1 for axis in size_axes(node)] for name, node in found.capture.outputs.items()}
    else:
        free = {name: [0] if name == "tokens" else [] for name in source.outputs}
    outputs = {
        name: replace(spec, shape=tuple(FREE if axis in free[name] else side for axis, side in enumerate(spec.shape)))
        for name, spec in source.outputs.items()
    }
    return replace(source, outputs=outputs)


def _shapes_at(source: Source, size: Size) -> dict[str, tuple[int, ...]]:
    with blaming(source.name, f"run at {spelt(size)}", ONE_SIZE), quietly():
        answers = source.module(sample_pixels(source.preprocessing.at(size), 1))
    return {name: tuple(values.shape[1:]) for name, values in answers.items()}


def _plain_vit(source: Source) -> Recognised:
    typical = source_at(source, source.preprocessing.size)
    captured = capture(typical)
    require_exportable(typical, captured)
    found = read_vit(typical, captured)
    if not found.has_ends or found.model.arch.traced_patches is not None:
        raise Unrecognised("a part of it is traced")
    pixel_values = sample_pixels(typical.preprocessing, 1)
    heard = taps.block_outputs(source.module, found.streams[1:], pixel_values)
    if not all(map(is_close, heard, found.block_outputs(pixel_values))):
        raise Unrecognised("its blocks do not return their tokens")
    return _with_positions(source, _with_rotary(source, found))


def _with_positions(source: Source, found: Recognised) -> Recognised:
    if found.model.arch.traced_patches is not None:
        return found
    return replace(found, positions=fit_positions(source, found.model, found.capture.pixels, found.streams[0]))


def _with_rotary(source: Source, found: Recognised) -> Recognised:
    """One size cannot show whether rotary positions count patches, or are stretched to span that very grid."""
    arch = found.model.arch
    if arch.rotary is None:
        return found
    others = [source_at(source, size) for size in unseen_sizes(source.preprocessing)]
    seen = [arch, *(read_vit(other, capture(other)).model.arch for other in others)]
    for rotary in (each.rotary for each in seen):
        if rotary and all(_turns_alike(replace(each, rotary=rotary), each) for each in seen):
            found.model.arch = replace(arch, rotary=rotary)
            return found
    raise Unrecognised("its rotary positions change with the size in a way that ours do not")


def _turns_alike(ours: Architecture, theirs: Architecture) -> bool:
    return theirs.rotary is not None and is_close(vit.rotary_angles(ours), vit.rotary_angles(theirs))


def _require_every_size(source: Source, captured: Capture) -> None:
    traced = spelt(traced_size(source.preprocessing))
    for size in captured.doubtful_sizes:
        pixel_values = sample_pixels(source.preprocessing.at(size), 1)
        with blaming(source.name, f"run at {spelt(size)}", ONE_SIZE), quietly():
            answers = source.module(pixel_values.clone())
        try:
            values = Values({captured.pixels: pixel_values})
            is_same = not difference_when_traced(
                source, {n: values[node] for n, node in captured.outputs.items()}, answers
            )
        except (RuntimeError, IndexError, ValueError):  # its shapes do not fit this size
            is_same = False
        if not is_same:
            require_one_answer_each(source)  # dropout would look the same
            raise BadInput(
                f"{source.name} takes another path through its code at {spelt(size)} than at {traced}, where it was "
                f"traced, so no one graph serves both.\n{ONE_SIZE}"
            )
