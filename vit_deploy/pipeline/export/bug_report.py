"""Where no repair works: cuts the graph down to the least that TensorRT gets wrong, and packs it for NVIDIA."""

import platform
import shutil
import zipfile
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, starmap
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vit_deploy import __version__, progress
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.parity import proof_batches
from vit_deploy.accuracy.ranges import range_probes
from vit_deploy.artefact.metrics import allowed_relative_error, relative_errors
from vit_deploy.artefact.spec import FREE
from vit_deploy.engine.builder import build_plan
from vit_deploy.engine.cuda import Cuda
from vit_deploy.engine.gpus import Gpu, cuda_version
from vit_deploy.engine.library import load_library
from vit_deploy.engine.shapes import profile_shapes
from vit_deploy.errors import BadInput, writing
from vit_deploy.graph import storage
from vit_deploy.graph.narrow import with_rounding
from vit_deploy.graph.pieces import Cut, find_cuts, piece
from vit_deploy.pipeline.export.steps import Saved
from vit_deploy.pipeline.plans import Plan
from vit_deploy.quantize.search import first_passing
from vit_deploy.runtime.backends.tensorrt import TensorRtBackend
from vit_deploy.system.files import publish


@dataclass(frozen=True)
class _Case:
    """A graph and an input, with what the CPU and the plan make of it."""

    graph: ir.Model
    input: NDArray[Any]
    expected: storage.Arrays
    actual: storage.Arrays

    @property
    def error(self) -> float:
        errors = (relative_errors(self.actual[name], values) for name, values in self.expected.items())
        return max(float(np.sqrt(np.square(rows).mean())) for rows in errors)


def write_bug_report(
    graph: ir.Model, scratch: storage.Scratch, saved: Saved, plan: Plan, gpu: Gpu, failure: str
) -> Path:
    """Returns the zip file, which is beside where the export would have been."""
    job = saved.job
    with progress.task("Finding the smallest graph that fails"):
        case = _Reduction(graph, scratch, saved, gpu).smallest(plan)
    destination = job.destination.with_suffix(".bug-report.zip")
    with writing(destination):
        folder = Path(mkdtemp(dir=job.folder))
        storage.save(case.graph, folder / "graph.onnx")
        np.save(folder / "input.npy", case.input)
        for name, arrays in (("expected", case.expected), ("actual", case.actual)):
            np.savez(folder / f"{name}.npz", **arrays)  # type: ignore[arg-type]
        (folder / "README.txt").write_text(_description(case, saved, plan, gpu, failure), encoding="utf-8")
        with zipfile.ZipFile(job.folder / destination.name, "w") as archive:
            for file in sorted(folder.iterdir()):
                archive.write(file, file.name)
    publish([job.folder / destination.name], destination.parent)
    return destination


class _Reduction:
    def __init__(self, graph: ir.Model, scratch: storage.Scratch, saved: Saved, gpu: Gpu) -> None:
        self._graph, self._scratch, self._job, self._gpu = graph, scratch, saved.job, gpu
        self._allowed = allowed_relative_error(saved.job.min_cosine)

    def smallest(self, plan: Plan) -> _Case:
        """Bisects for the earliest end that still fails, and then for the latest start."""
        best = whole = self._worst_batch(plan)
        if whole.error <= self._allowed:  # a miss that only many images show cannot be followed into the graph
            return whole
        sample = self._job.check(ImageSet.of(None)).inputs(range(2))
        cuts = [None, *find_cuts(self._graph, self._job.float_type, sample, self._scratch), None]

        def fails(start: int, end: int) -> bool:
            nonlocal best
            case = self._piece(cuts[start], cuts[end], whole.input)
            if case and case.error > self._allowed:
                best = case
            return case is best

        end = first_passing(0, len(cuts) - 1, lambda end: fails(0, end))
        first_passing(end, 0, lambda start: fails(start, end))
        return best

    def _worst_batch(self, plan: Plan) -> _Case:
        """Returns the first of the proof's batches that is clearly wrong, or else the worst."""
        job, on_cpu, worst = self._job, self._on_cpu(self._graph), None
        with self._opened(plan.path) as backend:
            for check in map(job.check, dict.fromkeys((ImageSet.of(None), job.split.judge))):
                batches = map(check.inputs, proof_batches(len(check), job.batch.max))
                probes = starmap(check.inputs, range_probes(check, job.batch.max, on_gpu=True))
                for batch in chain(batches, probes):
                    case = _Case(self._graph, batch, on_cpu(batch), backend.run(batch))
                    if case.error > self._allowed:
                        return case
                    worst = case if worst is None or case.error > worst.error else worst
        assert worst is not None
        return worst

    def _piece(self, start: Cut | None, end: Cut | None, pixels: NDArray[Any]) -> _Case | None:
        job, graph = self._job, piece(self._graph, start, end)
        (batch,) = self._on_cpu(piece(self._graph, None, start))(pixels).values() if start else (pixels,)
        with writing(job.folder):
            path = Path(mkdtemp(dir=job.folder)) / "piece.onnx"
        try:
            storage.save(graph, path)
            with progress.muted():
                build_plan(
                    path,
                    path.with_suffix(".plan"),
                    target=job.target,
                    profile=job.batch,
                    precision=job.precision,
                    compute_capabilities=job.capabilities,
                    graph_hash="",
                    gpu=self._gpu,
                    preprocessing=job.checkpoint.preprocessing,
                )
            with self._opened(path.with_suffix(".plan")) as backend:
                actual = backend.run(batch)
        except BadInput:  # a piece that cannot be built shows nothing
            return None
        finally:
            shutil.rmtree(path.parent, ignore_errors=True)
        return _Case(graph, batch, self._on_cpu(graph)(batch), actual)

    def _on_cpu(self, graph: ir.Model) -> storage.Runner:
        return self._scratch.open(with_rounding(graph, self._job.float_type))

    def _opened(self, plan: Path) -> closing[TensorRtBackend]:
        """A bare backend, as a `Model` refuses to return NaN."""
        return closing(TensorRtBackend(plan, load_library(self._job.target), self._gpu, None))


def _description(case: _Case, saved: Saved, plan: Plan, gpu: Gpu, failure: str) -> str:
    job, nodes = saved.job, case.graph.graph
    dims = [side if isinstance(side, int) else FREE for side in nodes.inputs[0].shape or ()]
    images = zip((1, job.batch.opt, job.batch.max), profile_shapes(dims[1:], job.checkpoint.preprocessing), strict=True)
    sizes = ", ".join(str([batch, *image]) for batch, image in images)
    return f"""{job.target.title} {plan.info.version} gives wrong answers for graph.onnx.

Before you share this file: graph.onnx holds some or all of the model's weights, and input.npy holds images or values
that were computed from them.

GPU:      {gpu}
Driver:   supports CUDA {cuda_version(Cuda().call("cudaDriverGetVersion"))}
System:   {platform.platform()}, Python {platform.python_version()}, vit-deploy {__version__}
Build:    strongly typed, TF32 off, and otherwise the defaults
Profile:  {nodes.inputs[0].name} has the smallest, usual and largest shapes {sizes}

graph.onnx    {len(nodes)} nodes, from {nodes[0].name} to {nodes[-1].name}
input.npy     the input, of shape {list(case.input.shape)}
expected.npz  the outputs on ONNX Runtime's CPU provider, with each result rounded to its type
actual.npz    the engine's outputs, whose relative error is {case.error:.3g}

The whole model failed like this: {failure}
"""
