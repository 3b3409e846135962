"""Says so if 8 bits have made an export no faster than float would be."""

import math
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.precisions import FLOAT32, PRECISIONS
from vit_deploy.errors import VitDeployError
from vit_deploy.graph import storage
from vit_deploy.graph.float_twin import to_float
from vit_deploy.measure.estimate import card_for, work_of
from vit_deploy.measure.timing import wall_ms
from vit_deploy.pipeline.arguments import export_command
from vit_deploy.pipeline.export import steps
from vit_deploy.pipeline.export.backends import backends_to_time, time_on_backends
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.pipeline.export.repair import Proved
from vit_deploy.pipeline.export.safer_forms import Change, SaferForms
from vit_deploy.pipeline.memory import release_memory
from vit_deploy.pipeline.plans import Plan
from vit_deploy.runtime.backends import ort
from vit_deploy.sources.sizes import small_size, spelt

_SIDE = 1024
_WORTHWHILE_GAIN = 1.1  # less does not pay for the accuracy, and is within the error of an estimate


def note_if_no_faster(proved: Proved) -> None:
    """Times both where they can run. For a GPU that is not here, there is only an estimate."""
    job, plan = proved.saved.job, proved.plan
    if not job.precision.quantized_type:
        return
    try:
        verdict = (
            _estimate_against_float(proved.saved, plan)
            if plan and not plan.info.ran_on
            else _time_against_float(proved)
        )
    except VitDeployError as error:
        progress.note(f"{job.precision} could not be timed against float. {error}")
        return
    if verdict:
        progress.note(f"{verdict} {job.target.default.upper()} is more accurate: {_command_in_float(job)}")


def _estimate_against_float(saved: steps.Saved, plan: Plan) -> str | None:
    card, batch = card_for(plan.info.compute_capabilities, plan.info.gpu), saved.job.batch.opt
    in_float, in_8_bits = (card.milliseconds(work_of(saved.manifest, in_float=flag), batch) for flag in (True, False))
    if in_float >= _WORTHWHILE_GAIN * in_8_bits:
        return None
    return (
        f"At batch {batch}, {saved.manifest.precision.upper()} is likely to be no faster than FP16 on a card like the "
        f"{card.name}. It gains at a larger `opt_batch`. On your GPU, tune times both."
    )


def _time_against_float(proved: Proved) -> str | None:
    """A CPU gains as much on one small image as on any."""
    saved, plan, job = proved.saved, proved.plan, proved.saved.job
    preprocessing, name = job.checkpoint.preprocessing, job.target.default.upper()
    batch, size = (job.batch.opt, preprocessing.size) if plan else (1, small_size(preprocessing))
    least_work = saved.manifest.multiply_adds * min(math.prod(size) / math.prod(preprocessing.size), 1) ** 2
    if saved.latency_ms and _WORTHWHILE_GAIN * saved.latency_ms < least_work / _float_multiply_adds_per_ms():
        return None  # not even the products alone could be done in that time
    with progress.task(f"Timing it against {name}"), TemporaryDirectory(dir=job.folder) as folder:
        with progress.muted():
            twin = _plan_in_float(saved, Path(folder)) if plan else _graph_in_float(saved, Path(folder))
            backends = backends_to_time(job.target)
        release_memory()
        ours = (plan.path, plan.manifest(saved.manifest)) if plan else (saved.path, saved.manifest)
        (in_8_bits, _), (in_float, _) = time_on_backends([ours, twin], backends, job, batch, seconds=0, size=size)
    if in_float >= _WORTHWHILE_GAIN * in_8_bits:
        return None
    return (
        f"{job.precision.name.upper()} gains little or nothing here: at batch {batch} and {spelt(size)} it takes "
        f"{in_8_bits:.3g} ms, and {name} takes {in_float:.3g} ms."
    )


def _float_multiply_adds_per_ms() -> float:
    """Returns the rate of one large product, which no model reaches."""
    x, square = ir.val("x", ir.DataType.FLOAT), np.ones((_SIDE, _SIDE), np.float32)
    weight = ir.val("weight", const_value=ir.tensor(square))
    product = ir.node("MatMul", [x, weight], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph([x], product.outputs, nodes=[product], initializers=[weight], opset_imports={"": 21}, name="rate")
    session = ort.session(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    return _SIDE**3 / min(wall_ms(lambda: session.run(None, {"x": square}))() for _ in range(5))


def _graph_in_float(saved: steps.Saved, folder: Path) -> tuple[Path, Manifest]:
    with storage.reopened(saved.path, folder) as (graph, _):
        to_float(graph)
        storage.save(graph, path := folder / saved.path.name)
    return path, replace(saved.manifest, precision=FLOAT32.precision, quantization=None)


def _plan_in_float(saved: steps.Saved, folder: Path) -> tuple[Path, Manifest]:
    layers = tuple(name for name, each in saved.manifest.layer_precisions.items() if each == saved.manifest.precision)
    with storage.reopened(saved.path, folder) as (graph, _):
        twin = SaferForms(saved, graph).save([Change("fp16", layers)], folder)
    plan = steps.compile_saved(twin)
    return plan.path, plan.manifest(twin.manifest)


def _command_in_float(job: ExportJob) -> str:
    plain = replace(job, precision=PRECISIONS[job.target.default], keep_float=())
    return export_command(replace(plain.resolved_arguments, attention="auto", serving_cpu=None))
