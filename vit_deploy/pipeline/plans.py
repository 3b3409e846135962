"""Compiling one of our graphs, and proving the plan where a GPU can run it: for `build`, `export` and `tune`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vit_deploy import __version__, progress
from vit_deploy.artefact.manifest import Checksum, Manifest, PlanInfo
from vit_deploy.artefact.metrics import Parity
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.targets import TARGETS, Target
from vit_deploy.engine.builder import build_plan
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.engine.layers import slowdowns, summarize
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import open_model
from vit_deploy.runtime.model import Model


@dataclass(frozen=True)
class Plan:
    path: Path
    checksum: Checksum
    info: PlanInfo
    parity: tuple[Parity, ...] = ()  # on a GPU

    def manifest(self, graph: Manifest) -> Manifest:
        return replace(
            graph,
            written_by=__version__,
            checksum=self.checksum,
            external_data={},
            target=self.info.library,
            parity=(*graph.parity, *self.parity),
            plan=self.info,
        )


def compile_plan(graph: Path, manifest: Manifest, path: Path, target: Target, capabilities: Sequence[str]) -> Plan:
    info = build_plan(
        graph,
        path,
        target=target,
        profile=manifest.batch,
        precision=PRECISIONS[manifest.precision],
        compute_capabilities=capabilities,
        graph_hash=manifest.graph_hash,
        preprocessing=manifest.preprocessing,
    )
    layers = summarize(info.kernels)
    for note in slowdowns(layers, manifest.layer_precisions) if layers else ["TensorRT did not list its kernels."]:
        progress.note(note)
    return Plan(path, Checksum.of(path), info)


def run_plan(plan: Plan, graph: Manifest, measure: Callable[[Model], tuple[Parity, ...]] | None = None) -> Plan:
    gpu = gpu_for(TARGETS[plan.info.library], plan.info)
    if gpu is None:
        return plan
    with open_model(plan.path, plan.manifest(graph), device=gpu.index) as model:
        with progress.task(f"Checking the plan on {gpu.name}"):
            selfcheck.check(model)
        parity = measure(model) if measure else ()
    return Plan(plan.path, plan.checksum, replace(plan.info, ran_on=gpu.name), parity)
