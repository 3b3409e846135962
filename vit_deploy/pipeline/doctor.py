"""`doctor`: what is installed, what of it works here, and the cure for what does not."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError
from typing import Literal

from vit_deploy import __version__
from vit_deploy.artefact.targets import TARGETS, Target
from vit_deploy.engine.cuda import Cuda
from vit_deploy.engine.gpus import GpuStatus, cuda_version, gpu_for, gpu_status, library_mismatch
from vit_deploy.engine.library import canonical, cuda_builds, is_installed, load_library, packages
from vit_deploy.errors import MachineLacks
from vit_deploy.runtime.backends.ort import installed_packages, require_onnxruntime
from vit_deploy.runtime.backends.ort_cuda import require_cuda_provider
from vit_deploy.runtime.choice import best_target
from vit_deploy.system.cpus import available_cpus, cpu_name
from vit_deploy.system.files import cache_folder
from vit_deploy.system.packages import install_command, requirements_of

_EXTRAS = ("export", "openvino", "fast", "serve", "text", "parquet", "ray")  # the others have findings of their own


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "absent", "problem"]  # a problem is there but does not work
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    auto_target: str | None  # what the target "auto" means here


def doctor() -> Diagnosis:
    found = gpu_status()
    findings = (
        Finding("vit-deploy", "ok", f"{__version__}, Python {platform.python_version()}, {platform.platform()}"),
        Finding("CPU", "ok", f"{cpu_name()}, {available_cpus()} usable"),
        *_gpus(found),
        *(_library(target, found) for target in TARGETS.values() if target.builder),
        *_onnxruntime(found),
        *_cudnn(),
        *_extras(),
        _cache(),
    )
    target = None
    with suppress(MachineLacks):  # the findings say why
        target = best_target(list(TARGETS.values()))[0].name
    return Diagnosis(findings, target)


def _gpus(found: GpuStatus) -> Iterator[Finding]:
    if not found.gpus:
        yield Finding("GPU", "problem" if found.unusable else "absent", str(found.problem))
        return
    for gpu in found.gpus:
        yield Finding(f"GPU {gpu.index}", "ok", str(gpu))
    driver, runtime = (cuda_version(Cuda().call(f"cuda{part}GetVersion")) for part in ("Driver", "Runtime"))
    yield Finding("CUDA", "ok", f"runtime {runtime}; the driver supports {driver}")


def _library(target: Target, found: GpuStatus) -> Finding:
    title, name = target.title, target.name
    if not is_installed(target):
        return Finding(title, "absent", f"Install it with: {install_command(name)}")
    builds = cuda_builds(target)
    if len(set(builds.values())) > 1:
        return Finding(
            title,
            "problem",
            "Builds for different CUDA versions are installed, and they overwrite each other.\n"
            f"Run: pip uninstall -y {' '.join(sorted(builds))} && {install_command(name)}",
        )
    try:
        version = load_library(target).version
    except MachineLacks as error:
        return Finding(title, "problem", str(error))
    if not found.gpus:
        ability = "builds plans here, but cannot run them" if target.builds_anywhere else "needs a GPU to build or run"
        return Finding(title, "ok", f"{version}; {ability}")
    if unfit := library_mismatch(load_library(target), found.gpus[0]):
        return Finding(title, "problem", unfit)
    if not gpu_for(target):
        return Finding(title, "ok", f"{version}; builds plans here, but does not support {found.gpus[0]}")
    return Finding(title, "ok", version)


def _onnxruntime(found: GpuStatus) -> Iterator[Finding]:
    try:
        version = require_onnxruntime().__version__
    except MachineLacks as error:
        yield Finding("ONNX Runtime", "problem" if installed_packages() else "absent", str(error))
        return
    yield Finding("ONNX Runtime", "ok", version)
    if found.gpus:
        try:
            yield Finding("CUDA provider", "ok", f"starts on {require_cuda_provider(0).name}")
        except MachineLacks as error:
            status: Literal["problem", "absent"] = "problem" if "onnxruntime-gpu" in installed_packages() else "absent"
            yield Finding("CUDA provider", status, str(error))


def _cudnn() -> Iterator[Finding]:
    """Its builds for each CUDA are different packages with the same files, so pip sees no conflict."""
    builds = sorted(package for package in packages() if package.startswith("nvidia-cudnn-cu"))
    if len(builds) > 1:
        yield Finding(
            "cuDNN",
            "problem",
            f"{' and '.join(builds)} are both installed, and they overwrite each other.\n"
            f"In a new environment, run: {install_command('export', 'gpu')}",
        )


def _extras() -> Iterator[Finding]:
    installed = packages()
    try:
        needs = {extra: requirements_of(extra) for extra in _EXTRAS}
    except PackageNotFoundError:
        yield Finding("Extras", "problem", "vit-deploy is not installed, so its extras are unknown. Run: pip install .")
        return
    for extra, requirements in needs.items():
        present, missing = [], []
        for requirement in requirements:
            version = installed.get(canonical(requirement.name))
            if version is None:
                missing.append(requirement.name)
            elif requirement.specifier.contains(version, prereleases=True):
                present.append(f"{requirement.name} {version}")
            else:
                missing.append(f"{requirement.name}{requirement.specifier} (this is {version})")
        if missing:
            yield Finding(extra, "absent", f"Lacks {', '.join(missing)}. Install with: {install_command(extra)}")
        else:
            yield Finding(extra, "ok", ", ".join(present))


def _cache() -> Finding:
    folder = cache_folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return Finding("Cache", "problem", f"{folder} is not writable. Set VIT_DEPLOY_CACHE to a folder that is.")
    size = 0
    for file in folder.glob("*/*"):
        with suppress(OSError):  # another process may be replacing it
            size += file.stat().st_size
    return Finding("Cache", "ok", f"{folder}, {size / 1e6:,.0f} MB")
