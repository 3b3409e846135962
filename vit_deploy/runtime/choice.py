"""What the target "auto" means on this machine, and whether a named target can be used."""

from vit_deploy import progress
from vit_deploy.artefact.targets import CPU, TARGETS, TENSORRT, Target, TargetName
from vit_deploy.engine.gpus import GpuStatus, gpu_for, gpu_status
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.runtime.backend import backend_of
from vit_deploy.system.packages import install_command


def choose_target(requested: str, *, plan_only: bool = False, for_other_gpus: bool = False) -> Target:
    candidates = {name: row for name, row in TARGETS.items() if row.builder or not plan_only}
    if requested == "auto" and for_other_gpus:
        requested = next(name for name, row in TARGETS.items() if row.builds_anywhere)
    if requested == "auto":
        target, reason = best_target(list(candidates.values()))
        progress.inform(reason)
        return target
    if requested not in candidates:
        problem = f"The {requested} target runs the ONNX file as it is, and has no plan to build"
        problem = problem if requested in TARGETS else f"There is no target {requested!r}"
        raise BadInput(f"{problem}. Choose from auto, {', '.join(candidates)}.")
    target = TARGETS[requested]
    if obstacle := _obstacle_to(target, gpu_status() if target.on_gpu else GpuStatus()):
        raise MachineLacks(f"Cannot use the {requested} target. {obstacle}")
    return target


def best_target(candidates: list[Target]) -> tuple[Target, str]:
    """The first that works here, and why it is that one."""
    found = gpu_status()
    obstacles: dict[TargetName, str] = {}
    for target in candidates:
        obstacle = _obstacle_to(target, found)
        if not obstacle and found.gpus and target.on_gpu and not gpu_for(target):
            obstacle = (
                f"{target.title} does not support {found.gpus[0]}. Install TensorRT with: {install_command('gpu')}"
            )
        if not obstacle:
            return target, f"Target: {target.name}{_reason_for(target, found, obstacles)}"
        obstacles[target.name] = obstacle
    reasons = "\n".join(f"{name}: {obstacle}" for name, obstacle in obstacles.items())
    raise MachineLacks(obstacles.get(CPU.name) or f"Nothing here can build a plan.\n{reasons}")


def _obstacle_to(target: Target, found: GpuStatus) -> str | None:
    if target.on_gpu and not target.builds_anywhere and not found.gpus:
        others = " and ".join(name for name, row in TARGETS.items() if row.builds_anywhere or not row.on_gpu)
        return f"{found.problem} Only the {others} targets work without a GPU."
    try:
        backend_of(target).require(target)
    except MachineLacks as error:
        return str(error)
    return None


def _reason_for(target: Target, found: GpuStatus, obstacles: dict[TargetName, str]) -> str:
    if not found.gpus:
        unrun = " The plan is built, but cannot be run here." if target.builder and not found.unusable else ""
        return f". {found.problem}{unrun}"
    if target.builder:
        return f", for {gpu_for(target)}."
    return f", because TensorRT cannot use {found.gpus[0]}. {obstacles[TENSORRT.name]}"
