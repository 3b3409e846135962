"""Proves a range of sizes as a range: at its corners, and at sizes that tracing never saw."""

from collections.abc import Sequence

from vit_deploy import progress
from vit_deploy.accuracy.check import AccuracyCheck, Comparisons, Run
from vit_deploy.accuracy.comparison import TAIL_FACTOR
from vit_deploy.artefact.metrics import Floats, allowed_relative_error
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
    """A few images cannot show a mean, so they are held to what the budget allows its worst images.

    Each size is held to that error by itself. What takes more than one image, such as counting boxes, takes them all.
    """
    if not probes:
        return []
    least, comparisons = 1 - TAIL_FACTOR * (1 - min_cosine), check.new_comparisons()
    allowed = allowed_relative_error(least)
    for rows, size in progress.track(probes, "Comparing across the range of sizes"):
        pixels, where = check.pixels(rows, size), f"at {spelt(size)}" + (f" and batch {len(rows)}" if rows[1:] else "")
        expected = check.expected(rows, pixels)
        try:
            actual = run(check.model_input(pixels))
        except BadInput as error:
            return [f"{where} it does not run ({error})"]
        if misshapen := [name for name in expected if actual[name].shape != expected[name].shape]:
            return [f"{where}, {misshapen[0]} has another shape than the original's"]
        for name, errors in _errors(actual, expected, check, comparisons).items():
            if name in check.outputs.judged and not errors.max() <= allowed:
                return [f"{where}, {name} has relative error {errors.max():.4f}, over {allowed:.4f}"]
        for comparison in comparisons.values() if len(rows) == 1 else ():
            comparison.add_outputs(actual, expected)
    return [
        f"across the range, {miss}"
        for name, comparison in comparisons.items()
        if not comparison.few_classes
        for miss in (comparison.misses(least) if name in check.outputs.judged else comparison.defects())
    ]


def _errors(actual: Arrays, expected: Arrays, check: AccuracyCheck, comparisons: Comparisons) -> dict[str, Floats]:
    """A detector may find nothing in one image, and a few logits may all be near zero. Both are allowed for."""
    plain, queries = errors_by_output(check.specs, actual, expected), query_outputs(check.specs)
    errors = {name: plain[name] for name in queries}
    for name, comparison in comparisons.items():
        if name not in queries:
            errors[name] = plain[name] if comparison.few_classes else comparison.errors_in(actual, expected)
    return errors
