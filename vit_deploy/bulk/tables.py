"""Rows to .parquet, .jsonl or .csv, in constant memory."""

import csv
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from vit_deploy.bulk.rows import Row
from vit_deploy.errors import BadInput, writing
from vit_deploy.images.batches import batched
from vit_deploy.system.files import publish, staging
from vit_deploy.system.packages import require

_ROW_GROUP = 1000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_destination(out: Path) -> None:
    """Everything that can be known to fail, before hours of work."""
    if out.suffix.lower() not in _WRITERS:
        raise BadInput(f"Cannot tell the format of {out}. End the name in .parquet, .jsonl or .csv.")
    with writing(out):
        if out.is_dir():
            raise BadInput(f"Cannot write {out}: it is a folder.")
    if out.suffix.lower() == ".parquet":
        require("pyarrow.parquet", "parquet")


def write_table(out: Path, rows: Iterable[Row], predictions: int) -> None:
    with staging(out) as folder, writing(out):
        _WRITERS[out.suffix.lower()](folder / out.name, rows, predictions)
        publish([folder / out.name], out.parent)


def _write_jsonl(path: Path, rows: Iterable[Row], predictions: int) -> None:
    with path.open("wb") as file:
        for row in rows:
            file.write(msgspec.json.encode(row.plain()) + b"\n")


def _write_csv(path: Path, rows: Iterable[Row], predictions: int) -> None:
    ranked = [f"{column}_{rank}" for rank in range(1, predictions + 1) for column in ("index", "label", "score")]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "error", *ranked, "embedding"])
        for row in rows:
            plain = row.plain()
            cells = [
                cell
                for guess in plain["predictions"] or ()
                for cell in (guess["index"], _not_a_formula(guess["label"], "'"), guess["score"])
            ]
            embedding = "" if row.embedding is None else msgspec.json.encode(plain["embedding"]).decode()
            writer.writerow([_not_a_formula(row.path, "./"), row.error, *(cells or [""] * len(ranked)), embedding])


def _not_a_formula(text: str, prefix: str) -> str:
    """A spreadsheet would run such a cell."""
    return prefix + text if text.startswith(_FORMULA_STARTS) else text


def _write_parquet(path: Path, rows: Iterable[Row], predictions: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    guess = pa.struct([("index", pa.int32()), ("label", pa.string()), ("score", pa.float32())])
    schema = pa.schema(
        {"path": pa.string(), "error": pa.string(), "predictions": pa.list_(guess), "embedding": pa.list_(pa.float32())}
    )
    pool = pa.system_memory_pool()  # Arrow's default one holds on to tens of megabytes that it has freed
    repeated = ["predictions.list.element.label"]  # a dictionary of anything else only wastes time
    # Opened here because Arrow reads some names as addresses of remote stores.
    with path.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=repeated, memory_pool=pool) as writer:
        for group in batched(rows, _ROW_GROUP):
            columns = (pa.array([getattr(row, f.name) for row in group], f.type, memory_pool=pool) for f in schema)
            writer.write_table(pa.table(list(columns), schema=schema))
            group.clear()  # before the next is read


_WRITERS: dict[str, Callable[[Path, Iterable[Row], int], None]] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_jsonl,
    ".csv": _write_csv,
}
