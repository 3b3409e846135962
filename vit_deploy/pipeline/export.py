"""`export`: from a checkpoint to artefacts that have met their accuracy budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from vit_deploy import progress
from vit_deploy.engine.builder import batch_profile, check_target
from vit_deploy.engine.layers import EngineLayers, summarize
from vit_deploy.errors import BadInput, naming_lack_of_memory
from vit_deploy.files import StrPath, staging
from vit_deploy.manifest import Manifest, PlanInfo, Quantization, SourceCheck
from vit_deploy.measure.labels import labelled_folder
from vit_deploy.metrics import DEFAULT_MIN_COSINE, Parity
from vit_deploy.pipeline import options
from vit_deploy.pipeline.options import Listed
from vit_deploy.runtime.targets import choose_target
from vit_deploy.spec import OUTPUT_NAMES, Precision, Target

if TYPE_CHECKING:
    from vit_deploy.pipeline.produce import Artefacts


@dataclass(frozen=True, kw_only=True)
class Exported:
    onnx: Path
    plan: Path | None
    plan_info: PlanInfo | None
    layers: EngineLayers | None  # what the plan's kernels say
    target: Target
    precision: Precision
    fp32_layers: tuple[str, ...]  # in a graph that is otherwise narrower
    quantization: Quantization | None
    merge_schedule: tuple[int, ...]
    multiply_adds: int
    stock_multiply_adds: int
    simplified: bool
    source_check: SourceCheck | None
    parity: tuple[Parity, ...]
    seconds: float
    notes: tuple[str, ...]  # what the command prints on the way, such as which weights it took

    @classmethod
    def of(cls, artefacts: "Artefacts", seconds: float) -> "Exported":
        manifest: Manifest = artefacts.manifest
        in_fp32 = [layer for layer, precision in manifest.layer_precisions.items() if precision == "fp32"]
        return cls(
            onnx=artefacts.onnx,
            plan=artefacts.plan,
            plan_info=manifest.plan,
            layers=summarize(manifest.plan.kernels) if manifest.plan else None,
            target=manifest.target,
            precision=manifest.precision,
            fp32_layers=tuple(in_fp32) if "fp16" in manifest.layer_precisions.values() else (),
            quantization=manifest.quantization,
            merge_schedule=manifest.merge_schedule,
            multiply_adds=manifest.multiply_adds,
            stock_multiply_adds=manifest.stock_multiply_adds,
            simplified=manifest.simplified,
            source_check=manifest.source_check,
            parity=manifest.parity,
            seconds=seconds,
            notes=progress.collected(),
        )


@naming_lack_of_memory()
@progress.collecting()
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
    weights: options.Weights = None,
    head_input: str | None = None,
    class_names: StrPath | Sequence[str] | None = None,
    size: Listed = None,
    input: str = "uint8",
    outputs: Listed = None,
    pool: str | None = None,
    token_block: int | None = None,
    merge_tokens: Listed = None,
    max_batch: int | None = None,
    opt_batch: int | None = None,
    compute_capability: Listed = None,
) -> Exported:
    """Write `out`.onnx and, for TensorRT, `out`.plan. If they miss the budget, raise and write nothing.

    `model` is a preset, a preset file, a folder, a Hugging Face id, or a loaded transformers or timm model.
    The other arguments are the options of `vit-deploy export`; a list may be a sequence or comma-separated text.
    """
    start = perf_counter()
    if precision is not None:
        options.check_choice("--precision", precision, DEFAULT_MIN_COSINE)
    if pool is not None:
        options.check_choice("--pool", pool, ("cls", "mean"))
    options.check_choice("--input", input, ("uint8", "float"))
    for name in options.listed(outputs):
        options.check_choice("--outputs", name, OUTPUT_NAMES)
    _check_calibration(precision, calibration, options.listed(keep_float))
    counts = options.whole_numbers("--merge-tokens", merge_tokens, 0)
    chosen_size, batch = options.image_size(size), batch_profile(max_batch, opt_batch)
    capabilities = options.compute_capabilities(compute_capability)
    chosen_target = choose_target("rtx" if capabilities and target == "auto" else target)
    chosen_precision = cast(Precision, precision or ("fp32" if chosen_target == "cpu" else "fp16"))
    budget = options.budget(min_cosine, chosen_precision, any(counts))
    check_target(chosen_target, chosen_precision, capabilities)
    options.require_export_extra()

    from vit_deploy.graph.judge import ImageSet
    from vit_deploy.graph.schedule import merging_obstacle, resolve_schedule
    from vit_deploy.pipeline.produce import Job, produce
    from vit_deploy.quantize.images import check_count, hold_out, usable_images
    from vit_deploy.reference.loading import load_checkpoint

    table = None if labels is None else Path(labels)
    folder_to_judge = labelled_folder(table, None if images is None else Path(images))
    judged_on = ImageSet.of(folder_to_judge) if folder_to_judge else None
    calibrated_on = None if calibration is None else check_count(ImageSet.of(Path(calibration)))
    destination = options.graph_path(out)
    with staging(destination) as folder:
        with progress.task("Loading the checkpoint"):
            checkpoint = load_checkpoint(
                model, weights=weights, class_names=class_names, size=chosen_size, head_input=head_input
            )
        arch = checkpoint.model.arch
        chosen_outputs = options.choose_outputs(arch, options.listed(outputs), pool, token_block)
        if any(counts) and (obstacle := merging_obstacle(arch, chosen_target)):
            raise BadInput(f"{obstacle} Use a smaller --size, or leave out --merge-tokens.")
        job = Job(
            checkpoint=checkpoint,
            input=options.input_spec(arch, input),
            outputs=chosen_outputs,
            target=chosen_target,
            precision=chosen_precision,
            min_cosine=budget,
            batch=batch,
            schedule=resolve_schedule(arch, chosen_outputs, counts),
            keep_float=tuple(options.listed(keep_float)),
            keep_fp32=tuple(options.listed(keep_fp32)),
            capabilities=tuple(capabilities),
        )
        if table and judged_on:
            job = job.with_labels(table, judged_on)
        split = hold_out(usable_images(calibrated_on, checkpoint.preprocessing)) if calibrated_on else None
        artefacts = produce(job, folder, destination, judged_on, split)
    return Exported.of(artefacts, perf_counter() - start)


def _check_calibration(precision: str | None, calibration: StrPath | None, keep_float: Sequence[str]) -> None:
    quantized = precision in ("int8", "fp8")
    if quantized and calibration is None:
        raise BadInput(
            f"{precision} needs real images to set its scales. Add --calibration DIR, with about 100 images like those "
            "that the model will see. They need no labels."
        )
    if not quantized and calibration is not None:
        raise BadInput("--calibration is for --precision int8 or fp8. To check parity on your images, use --images.")
    if not quantized and keep_float:
        raise BadInput("--keep-float is for --precision int8 or fp8. To keep layers out of FP16, use --keep-fp32.")
