"""`export`: from a checkpoint to artefacts that have met their accuracy budget."""

from typing import TYPE_CHECKING

from vit_deploy import progress
from vit_deploy.errors import naming_lack_of_memory
from vit_deploy.pipeline.arguments import ExportArguments, called_with
from vit_deploy.pipeline.export.exported import Exported
from vit_deploy.pipeline.export.prepare import prepare
from vit_deploy.pipeline.memory import collecting_rarely

if TYPE_CHECKING:
    from vit_deploy.pipeline.export.job import ExportJob


@called_with(ExportArguments)
@naming_lack_of_memory()
@progress.collecting()
@collecting_rarely()
def export(arguments: ExportArguments) -> Exported:
    """Write `out`.onnx and, for TensorRT, `out`.plan. If they miss the budget, raise and write nothing.

    `model` may also be a module that is already loaded. A list may be a sequence or comma-separated text.
    """
    with prepare(arguments) as job:
        return run_steps(job)


def run_steps(job: "ExportJob") -> Exported:
    from vit_deploy.pipeline.export import gain, proving, repair, steps  # only now, as they need PyTorch

    if job.checkpoint.is_graph:
        graph, quantization = steps.adopt(job), None
    else:
        network = steps.rewrite(job)
        network, quantization = steps.quantize(network, job)
        graph = steps.trace(network, job)
        del network  # the next steps need its memory
    graph = steps.simplify(graph, job)
    graph = steps.lower(graph, job)
    saved = steps.save(graph, quantization, job)
    saved = steps.add_text(saved)
    saved = steps.choose_backend(saved)
    saved, proof = proving.prove_on_the_fastest(saved)
    plan = steps.build(saved)
    proved = repair.prove_or_repair(plan, saved, proof)
    gain.note_if_no_faster(proved)
    return proved.publish()
