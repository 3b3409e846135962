import shlex
from pathlib import Path

import click

from vit_deploy.cli.common import PATH, Reply, command, engine_option
from vit_deploy.cli.output import echo


@command
@engine_option
@click.option("--out", type=PATH, required=True, help="The model repository; other models in it are kept.")
@click.option(
    "--serving-cpu",
    type=click.Choice(("vnni", "any")),
    default="any",
    show_default=True,
    help="The CPUs on which Triton will run an INT8 graph: only those with VNNI, or any.",
)
def triton(engine: Path, out: Path, serving_cpu: str) -> Reply:
    """Write a model repository for Triton Inference Server."""
    from vit_deploy.serving.triton import write_repository

    model = write_repository(engine, out, serving_cpu)

    def show() -> None:
        echo(f"Wrote {model.repository / model.name}: {model.platform}, batches of up to {model.max_batch}.")
        if model.sizes:
            echo(f"Clients may send {model.sizes}. The images of one request must have one size.")
        if model.tensorrt_version:
            echo(f"The server needs TensorRT {model.tensorrt_version} and the GPU type that built the plan.")
        echo(f"Serve it with: tritonserver --model-repository {shlex.quote(str(model.repository))}")

    return Reply(model, show)
