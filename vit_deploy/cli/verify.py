from typing import TYPE_CHECKING, Any

import click

from vit_deploy.cli.common import (
    PATH,
    Reply,
    command,
    declared_options,
    engine_option,
    print_table,
    reference_options,
    run_options,
)
from vit_deploy.cli.flags import with_flags
from vit_deploy.cli.output import echo
from vit_deploy.cli.views import show_parity
from vit_deploy.pipeline.arguments import ExportArguments

if TYPE_CHECKING:
    from vit_deploy.pipeline.verify import Verified


@command
@engine_option
@click.option("--images", type=PATH, help="Folder of images.  [default: the built-in photographs]")
@declared_options(ExportArguments, "labels")
@click.option(
    "--max-top1-drop",
    type=float,
    metavar="POINTS",
    help="With --labels, fail if more top-1 accuracy than this is lost.",
)
@click.option("--per-block", is_flag=True, help="Show where drift from the original starts, block by block.")
@reference_options
@click.option("--preprocessing", metavar="MODULE:NAME", help="The transform that was exported, to compare with it too.")
@run_options
def verify(**options: Any) -> Reply:
    """Prove an artefact on this machine."""
    import vit_deploy

    result = vit_deploy.verify(**options)
    return Reply(result, lambda: _show(result), result.failures)


def _show(result: "Verified") -> None:
    error = result.self_check_error
    outcome = "FAILED" if error is None else f"answers as at export, to a relative error of {error:.2g}"
    echo(f"Self-check on {result.backend} ({result.device}): {outcome}\n")
    if result.source_check:
        echo(f"Source: {result.source_check}.\n")
    show_parity(result.parity)
    if result.parity_not_measured:
        echo(f"Parity with the original: not measured. {with_flags(result.parity_not_measured)}\n")
    if result.changed:
        rows = [(each.image, each.label, each.original, each.artefact) for each in result.changed]
        print_table(("image whose answer changed", "its label", "the original says", "the artefact says"), rows)
        echo()
    if result.blocks:
        before = [0.0, *(block.relative_error for block in result.blocks)]
        print_table(
            ("block", "mean cosine", "relative error", "change", "compared"),
            [
                (b.block, f"{b.mean_cosine:.6f}", f"{b.relative_error:.2e}", f"{b.relative_error - e:+.1e}", b.compared)
                for b, e in zip(result.blocks, before, strict=False)
            ],
        )
        echo()
    echo(f"{result.engine}: {result.verdict}." if result.parity_not_measured else f"{result.engine} {result.verdict}.")
