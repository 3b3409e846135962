from typing import Any

import click

from vit_deploy.cli.common import Reply, command, decode_option, engine_option, run_options
from vit_deploy.cli.output import echo


@command
@engine_option
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--max-queue", type=click.IntRange(min=1), default=256, show_default=True, help="Images that may await an answer."
)
@decode_option
@run_options
def serve(**options: Any) -> Reply:
    """Classify and embed over HTTP. Set VIT_DEPLOY_API_KEY to ask for a key."""
    from vit_deploy.pipeline import serve as pipeline

    served = pipeline.serve(**options)
    return Reply(served, lambda: echo(f"Stopped. Requests: {served.requests:,}."))
