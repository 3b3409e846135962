from pathlib import Path
from typing import Any, NamedTuple

import click

from vit_deploy.cli.common import (
    PATH,
    Reply,
    command,
    decode_option,
    engine_option,
    print_table,
    run_options,
    wants_json,
)
from vit_deploy.cli.output import echo

_VALUES_SHOWN = 4


class _Summary(NamedTuple):
    shape: tuple[int, ...]
    text: str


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
    report = predict_as(None if wants_json() else _summary, engine, images, **options)

    def show() -> None:
        if report.rows is not None:
            header = ["Image", "Score", "Result"]
            if any(row.get("detections") for row in report.rows):
                header += ["Left", "Top", "Right", "Bottom"]
            print_table(header, (line for row in report.rows for line in _lines(row, report.scoring)))
        summary = f"{report.files:,} {'file' if report.files == 1 else 'files'} in {report.seconds:.1f} s"
        summary += f", {report.resumed:,} done earlier" if report.resumed else ""
        summary += f", {report.failed:,} skipped as unreadable" if report.failed else ""
        summary += f" ({', '.join(report.backends)})" if report.backends else ""
        echo(f"Wrote {report.out}: {summary}." if report.out else f"{summary}.", err=not report.out)
        if any(cell.shape for row in report.rows or () for cell in _arrays(row).values()):
            echo("For all the values, add --json or --out FILE.", err=True)

    return Reply(report, show)


def _lines(row: dict[str, Any], scoring: str) -> list[tuple[str, ...]]:
    spec = ".6g" if scoring == "raw" else "6.1%"
    results: list[tuple[str, ...]] = [("", row["error"])] if row["error"] else []
    results += [(format(guess["score"], spec), guess["label"]) for guess in row["predictions"] or ()]
    if isinstance(boxes := row.get("detections"), list):
        results += [_box_line(box) for box in boxes] or [("", "no boxes")]
    files = {name: cell for name, cell in row.items() if name not in ("path", "error") and isinstance(cell, str)}
    results += [("", f"{name}: {path}") for name, path in files.items()]
    results += [("", f"{name}: {cell.text}") for name, cell in _arrays(row).items()]
    return [("" if line else row["path"], *result) for line, result in enumerate(results)]


def _box_line(box: dict[str, Any]) -> tuple[str, ...]:
    corners = (str(round(box[name])) for name in ("xmin", "ymin", "xmax", "ymax"))
    return format(box["score"], "6.1%"), box["label"], *corners


def _arrays(row: dict[str, Any]) -> dict[str, _Summary]:
    return {name: cell for name, cell in row.items() if isinstance(cell, _Summary)}


def _summary(array: Any) -> _Summary:
    text = ", ".join(f"{value:.4g}" for value in array.flat[:_VALUES_SHOWN].tolist())
    if array.size > _VALUES_SHOWN:
        text = f"[{text}, ...] ({' x '.join(map(str, array.shape))} values)"
    return _Summary(array.shape, text)
