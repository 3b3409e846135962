"""Proves a range of sizes as a range: at its corners, and at sizes that tracing never saw."""

from collections.abc import Sequence

from vit_deploy import progress
from vit_deploy.accuracy.boxes import BoxComparison
from vit_deploy.accuracy.check import AccuracyCheck, Run
from vit_deploy.accuracy.comparison import TAIL_FACTOR
from vit_deploy.artefact.metrics import allowed_relative_error
from vit_deploy.artefact.outputs import query_outputs
from vit_deploy.errors import BadInput
from vit_deploy.images.sizes import Size, corners
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.selfcheck import errors_by_output
from vit_deploy.sources.sizes import spelt, unseen_sizes

Probe = tuple[list[int], Size]  # the rows of a batch, and its size

_PERIOD = 5  # of the images in a full batch. It is odd, so rows that are a power of two apart differ.


def range_probes(check: AccuracyCheck, max_batch: int, *, on_gpu: bool) -> list[Probe]:
    """Returns an image at each size, and batches at small ones. Only a GPU has other kernels for a large full batch."""
    preprocessing = check.checkpoint.preprocessing
    if preprocessing.sizes is None:
        return []
    (wide, tall), full = unseen_sizes(preprocessing), [row % _PERIOD for row in range(max_batch)]
    batches = [(full, wide), (full[:3], tall)] if max_batch > 1 else []
    if on_gpu and max_batch > 1:
        batches += [(full, preprocessing.size), (full, corners(preprocessing.sizes)[-1])]
    return [*check.across_the_range(), *batches]


def misses_in_range(run: Run, check: AccuracyCheck, probes: Sequence[Probe], min_cosine: float) -> list[str]:
    """One image cannot show a mean, so each size is held to what the budget allows its worst images.

    One image has too few boxes to count. A detector's tensors are held at each size, and its boxes over all of them.
    """
    least, misses = 1 - TAIL_FACTOR * (1 - min_cosine), []
    boxes = {name: each for name, each in check.new_comparisons().items() if isinstance(each, BoxComparison)}
    for rows, size in progress.track(probes, "Comparing across the range of sizes") if probes else ():
        pixels, where = check.pixels(rows, size), f"at {spelt(size)}" + (f" and batch {len(rows)}" if rows[1:] else "")
        expected = check.expected(rows, pixels)
        try:
            actual = run(check.model_input(pixels))
        except BadInput as error:
            return [f"{where} it does not run ({error})"]
        if misshapen := [name for name in expected if actual[name].shape != expected[name].shape]:
            return [f"{where}, {misshapen[0]} has another shape than the original's"]
        misses += [f"{where}, {miss}" for miss in _misses_at_a_size(actual, expected, check, least)]
        for comparison in boxes.values() if len(rows) == 1 else ():
            comparison.add_outputs(actual, expected)
    if probes and not misses:
        return [f"across the range, {miss}" for comparison in boxes.values() for miss in comparison.misses(least)]
    return misses[:1]


def _misses_at_a_size(actual: Arrays, expected: Arrays, check: AccuracyCheck, least: float) -> list[str]:
    allowed, errors, misses = allowed_relative_error(least), errors_by_output(check.specs, actual, expected), []
    as_numbers = list(query_outputs(check.specs))
    for name, comparison in check.new_comparisons().items():
        if name not in as_numbers and comparison.few_classes:  # one image has no spread to judge them by
            as_numbers.append(name)
        elif name not in as_numbers:
            comparison.add_outputs(actual, expected)
            misses += comparison.misses(least) if name in check.outputs.judged else comparison.defects()
    for name in as_numbers:
        if name in check.outputs.judged and not (error := errors[name].max()) <= allowed:
            misses.append(f"{name} has relative error {error:.4f}, over {allowed:.4f}")
    return misses
