"""Which NVIDIA GPUs there are, whether CUDA can use them, and which of them can run a plan."""

import subprocess
from dataclasses import dataclass

from vit_deploy.artefact.manifest import PlanInfo
from vit_deploy.artefact.targets import RTX, TENSORRT, Target
from vit_deploy.engine.cuda import Cuda, CudaError
from vit_deploy.engine.library import Library, cuda_builds, is_installed, version_numbers
from vit_deploy.errors import MachineLacks
from vit_deploy.system import driver
from vit_deploy.system.packages import install_command

RTX_PORTABLE = RTX.gpus[1:]  # what a plan with no stated target covers
_OLDEST_DRIVERS = {12: 535, 13: 580}  # by CUDA's major version
_OLDEST_CUDA_FOR_RTX = 12090


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    compute_capability: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"


@dataclass(frozen=True)
class GpuStatus:
    gpus: tuple[Gpu, ...] = ()
    unusable: tuple[str, ...] = ()  # names of GPUs that the driver lists but CUDA cannot use from here
    problem: str | None = None  # why `gpus` is empty, with the cure


def gpu_status() -> GpuStatus:
    try:
        cuda = Cuda()
    except MachineLacks:
        cuda_major = driver.driver_cuda()
        alone = cuda_major and is_installed(TENSORRT)  # the system's, as on Jetson, which pip must not replace
        cure = f'pip install "cuda-bindings=={cuda_major}.*"' if alone else install_command("gpu")
        return _without_cuda(f"cuda-bindings is not installed. Install it with: {cure}")
    try:
        gpus = tuple(_describe(cuda, index) for index in range(cuda.call("cudaGetDeviceCount")))
    except CudaError as error:
        return _explain(cuda, error)
    except RuntimeError as error:  # older bindings raise when there is no driver to load
        return _without_cuda(f"CUDA does not load ({error}).")
    return GpuStatus(gpus) if gpus else _without_cuda("CUDA sees no device. Check CUDA_VISIBLE_DEVICES.")


def require_gpu(index: int) -> Gpu:
    found = gpu_status()
    if not found.gpus:
        raise MachineLacks(found.problem)
    if index >= len(found.gpus):
        listed = "; ".join(f"{gpu.index}: {gpu.name}" for gpu in found.gpus)
        raise MachineLacks(f"There is no GPU {index}. The GPUs here are {listed}.")
    return found.gpus[index]


def gpu_for(target: Target, info: PlanInfo | None = None) -> Gpu | None:
    """The first GPU here that can run the target's plans, or the plan that `info` describes."""
    if not target.on_gpu:
        return None
    capabilities = (info.compute_capabilities or RTX_PORTABLE) if info else target.gpus
    return next((gpu for gpu in gpu_status().gpus if not capabilities or gpu.compute_capability in capabilities), None)


def library_mismatch(library: Library, gpu: Gpu) -> str | None:
    """Why an installed TensorRT cannot work on this GPU, with the cure. It would say so only when a build starts."""
    driver_version = Cuda().call("cudaDriverGetVersion")
    supported = driver_version // 1000
    if (needed := max(cuda_builds(library.target).values(), default=0)) > supported:
        problem = f"{library.title} {library.version} is built for CUDA {needed}, and the driver supports {supported}."
        return f"{problem} {_cure_for_old_driver(needed, supported)}"
    if library.is_rtx and driver_version < _OLDEST_CUDA_FOR_RTX:
        return (
            f"{library.title} needs CUDA {cuda_version(_OLDEST_CUDA_FOR_RTX)}, and the driver supports "
            f"{cuda_version(driver_version)}. Update the driver to release 575 or later, or use `target='tensorrt'`."
        )
    oldest = "7.0" if version_numbers(library.version) < (10, 5) else "7.5"
    if not library.is_rtx and version_numbers(gpu.compute_capability) < version_numbers(oldest):
        return f"TensorRT {library.version} needs compute capability {oldest} or later, not {gpu}. Use `target='cuda'`."
    return None


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _describe(cuda: Cuda, index: int) -> Gpu:
    properties = cuda.call("cudaGetDeviceProperties", index)
    return Gpu(index, properties.name.split(b"\0")[0].decode(), f"{properties.major}.{properties.minor}")


def _explain(cuda: Cuda, error: CudaError) -> GpuStatus:
    if error.status == "cudaErrorNoDevice":
        return _without_cuda("CUDA sees no device. Check CUDA_VISIBLE_DEVICES.")
    if error.status != "cudaErrorInsufficientDriver":
        return GpuStatus(unusable=_listed_by_driver(), problem=f"CUDA does not start: {error}")
    supported = cuda.api.cudaDriverGetVersion()[1]
    if not supported:
        return _without_cuda("CUDA's driver library does not load. In a container, pass --gpus all.")
    needed = (cuda.api.cudaRuntimeGetVersion()[1] or 13000) // 1000
    return GpuStatus(
        unusable=_listed_by_driver() or ("an NVIDIA GPU",),
        problem=f"The NVIDIA driver is too old: it supports CUDA {cuda_version(supported)}, and the installed packages "
        f"need CUDA {needed}. {_cure_for_old_driver(needed, supported // 1000)}",
    )


def _cure_for_old_driver(needed: int, supported: int) -> str:
    release = f" to release {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else ""
    builds = f", or in a new environment run: {install_command('export', 'gpu')}"
    return f"Update the driver{release}{builds if supported >= driver.OLDEST_CUDA else '.'}"


def _without_cuda(reason: str) -> GpuStatus:
    if names := _listed_by_driver():
        return GpuStatus(unusable=names, problem=f"Cannot use {', '.join(names)}: {reason}")
    return GpuStatus(problem="No NVIDIA GPU was found.")


def _listed_by_driver() -> tuple[str, ...]:
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(dict.fromkeys(line.strip() for line in listing.splitlines() if line.strip()))
