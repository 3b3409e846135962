"""The summaries of `export`, `tune` and `build`, and the rows that `inspect` shares with them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from vit_deploy.artefact.layer_names import by_block
from vit_deploy.summaries.text import Prose, Summary, Table

if TYPE_CHECKING:
    from vit_deploy.artefact.manifest import Manifest, PlanInfo, SourceCheck
    from vit_deploy.artefact.metrics import OutputParity, Parity
    from vit_deploy.artefact.spec import Preprocessing
    from vit_deploy.engine.layers import EngineLayers
    from vit_deploy.pipeline.build import Built
    from vit_deploy.pipeline.export.exported import Exported
    from vit_deploy.pipeline.tune.command import Tuned


def export_summary(result: "Exported") -> Summary:
    yield from parity_summary(result.parity)
    rows = [
        ("Source", str(result.source_check)),
        *meaning_rows(result.preprocessing, result.source_check, result.outputs),
    ]
    rows.append(("Precision", f"{result.precision}, for {result.target}"))
    if result.fastest_backend:
        in_bf16 = (
            ", with BF16 between the 8-bit layers" if result.quantization and result.quantization.bf16_allowed else ""
        )
        rows.append(("Runs on", f"the {result.fastest_backend} backend by default{in_bf16}"))
    if result.fp32_layers:
        rows.append(("In FP32", by_block(result.fp32_layers)))
    rows += work_rows(result)
    rows += kernel_rows(result.layers)
    rows.append(("Wrote", f"{result.onnx}{'' if result.simplified else ' (not simplified)'}"))
    if result.text:
        rows.append(("", f"{result.text}, with its tokenizer"))
    if info := result.plan_info:
        rows.append(("", f"{result.plan} ({f'verified on {info.ran_on}' if info.ran_on else 'not yet run on a GPU'})"))
    yield Table(("", ""), rows)
    engine = shlex.quote(str(result.plan or result.onnx))
    if info and not info.ran_on:
        yield f"\nNext, on the GPU that will serve it: vit-deploy verify --engine {engine}"
    else:
        yield f"\nNext, time it: vit-deploy bench --engine {engine}"


def tune_summary(result: "Tuned") -> Summary:
    yield result.table
    yield Prose(f"\n{result.verdict}")
    yield f"Report: {result.report}\nTo write the same graph again: {result.command}\n"
    yield from export_summary(result.exported)


def build_summary(built: "Built") -> Summary:
    rows = [
        ("Plan", f"{built.plan} ({built.size / 1e6:,.1f} MB, built in {built.seconds:.1f} s)"),
        ("Precision", built.precision or "as in the graph"),
    ]
    if built.manifest:
        rows.append(("Batch", f"1 to {built.batch.max}, tuned for {built.batch.opt}"))
    yield Table(("", ""), [*rows, *plan_rows(built.info), *kernel_rows(built.layers)])


def plan_rows(info: "PlanInfo") -> Iterator[tuple[str, str]]:
    from vit_deploy.artefact.targets import TARGETS
    from vit_deploy.engine.gpus import RTX_PORTABLE

    yield (
        "Built by",
        f"{TARGETS[info.library].title} {info.version}, " + (f"on {info.gpu}" if info.gpu else "without a GPU"),
    )
    yield "Built for", f"compute capability {', '.join(info.compute_capabilities or RTX_PORTABLE)}"
    yield "Checked on", info.ran_on or "not yet run on a GPU"


def meaning_rows(
    preprocessing: "Preprocessing", check: "SourceCheck | None", outputs: Mapping[str, object]
) -> Iterator[tuple[str, str]]:
    yield "Preprocessing", str(preprocessing)
    if check and check.cost_of_changes:
        yield "", f"That differs from the source's own transform. Against that, {check.cost_of_changes}"
    for index, (name, meaning) in enumerate(outputs.items()):
        yield "" if index else "Outputs", f"{name}: {meaning}"


def work_rows(made: "Exported | Manifest", counted: str = "the multiply-adds") -> Iterator[tuple[str, str]]:
    if quantization := made.quantization:
        share, images = quantization.quantized_share, quantization.calibration_images
        yield "Quantized", f"{share:.1%} of {counted} run in 8 bits, calibrated on {images} images"
        yield "Kept in float", by_block(quantization.kept_float) or "none"
    if repair := made.repair:
        yield "Repaired", repair.described_changes
        yield "", repair.described_cost
    if made.merge_schedule:
        yield "Merged tokens", f"{sum(made.merge_schedule)}, by block: {','.join(map(str, made.merge_schedule))}"
    ours, original = made.multiply_adds / 1e9, made.stock_multiply_adds / 1e9
    if original:  # it is not counted in another tool's graph
        image = f"each image{at_typical_size(made.preprocessing)}"
        yield "Work", f"{ours:.3g} G multiply-adds for {image}; the original takes {original:.3g} G"


def at_typical_size(preprocessing: "Preprocessing") -> str:
    return " at {}x{}".format(*preprocessing.size) if preprocessing.sizes else ""


def parity_summary(reports: Sequence["Parity"]) -> Summary:
    for parity in reports:
        how = f"{parity.backend} ({parity.device})" + (", rounding simulated" if parity.simulated_fp16 else "")
        yield f"Parity with the original on {how}: {'FAILED' if parity.failures else 'passed'}"
        yield f"{parity.image_set}: {parity.images} images, at batch {', '.join(map(str, parity.batch_sizes))}"
        if parity.sizes:
            yield f"Across the range: at {', '.join(f'{height}x{width}' for height, width in parity.sizes)}"
        yield Table(
            ("output", "budget", "mean cosine", "worst cosine", "relative error", "max error", "same answers"),
            [
                (
                    name,
                    parity.min_cosine if output.judged else "-",
                    f"{output.mean_cosine:.6f}",
                    f"{output.worst_cosine:.6f} ({output.worst_image})",
                    f"{output.relative_error:.2g}",
                    f"{output.max_abs_error:.2g}",
                    _same_answers(output),
                )
                for name, output in parity.outputs.items()
            ],
        )
        if parity.accuracy is not None and parity.reference_accuracy is not None:
            yield f"Top-1 accuracy: {parity.accuracy:.1%}; the original's: {parity.reference_accuracy:.1%}"
        yield ""


def _same_answers(output: "OutputParity") -> str:
    shares = {"top-1": output.top1_agreement, "neighbours": output.neighbour_agreement}
    shares |= {"of the boxes": output.box_agreement, "of the pixels": output.pixel_agreement}
    return next((f"{share:.1%} {kind}" for kind, share in shares.items() if share is not None), "-")


def kernel_rows(layers: "EngineLayers | None") -> Iterator[tuple[str, str]]:
    if layers is None:
        return
    counts = [f"{count} in {precision.upper()}" for precision, count in layers.precisions.items()]
    if counts and (others := layers.count - sum(layers.precisions.values())):
        counts.append(f"{others} on other types, such as pixels")
    yield "GPU kernels", f"{layers.count} in all: {', '.join(counts) or 'the plan does not name their precisions'}"
    for precision, names in by_precision(layers.linear_precisions).items():
        yield f"Layers run in {precision}", names
    for precision, names in by_precision(layers.attention_precisions).items():
        yield f"Attention in {precision}", names
    blocks = len(layers.fused_blocks) + len(layers.unfused_blocks)
    found = f"fused in {len(layers.fused_blocks)} of {blocks} blocks" if blocks else f"{layers.fused_attention} fused"
    if layers.unfused_blocks:
        found += f"; not in {', '.join(map(str, layers.unfused_blocks))}"
    yield "Attention", found


def by_precision(precisions: Mapping[str, str]) -> dict[str, str]:
    return {
        precision: by_block([layer for layer in precisions if precisions[layer] == precision])
        for precision in dict.fromkeys(precisions.values())
    }
