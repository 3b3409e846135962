"""Times finished artefacts on each backend that runs them, so that `load` can take the fastest with no flag."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.targets import OPENVINO, TARGETS, Target
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import MachineLacks, VitDeployError
from vit_deploy.images.sizes import Size
from vit_deploy.measure import timing
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.runtime.backend import backend_of
from vit_deploy.runtime.backends.openvino import has_bf16
from vit_deploy.runtime.loading import open_model
from vit_deploy.runtime.timing import timed_run


def backends_to_time(target: Target) -> list[Target]:
    """Returns the target's own backend, and any other that is installed and runs the same files."""
    found = [target]
    for other in TARGETS.values():
        if other is not target and other.integer_operators and target.integer_operators:
            try:
                backend_of(other).require(other)
                found.append(other)
            except MachineLacks as error:
                progress.note(f"The {other.name} backend may be faster, and is not timed. {error}")
    return found


def with_bf16_if_accurate(path: Path, manifest: Manifest, backends: Sequence[Target], job: ExportJob) -> Manifest:
    """Lets OpenVINO run the steps between the 8-bit layers in BF16, if this CPU has it and the budget has room."""
    if not manifest.quantization or job.keep_fp32 or OPENVINO not in backends or not has_bf16():
        return manifest
    allowed = replace(manifest, quantization=replace(manifest.quantization, bf16_allowed=True))
    check = job.check(job.split.search)
    try:
        with open_model(path, allowed, backend=OPENVINO.name) as model:
            comparisons = check.compare(model.run, "Checking accuracy with BF16 between the 8-bit layers")
    except VitDeployError as error:
        progress.note(f"BF16 is not used between the 8-bit layers. {error}")
        return manifest
    return manifest if check.misses(comparisons, job.min_cosine, confident=True) else allowed


def time_on_backends(
    artefacts: Sequence[tuple[Path, Manifest]],
    backends: Sequence[Target],
    job: ExportJob,
    batch: int,
    seconds: float,
    size: Size | None = None,
) -> list[tuple[float, Target]]:
    """Returns each artefact's fastest backend, with its milliseconds. Each pair gets about so many `seconds`.

    A range is timed at `size`, or at its typical one.
    """
    size = size or job.checkpoint.preprocessing.size
    inputs, gpu, contenders = job.check(job.split.search).inputs(range(batch), size), gpu_for(job.target), {}
    with ExitStack() as stack:
        for index, (path, manifest) in enumerate(artefacts):
            for backend in backends:
                try:
                    model = open_model(path, manifest, backend=backend.name, device=gpu.index if gpu else 0)
                    contenders[index, backend.name] = partial(timed_run, stack.enter_context(model), inputs)
                except VitDeployError as error:
                    if backend is job.target:
                        raise
                    progress.note(f"The {manifest.precision} graph is not timed on {backend.name}. {error}")
        timings = timing.time_in_turns(
            contenders,
            "Timing",
            lambda run: run.total_ms,
            seconds=seconds * len(contenders),
            rounds=10 if seconds else 4,
        )
    if timings.disturbed:
        progress.note("Other work took the cores during the timing, so close results may be out of order.")
    latencies = timings.comparable_latencies().items()
    fastest = (min((ms, name) for (timed, name), ms in latencies if timed == index) for index in range(len(artefacts)))
    return [(ms, TARGETS[name]) for ms, name in fastest]
