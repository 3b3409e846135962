"""Opening a plan, and saying precisely why one does not suit this machine."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vit_deploy.artefact.manifest import FIRST_WITH_COMMAND, Kernel, Manifest, PlanInfo, manifest_path, parse_manifest
from vit_deploy.artefact.targets import TARGETS, TENSORRT, Target
from vit_deploy.engine.faults import find_faults
from vit_deploy.engine.gpus import RTX_PORTABLE, Gpu
from vit_deploy.engine.library import Library, is_installed, load_library, version_numbers
from vit_deploy.errors import BadInput, MachineLacks, VitDeployError

_FIRST_WITHOUT_FAULTS = 4  # the first format whose exports avoid all of `FAULTS`
_RTX_DIAGNOSES = {
    "VERSION_MISMATCH": "another version built it",
    "UNSUPPORTED_CC": "it was not built for this GPU",
    "OLD_CUDA_DRIVER": "the NVIDIA driver is too old",
    "OLD_CUDA_RUNTIME": "the CUDA runtime is too old",
    "INSUFFICIENT_GPU_MEMORY": "the GPU has too little memory",
    "MALFORMED_ENGINE": "it is damaged, or is not a TensorRT-RTX plan",
    "CUDA_ERROR": "CUDA failed",
}


def graph_beside(plan: Path, info: PlanInfo | None) -> Path:
    return plan.with_name(info.graph_file) if info else plan.with_suffix(".onnx")


def staleness(plan: Path, info: PlanInfo | None) -> str | None:
    """A warning, if the graph beside the plan has been exported again since the plan was built."""
    graph = graph_beside(plan, info)
    try:
        if info is None or not graph.exists() or parse_manifest(manifest_path(graph)).graph_hash == info.graph_hash:
            return None
    except BadInput:  # the graph's own trouble, which the plan does not share
        return None
    return f"{plan} was built from another graph than the {graph.name} beside it. {_rebuild(plan, info)}"


def known_fault(path: Path, manifest: Manifest | None) -> str | None:
    """Returns the cure for a wrong answer from TensorRT, or None for a file that was not made for it."""
    if not manifest or not TARGETS[manifest.target].builder:
        return None
    return outdated(path, manifest) or (
        "A layer may have overflowed FP16, or TensorRT may have compiled it wrongly for this GPU. An export finds a "
        f"form that is right, if its `images` show the fault. {export_again(path, manifest, manifest.target)}"
    )


def outdated(plan: Path, manifest: Manifest | None) -> str | None:
    """Returns why a plan from an earlier release is wrong or may be, with the cure."""
    if not (manifest and (info := manifest.plan)):
        return None
    if refusal := _refusal(plan, manifest, info):
        return refusal
    if not info.builder_revision and manifest.float_type.is_narrow:
        return f"{plan} was built by an earlier vit-deploy, which ran FP32 layers in TF32. {_rebuild(plan, info)}"
    return _faults_in(plan, manifest, info.kernels, info.library, info.version, certain=False)


def is_known_wrong(plan: Path, manifest: Manifest | None) -> bool:
    return bool(manifest and manifest.plan and _refusal(plan, manifest, manifest.plan))


def refuse_wrong_graph(graph: Path, library: Library, kernels: Sequence[Kernel] = ()) -> None:
    """Raises if an earlier release wrote a pattern into the graph that this library gets wrong."""
    manifest = _manifest_beside(graph)
    if manifest and (faults := _faults_in(graph, manifest, kernels, library.name, library.version, certain=True)):
        raise BadInput(faults)


def export_again(path: Path, manifest: Manifest, target: str, *more: str) -> str:
    """Returns a sentence with the command that makes the artefact anew."""
    batch, out = manifest.batch, path.with_suffix("").name
    words = "--target", target, "--max-batch", str(batch.max), "--opt-batch", str(batch.opt), "--out", out, *more
    others = "" if manifest.format_version >= FIRST_WITH_COMMAND else ", with any other options that you first gave"
    return f"Export it again on the GPU that will serve it{others}:\n{manifest.command} {shlex.join(words)}"


def _refusal(plan: Path, manifest: Manifest, info: PlanInfo) -> str | None:
    if faults := _faults_in(plan, manifest, info.kernels, info.library, info.version, certain=True):
        return faults
    if not info.builder_revision and manifest.quantization:
        return f"{plan} was built by an earlier vit-deploy, which let 8-bit sums overflow FP16. {_rebuild(plan, info)}"
    return None


def _faults_in(
    path: Path, manifest: Manifest, kernels: Sequence[Kernel], library: str, version: str, *, certain: bool
) -> str | None:
    if manifest.format_version >= _FIRST_WITHOUT_FAULTS:
        return None
    for fault, layers in find_faults(manifest, kernels, library, version):
        if fault.is_certain == certain:
            return (
                f"{path} is from an earlier vit-deploy, and has {fault.pattern} ({layers[0]}). That {fault.effect}.\n"
                f"{export_again(path, manifest, library)}"
            )
    return None


def _manifest_beside(path: Path) -> Manifest | None:
    """A file that is still staged has none yet."""
    return parse_manifest(manifest_path(path)) if manifest_path(path).exists() else None


def library_for(info: PlanInfo | None, backend: Target | None) -> Library:
    """A plan from another tool does not say what built it; TensorRT is the likelier."""
    if info:
        return load_library(TARGETS[info.library])
    return load_library(
        backend or next((row for row in TARGETS.values() if row.builder and is_installed(row)), TENSORRT)
    )


def deserialize(path: Path, library: Library, gpu: Gpu, info: PlanInfo | None) -> tuple[Any, Any]:
    """The runtime and the engine, which must not outlive it. The caller has selected the GPU."""
    if info:
        if (manifest := _manifest_beside(path)) and (refusal := _refusal(path, manifest, info)):
            raise BadInput(refusal)
        _check_origin(path, library, gpu, info)
    try:
        plan = path.read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    library.take_errors()
    runtime = library.trt.Runtime(library.logger)
    if library.is_rtx:
        validity, diagnostics = runtime.get_engine_validity(plan)
        if validity == library.trt.EngineValidity.INVALID:
            raise _invalid_for_rtx(path, library, gpu, info, int(diagnostics))
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        cure = f"It is damaged, or was built by another version or for another GPU. {_rebuild(path, info)}"
        raise library.failure(f"load {path} on {gpu}", BadInput, cure)
    return runtime, engine


def _check_origin(path: Path, library: Library, gpu: Gpu, info: PlanInfo) -> None:
    if version_numbers(info.version) != version_numbers(library.version):
        raise MachineLacks(
            f"{path} was built with {library.title} {info.version}, and {library.version} is installed.\n"
            f"{_rebuild(path, info)}"
        )
    if not library.is_rtx and gpu.compute_capability not in info.compute_capabilities:
        raise _other_gpu(path, gpu, info)


def _other_gpu(path: Path, gpu: Gpu, info: PlanInfo) -> MachineLacks:
    built_for = ", ".join(info.compute_capabilities or RTX_PORTABLE)
    built_on = f" ({info.gpu})" if info.gpu and not TARGETS[info.library].builds_anywhere else ""
    return MachineLacks(
        f"{path} was built for compute capability {built_for}{built_on}, and GPU {gpu.index} is {gpu}.\n"
        f"{_rebuild(path, info)}"
    )


def _invalid_for_rtx(path: Path, library: Library, gpu: Gpu, info: PlanInfo | None, mask: int) -> VitDeployError:
    flags = library.trt.EngineInvalidityDiagnostics
    found = [name for name in _RTX_DIAGNOSES if mask & int(getattr(flags, name))]
    if info and "UNSUPPORTED_CC" in found:
        return _other_gpu(path, gpu, info)
    reasons = "; ".join(_RTX_DIAGNOSES[name] for name in found) or "it gives no reason"
    kind = BadInput if "MALFORMED_ENGINE" in found or not found else MachineLacks
    return kind(f"{library.title} {library.version} cannot run {path} on {gpu}: {reasons}.\n{_rebuild(path, info)}")


def _rebuild(plan: Path, info: PlanInfo | None) -> str:
    graph = graph_beside(plan, info)
    command = ["vit-deploy", "build", "--onnx", str(graph), "--out", str(plan)]
    with suppress(BadInput):  # a plan from another tool has no manifest
        manifest = parse_manifest(manifest_path(plan))
        command += ["--target", manifest.plan.library] if manifest.plan else []
        command += ["--max-batch", str(manifest.batch.max), "--opt-batch", str(manifest.batch.opt)]
    start = "Build" if graph.exists() else f"Copy {graph.name} and its manifest beside it, and build"
    return f"{start} it again with: {shlex.join(command)}"
