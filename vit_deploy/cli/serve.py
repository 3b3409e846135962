from typing import Any

import click

from vit_deploy.cli.common import Reply, backend_option, command, decode_option, engine_option
from vit_deploy.cli.log import with_lossy_log
from vit_deploy.cli.output import echo


def _devices(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    index: Any = click.IntRange(min=0)
    return [index(part, option, context) for part in text.split(",")]


@with_lossy_log
@command
@engine_option
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--max-queue",
    type=click.IntRange(min=1),
    default=256,
    show_default=True,
    help="Images that may await an answer, in each worker.",
)
@decode_option
@backend_option
@click.option("--device", metavar="LIST", default="0", callback=_devices, help="Indices of the GPUs, such as 0,1.")
@click.option(
    "--workers", type=click.IntRange(min=1), help="Processes, each with its own model.  [default: one for each device]"
)
@click.option("--no-api-key", is_flag=True, help="Listen beyond this machine with no key, for anyone to use.")
def serve(**options: Any) -> Reply:
    """Run the model over HTTP. SIGHUP reloads it. Beyond this machine, it needs a key in VIT_DEPLOY_API_KEY."""
    from vit_deploy.pipeline import serve as pipeline

    served = pipeline.serve(**options)
    return Reply(served, lambda: echo(f"Stopped. Requests: {served.requests:,}."))
