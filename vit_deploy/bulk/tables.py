"""Rows to .parquet, .jsonl or .csv in constant memory, and back from Parquet."""

import csv
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from vit_deploy.bulk import arrow
from vit_deploy.bulk.rows import BOX_FIELDS, Columns, Row
from vit_deploy.errors import BadInput, writing
from vit_deploy.system.files import file_behind, printable, publish, staging
from vit_deploy.system.packages import require

Origin = dict[str, str]  # the model and the options that made a table's rows

REPLACE_IT = "Leave out `update` to replace it, or choose another `out`."

_ORIGIN_KEY = b"vit_deploy"
_GROUP_ROWS, _GROUP_BYTES = 1000, 32 << 20
_RAGGED_ROWS = 4  # that are read at once, as their sizes are not known before
_MAX_VALUES_IN_PARQUET, _MAX_VALUES_AS_TEXT = 1 << 22, 1 << 20  # for each image
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def is_parquet(out: Path | None) -> bool:
    return out is not None and out.suffix.lower() == ".parquet"


def check_destination(out: Path) -> None:
    """Raises for everything that can be known to fail, before hours of work."""
    if out.suffix.lower() not in _WRITERS:
        raise BadInput(f"Cannot tell the format of {out}. End the name in .parquet, .jsonl or .csv.")
    with writing(out):
        file_behind(out)
    if is_parquet(out):
        require("pyarrow.parquet", "parquet")


def check_row_size(columns: Columns, out: Path | None, shapes: list[tuple[int, ...]] | None = None) -> None:
    """`shapes` are one image's own, where they follow its size."""
    values = sum(abs(math.prod(shape)) for shape in shapes or [output.shape for output in columns.outputs])
    if values > (_MAX_VALUES_IN_PARQUET if is_parquet(out) else _MAX_VALUES_AS_TEXT):
        raise BadInput(
            f"A row of {', '.join(output.name for output in columns.outputs)} would hold {values:,} values. The limit "
            f"is {_MAX_VALUES_IN_PARQUET:,} in a .parquet file and {_MAX_VALUES_AS_TEXT:,} elsewhere.\n"
            "Choose fewer `outputs` or a smaller `size`, write masks and depth maps to files with `maps`, "
            "or read the outputs in Python with Model.stream."
        )


def write_table(out: Path, rows: Iterable[Row], columns: Columns, origin: Origin) -> None:
    with staging(file_behind(out)) as folder, writing(out):
        _WRITERS[out.suffix.lower()](folder / out.name, rows, columns, origin | {"folder": working_folder(out)})
        publish([folder / out.name], out.parent)


def working_folder(table: Path) -> str:
    """Returns where relative paths start, as seen from the table, so that the two can move together."""
    return seen_from(table, Path.cwd())


def seen_from(table: Path, folder: Path) -> str:
    try:
        return printable(Path(os.path.relpath(folder, table.resolve().parent)).as_posix())
    except ValueError:  # another drive
        return printable(folder.as_posix())


@contextmanager
def open_table(
    path: Path, columns: Columns, origin: Origin, same_model: str = ""
) -> Iterator[tuple[Origin, Iterator[Row]]]:
    """Yields what an earlier Parquet table records, and its rows, if the same model and options made it.

    `same_model` is another hash by which the table may know the model.
    """
    import pyarrow.parquet as pq

    with ExitStack() as stack:
        with _naming_damage(path):
            file = stack.enter_context(path.open("rb"))
            table = stack.enter_context(pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True))
            recorded = msgspec.json.decode((table.schema_arrow.metadata or {}).get(_ORIGIN_KEY, "{}"), type=Origin)
        if not recorded:
            raise BadInput(f"{path} does not record which model made it.\n{REPLACE_IT}")
        known = {
            "scoring": origin.get("scoring")
        } | recorded  # older tables lack it, and `Update` compares their scores
        if known.get("model") == same_model:
            known["model"] = origin["model"]
        known.pop("folder", None)
        if differing := [name for name in origin | known if (known.get(name) or "") != origin.get(name, "")]:
            options = (name if name in ("model", "scoring", "decoding") else f"`{name}`" for name in differing)
            names = " and ".join(options)
            raise BadInput(f"{path} was made with another {names}.\n{REPLACE_IT}")
        if table.schema_arrow != arrow.schema_of(columns):
            raise BadInput(f"The columns of {path} have been changed since it was written.\n{REPLACE_IT}")
        yield recorded, _all_rows(path, table, columns)


def _all_rows(path: Path, table: Any, columns: Columns) -> Iterator[Row]:
    count, at_once = 0, _RAGGED_ROWS if columns.are_ragged else _rows_per_group(columns)
    with _naming_damage(path):
        for group in table.iter_batches(at_once, use_threads=False):
            count += len(group)
            yield from arrow.rows_of(group, columns)
        if count != table.metadata.num_rows:
            raise ValueError(f"it gives {count:,} of its {table.metadata.num_rows:,} rows")


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (OSError, ValueError, pa.ArrowException, msgspec.MsgspecError) as error:
        raise BadInput(f"Cannot read {path}: {str(error).strip().rstrip('.')}.\n{REPLACE_IT}") from error


def _write_jsonl(path: Path, rows: Iterable[Row], columns: Columns, origin: Origin) -> None:
    with path.open("wb") as file:
        for row in rows:
            file.write(msgspec.json.encode(columns.plain(row)) + b"\n")


def _write_csv(path: Path, rows: Iterable[Row], columns: Columns, origin: Origin) -> None:
    """Each box gets a line, and an image with none gets one too. An image's arrays are on its first line alone."""
    ranked = [f"{column}_{rank}" for rank in range(1, columns.top_k + 1) for column in ("index", "label", "score")]
    found = ["detections", *BOX_FIELDS] if columns.detector else []
    files = [file.name for file in columns.files]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "error", *ranked, *found, *files, *(_not_a_formula(n, "'") for n in columns.arrays)])
        for row in map(columns.plain, rows):
            cells = [cell for each in row["predictions"] or () for cell in _csv_cells(each)] or [""] * len(ranked)
            paths = [row[name] and _not_a_formula(row[name], "./") for name in files]
            arrays = ["" if row[name] is None else msgspec.json.encode(row[name]).decode() for name in columns.arrays]
            for box in _csv_boxes(row["detections"]) if found else [[]]:
                writer.writerow([_not_a_formula(row["path"], "./"), row["error"], *cells, *box, *paths, *arrays])
                arrays = [""] * len(arrays)


def _csv_boxes(boxes: list[dict[str, Any]] | None) -> list[list[Any]]:
    if not boxes:
        return [["" if boxes is None else 0, *[""] * len(BOX_FIELDS)]]
    return [[len(boxes), *_csv_cells(box)] for box in boxes]


def _csv_cells(found: dict[str, Any]) -> list[Any]:
    return list((found | {"label": _not_a_formula(found["label"], "'")}).values())


def _not_a_formula(text: str, prefix: str) -> str:
    """Returns the text in a form that a spreadsheet would not run."""
    return prefix + text if text.startswith(_FORMULA_STARTS) else text


def _write_parquet(path: Path, rows: Iterable[Row], columns: Columns, origin: Origin) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = arrow.schema_of(columns).with_metadata({_ORIGIN_KEY: json.dumps(origin)})
    pool = pa.system_memory_pool()  # Arrow's default one holds on to tens of megabytes that it has freed
    repeated = [f"{name}.list.element.label" for name in ("predictions", "detections")]  # others gain nothing from it
    # Opened here because Arrow reads some names as addresses of remote stores.
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=repeated, memory_pool=pool, write_page_checksum=True) as writer,
    ):
        for group in _groups(rows):
            writer.write_table(arrow.table_of(group, columns, schema, pool))
            group.clear()  # before the next is read


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += len(row.answer.values or b"")
        if len(group) == _GROUP_ROWS or size > _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _rows_per_group(columns: Columns) -> int:
    return min(_GROUP_ROWS, 1 + _GROUP_BYTES // max(columns.record.itemsize, 1))


_WRITERS: dict[str, Callable[[Path, Iterable[Row], Columns, Origin], None]] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_jsonl,
    ".csv": _write_csv,
}
