"""What `--target auto` means on this machine, and whether a named target can be used."""

from typing import cast, get_args

from vit_deploy import progress
from vit_deploy.engine.gpus import RTX_CAPABILITIES, Survey, survey, unfit_library
from vit_deploy.engine.library import load_library
from vit_deploy.errors import BadInput, MachineLacks, install_command
from vit_deploy.runtime.ort import require_onnxruntime
from vit_deploy.runtime.ort_cuda import require_cuda_provider
from vit_deploy.spec import PLAN_TARGETS, Target

TARGETS: tuple[Target, ...] = get_args(Target)  # in order of preference


def choose_target(requested: str, *, plan_only: bool = False) -> Target:
    candidates = cast(tuple[Target, ...], PLAN_TARGETS) if plan_only else TARGETS
    if requested != "auto" and requested not in candidates:
        problem = f"The {requested} target runs the ONNX file as it is, and has no plan to build"
        problem = problem if requested in TARGETS else f"There is no target {requested!r}"
        raise BadInput(f"{problem}. Choose from auto, {', '.join(candidates)}.")
    if requested == "cpu":
        require_onnxruntime()
        return "cpu"
    found = survey()
    if requested != "auto":
        target = cast(Target, requested)
        if obstacle := obstacle_to(target, found):
            raise MachineLacks(f"Cannot use the {target} target. {obstacle}")
        return target
    obstacles: dict[Target, str] = {}
    for target in candidates:
        obstacle = obstacle_to(target, found) or (_unsupported_by_rtx(found) if target == "rtx" else None)
        if obstacle is None:
            progress.note(_explain_choice(target, found, obstacles))
            return target
        obstacles[target] = obstacle
    if not plan_only:
        raise MachineLacks(obstacles["cpu"])
    reasons = "\n".join(f"{target}: {obstacle}" for target, obstacle in obstacles.items())
    raise MachineLacks(f"Nothing here can build a plan.\n{reasons}")


def obstacle_to(target: Target, found: Survey) -> str | None:
    """What stops this machine from producing an artefact for the target, with the cure."""
    if target in ("tensorrt", "cuda") and not found.gpus:
        return f"{found.problem} Only the rtx and cpu targets work without a GPU."
    try:
        if target in PLAN_TARGETS:
            library = load_library(target)
            return unfit_library(library, found.gpus[0]) if found.gpus else None
        if target == "cuda":
            require_cuda_provider(0)
        else:
            require_onnxruntime()
    except MachineLacks as error:
        return str(error)
    return None


def _unsupported_by_rtx(found: Survey) -> str | None:
    if found.gpus and not any(gpu.compute_capability in RTX_CAPABILITIES for gpu in found.gpus):
        return f"TensorRT-RTX does not support {found.gpus[0]}. Install TensorRT with: {install_command('gpu')}"
    return None


def _explain_choice(target: Target, found: Survey, obstacles: dict[Target, str]) -> str:
    if found.unusable:
        return f"Target: {target}. {found.problem}"
    if not found.gpus:
        unrun = " The plan is built, but cannot be run here." if target == "rtx" else ""
        return f"Target: {target}. {found.problem}{unrun}"
    if target in PLAN_TARGETS:
        usable = (gpu for gpu in found.gpus if target == "tensorrt" or gpu.compute_capability in RTX_CAPABILITIES)
        return f"Target: {target}, for {next(usable)}."
    return f"Target: {target}, because TensorRT cannot use {found.gpus[0]}. {obstacles['tensorrt']}"
