"""Refuses a module that no graph could match on every image, though it might on the photographs that judge it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from vit_deploy.artefact.outputs import query_outputs
from vit_deploy.errors import BadInput
from vit_deploy.reference.capture import Capture, Values, ancestors, batch_axes, constant, op_of, shape_of, varies
from vit_deploy.reference.onednn import fast_products
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.outputs import default_outputs
from vit_deploy.sources.pixels import sample_pixels
from vit_deploy.sources.sizes import small_size
from vit_deploy.sources.source import Source

_TRACE_TOLERANCE = 1e-2  # rounding is far below this, and the accuracy budget catches what lies between
_MIXES = "Each image's answer must not depend on the others in its batch."


def require_exportable(source: Source, captured: Capture) -> None:
    with fast_products():
        _require_faithful(source, captured)
    _require_batch_kept(source, captured)
    _require_narrow_integers(source, captured)


def _require_faithful(source: Source, captured: Capture) -> None:
    """A model may take another path while it is traced, as transformers' do in making their attention masks."""
    pixel_values = _small_sample(source, 1)
    traced, answers = Values({captured.pixels: pixel_values}), source.module(pixel_values.clone())
    if found := difference_when_traced(
        source, {name: traced[node] for name, node in captured.outputs.items()}, answers
    ):
        require_one_answer_each(source)  # dropout is the likelier cause
        raise BadInput(
            f"The model's {found} when it is traced, so no export could match it.\n"
            "Look for a setting such as is_causal, or for code that asks whether it is being exported."
        )


def difference_when_traced(source: Source, traced: Mapping[str, Tensor], answers: Mapping[str, Tensor]) -> str | None:
    for name, answer in answers.items():
        if traced[name].shape != answer.shape:
            return f"{name!r} has another shape"
        ours, theirs = (_in_order(source, name, values) for values in (traced[name], answer))
        if answer.is_floating_point() and (error := (ours - theirs).norm() / theirs.norm()) > _TRACE_TOLERANCE:
            return f"{name!r} differs by {error:.2g}"
    return None


def _small_sample(source: Source, count: int) -> Tensor:
    preprocessing = source.preprocessing
    return sample_pixels(preprocessing.at(small_size(preprocessing)) if preprocessing.sizes else preprocessing, count)


def _in_order(source: Source, name: str, values: Tensor) -> Tensor:
    """A detector that ranks its queries swaps near ties at the slightest rounding, in its inner states as well."""
    return values.sort(-2).values if values.ndim > 2 and query_outputs(source.outputs) else values


def _require_batch_kept(source: Source, captured: Capture) -> None:
    """A value that comes from the images and has no axis for them, such as a batch's maximum, mixes them."""
    for node in ancestors(captured.outputs.values(), varying=True):
        is_tensor = node.meta["dtype"] is not None and not any(op_of(user) == "getitem" for user in node.users)
        if is_tensor and not batch_axes(node):
            raise BadInput(
                f"{source.name} takes a {op_of(node)} of shape {list(shape_of(node))} over a whole batch.\n{_MIXES}"
            )


def _require_narrow_integers(source: Source, captured: Capture) -> None:
    integers = [node for name, node in captured.outputs.items() if source.outputs[name].is_integer]
    for node in ancestors(integers):
        values = constant(node)
        is_wide = values is not None and values.dtype == torch.int64 and not values.int().long().equal(values)
        if is_wide and any(map(varies, node.users)):
            raise BadInput(
                f"{source.name} computes with integers of over 32 bits, and an export's integers have 32.\n"
                "Return them in smaller parts, or return what they are computed from."
            )


@torch.no_grad()
def require_one_answer_each(source: Source, asked: Collection[str] = ()) -> None:
    """Code that is traced may do anything, so it is tried twice on a batch of unlike images, and on each alone."""
    photograph, other = _small_sample(source, 2).split(1)
    fog = other.mean() + (other - other.mean()) / 100  # which has none of the extremes that a photograph has
    batch = torch.cat([photograph, fog])
    with blaming(source.name, "run on two images"), quietly():
        first, again, *alone = (source.module(images.clone()) for images in (batch, batch, photograph, fog))
    wanted = {
        *default_outputs(source.outputs, is_own=source.is_own),
        *asked,
    }  # an inner state may have its layers first
    for name, value in ((name, value) for name, value in first.items() if name in wanted):
        if not value.allclose(again[name], rtol=0, atol=0, equal_nan=True):
            raise BadInput(
                f"{source.name} answers at random, even in evaluation mode.\nTurn off the dropout in its forward."
            )
        if len(value) != 2 or not all(
            _is_same(_in_order(source, name, each[name]), _in_order(source, name, row))
            for each, row in zip(alone, value.split(1), strict=True)
        ):
            raise BadInput(f"{source.name}'s {name} is not one row for each image, whatever the others are.\n{_MIXES}")


def _is_same(alone: Tensor, in_batch: Tensor) -> bool:
    if alone.shape != in_batch.shape:
        return False
    if not alone.is_floating_point():
        return bool((alone != in_batch).float().mean() < 0.01)  # a near tie may fall either way
    return bool((alone - in_batch).norm() <= 1e-3 * in_batch.norm() + 1e-6)
