from typing import Any

import click

from vit_deploy.cli.common import (
    PATH,
    Reply,
    command,
    declared_options,
    engine_option,
    reference_options,
    run_options,
    show,
)
from vit_deploy.pipeline.arguments import ExportArguments
from vit_deploy.summaries.verify import verify_summary


@command
@engine_option
@click.option("--images", type=PATH, help="Folder of images.  [default: the built-in photographs]")
@declared_options(ExportArguments, "labels")
@click.option("--min-top1", type=float, metavar="PERCENT", help="With --labels, fail under this top-1 accuracy.")
@click.option("--baseline", type=PATH, help="An earlier artefact, to compare with on the same images.")
@click.option(
    "--max-top1-drop",
    type=float,
    metavar="POINTS",
    help="With --labels, fail if more top-1 accuracy is lost, from the baseline or else from the original.",
)
@click.option("--per-block", is_flag=True, help="Show where drift from the original starts, block by block.")
@reference_options
@click.option("--preprocessing", metavar="MODULE:NAME", help="The transform that was exported, to compare with it too.")
@run_options
def verify(**options: Any) -> Reply:
    """Prove an artefact on this machine."""
    import vit_deploy

    result = vit_deploy.verify(**options)
    return Reply(result, lambda: show(verify_summary(result)), result.failures)
