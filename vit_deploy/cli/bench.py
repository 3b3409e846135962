from typing import Any

import click

from vit_deploy.cli.common import (
    PATH,
    Reply,
    command,
    decode_option,
    engine_option,
    reference_options,
    run_options,
    show,
)
from vit_deploy.errors import CheckFailed, MachineLacks
from vit_deploy.summaries.bench import bench_summary


@command
@engine_option
@click.option("--batch", metavar="SIZES", help="Batch sizes to time.  [default: 1,8,32, up to the maximum]")
@click.option("--size", metavar="SIDE|HEIGHTxWIDTH", help="For an export with a range.  [default: its typical size]")
@click.option("--images", type=PATH, help="Folder of images; adds the rate from file to answer, and its limit.")
@click.option("--baseline", type=PATH, help="A saved --json result. Exit 1 on a slowdown, 3 if too noisy to tell.")
@click.option("--compare/--no-compare", default=True, help="Also time the PyTorch original.  [default: compare]")
@decode_option
@reference_options
@run_options
def bench(**options: Any) -> Reply:
    """Measure latency and throughput, and the speed-up over PyTorch."""
    import vit_deploy

    result = vit_deploy.bench(**options)
    slower = any(check.verdict == "slower" for check in result.baseline)
    return Reply(
        result,
        lambda: show(bench_summary(result)),
        result.failures,
        (CheckFailed if slower else MachineLacks).exit_status,
    )
