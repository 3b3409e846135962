"""Proves an artefact on the device that it is about to serve on, with no PyTorch: same photographs, same answers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import SelfCheck
from vit_deploy.artefact.metrics import Floats, relative_errors, shares_changed, without_means
from vit_deploy.artefact.outputs import OutputSpec, query_outputs
from vit_deploy.artefact.spec import FREE
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.plans import known_fault
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.images import read_batch, to_model_input
from vit_deploy.images.sizes import Size
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.model import Model

# Both are part of the artefact format. The stride is prime, so that it reaches every channel and token.
_SAMPLES = 1024
_STRIDE = 1_000_003


def record(outputs: Arrays, tolerance: float) -> SelfCheck:
    """`outputs` are the verified graph's, for the photographs."""
    stored = {name: _sampled(values).astype("<f4").tobytes() for name, values in outputs.items()}
    return SelfCheck(tolerance=tolerance, outputs=stored)


def record_each(
    answers: Sequence[Arrays], tolerance: float, specs: Mapping[str, OutputSpec], sizes: Sequence[Size]
) -> SelfCheck:
    """Takes a batch of one for each photograph or, in a range, for each of the `sizes`."""
    unordered = query_outputs(specs)
    rows = [_samples(answer, specs, unordered) for answer in answers]
    outputs = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    return replace(record(outputs, tolerance), sizes=tuple(sizes), unordered=unordered)


def errors_by_output(specs: Mapping[str, OutputSpec], actual: Arrays, expected: Arrays) -> dict[str, Floats]:
    """Returns `errors` for whole outputs, whatever the order of a detector's queries."""
    ours, theirs = (_in_order(outputs, query_outputs(specs)) for outputs in (actual, expected))
    return {name: errors(specs[name], ours[name], theirs[name]) for name in ours}


def errors(spec: OutputSpec, actual: NDArray[Any], expected: NDArray[Any]) -> Floats:
    """Relative errors, row by row. A few logits can all be near zero, so their length counts as at least 1."""
    if spec.is_integer:  # they are stored as floats, which round those of over seven digits
        return shares_changed(actual.astype(np.float32), expected.astype(np.float32))
    if spec.is_centred:  # only samples of it are stored, so they count as one map
        return relative_errors(*without_means(*(rows.reshape(len(rows), 1, -1) for rows in (actual, expected))))
    if spec.is_few_values and expected.ndim == 2:
        lengths = np.linalg.norm(expected.astype(np.float64), axis=1)
        return np.linalg.norm(actual.astype(np.float64) - expected, axis=1) / np.maximum(lengths, 1)
    return relative_errors(actual, expected)


def batch_sizes(max_batch: int) -> tuple[int, ...]:
    """One, an odd size and the maximum."""
    return tuple(sorted({1, min(5, max_batch - 1 + max_batch % 2), max_batch}))


def check(model: Model, *, brief: bool = False) -> float:
    """The worst relative error of any output, for any photograph, at any of `batch_sizes`.

    A `brief` check runs only one photograph, or in a range one at each of two sizes. That does for a CPU, which
    compiles no kernels for each shape.
    """
    manifest = model.require_manifest()
    preprocessing = manifest.preprocessing  # exactly, however the model decodes
    stored = manifest.self_check or SelfCheck(tolerance=0, outputs={})
    expected, worst = _stored(model, stored), 0.0

    @cache
    def pixels(row: int) -> NDArray[Any]:
        sized = preprocessing.at(stored.sizes[row]) if stored.sizes else preprocessing
        return to_model_input(read_batch(PHOTOS[row % len(PHOTOS)], sized), preprocessing, model.input)

    for rows in _batches(model.max_batch, len(stored.sizes), brief=brief):
        outputs = model.run(np.concatenate([pixels(row) for row in rows]))
        for name, values in _samples(outputs, manifest.specs, stored.unordered).items():
            found = errors(manifest.specs[name], values, expected[name][rows])
            index = int(found.argmax())
            if not found[index] <= stored.tolerance:
                size = " at {}x{}".format(*stored.sizes[rows[index]]) if stored.sizes else ""
                raise CheckFailed(
                    f"The self-check failed on {model.backend} ({model.device_name}): {name!r} for "
                    f"{PHOTOS[rows[index] % len(PHOTOS)].name}{size}, row {index} of a batch of {len(rows)}, has a "
                    f"relative error of {found[index]:.3g}, over the allowed {stored.tolerance:.3g}.\n{_cure(model)}"
                )
            worst = max(worst, float(found[index]))
    return worst


def _batches(max_batch: int, stored_sizes: int, *, brief: bool) -> list[list[int]]:
    """Returns the stored rows in each batch. The first round of photographs has one size, and later rows run alone."""
    alone = [[row] for row in range(len(PHOTOS), stored_sizes)]
    if brief:
        return [[0], *alone[:1]]
    lengths = list(batch_sizes(max_batch))
    while sum(lengths) < len(PHOTOS):
        lengths.append(max_batch)
    photos = cycle(range(len(PHOTOS)))
    return [*(list(islice(photos, length)) for length in lengths), *alone]


def _cure(model: Model) -> str:
    if model.backend in TARGETS and TARGETS[model.backend].builder:
        return known_fault(model.path, model.manifest) or (
            "This engine gives wrong answers here. Export again with `keep_fp32` or a higher precision, "
            "or build with another TensorRT version."
        )
    return (
        "This model gives other answers here than it gave at export. If its manifest was edited, undo that. "
        "Otherwise choose another `backend`, or export again on this machine."
    )


def _in_order(outputs: Arrays, unordered: Collection[str]) -> Arrays:
    return {name: np.sort(values, axis=1) if name in unordered else values for name, values in outputs.items()}


def _samples(outputs: Arrays, specs: Mapping[str, OutputSpec], unordered: Collection[str]) -> Arrays:
    ordered = _in_order(outputs, unordered)
    return {name: _sampled(values, is_free=FREE in specs[name].shape) for name, values in ordered.items()}


def _sampled(values: NDArray[Any], *, is_free: bool = False) -> NDArray[Any]:
    """An output with free sides gives as many samples at every size."""
    rows = values.reshape(len(values), -1)
    width = rows.shape[1]
    return rows if width <= _SAMPLES and not is_free else rows[:, np.arange(_SAMPLES, dtype=np.int64) * _STRIDE % width]


def _stored(model: Model, stored: SelfCheck) -> Arrays:
    expected, rows = {}, len(stored.sizes) or len(PHOTOS)
    if model.require_manifest().preprocessing.sizes and len(set(stored.sizes[: len(PHOTOS)])) != 1:
        raise BadInput("The manifest has no usable self-check for its range of sizes. Copy it again, or export again.")
    for output in model.outputs:
        width = _SAMPLES if FREE in output.shape else min(int(np.prod(output.shape)), _SAMPLES)
        raw = stored.outputs.get(output.name, b"")
        if len(raw) != 4 * width * rows:
            raise BadInput(
                f"The manifest has no usable self-check for {output.name!r}. Copy it again, or export again."
            )
        expected[output.name] = np.frombuffer(raw, "<f4").reshape(rows, width)
    return expected
