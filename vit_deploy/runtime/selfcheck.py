"""Proves an artefact on the device that it is about to serve on, with no PyTorch: same photographs, same answers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import SelfCheck
from vit_deploy.artefact.metrics import Floats, relative_errors, shares_changed, without_means
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.plans import known_fault
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.images import read_batch, to_model_input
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

    A `brief` check runs only the first photograph. That does for a CPU, which compiles no kernels for each batch size.
    """
    manifest = model.require_manifest()
    preprocessing = manifest.preprocessing  # exactly, however the model decodes
    pixels = to_model_input(read_batch(PHOTOS[:1] if brief else PHOTOS, preprocessing), preprocessing, model.input)
    expected, tolerance = _stored(model)
    sizes = [1] if brief else list(batch_sizes(model.max_batch))
    while sum(sizes) < len(pixels):
        sizes.append(model.max_batch)
    worst, start = 0.0, 0
    for size in sizes:
        photos = np.arange(start, start + size) % len(PHOTOS)
        start += size
        for name, values in model.run(pixels[photos]).items():
            found = errors(manifest.specs[name], _sampled(values), expected[name][photos])
            row = int(found.argmax())
            if not found[row] <= tolerance:
                raise CheckFailed(
                    f"The self-check failed on {model.backend} ({model.device_name}): {name!r} for "
                    f"{PHOTOS[photos[row]].name}, row {row} of a batch of {size}, has a relative error of "
                    f"{found[row]:.3g}, over the allowed {tolerance:.3g}.\n{_cure(model)}"
                )
            worst = max(worst, float(found[row]))
    return worst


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


def _sampled(values: NDArray[Any]) -> NDArray[Any]:
    rows = values.reshape(len(values), -1)
    width = rows.shape[1]
    return rows if width <= _SAMPLES else rows[:, np.arange(_SAMPLES, dtype=np.int64) * _STRIDE % width]


def _stored(model: Model) -> tuple[dict[str, NDArray[Any]], float]:
    stored = model.manifest.self_check if model.manifest else None
    expected = {}
    for output in model.outputs:
        width = min(int(np.prod(output.shape)), _SAMPLES)
        raw = stored.outputs.get(output.name, b"") if stored else b""
        if len(raw) != 4 * width * len(PHOTOS):
            raise BadInput(
                f"The manifest has no usable self-check for {output.name!r}. Copy it again, or export again."
            )
        expected[output.name] = np.frombuffer(raw, "<f4").reshape(len(PHOTOS), width)
    return expected, stored.tolerance if stored else 0.0
