"""`inspect`: what an artefact is and, for a plan, what TensorRT made of it."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from vit_deploy.artefact.manifest import Manifest, find_manifest
from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine import kernels
from vit_deploy.engine.gpus import gpu_for, require_gpu
from vit_deploy.engine.layers import EngineLayers, summarize
from vit_deploy.engine.plans import is_known_wrong, library_for, outdated, staleness
from vit_deploy.errors import MachineLacks
from vit_deploy.runtime.backend import Backend
from vit_deploy.runtime.backends.ort import CpuBackend
from vit_deploy.runtime.backends.tensorrt import TensorRtBackend
from vit_deploy.runtime.loading import artefact_at, is_graph
from vit_deploy.runtime.model import Model
from vit_deploy.system.files import StrPath


@dataclass(frozen=True, kw_only=True)
class Inspection:
    path: Path
    size: int  # external weights included
    manifest: Manifest | None
    input: TensorSpec | None = None
    outputs: tuple[TensorSpec, ...] = ()
    max_batch: int | None = None
    gpu: str | None = None
    layers: EngineLayers | None = None  # as `gpu` runs them; with no GPU, as the build listed them
    not_opened: str | None = None  # what the machine lacks to look inside the file
    warning: str | None = None


def inspect(engine: StrPath) -> Inspection:
    path = artefact_at(engine)
    manifest = find_manifest(path)
    found = _from_manifest(path, manifest)
    try:
        if is_graph(path):
            return found if manifest else _with_tensors(found, CpuBackend(path, None, 0, None))
        if is_known_wrong(path, manifest):
            return replace(found, not_opened="It is known to be wrong.")
        info = manifest.plan if manifest else None
        gpu = (gpu_for(TARGETS[info.library], info) if info else None) or require_gpu(0)
        with closing(TensorRtBackend(path, library_for(info, None), gpu, info, manifest=manifest)) as backend:
            return _inside_plan(found, backend)
    except MachineLacks as error:
        return replace(found, not_opened=str(error))


def inspect_loaded(model: Model) -> Inspection:
    """Returns what `inspect` would, without loading the file again, which might be on another GPU."""
    found = _from_manifest(model.path, model.manifest)
    with model.scheduler.guard as backend:
        if isinstance(backend, TensorRtBackend) and not is_graph(model.path):
            return _inside_plan(found, backend)
    return found


def _from_manifest(path: Path, manifest: Manifest | None) -> Inspection:
    found = Inspection(path=path, size=path.stat().st_size, manifest=manifest)
    if manifest is None:
        return found
    return replace(
        found,
        size=found.size + sum(part.size for part in manifest.external_data.values()),
        input=manifest.input,
        outputs=manifest.output_tensors,
        max_batch=manifest.batch.max,
        layers=summarize(manifest.plan.kernels) if manifest.plan else None,
        warning=staleness(path, manifest.plan) or outdated(path, manifest),
    )


def _inside_plan(found: Inspection, backend: TensorRtBackend) -> Inspection:
    with backend.cuda.on(backend.gpu.index):
        layers = summarize(kernels.from_engine(backend.library, backend.engine))
    return replace(_with_tensors(found, backend), gpu=backend.gpu.name, layers=layers or found.layers)


def _with_tensors(found: Inspection, backend: Backend) -> Inspection:
    return replace(found, input=backend.input, outputs=backend.outputs, max_batch=backend.max_batch)
