"""Which precisions each target and GPU can run, and which GPUs a plan is built for."""

import re
from collections.abc import Sequence

from vit_deploy.engine.gpus import RTX_CAPABILITIES, RTX_PORTABLE, Gpu
from vit_deploy.engine.library import Library, version_numbers
from vit_deploy.errors import BadInput, MachineLacks, install_command
from vit_deploy.spec import Precision

_FIRST_WITH_FP8 = (8, 9)
_FIRST_TENSORRT_FOR_FP8 = (10, 6)


def refuse_precision_without_plan(target: str, precision: Precision | None) -> None:
    if precision == "fp8" or (precision == "int8" and target == "cuda"):
        instead = "int8 or fp32" if target == "cpu" else "fp16"
        raise BadInput(
            f"The {target} target has no {precision.upper()} matrix kernels.\n"
            f"Use --target tensorrt or rtx, or --precision {instead}."
        )


def plan_capabilities(
    library: Library, precision: Precision | None, requested: Sequence[str], gpu: Gpu | None
) -> tuple[str, ...]:
    """The compute capabilities to build for; none stands for TensorRT-RTX's portable default."""
    if precision == "fp8" and library.name == "tensorrt" and version_numbers(library.version) < _FIRST_TENSORRT_FOR_FP8:
        raise MachineLacks(
            f"FP8 needs TensorRT 10.6 or later, and {library.version} is installed.\n"
            f"Use --precision int8 or fp16, or upgrade it with: {install_command('tensorrt')}"
        )
    if requested:
        named = tuple(sorted({_parse(text) for text in requested}, key=_numbers))
        for capability in named:
            _check_buildable(library, capability, gpu)
            if lack := _lacks(library, capability, precision):
                raise BadInput(f"Compute capability {capability} {lack}")
        return named
    if gpu and (library.name == "tensorrt" or gpu.compute_capability in RTX_CAPABILITIES):
        if lack := _lacks(library, gpu.compute_capability, precision):
            elsewhere = " To build for another GPU, pass --target rtx --compute-capability 8.9."
            raise MachineLacks(f"{gpu} {lack}{elsewhere}")
        return (gpu.compute_capability,)
    if precision == "fp8":
        return tuple(capability for capability in RTX_PORTABLE if _numbers(capability) >= _FIRST_WITH_FP8)
    return ()


def rtx_enum(library: Library, capability: str) -> object | None:
    return getattr(library.trt.ComputeCapability, f"SM{capability.replace('.', '')}", None)


def _lacks(library: Library, capability: str, precision: Precision | None) -> str | None:
    if precision == "fp8" and _numbers(capability) < _FIRST_WITH_FP8:
        return "has no FP8, which needs 8.9 (Ada, Hopper) or later.\nUse --precision int8 or fp16."
    if library.name == "rtx" and capability == "7.5" and precision in ("int8", "fp32"):
        return f"has no {precision.upper()} matrix kernels in TensorRT-RTX.\nUse --precision fp16 or --target tensorrt."
    return None


def _check_buildable(library: Library, capability: str, gpu: Gpu | None) -> None:
    if library.name == "tensorrt":
        if gpu and capability != gpu.compute_capability:
            raise BadInput(
                f"TensorRT builds only for the GPU that it runs on, here {gpu}.\n"
                f"For {capability}, build on such a GPU, or use --target rtx."
            )
    elif rtx_enum(library, capability) is None:
        known = [name[2:] for name in library.trt.ComputeCapability.__members__ if name.startswith("SM")]
        listed = ", ".join(f"{digits[:-1]}.{digits[-1]}" for digits in sorted(known, key=int))
        raise BadInput(
            f"{library.title} {library.version} cannot build for compute capability {capability}; it knows {listed}.\n"
            "For other GPUs, build on the GPU itself with --target tensorrt."
        )


def _parse(text: str) -> str:
    match = re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)", str(text).strip(), re.IGNORECASE)
    if not match or int(match[1]) < 3:  # "12" is more likely 12.0 than 1.2
        raise BadInput(f"{text!r} is not a compute capability. Write it as nvidia-smi does, such as 8.9 or 12.0.")
    return f"{match[1]}.{match[2]}"


def _numbers(capability: str) -> tuple[int, ...]:
    return tuple(int(part) for part in capability.split("."))
