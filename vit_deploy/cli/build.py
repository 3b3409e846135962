from pathlib import Path
from typing import Any

import click

from vit_deploy.artefact.targets import TARGETS
from vit_deploy.cli.common import PATH, Reply, command, declared_options, show
from vit_deploy.pipeline.arguments import ExportArguments
from vit_deploy.summaries.export import build_summary


@command
@click.option("--onnx", type=PATH, required=True, help="The graph: from export, or from another tool.")
@click.option("--out", type=click.Path(), help="Where to write the plan.  [default: beside the graph]")
@click.option(
    "--target",
    type=click.Choice(("auto", *(name for name, target in TARGETS.items() if target.builder))),
    default="auto",
    show_default=True,
    help="The library that builds it.",
)
@click.option(
    "--max-batch", type=click.IntRange(min=1), help="Largest batch that runs at once.  [default: the export's]"
)
@click.option(
    "--opt-batch", type=click.IntRange(min=1), help="Batch size that kernels are tuned for.  [default: the export's]"
)
@declared_options(ExportArguments, "compute_capability")
def build(onnx: Path, **options: Any) -> Reply:
    """Build a TensorRT plan from an ONNX file."""
    import vit_deploy

    built = vit_deploy.build(onnx, **options)
    return Reply(built, lambda: show(build_summary(built)))
