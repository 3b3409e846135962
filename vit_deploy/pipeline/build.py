"""`build`: an ONNX file becomes a plan, which is proved at once if a GPU here can run it."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

from vit_deploy import progress
from vit_deploy.artefact.locating import locate
from vit_deploy.artefact.manifest import Manifest, PlanInfo, find_manifest, manifest_path, write_manifest
from vit_deploy.artefact.precisions import PRECISIONS, PrecisionName
from vit_deploy.artefact.spec import BatchProfile
from vit_deploy.engine.builder import batch_profile, build_plan, check_target
from vit_deploy.engine.cache import external_weights, hash_foreign_graph
from vit_deploy.engine.layers import EngineLayers, summarize
from vit_deploy.errors import BadInput, writing
from vit_deploy.pipeline import options
from vit_deploy.pipeline.plans import compile_plan, run_plan
from vit_deploy.runtime.choice import choose_target
from vit_deploy.runtime.loading import is_graph, quantized_for_cpu
from vit_deploy.summaries.export import build_summary
from vit_deploy.summaries.text import as_text
from vit_deploy.system.arguments import checked_arguments
from vit_deploy.system.files import StrPath, protect_inputs, publish, staging

_PLAN_SUFFIXES = (".plan", ".engine", ".trt")


@dataclass(frozen=True, kw_only=True, repr=False)
class Built:
    plan: Path
    manifest: Path | None  # None, like `precision`, for a graph from another tool
    precision: PrecisionName | None
    batch: BatchProfile  # as asked for; a graph with a fixed batch keeps it
    info: PlanInfo
    layers: EngineLayers | None
    size: int
    seconds: float

    def __repr__(self) -> str:
        return as_text(build_summary(self))


@checked_arguments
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
    graph = locate(Path(onnx), prefers_plan=lambda: False)
    if not is_graph(graph):
        raise BadInput(f"{graph} is not an .onnx file, and only those can be built.")
    plan = _plan_path(graph, out)
    manifest = find_manifest(graph)
    if manifest and manifest.quantized_for_cpu:
        raise quantized_for_cpu(graph)
    weights = map(graph.with_name, manifest.external_data) if manifest else external_weights(graph)
    protect_inputs([graph, manifest_path(graph), *weights], [plan, manifest_path(plan)])
    batch = batch_profile(max_batch, opt_batch, manifest.batch if manifest else None)
    capabilities = options.compute_capabilities(compute_capability)
    chosen = choose_target(target, plan_only=True, for_other_gpus=bool(capabilities))
    check_target(chosen, PRECISIONS[manifest.precision] if manifest else None, capabilities)
    with staging(plan) as folder:
        staged = folder / plan.name
        if manifest:
            manifest = replace(manifest, batch=batch)
            built = run_plan(compile_plan(graph, manifest, staged, chosen, capabilities), manifest)
            info = built.info
            publish(
                [*_text_files(graph, manifest, plan, folder), staged, write_manifest(staged, built.manifest(manifest))],
                plan.parent,
            )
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
    return Built(
        plan=plan,
        manifest=manifest_path(plan) if manifest else None,
        precision=manifest.precision if manifest else None,
        batch=batch,
        info=info,
        layers=summarize(info.kernels),
        size=plan.stat().st_size,
        seconds=perf_counter() - start,
    )


def _text_files(graph: Path, manifest: Manifest, plan: Path, staged: Path) -> list[Path]:
    """A plan in another folder than its graph needs its own copy of the text tower."""
    names = [] if plan.parent.samefile(graph.parent) else manifest.text_files
    with writing(staged):
        return [shutil.copyfile(graph.with_name(name), staged / name) for name in names]


def _plan_path(graph: Path, out: StrPath | None) -> Path:
    if out is None:
        return graph.with_suffix(".plan")
    plan = Path(out)
    if plan.is_dir() or str(out).endswith(("/", "\\")):
        return plan / graph.with_suffix(".plan").name
    if is_graph(plan):
        raise BadInput(f"The plan cannot be written to {plan}. Give it a name that ends in .plan.")
    return plan if plan.suffix.lower() in _PLAN_SUFFIXES else plan.with_name(f"{plan.name}.plan")
