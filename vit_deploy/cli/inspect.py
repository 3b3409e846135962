from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from vit_deploy.cli.common import Reply, command, engine_option, print_table
from vit_deploy.cli.flags import with_flags
from vit_deploy.summaries.export import at_typical_size, by_precision, kernel_rows, meaning_rows, plan_rows, work_rows

if TYPE_CHECKING:
    from vit_deploy.artefact.manifest import Manifest
    from vit_deploy.artefact.spec import TensorSpec
    from vit_deploy.pipeline.inspect import Inspection

Rows = Iterator[tuple[str, str]]


@command
@engine_option
def inspect(engine: Path) -> Reply:
    """Show an artefact's manifest and a plan's real precisions and fusions."""
    from vit_deploy import progress
    from vit_deploy.pipeline import inspect as pipeline

    found = pipeline.inspect(engine)
    if found.warning:
        progress.note(f"Warning: {found.warning}")
    return Reply(found, lambda: print_table(("", ""), _rows(found)))


def _rows(found: Inspection) -> Rows:
    yield "File", f"{found.path} ({found.size / 1e6:,.1f} MB)"
    if found.input:
        yield "Input", f"{_tensor(found.input)}, up to {found.max_batch} at once"
    for output in found.outputs:
        yield "Output", _tensor(output)
    if found.manifest:
        yield from _model_rows(found.manifest)
        yield from _precision_rows(found.manifest)
        if found.manifest.plan:
            yield from plan_rows(found.manifest.plan)
    else:
        yield "Manifest", "none: the file is from another tool"
    if found.layers:
        yield from kernel_rows(found.layers)
        yield "Kernels as", f"loaded on {found.gpu}" if found.gpu else "listed by the compiler when it built the plan"
    elif found.not_opened:
        yield "Layers", f"not inspected. {with_flags(found.not_opened)}"


def _tensor(tensor: TensorSpec) -> str:
    sides = (str(side) if side >= 0 else "any" for side in tensor.shape)
    return f"{tensor.name}: {tensor.dtype} [{', '.join(['batch', *sides])}]"


def _model_rows(manifest: Manifest) -> Rows:
    source, model = manifest.source, manifest.architecture
    revision = f" at {source.revision[:12]}" if source.revision else ""
    yield (
        "Source",
        f"{source.model or 'a Python object'}{revision} ({source.family}), weights {source.weight_hash[:12]}",
    )
    yield "Source check", str(manifest.source_check or "not made by the release that exported it")
    shape = f"{model.depth} blocks, width {model.width}, {model.heads} heads, patch {model.patch_size}"
    shape = (
        f"{shape}, {model.tokens} tokens{at_typical_size(manifest.preprocessing)}" if model.depth else "traced whole"
    )
    yield "Model", shape + (f", {model.classes} classes" if model.classes else "")
    yield from meaning_rows(manifest.preprocessing, manifest.source_check, manifest.specs)


def _precision_rows(manifest: Manifest) -> Rows:
    yield "Precision", f"{manifest.precision}, for the {manifest.target} target"
    yield from work_rows(
        manifest, "the multiply-adds" if manifest.format_version >= 4 else "the linear layers' multiply-adds"
    )
    for precision, layers in by_precision(manifest.layer_precisions).items():
        yield f"Layers in {precision}", layers
    for parity in manifest.parity:
        where = f"{parity.backend}{', rounding simulated' if parity.simulated_fp16 else ''}, {parity.images} images"
        for name, output in parity.outputs.items():
            budget = f"budget {parity.min_cosine}" if output.judged else "not judged"
            cosines = f"mean cosine {output.mean_cosine:.6f}, worst {output.worst_cosine:.6f}"
            yield "Parity", f"{name}: {cosines} ({budget}; {where})"
    if manifest.self_check:
        yield "Self-check", f"relative error up to {manifest.self_check.tolerance:.3g}"
