"""From a file to a `Model`: which backend, whether the file suits this machine, and the self-check."""

import os
import shlex
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

from vit_deploy import progress
from vit_deploy.artefact.locating import locate
from vit_deploy.artefact.manifest import Manifest, find_manifest, manifest_path, parse_manifest, read_manifest
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.spec import BatchProfile, names_graph
from vit_deploy.artefact.targets import CPU, TARGETS, Target
from vit_deploy.engine.builder import build_plan, build_settings
from vit_deploy.engine.cache import hash_foreign_graph, open_cached_plan
from vit_deploy.engine.gpus import gpu_status, library_mismatch, require_gpu
from vit_deploy.engine.library import load_library
from vit_deploy.engine.plans import graph_beside, library_for, staleness
from vit_deploy.errors import BadInput, MachineLacks, VitDeployError
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.backend import Backend, backend_of
from vit_deploy.runtime.backends.ort import CpuBackend, require_onnxruntime
from vit_deploy.runtime.backends.ort_cuda import CudaBackend
from vit_deploy.runtime.backends.tensorrt import TensorRtBackend
from vit_deploy.runtime.model import Model, require_count
from vit_deploy.runtime.preprocessor import require_decoder
from vit_deploy.system.arguments import checked_arguments
from vit_deploy.system.files import StrPath, Watch, publishing_lock

_ATTEMPTS = 5


class _FilesChanged(Exception):
    """What was opened may not be what was verified."""


@checked_arguments
def load(
    path: StrPath,
    *,
    backend: str | None = None,
    device: int = 0,
    threads: int | None = None,
    check: bool | None = None,
    decode: str = "exact",
) -> Model:
    """Load a `.plan` or an `.onnx` file, a link to one, or a folder with one export, after verifying checksums.

    If the files are replaced meanwhile, it starts again. Replacing them afterwards never changes the model's answers.

    backend: `tensorrt`, `rtx`, `cuda`, `cpu` or `openvino`; it runs or raises. By default a plan runs on the library
        that built it. An ONNX file runs on `cuda` where that works, and otherwise on the CPU backend that its export
        found to be the fastest. An ONNX file with `tensorrt` or `rtx` is built once, and the plan is cached.
    device: the GPU's index.
    threads: CPU threads for inference and for decoding; by default, what the container allows.
    check: whether to run the self-check; by default it runs, and on a CPU with just one photograph. A file from another
        tool has no manifest, and needs `check=False`.
    decode: `exact` gives the source model's pixels. `fast` is within a few levels of them. `gpu` decodes JPEGs there.
    """
    named = path
    for _ in range(_ATTEMPTS):
        path = artefact_at(named, backend)
        watch = _watch(path)
        try:
            manifest = read_manifest(path) if check or check is None else find_manifest(path)
            return _open(path, manifest, backend, device, threads, check, decode, watch)
        except _FilesChanged:
            continue
        except VitDeployError:
            if not _was_being_replaced(path, watch):
                raise
    raise BadInput(f"{path} kept changing while it was being loaded.\nLoad it when the export or the copy has ended.")


def artefact_at(named: StrPath, backend: str | None = None) -> Path:
    """Of a folder's graph and plan, this takes the plan where the `backend`, or else the machine, can run plans."""
    target = backend_named(backend)
    return locate(Path(named), prefers_plan=lambda: bool(target.builder if target else gpu_status().gpus))


def _watch(path: Path) -> Watch:
    watch = Watch([path, manifest_path(path)])
    with suppress(BadInput):  # verifying the files will say what is wrong
        manifest = parse_manifest(manifest_path(path))
        watch.add(map(path.with_name, manifest.external_data | manifest.text_files))
    return watch


def _was_being_replaced(path: Path, watch: Watch) -> bool:
    """An export may be between two of its renames, so this waits for it."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with publishing_lock(path.parent):
                pass
    return watch.changed()


def open_model(
    path: StrPath,
    manifest: Manifest | None,
    *,
    backend: str | None = None,
    device: int = 0,
    threads: int | None = None,
    decode: str = "exact",
) -> Model:
    """`load` without checksums or self-check, for files that are staged or have been verified already."""
    return _open(Path(path), manifest, backend, device, threads, False, decode)


def backend_named(name: str | None) -> Target | None:
    if name not in (None, *TARGETS):
        raise BadInput(f"There is no backend {name!r}. Choose from {', '.join(TARGETS)}.")
    return TARGETS[name] if name else None


def is_graph(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _open(
    path: Path,
    manifest: Manifest | None,
    name: str | None,
    device: int,
    threads: int | None,
    check: bool | None,
    decode: str,
    watch: Watch | None = None,
) -> Model:
    backend = backend_named(name)
    require_decoder(decode)
    builds = bool(backend and backend.builder)
    checked, brief = check is None or bool(check), check is None
    require_count("device", device, minimum=0)
    if threads is not None:
        require_count("threads", threads)

    def finish(opened: Backend, check: bool = checked) -> Model:
        model = Model(path, opened, manifest, threads, decode)
        try:
            if manifest and decode == "gpu":
                model.calls.preprocessor.start_gpu_decoder()
            if check:
                selfcheck.check(model, brief=brief and not TARGETS[model.backend].on_gpu)
            if watch and watch.changed():  # here, so that a plan of the wrong graph never enters the cache
                raise _FilesChanged
        except BaseException:
            model.close()
            raise
        return model

    if not is_graph(path):
        return finish(_open_plan(path, manifest, backend, device))
    if manifest and manifest.quantized_for_cpu and backend and not backend.integer_operators:
        raise quantized_for_cpu(path)
    if backend and builds:
        provable = bool(manifest and manifest.self_check)  # then no unproved plan enters the cache
        return _build_and_open(
            path, manifest, backend, device, lambda opened, new: finish(opened, checked or (new and provable))
        )
    weights = list(map(path.with_name, manifest.external_data)) if manifest and watch else []
    return finish(_open_graph(path, manifest, backend, device, threads, weights))


def quantized_for_cpu(path: Path) -> BadInput:
    return BadInput(
        f"{path} was quantized for the CPU, with operators that only the cpu and openvino backends have.\n"
        "For a GPU, export again with `target='tensorrt'` or `target='rtx'`."
    )


def _open_plan(path: Path, manifest: Manifest | None, backend: Target | None, device: int) -> Backend:
    info = manifest.plan if manifest else None
    graph = graph_beside(path, info)
    if backend and (not backend.builder or (info and backend.name != info.library)):
        builder = f"{TARGETS[info.library].title}, which built it" if info else "the TensorRT that built it"
        raise BadInput(f"{path} runs only on {builder}. For the {backend.name} backend, use {graph}.")
    if stale := staleness(path, info):
        warnings.warn(stale, stacklevel=5)
    try:
        gpu = require_gpu(device)
    except MachineLacks as error:
        message = f"{path} needs an NVIDIA GPU. {error}"
        if not stale and (not manifest or manifest.float_type.runs_on_cpu):
            message += f"\n{graph} is the same model, and runs on a CPU."
        raise MachineLacks(message) from error
    return TensorRtBackend(path, library_for(info, backend), gpu, info, manifest=manifest)


def _build_and_open(
    path: Path, manifest: Manifest | None, target: Target, device: int, finish: Callable[[Backend, bool], Model]
) -> Model:
    try:
        gpu = require_gpu(device)
    except MachineLacks as error:
        raise MachineLacks(f"The {target.name} backend needs an NVIDIA GPU. {error}") from error
    library = load_library(target)
    if unfit := library_mismatch(library, gpu):
        raise MachineLacks(unfit)
    graph_hash = manifest.graph_hash if manifest else hash_foreign_graph(path)
    profile, precision = (manifest.batch, PRECISIONS[manifest.precision]) if manifest else (BatchProfile(), None)
    return open_cached_plan(
        library,
        gpu,
        graph_hash,
        profile,
        build_settings(precision),
        build=lambda plan: build_plan(
            path,
            plan,
            target=target,
            profile=profile,
            precision=precision,
            graph_hash=graph_hash,
            gpu=gpu,
            preprocessing=manifest.preprocessing if manifest else None,
        ),
        open_plan=lambda plan, new: finish(TensorRtBackend(plan, library, gpu, None, graph_hash, manifest), new),
    )


def _open_graph(
    path: Path,
    manifest: Manifest | None,
    backend: Target | None,
    device: int,
    threads: int | None,
    weights: Sequence[Path],
) -> Backend:
    if backend and device and not backend.on_gpu:
        raise BadInput(f"Device {device} names a GPU, and {path} is to run on the CPU. Leave the device out.")
    if backend:
        return backend_of(backend)(path, manifest, device, threads, weights)
    only_for_cpu = bool(manifest and manifest.quantized_for_cpu)
    if device and only_for_cpu:
        raise quantized_for_cpu(path)
    if device:
        return CudaBackend(path, manifest, device, threads, weights)
    require_onnxruntime()
    try:
        if not only_for_cpu and ((found := gpu_status()).gpus or found.unusable):
            return CudaBackend(path, manifest, device, threads, weights)
    except VitDeployError as error:
        warnings.warn(f"Running on the CPU. {error}", stacklevel=5)
    return _open_on_cpu(path, manifest, threads, weights)


def _open_on_cpu(path: Path, manifest: Manifest | None, threads: int | None, weights: Sequence[Path]) -> Backend:
    """Takes the backend that the export found to be the fastest, where this machine can run it."""
    if manifest and manifest.fastest_backend not in (None, CPU.name):
        try:
            return backend_of(TARGETS[str(manifest.fastest_backend)])(path, manifest, 0, threads, weights)
        except MachineLacks as error:
            progress.note(f"Running on {CPU.title}, though {manifest.fastest_backend} was faster at export. {error}")
    backend = CpuBackend(path, manifest, 0, threads, weights)
    if manifest and TARGETS[manifest.target].on_gpu:
        _note_slow_path(path, manifest.command)
    return backend


@cache
def _note_slow_path(path: Path, command: str) -> None:
    """The new command keeps what the export was told about the model, and writes beside this graph, not over it."""
    words = [os.path.expanduser(word) for word in shlex.split(command)]  # noqa: PTH111  (most are no paths)
    pairs = dict(pairwise(words))
    in_8_bits = "--calibration" in pairs and Path(pairs["--calibration"]).is_dir()
    dropped = (
        "--precision",
        "--attention",
        *(() if in_8_bits else ("--calibration", "--keep-float", "--merge-tokens")),
    )
    kept = [word for before, word in pairwise(["", *words]) if word not in dropped and before not in dropped]
    added = ["--target", "cpu", *(["--precision", "int8"] * in_8_bits), "--out", f"{path.with_suffix('')}-cpu"]
    is_graph = names_graph(pairs.get("--model"))  # quantizing needs the model's layers
    faster = "" if in_8_bits or is_graph else " INT8, which needs some of your photographs, is usually fastest there."
    progress.note(
        f"{path.name} was exported for a GPU, and is slow on a CPU.{faster} For a CPU, run: {shlex.join(kept + added)}"
    )
