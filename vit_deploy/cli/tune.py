from typing import TYPE_CHECKING, Any

import click

from vit_deploy.cli.common import (
    BACKENDS,
    PATH,
    Reply,
    agreement_option,
    command,
    labels_option,
    model_options,
    print_table,
)
from vit_deploy.cli.flags import with_flags
from vit_deploy.cli.output import echo
from vit_deploy.cli.views import show_export

if TYPE_CHECKING:
    from vit_deploy.pipeline.tune import Tuned


@command
@model_options
@click.option("--images", type=PATH, help="Folder of images like those that the model will see.")
@labels_option
@click.option("--min-cosine", type=float, default=0.99, show_default=True, help="The accuracy budget.")
@agreement_option
@click.option("--batch", type=click.IntRange(min=1), default=1, show_default=True, help="Batch size to time at.")
@click.option("--out", default="vit", show_default=True, help="Writes OUT.onnx, OUT.html and, for TensorRT, OUT.plan.")
@click.option("--target", type=click.Choice(["auto", *BACKENDS]), default="auto", show_default=True)
@click.option("--compute-capability", metavar="LIST", help="TensorRT-RTX only: GPUs to build for, such as 8.9.")
def tune(**options: Any) -> Reply:
    """Find the fastest precision and token merging within an accuracy budget."""
    import vit_deploy

    result = vit_deploy.tune(**options)
    return Reply(result, lambda: _show(result))


def _show(result: "Tuned") -> None:
    from vit_deploy.measure.report import candidate_table

    print_table(*candidate_table(result.candidates))
    echo()
    show_export(result.exported)
    echo(f"\n{with_flags(result.verdict)}\nReport: {result.report}\nTo write the same graph again: {result.command}")
