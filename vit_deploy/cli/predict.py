from pathlib import Path
from typing import Any

import click

from vit_deploy.cli.common import (
    PATH,
    Reply,
    command,
    decode_option,
    engine_option,
    run_options,
    show,
    wants_json,
)
from vit_deploy.cli.output import echo
from vit_deploy.summaries.predict import arrays_in, excerpt, predicted_rows, predicted_totals


@command
@engine_option
@click.argument("images", metavar="IMAGE_OR_DIR...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--top-k", type=click.IntRange(min=1), default=5, show_default=True, help="Classes for each image.")
@click.option("--threshold", type=float, help="The score that a box must pass.  [default: its library's]")
@click.option("--size", metavar="SIDE|HEIGHTxWIDTH", help="For an export with a range: the shorter side, or both.")
@click.option("--maps", metavar="DIR", help="Write each mask as a PNG of class ids, or each depth map as .npy.")
@click.option("--plot", metavar="DIR", help="Write a picture of each image's answer.")
@click.option("--out", type=PATH, help="Write a .parquet, .jsonl or .csv file. An interrupted run resumes.")
@click.option("--outputs", metavar="A,B", help="The model's outputs to keep, each in a column of its name.")
@click.option("--normalize", is_flag=True, help="Give embeddings unit length.")
@click.option("--update", is_flag=True, help="Reuse the .parquet table's rows for files that have not changed.")
@click.option("--skip-bad", is_flag=True, help="Give an unreadable file a row with its error, and go on.")
@click.option("--column", metavar="NAME", help="The column of Parquet files that holds the images.")
@click.option("--ray", metavar="local|ADDRESS", help="Run on Ray Data, started here or at a cluster's HOST:PORT.")
@decode_option
@run_options
def predict(engine: Path, images: tuple[str, ...], **options: Any) -> Reply:
    """Classify, embed, detect or map images: a few, or folders, tar shards and Parquet files."""
    from vit_deploy.bulk.predict import predict_as

    # All the values of a map take 10 MB as lists, so they are kept only where they are printed.
    report = predict_as(None if wants_json() else excerpt, engine, images, **options)

    def show_report() -> None:
        if report.rows is not None:
            show(predicted_rows(report))
        echo(predicted_totals(report), err=not report.out)
        if any(cell.shape for row in report.rows or () for cell in arrays_in(row).values()):
            echo("For all the values, add --json or --out FILE.", err=True)

    return Reply(report, show_report)
