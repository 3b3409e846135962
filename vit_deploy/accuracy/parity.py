"""Proves an artefact against the reference: on every image, and at batch 1, an odd size and the maximum."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from vit_deploy import progress
from vit_deploy.accuracy.boxes import BoxComparison
from vit_deploy.accuracy.check import BATCH, AccuracyCheck, Comparisons, Run, chunks
from vit_deploy.accuracy.comparison import TAIL_FACTOR
from vit_deploy.accuracy.ranges import misses_in_range, range_probes
from vit_deploy.artefact.metrics import Parity, allowed_relative_error
from vit_deploy.artefact.precisions import FloatType
from vit_deploy.artefact.targets import CPU, TARGETS
from vit_deploy.errors import BadInput
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.model import Model
from vit_deploy.sources.sizes import proof_sizes
from vit_deploy.system.cpus import cpu_name
from vit_deploy.system.files import printable

_SUSPECT_ACCURACY = 0.5
_SHORTEST_PERIOD = 5
SIMULATED_IMAGES = 128  # rounding is simulated on this many at most: it doubles the time, and adds little after that


def measure_parity(
    model: Model,
    check: AccuracyCheck,
    min_cosine: float,
    labels: Sequence[int] | None = None,
    run: Run | None = None,
    comparisons: Comparisons | None = None,
) -> Parity:
    """A caller that wants each image's figures passes empty `comparisons`, which are filled."""
    comparisons, fillers = comparisons or check.new_comparisons(), check.new_comparisons()
    errors_by_size: dict[int, list[float]] = {}
    is_range, on_gpu = check.checkpoint.preprocessing.sizes is not None, TARGETS[model.backend].on_gpu
    batches = chunks(range(len(check)), 1) if is_range else list(proof_batches(len(check), model.max_batch))
    with progress.task(f"Comparing with the original on {model.backend}", sum(map(len, batches))) as advance:
        for rows in batches:
            shown = rows if on_gpu else _repeating(rows, len(check))
            pixels = check.pixels(shown)
            actual, expected = (run or model.run)(check.model_input(pixels)), check.expected(shown, pixels)
            real = np.array(rows) < len(check)
            for group, chosen in ((comparisons, real), (fillers, ~real)):
                for comparison in group.values() if chosen.any() else ():
                    comparison.add_outputs(_rows(actual, chosen), _rows(expected, chosen))
            errors = [each.errors_in(actual, expected) for each in check.judged(comparisons) if not each.few_classes]
            errors_by_size.setdefault(len(rows), []).extend(np.max(errors, axis=0) if errors else ())
            advance(len(rows))

    failures = check.misses(comparisons, min_cosine) or [
        f"in a full batch, {miss}" for filler in fillers.values() if len(filler.cosines) for miss in filler.defects()
    ]
    failures += _batch_size_misses(errors_by_size, min_cosine)
    probes = range_probes(check, model.max_batch, on_gpu=on_gpu)
    failures += misses_in_range(run or model.run, check, probes, min_cosine)
    _require_boxes(comparisons, check)
    logits, accuracies = comparisons.get("logits"), None
    if labels and logits:
        accuracies = _accuracy(logits.top1, labels), _accuracy(logits.expected_top1, labels)
        if accuracies[1] < _SUSPECT_ACCURACY:
            progress.note(
                f"The FP32 reference itself is right on only {accuracies[1]:.0%} of the labelled images. If the model "
                "did better in training, check what you gave: the weights, `preprocessing` and the class order."
            )
    return _parity(
        check,
        comparisons,
        min_cosine,
        failures,
        backend=model.backend,
        device=model.device_name,
        batch_sizes=tuple(sorted({*errors_by_size, *(len(rows) for rows, _ in probes)})),
        accuracies=accuracies,
        simulated=not on_gpu and bool(model.manifest and not model.manifest.float_type.runs_on_cpu),
        rows=check.spread(None),
    )


def measure_rounded_parity(run: Run, float_type: FloatType, check: AccuracyCheck, min_cosine: float) -> Parity:
    """Parity of a run with a narrow type's rounding and overflow, which ONNX Runtime's CPU provider hides."""
    rounding = f"{float_type.precision.upper()} rounding"
    comparisons = check.compare(run, f"Comparing with {rounding} simulated", SIMULATED_IMAGES, own_sizes=True)
    misses = check.misses(comparisons, min_cosine) + misses_in_range(run, check, check.across_the_range(), min_cosine)
    failures = [f"with {rounding}, {miss}" for miss in misses]
    sizes = {len(rows) for rows in chunks(check.spread(SIMULATED_IMAGES), check.batch_size)}
    return _parity(
        check,
        comparisons,
        min_cosine,
        failures,
        backend=CPU.name,
        device=cpu_name(),
        batch_sizes=tuple(sorted(sizes)),
        simulated=True,
        rows=check.spread(SIMULATED_IMAGES),
    )


def _rows(outputs: Arrays, chosen: NDArray[np.bool_]) -> Arrays:
    return {name: values[chosen] for name, values in outputs.items()}


def _require_boxes(comparisons: Comparisons, check: AccuracyCheck) -> None:
    if any(isinstance(each, BoxComparison) and each.finds_nothing for each in comparisons.values()):
        raise BadInput(
            f"The original detector finds nothing in {check.images.name}, so nothing would be proved.\n"
            "Give `images` a folder of images that show what it detects."
        )


def proof_batches(images: int, max_batch: int) -> Iterator[list[int]]:
    """Each row once. Batch 1 comes three times, so that one hard image is not mistaken for a fault at that size."""
    start = 0
    for size in (1, 1, 1, *([3] if max_batch > 3 else []), max_batch):
        yield list(range(start, start + size))
        start += size
    yield from chunks(range(start, images), min(BATCH, max_batch))


def _repeating(rows: list[int], images: int) -> list[int]:
    """Fills a batch with images whose answers are known, in place of altered copies that the reference has to run.

    The period is odd, so rows that are a power of two apart still differ.
    """
    period = images - 1 + images % 2
    return rows if period < _SHORTEST_PERIOD else [row if row < images else row % period for row in rows]


def _batch_size_misses(errors_by_size: dict[int, list[float]], min_cosine: float) -> list[str]:
    """A fault at one batch size can vanish in the mean over all of them."""
    limit = allowed_relative_error(1 - TAIL_FACTOR * (1 - min_cosine))
    misses = []
    for size, errors in sorted(errors_by_size.items()):
        wrong = sum(error > limit for error in errors)
        if wrong > max(1, len(errors) // 10):
            misses.append(f"at batch {size}, {wrong} of {len(errors)} rows have relative error over {limit:.3g}")
    return misses


def _accuracy(predicted: list[int], labels: Sequence[int]) -> float:
    return float(np.equal(predicted, labels).mean())


def _parity(
    check: AccuracyCheck,
    comparisons: Comparisons,
    min_cosine: float,
    failures: list[str],
    *,
    backend: str,
    device: str,
    batch_sizes: tuple[int, ...],
    accuracies: tuple[float, float] | None = None,
    simulated: bool,
    rows: Sequence[int],
) -> Parity:
    names = [printable(check.images.paths[row].name) for row in rows]
    return Parity(
        backend=backend,
        device=device,
        simulated_fp16=simulated,
        image_set=check.images.name,
        images=len(next(iter(comparisons.values())).cosines),
        batch_sizes=batch_sizes,
        sizes=tuple(proof_sizes(check.checkpoint.preprocessing)),
        min_cosine=min_cosine,
        outputs={name: c.summary(names, name in check.outputs.judged) for name, c in comparisons.items()},
        accuracy=accuracies[0] if accuracies else None,
        reference_accuracy=accuracies[1] if accuracies else None,
        failures=tuple(failures),
    )
