"""The last step of an export: proved files move into place, and the result describes them."""

from contextlib import suppress
from pathlib import Path
from time import perf_counter

from vit_deploy import progress
from vit_deploy.artefact.manifest import manifest_path, parse_manifest, write_manifest
from vit_deploy.artefact.precisions import FLOAT32
from vit_deploy.engine.layers import summarize
from vit_deploy.errors import BadInput
from vit_deploy.pipeline.export.exported import Exported
from vit_deploy.pipeline.export.proving import Proof
from vit_deploy.pipeline.export.steps import Saved
from vit_deploy.pipeline.plans import Plan
from vit_deploy.system import files

_BESIDE_THE_GRAPH = (".onnx.data", ".text.onnx", ".text.onnx.data", ".tokenizer.json")


def publish(saved: Saved, proof: Proof, plan: Plan | None) -> Exported:
    job, manifest = saved.job, proof.of(saved)
    manifests = {saved.path: manifest} | ({plan.path: plan.manifest(manifest)} if plan else {})
    staged = [*(job.folder / name for name in manifest.external_data | manifest.text_files), *manifests]
    publish_set([*staged, *(write_manifest(*pair) for pair in manifests.items())], job.destination)
    if caution := job.target.cautions.get(job.precision.name):
        progress.note(caution)
    in_fp32 = [layer for layer, precision in manifest.layer_precisions.items() if precision == FLOAT32.precision]
    return Exported(
        onnx=job.destination,
        plan=job.destination.with_suffix(".plan") if plan else None,
        plan_info=plan.info if plan else None,
        layers=summarize(plan.info.kernels) if plan else None,
        target=manifest.target,
        precision=manifest.precision,
        fp32_layers=tuple(in_fp32) if job.float_type.is_narrow else (),
        quantization=manifest.quantization,
        merge_schedule=manifest.merge_schedule,
        multiply_adds=manifest.multiply_adds,
        stock_multiply_adds=manifest.stock_multiply_adds,
        simplified=manifest.simplified,
        source_check=manifest.source_check,
        preprocessing=manifest.preprocessing,
        outputs={name: str(spec) for name, spec in manifest.specs.items()},
        parity=(*proof.parity, *(plan.parity if plan else ())),
        seconds=perf_counter() - job.started,
        notes=progress.collected(),
        fastest_backend=manifest.fastest_backend,
        text=job.destination.with_name(manifest.text.graph_file) if manifest.text else None,
    )


def publish_set(staged: list[Path], graph: Path) -> None:
    """Replaces all the files that an earlier export or build left under the graph's name."""
    plan, names = graph.with_suffix(".plan"), {file.name for file in staged}
    had_plan = plan.name not in names and plan.exists()
    files.publish(staged, graph.parent, lambda: [file for file in _earlier_files(graph) if file.name not in names])
    if had_plan and plan.exists():
        progress.note(f"{plan} has no manifest, so it was left alone. It was not built from this export.")
    elif had_plan:
        progress.inform(f"Removed {plan}, which belonged to the export that this one replaces.")


def _earlier_files(graph: Path) -> list[Path]:
    """Only a manifest shows that a file is ours to remove. A plan's may list the text tower of another name."""
    plan, listed = graph.with_suffix(".plan"), set()
    for artefact in (graph, plan):
        with suppress(BadInput):
            earlier = parse_manifest(manifest_path(artefact))
            listed |= {*earlier.external_data, *earlier.text_files}
    beside = [file for file in map(graph.with_suffix, _BESIDE_THE_GRAPH) if file.name in listed]
    return [plan, manifest_path(plan), *beside] if manifest_path(plan).is_file() else beside
