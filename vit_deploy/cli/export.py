from typing import Any

import click

from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.spec import ATTENTION_CHOICES
from vit_deploy.cli.common import (
    BACKENDS,
    PATH,
    Reply,
    agreement_option,
    build_options,
    command,
    labels_option,
    model_options,
)
from vit_deploy.cli.views import show_export


@command
@model_options
@click.option("--out", default="vit", show_default=True, help="Writes OUT.onnx and, for TensorRT, OUT.plan.")
@click.option("--precision", type=click.Choice(list(PRECISIONS)), help="[default: fp16; fp32 for cpu]")
@click.option("--target", type=click.Choice(["auto", *BACKENDS]), default="auto", show_default=True)
@click.option("--calibration", type=PATH, help="Folder of images that set the scales of int8 and fp8.")
@click.option("--images", type=PATH, help="Folder of images to check parity on.")
@labels_option
@click.option("--min-cosine", type=float, help="The accuracy budget.  [default: by precision]")
@agreement_option
@click.option(
    "--attention", type=click.Choice(ATTENTION_CHOICES), default="auto", help="auto: 8 bits where that fuses."
)
@click.option("--keep-float", metavar="LAYERS", help="Layers not to quantize, such as blocks.5.mlp.fc2,blocks.0.")
@click.option("--keep-fp32", metavar="LAYERS", help="Layers not to lower to FP16, such as 'blocks.*.attn.scores'.")
@click.option("--input", type=click.Choice(["uint8", "float"]), default="uint8", help="float: normalised NCHW.")
@click.option("--outputs", metavar="NAMES", help="Any of logits, embedding, tokens.  [default: logits,embedding]")
@click.option("--pool", type=click.Choice(["cls", "mean"]), help="How to make the embedding.  [default: as the source]")
@click.option("--token-block", metavar="N[,N]", help="Blocks to take tokens from: 0 is the first, -1 the last.")
@click.option("--merge-tokens", metavar="R", help="Tokens to merge away in each block: one number, or one per block.")
@build_options
def export(**options: Any) -> Reply:
    """Export a checkpoint to ONNX and TensorRT, checked against PyTorch."""
    import vit_deploy

    result = vit_deploy.export(**options)
    return Reply(result, lambda: show_export(result))
