"""`export`: from a checkpoint to artefacts that have met their accuracy budget."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vit_deploy import progress
from vit_deploy.errors import naming_lack_of_memory
from vit_deploy.pipeline.exported import Exported
from vit_deploy.pipeline.memory import collecting_rarely
from vit_deploy.pipeline.options import Listed, Options, Weights
from vit_deploy.pipeline.prepare import prepare
from vit_deploy.system.files import StrPath

if TYPE_CHECKING:
    from vit_deploy.pipeline.job import ExportJob


@naming_lack_of_memory()
@progress.collecting()
@collecting_rarely()
def export(
    model: Any,
    out: StrPath = "vit",
    *,
    precision: str | None = None,
    target: str = "auto",
    calibration: StrPath | None = None,
    images: StrPath | None = None,
    labels: StrPath | None = None,
    min_cosine: float | None = None,
    keep_float: Listed = None,
    keep_fp32: Listed = None,
    weights: Weights = None,
    head_input: str | None = None,
    class_names: StrPath | Sequence[str] | None = None,
    size: Listed = None,
    input: str = "uint8",
    outputs: Listed = None,
    pool: str | None = None,
    token_block: Listed = None,
    merge_tokens: Listed = None,
    max_batch: int | None = None,
    opt_batch: int | None = None,
    compute_capability: Listed = None,
    attention: str = "auto",
    preprocessing: Mapping[str, Any] | None = None,
    zero_shot: StrPath | Sequence[str] | None = None,
    template: str | Sequence[str] | None = None,
    min_agreement: float | None = None,
) -> Exported:
    """Write `out`.onnx and, for TensorRT, `out`.plan. If they miss the budget, raise and write nothing.

    `model` is a preset, a preset file, a folder, a Hugging Face id, or any module around a supported backbone.
    The other arguments are the options of `vit-deploy export`; a list may be a sequence or comma-separated text.
    """
    with prepare(Options(**locals())) as job:
        return run_steps(job)


def run_steps(job: "ExportJob") -> Exported:
    from vit_deploy.pipeline import steps  # only now, as it needs PyTorch

    network = steps.rewrite(job)
    network, quantization = steps.quantize(network, job)
    graph = steps.trace(network, job)
    del network  # the next steps need its memory
    graph = steps.simplify(graph, job)
    graph = steps.lower(graph, job)
    saved = steps.save(graph, quantization, job)
    proof = steps.prove(saved)
    plan = steps.build(saved)
    plan = steps.prove_plan(plan, saved, proof)
    return steps.publish(saved, proof, plan)
