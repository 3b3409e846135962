"""Which precisions each target and GPU can run, and which GPUs a plan is built for."""

import re
from collections.abc import Sequence

from vit_deploy.artefact.precisions import Precision
from vit_deploy.artefact.targets import TARGETS, Target
from vit_deploy.engine.gpus import RTX_PORTABLE, Gpu
from vit_deploy.engine.library import Library, version_numbers
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.system.packages import install_command


def check_precision(target: Target, precision: Precision) -> None:
    if precision.name not in target.precisions:
        others = " or ".join(f'`target="{row.name}"`' for row in TARGETS.values() if precision.name in row.precisions)
        raise BadInput(
            f"The {target.name} target has no {precision} matrix kernels.\n"
            f"Use {others}, or another `precision`: {', '.join(target.precisions)}."
        )


def plan_capabilities(
    library: Library, precision: Precision | None, requested: Sequence[str], gpu: Gpu | None
) -> tuple[str, ...]:
    """The compute capabilities to build for; none stands for TensorRT-RTX's portable default."""
    if (
        precision
        and not library.is_rtx
        and version_numbers(library.version) < version_numbers(precision.oldest_tensorrt)
    ):
        raise MachineLacks(
            f"{precision} needs TensorRT {precision.oldest_tensorrt} or later, and {library.version} is installed.\n"
            f"Use another `precision`, or upgrade it with: {install_command('tensorrt')}"
        )
    target = library.target
    if requested:
        named = normalised(requested)
        for capability in named:
            _check_buildable(library, capability, gpu)
            if lack := _lacks(target, capability, precision):
                raise BadInput(f"Compute capability {capability} {lack}")
        return named
    if gpu and target.supports(gpu.compute_capability):
        if lack := _lacks(target, gpu.compute_capability, precision):
            raise MachineLacks(
                f'{gpu} {lack} To build for another GPU, pass `target="rtx"` and `compute_capability="8.9"`.'
            )
        return (gpu.compute_capability,)
    able = tuple(capability for capability in RTX_PORTABLE if not _lacks(target, capability, precision))
    return () if able == RTX_PORTABLE else able


def normalised(capabilities: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(_parse, capabilities)), key=version_numbers))


def rtx_enum(library: Library, capability: str) -> object | None:
    return getattr(library.trt.ComputeCapability, f"SM{capability.replace('.', '')}", None)


def _lacks(target: Target, capability: str, precision: Precision | None) -> str | None:
    if precision and version_numbers(capability) < version_numbers(precision.oldest_gpu):
        return f'has no {precision}, which needs {precision.oldest_gpu} or later.\nUse `precision="{target.default}"`.'
    if precision and precision.name in target.lacks.get(capability, ()):
        cure = f'Use `precision="{target.default}"` or `target="tensorrt"`.'
        return f"has no {precision} matrix kernels in {target.title}.\n{cure}"
    return None


def _check_buildable(library: Library, capability: str, gpu: Gpu | None) -> None:
    if not library.target.builds_anywhere:
        if gpu and capability != gpu.compute_capability:
            raise BadInput(
                f"TensorRT builds only for the GPU that it runs on, here {gpu}.\n"
                f"For {capability}, build on such a GPU, or use `target='rtx'`."
            )
    elif rtx_enum(library, capability) is None:
        known = [name[2:] for name in library.trt.ComputeCapability.__members__ if name.startswith("SM")]
        listed = ", ".join(f"{digits[:-1]}.{digits[-1]}" for digits in sorted(known, key=int))
        raise BadInput(
            f"{library.title} {library.version} cannot build for compute capability {capability}; it knows {listed}.\n"
            "For other GPUs, build on the GPU itself with `target='tensorrt'`."
        )


def _parse(text: str) -> str:
    match = re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)", str(text).strip(), re.IGNORECASE)
    if not match or int(match[1]) < 3:  # "12" is more likely 12.0 than 1.2
        raise BadInput(f"{text!r} is not a compute capability. Write it as nvidia-smi does, such as 8.9 or 12.0.")
    return f"{match[1]}.{match[2]}"
