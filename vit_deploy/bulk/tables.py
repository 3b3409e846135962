"""Rows to .parquet, .jsonl or .csv in constant memory, and back from Parquet."""

import csv
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from vit_deploy.bulk.rows import Answer, Columns, Row
from vit_deploy.errors import BadInput, writing
from vit_deploy.images.batches import batched
from vit_deploy.system.files import file_behind, printable, publish, staging
from vit_deploy.system.packages import require

Origin = dict[str, str]  # the model and the options that made a table's rows

REPLACE_IT = "Leave out `update` to replace it, or choose another `out`."

_ORIGIN_KEY = b"vit_deploy"
_GROUP_ROWS, _GROUP_BYTES = 1000, 32 << 20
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


def check_row_size(columns: Columns, out: Path | None) -> None:
    values = sum(math.prod(output.shape) for output in columns.outputs)
    if values > (_MAX_VALUES_IN_PARQUET if is_parquet(out) else _MAX_VALUES_AS_TEXT):
        raise BadInput(
            f"A row of {', '.join(output.name for output in columns.outputs)} would hold {values:,} values. The limit "
            f"is {_MAX_VALUES_IN_PARQUET:,} in a .parquet file and {_MAX_VALUES_AS_TEXT:,} elsewhere.\n"
            "Choose fewer `outputs`, export with a smaller `size`, or read them in Python with Model.stream."
        )


def write_table(out: Path, rows: Iterable[Row], columns: Columns, origin: Origin) -> None:
    with staging(file_behind(out)) as folder, writing(out):
        _WRITERS[out.suffix.lower()](folder / out.name, rows, columns, origin | {"folder": working_folder(out)})
        publish([folder / out.name], out.parent)


def working_folder(table: Path) -> str:
    """Returns where relative paths start, as seen from the table, so that the two can move together."""
    try:
        return printable(Path(os.path.relpath(Path.cwd(), table.resolve().parent)).as_posix())
    except ValueError:  # another drive
        return printable(Path.cwd().as_posix())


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
        if differing := [name for name in origin if known.get(name) != origin[name]]:
            names = " and ".join(name if name in ("model", "scoring") else f"`{name}`" for name in differing)
            raise BadInput(f"{path} was made with another {names}.\n{REPLACE_IT}")
        if table.schema_arrow != _schema(columns):
            raise BadInput(f"The columns of {path} have been changed since it was written.\n{REPLACE_IT}")
        yield recorded, _all_rows(path, table, columns)


def _all_rows(path: Path, table: Any, columns: Columns) -> Iterator[Row]:
    count = 0
    with _naming_damage(path):
        for group in table.iter_batches(_rows_per_group(columns), use_threads=False):
            count += len(group)
            yield from _rows_of(group, columns)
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
    ranked = [f"{column}_{rank}" for rank in range(1, columns.top_k + 1) for column in ("index", "label", "score")]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "error", *ranked, *(_not_a_formula(name, "'") for name in columns.arrays)])
        for row in map(columns.plain, rows):
            cells = [
                cell
                for each in row["predictions"] or ()
                for cell in (each["index"], _not_a_formula(each["label"], "'"), each["score"])
            ]
            arrays = ["" if row[name] is None else msgspec.json.encode(row[name]).decode() for name in columns.arrays]
            writer.writerow([_not_a_formula(row["path"], "./"), row["error"], *(cells or [""] * len(ranked)), *arrays])


def _not_a_formula(text: str, prefix: str) -> str:
    """Returns the text in a form that a spreadsheet would not run."""
    return prefix + text if text.startswith(_FORMULA_STARTS) else text


def _write_parquet(path: Path, rows: Iterable[Row], columns: Columns, origin: Origin) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = _schema(columns).with_metadata({_ORIGIN_KEY: json.dumps(origin)})
    pool = pa.system_memory_pool()  # Arrow's default one holds on to tens of megabytes that it has freed
    repeated = ["predictions.list.element.label"]  # a dictionary of anything else only wastes time
    # Opened here because Arrow reads some names as addresses of remote stores.
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=repeated, memory_pool=pool, write_page_checksum=True) as writer,
    ):
        for group in batched(rows, _rows_per_group(columns)):
            paths, stamps, answers = zip(*group, strict=True)
            errors, predictions, values = zip(*answers, strict=True)
            cells = {"path": paths, "error": errors, "predictions": predictions, "stamp": stamps}
            cells["embedding"] = (None,) * len(group)
            arrays = {name: pa.array(cells[name], schema.field(name).type, memory_pool=pool) for name in cells}
            writer.write_table(pa.table(arrays | _nested_lists(values, columns), schema=schema))
            group.clear()  # before the next is read


def _schema(columns: Columns) -> Any:
    import pyarrow as pa

    prediction = pa.struct([("index", pa.int32()), ("label", pa.string()), ("score", pa.float32())])
    types = {"path": pa.string(), "error": pa.string(), "predictions": pa.list_(prediction)}
    types["embedding"] = pa.list_(pa.float32())
    types |= {name: empty.type for name, empty in _nested_lists([], columns).items()}
    return pa.schema(types | {"stamp": pa.string()})


def _nested_lists(values: Sequence[bytes | None], columns: Columns) -> dict[str, Any]:
    """Returns a column for each output, with a level of lists for each axis."""
    import pyarrow as pa

    if not columns.outputs:
        return {}
    records = np.frombuffer(b"".join(filter(None, values)), columns.record)
    missing, arrays = np.array([value is None for value in values], bool), {}
    for name in columns.names:
        array = pa.array(records[name].ravel())
        for size in reversed(records[name].shape[1:]):
            array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
        arrays[name] = array.take(pa.array(np.cumsum(~missing) - 1, mask=missing)) if missing.any() else array
    return arrays


def _rows_of(group: Any, columns: Columns) -> Iterator[Row]:
    if group["path"].null_count or group["stamp"].null_count:
        raise ValueError("a row has no path or no stamp")
    errors = group["error"].to_pylist()
    records = np.empty(errors.count(None), columns.record)
    for name in columns.names:
        array = group[name].drop_null()
        for _ in records[name].shape[1:]:
            array = array.flatten()
        records[name] = array.to_numpy(zero_copy_only=False).reshape(records[name].shape)
    values = (record.tobytes() or None for record in records)
    others = (group[name].to_pylist() for name in ("path", "stamp", "predictions"))
    for error, path, stamp, ranked in zip(errors, *others, strict=True):
        predictions = ranked and [(each["index"], each["label"], each["score"]) for each in ranked]
        yield Row(path, stamp, Answer(None, predictions, next(values)) if error is None else Answer(error))


def _rows_per_group(columns: Columns) -> int:
    return min(_GROUP_ROWS, 1 + _GROUP_BYTES // max(columns.record.itemsize, 1))


_WRITERS: dict[str, Callable[[Path, Iterable[Row], Columns, Origin], None]] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_jsonl,
    ".csv": _write_csv,
}
