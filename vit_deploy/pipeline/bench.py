"""`bench`: latency and throughput on this machine, against the PyTorch original and against a saved result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vit_deploy import progress
from vit_deploy.accuracy.given import given_images
from vit_deploy.artefact.manifest import Manifest, find_manifest, read_manifest
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.errors import BadInput, MachineLacks, naming_lack_of_memory
from vit_deploy.images import read_batch, to_model_input
from vit_deploy.images.sizes import Size, with_size
from vit_deploy.measure.from_files import from_files
from vit_deploy.measure.results import (
    ERRORS_IN_AN_INTERVAL,
    BaselineCheck,
    BatchTiming,
    Benchmark,
    against_baseline,
    check_comparable,
    read_baseline,
)
from vit_deploy.measure.timing import Latency, time_in_turns, wall_ms
from vit_deploy.photos import PHOTOS
from vit_deploy.pipeline.arguments import Images
from vit_deploy.pipeline.options import Listed, Weights, image_size, load_reference, whole_numbers
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import artefact_at, open_model
from vit_deploy.runtime.model import Model
from vit_deploy.runtime.timing import Timing, timed_run
from vit_deploy.system.arguments import checked_arguments
from vit_deploy.system.files import StrPath

if TYPE_CHECKING:
    from vit_deploy.measure.original import Original

_DEFAULT_BATCHES = (1, 8, 32)


@checked_arguments
@naming_lack_of_memory()
def bench(
    engine: StrPath,
    *,
    batch: Listed = None,
    images: Images = None,
    baseline: StrPath | None = None,
    compare: bool = True,
    model: Any = None,
    weights: Weights = None,
    backend: str | None = None,
    device: int = 0,
    decode: str = "exact",
    size: Listed = None,
) -> Benchmark:
    """Time `engine`; with `compare`, in turns with PyTorch. What does not pass `baseline` is in `failures`.

    An export with a range is timed at one `size`, to which every image is stretched; by default, at its typical one.
    """
    path = artefact_at(engine, backend)
    if decode != "exact" and images is None:
        raise BadInput("Only files are decoded, so `decode` needs `images`.")
    asked = whole_numbers("batch", batch, 1)
    needs_manifest = any(option is not None for option in (images, model, weights, size))
    manifest = read_manifest(path) if needs_manifest else find_manifest(path)
    saved = None if baseline is None else read_baseline(Path(baseline))
    timed_size = _image_size(manifest, size, saved) if manifest else None
    with (
        given_images(images) as given,
        open_model(path, manifest, backend=backend, device=device, decode=decode) as opened,
    ):
        files = given.images.paths if given.images else None
        sizes = _batch_sizes(asked or ([timing.batch for timing in saved.batches] if saved else []), opened.max_batch)
        if saved:
            check_comparable(saved, opened.backend, opened.device_name, sizes)
        if manifest and TARGETS[opened.backend].builder:  # a wrong engine's time is worth nothing
            with progress.task("Running the self-check"):
                selfcheck.check(opened)
        original, why_not = (
            _original(opened, model, weights, device, timed_size) if compare else (None, "It was not asked for.")
        )
        timings = tuple(_time(opened, count, files, original, timed_size) for count in sizes)
        rates = from_files(opened, files, timed_size) if files else None
    result = Benchmark(
        engine=str(path),
        backend=opened.backend,
        device=opened.device_name,
        precision=manifest.precision if manifest else None,
        batches=timings,
        size=timed_size,
        pytorch=original.description if original else None,
        speedup_not_measured=why_not,
        from_files=rates,
    )
    if saved is None:
        return result
    checks = tuple(against_baseline(timing, saved) for timing in timings)
    return replace(result, baseline=checks, failures=tuple(_failure(c) for c in checks if c.verdict != "passed"))


def _failure(check: BaselineCheck) -> str:
    if check.verdict == "too noisy":
        return f"batch {check.batch} is too noisy to judge, here or in the baseline: time both on a quiet machine"
    return (
        f"batch {check.batch} is {check.slowdown:.1%} slower than the baseline, beyond the {check.allowed:.1%} of noise"
    )


def _image_size(manifest: Manifest, size: Listed, baseline: Benchmark | None) -> Size | None:
    """Returns None for an export of one size."""
    asked, a_range = image_size(size)
    if a_range:
        raise BadInput(f"bench times one size, and `size` {size} is a range. Run it once for each size.")
    recorded = baseline.size if baseline else None
    timed = with_size(manifest.preprocessing, asked or recorded).size
    if recorded and recorded != timed:
        raise BadInput("The baseline was timed at {}x{}. Leave `size` out, and that is timed again.".format(*recorded))
    return timed if manifest.preprocessing.sizes else None


def _batch_sizes(asked: list[int], max_batch: int) -> list[int]:
    if asked and max(asked) > max_batch:
        raise BadInput(f"Cannot time batch {max(asked)}: this artefact's maximum is {max_batch}. See `max_batch`.")
    return list(dict.fromkeys(asked or [min(size, max_batch) for size in _DEFAULT_BATCHES]))


def _original(
    opened: Model, model: Any, weights: Weights, device: int, size: Size | None
) -> tuple["Original | None", str | None]:
    if opened.manifest is None:
        return None, "A file with no manifest does not say which model it came from."
    try:
        checkpoint = load_reference(opened.manifest, model, weights)
        from vit_deploy.measure.original import Original

        gpu = device if TARGETS[opened.backend].on_gpu else None
        return Original(checkpoint, opened.manifest.outputs, gpu, size), None
    except (MachineLacks, BadInput) as error:
        if isinstance(error, BadInput) and (model is not None or weights is not None):
            raise
        return None, str(error)


def _time(
    model: Model, size: int, files: Sequence[Path] | None, original: "Original | None", sides: Size | None
) -> BatchTiming:
    contenders: dict[str, Callable[[], Timing]] = {}
    if manifest := model.manifest:
        pixels = read_batch(list(islice(cycle(files or PHOTOS), size)), with_size(manifest.preprocessing, sides))
        batch = to_model_input(pixels, manifest.preprocessing, manifest.input)
        if original:
            contenders["pytorch"] = _timed(original.on(pixels))
    else:  # not zeros: a GPU draws less power on them, and so runs faster than it would on images
        levels = np.random.default_rng(0).integers(0, 256, (size, *model.input.shape))
        batch = (levels / 128 - 1 if model.input.dtype.startswith("float") else levels).astype(model.input.dtype)
    contenders["ours"] = partial(timed_run, model, batch)
    if files:
        queue = cycle(files)
        contenders["files"] = _timed(lambda: model.run(model.preprocess(list(islice(queue, size)), size=sides)))

    result = time_in_turns({"ours": contenders["ours"]} | contenders, f"Timing batch {size}", lambda run: run.total_ms)
    runs, speedup = result.runs("ours"), result.speedup("ours", "pytorch") if original else None
    others = {name: Latency.of([run.total_ms for run in result.runs(name)]) for name in contenders.keys() - {"ours"}}
    latency = Latency.of([run.total_ms for run in runs])
    if len(runs) < 100:
        progress.inform(f"At batch {size} there was time for {len(runs)} runs, so p99 is simply the slowest.")

    def part(name: str) -> Latency | None:
        return None if getattr(runs[0], name) is None else Latency.of([getattr(run, name) for run in runs])

    return BatchTiming(
        batch=size,
        runs=len(runs),
        latency_ms=latency,
        images_per_second=1000 * size / latency.mean,
        noise=result.latency("ours").half_width / ERRORS_IN_AN_INTERVAL,
        gpu_compute_ms=part("compute_ms"),
        copy_in_ms=part("copy_in_ms"),
        copy_out_ms=part("copy_out_ms"),
        enqueue_ms=part("enqueue_ms"),
        decode_to_answer_ms=others.get("files"),
        pytorch_ms=others.get("pytorch"),
        speedup=speedup.value if speedup else None,
        speedup_interval=(speedup.low, speedup.high) if speedup else None,
        too_noisy=result.is_noisy("ours", "pytorch" if original else None),
    )


def _timed(function: Callable[[], object]) -> Callable[[], Timing]:
    timer = wall_ms(function)
    return lambda: Timing(timer())
