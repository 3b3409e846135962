"""Lowers a graph to a narrow float type, keeping in FP32 the layers that real images show to need it."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from vit_deploy import progress
from vit_deploy.artefact.layer_names import block_and_part, in_block
from vit_deploy.artefact.metrics import allowed_relative_error, relative_errors
from vit_deploy.artefact.precisions import FloatType
from vit_deploy.graph.narrow import narrowed, with_rounding
from vit_deploy.graph.ranges import measure_ranges
from vit_deploy.graph.storage import Arrays, Scratch
from vit_deploy.network.block import Block


def lower(
    model: ir.Model,
    float_type: FloatType,
    scratch: Scratch,
    *,
    keep_fp32: frozenset[str],
    batches: Iterable[NDArray[Any]],
    sample: Callable[[], tuple[NDArray[Any], Arrays]],  # a batch, and its true answers
    min_cosine: float | None,
) -> tuple[ir.Model, frozenset[str]]:
    """The graph and its FP32 layers. With `min_cosine`, more are kept while rounding alone would miss it."""
    ranges = measure_ranges(model, batches, scratch) if float_type.limits else {}
    choices = list(dict.fromkeys(layers_over(ranges, limit) - keep_fp32 for limit in float_type.limits))
    chosen = choices[0] if choices else frozenset()

    @cache
    def lowered(large: frozenset[str]) -> ir.Model:
        scratch.store(narrow := narrowed(model, float_type, keep_fp32 | large))
        return narrow

    if min_cosine is not None and len(choices) > 1:
        batch, expected = sample()

        def is_accurate(large: frozenset[str]) -> bool:
            actual = scratch.open(with_rounding(lowered(large), float_type))(batch)
            worst = max(relative_errors(actual[name], expected[name]).mean() for name in expected)
            return bool(worst < allowed_relative_error(min_cosine) / 2)

        with progress.task("Checking the rounding"):
            chosen = next(filter(is_accurate, choices), chosen)
    if chosen:
        named = ", ".join(layer for layer in ranges if layer in chosen)
        progress.note(f"Kept in FP32 for their large values (up to {max(ranges[n] for n in chosen):.3g}): {named}.")
    return lowered(chosen), keep_fp32 | chosen


def layers_over(ranges: dict[str, float], limit: float) -> frozenset[str]:
    layers = {layer for layer, peak in ranges.items() if peak > limit}
    for block, part in list(map(block_and_part, layers)):
        layers.update(in_block(block, other) for other in Block.fp32_along_with.get(part, ()))
    return frozenset(layers & ranges.keys())
