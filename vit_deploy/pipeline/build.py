"""`build`: an ONNX file becomes a plan, which is proved at once if a GPU here can run it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

from vit_deploy import __version__, progress
from vit_deploy.engine.builder import batch_profile, build_plan, check_target
from vit_deploy.engine.cache import hash_foreign_graph
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.engine.layers import EngineLayers, summarize, surprises
from vit_deploy.errors import BadInput, writing
from vit_deploy.files import StrPath, publish, staging
from vit_deploy.manifest import Checksum, Manifest, PlanInfo, find_manifest, manifest_path, write_manifest
from vit_deploy.pipeline import options
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import is_graph, open_model, quantized_for_cpu
from vit_deploy.runtime.targets import choose_target
from vit_deploy.spec import BatchProfile, Precision, Target

_PLAN_SUFFIXES = (".plan", ".engine", ".trt")


@dataclass(frozen=True, kw_only=True)
class Built:
    plan: Path
    manifest: Path | None  # None, like `precision`, for a graph from another tool
    precision: Precision | None
    batch: BatchProfile  # as asked for; a graph with a fixed batch keeps it
    info: PlanInfo
    layers: EngineLayers | None
    size: int
    seconds: float


def build(
    onnx: StrPath,
    *,
    out: StrPath | None = None,
    target: str = "auto",
    max_batch: int | None = None,
    opt_batch: int | None = None,
    compute_capability: options.Listed = None,
) -> Built:
    """Build a TensorRT plan at `out`, by default beside the graph. Batch sizes default to those of the export."""
    start = perf_counter()
    graph = Path(onnx)
    if not is_graph(graph):
        raise BadInput(f"{graph} is not an .onnx file, and only those can be built.")
    plan = _plan_path(graph, out)
    manifest = find_manifest(graph)
    if manifest and manifest.quantized_for_cpu:
        raise quantized_for_cpu(graph)
    batch = batch_profile(max_batch, opt_batch, manifest.batch if manifest else None)
    capabilities = options.compute_capabilities(compute_capability)
    chosen = choose_target("rtx" if capabilities and target == "auto" else target, plan_only=True)
    precision = manifest.precision if manifest else None
    check_target(chosen, precision, capabilities)
    with staging(plan) as folder:
        staged = folder / plan.name
        if manifest:
            manifest = replace(manifest, batch=batch)
            manifest = stage_plan(graph, manifest, staged, target=chosen, compute_capabilities=capabilities)
            info = manifest.plan
            publish([staged, write_manifest(staged, manifest)], plan.parent)
        else:
            progress.note(f"{graph} has no manifest, so nothing can check the plan's answers.")
            info = build_plan(
                graph,
                staged,
                target=chosen,
                profile=batch,
                precision=None,
                compute_capabilities=capabilities,
                graph_hash=hash_foreign_graph(graph),
            )
            publish([staged], plan.parent)
            with writing(manifest_path(plan)):
                manifest_path(plan).unlink(missing_ok=True)  # it described the plan that has been replaced
    assert info is not None
    return Built(
        plan=plan,
        manifest=manifest_path(plan) if manifest else None,
        precision=precision,
        batch=batch,
        info=info,
        layers=summarize(info.kernels),
        size=plan.stat().st_size,
        seconds=perf_counter() - start,
    )


def stage_plan(
    onnx_path: Path, manifest: Manifest, plan_path: Path, *, target: Target, compute_capabilities: Sequence[str] = ()
) -> Manifest:
    """Build at a staged path, and self-check where a GPU can run the plan. Returns its manifest, not yet written."""
    if manifest.quantized_for_cpu:
        raise quantized_for_cpu(onnx_path)
    info = build_plan(
        onnx_path,
        plan_path,
        target=target,
        profile=manifest.batch,
        precision=manifest.precision,
        compute_capabilities=compute_capabilities,
        graph_hash=manifest.graph_hash,
    )
    layers = summarize(info.kernels)
    for note in surprises(layers, manifest.layer_precisions) if layers else ["TensorRT did not list its kernels."]:
        progress.note(note)
    built = replace(
        manifest, written_by=__version__, checksum=Checksum.of(plan_path), external_data={}, target=target, plan=info
    )
    gpu = gpu_for(target, info)
    if gpu is None:
        return built
    with progress.task(f"Checking the plan on {gpu.name}"), open_model(plan_path, built, device=gpu.index) as model:
        selfcheck.check(model)
    return replace(built, plan=replace(info, ran_on=gpu.name))


def _plan_path(graph: Path, out: StrPath | None) -> Path:
    if out is None:
        return graph.with_suffix(".plan")
    plan = Path(out)
    if plan.is_dir() or str(out).endswith(("/", "\\")):
        return plan / graph.with_suffix(".plan").name
    if is_graph(plan):
        raise BadInput(f"The plan cannot be written to {plan}. Give it a name that ends in .plan.")
    return plan if plan.suffix.lower() in _PLAN_SUFFIXES else plan.with_name(f"{plan.name}.plan")
