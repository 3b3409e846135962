from pathlib import Path
from typing import Any

import click

from vit_deploy.cli.common import BACKENDS, PATH, Reply, command, declared_options, print_table
from vit_deploy.cli.views import kernel_rows
from vit_deploy.pipeline.arguments import ExportArguments


@command
@click.option("--onnx", type=PATH, required=True, help="The graph: from export, or from another tool.")
@click.option("--out", type=click.Path(), help="Where to write the plan.  [default: beside the graph]")
@click.option("--target", type=click.Choice(("auto", *BACKENDS)), default="auto", help="tensorrt or rtx.")
@declared_options(ExportArguments, "max_batch", "opt_batch", "compute_capability")
def build(onnx: Path, **options: Any) -> Reply:
    """Build a TensorRT plan from an ONNX file."""
    from vit_deploy.cli.inspect import plan_rows
    from vit_deploy.pipeline import build as pipeline

    built = pipeline.build(onnx, **options)
    rows = [
        ("Plan", f"{built.plan} ({built.size / 1e6:,.1f} MB, built in {built.seconds:.1f} s)"),
        ("Precision", built.precision or "as in the graph"),
        *([("Batch", f"1 to {built.batch.max}, tuned for {built.batch.opt}")] if built.manifest else []),
        *plan_rows(built.info),
        *kernel_rows(built.layers),
    ]
    return Reply(built, lambda: print_table(("", ""), rows))
