from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from vit_deploy.cli.common import PATH, Reply, command, decode_option, engine_option, print_table, run_options
from vit_deploy.cli.output import echo

_VALUES_SHOWN = 4


@command
@engine_option
@click.argument("images", metavar="IMAGE_OR_DIR...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--top-k", type=click.IntRange(min=1), default=5, show_default=True, help="Classes for each image.")
@click.option("--out", type=PATH, help="Write a .parquet, .jsonl or .csv file. An interrupted run resumes.")
@click.option("--skip-bad", is_flag=True, help="Give an unreadable file a row with its error, and go on.")
@click.option("--column", metavar="NAME", help="The column of Parquet files that holds the images.")
@click.option("--ray", metavar="local|ADDRESS", help="Run on Ray Data, started here or at a cluster's HOST:PORT.")
@decode_option
@run_options
def predict(engine: Path, images: tuple[str, ...], **options: Any) -> Reply:
    """Classify or embed images, a few or whole folders, tar shards and Parquet files."""
    import vit_deploy

    report = vit_deploy.predict(engine, images, **options)

    def show() -> None:
        if report.rows is not None:
            print_table(
                ("Image", "Score", "Result"), (line for row in report.rows for line in _lines(row, report.scoring))
            )
        summary = f"{report.files:,} {'file' if report.files == 1 else 'files'} in {report.seconds:.1f} s"
        summary += f", {report.resumed:,} done earlier" if report.resumed else ""
        summary += f", {report.failed:,} skipped as unreadable" if report.failed else ""
        summary += f" ({', '.join(report.backends)})" if report.backends else ""
        echo(f"Wrote {report.out}: {summary}." if report.out else f"{summary}.", err=not report.out)
        if any(row["embedding"] for row in report.rows or ()):
            echo("For whole embeddings, add --json or --out FILE.", err=True)

    return Reply(report, show)


def _lines(row: dict[str, Any], scoring: str) -> Iterator[tuple[str, str, str]]:
    if row["error"]:
        yield row["path"], "", row["error"]
    elif row["predictions"]:
        for rank, guess in enumerate(row["predictions"]):
            yield (
                "" if rank else row["path"],
                format(guess["score"], ".6g" if scoring == "raw" else "6.1%"),
                guess["label"],
            )
    else:
        first = ", ".join(f"{value:.4f}" for value in row["embedding"][:_VALUES_SHOWN])
        yield row["path"], "", f"[{first}, ...] ({len(row['embedding'])} values)"
