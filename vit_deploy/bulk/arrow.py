"""Rows as the columns of an Arrow table, and back."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vit_deploy.bulk.rows import BOX_FIELDS, Answer, Columns, Row, Written


def schema_of(columns: Columns) -> Any:
    import pyarrow as pa

    box = list(zip(BOX_FIELDS, (pa.int32(), pa.string(), *[pa.float32()] * 5), strict=True))
    types = {"path": pa.string(), "error": pa.string(), "predictions": pa.list_(pa.struct(box[:3]))}
    if columns.detector:
        types["detections"] = pa.list_(pa.struct(box))
    types |= {file.name: pa.string() for file in columns.files}
    types["embedding"] = pa.list_(pa.float32())
    types |= {name: empty.type for name, empty in _nested_lists([], columns.record).items()}
    types["stamp"] = pa.string()
    if columns.files:
        types["file_stamps"] = pa.list_(pa.struct([("name", pa.string()), ("stamp", pa.string())]))
    return pa.schema(types)


def table_of(rows: Sequence[Row], columns: Columns, schema: Any, pool: Any) -> Any:
    import pyarrow as pa

    paths, stamps, answers = zip(*rows, strict=True)
    cells: dict[str, Sequence[Any]] = {"path": paths, "stamp": stamps, "embedding": [None] * len(rows)}
    cells["error"] = [answer.error for answer in answers]
    cells["predictions"] = [answer.predictions for answer in answers]
    if columns.detector:
        cells["detections"] = [answer.detections for answer in answers]
    if columns.files:
        files = [columns.paths(answer) for answer in answers]
        cells |= {file.name: [each[file.name] for each in files] for file in columns.files}
        cells["file_stamps"] = [answer.files and [file[:2] for file in answer.files] for answer in answers]
    arrays = {name: pa.array(cells[name], schema.field(name).type, memory_pool=pool) for name in cells}
    if columns.are_ragged:
        parts = [_nested_lists([answer.values], columns.record_of(answer.shapes)) for answer in answers]
        arrays |= {name: pa.concat_arrays([part[name] for part in parts], pool) for name in columns.names}
    else:
        arrays |= _nested_lists([answer.values for answer in answers], columns.record)
    return pa.table(arrays, schema=schema)


def rows_of(group: Any, columns: Columns) -> Iterator[Row]:
    if group["path"].null_count or group["stamp"].null_count:
        raise ValueError("a row has no path or no stamp")
    further = [*(["detections"] if columns.detector else ()), *(["file_stamps"] if columns.files else ())]
    values = _ragged_values(group, columns) if columns.are_ragged else _values(group, columns, None)
    for row in group.select(["path", "stamp", "error", "predictions", *further]).to_pylist():
        if row["error"] is not None:
            yield Row(row["path"], row["stamp"], Answer(row["error"]))
            continue
        if any(row[name] is None for name in further):
            raise ValueError("a row has neither an answer nor an error")
        files = row["file_stamps"] if columns.files else None
        answer = next(values)._replace(
            predictions=_as_tuples(row["predictions"]),
            detections=_as_tuples(row.get("detections")),
            files=files and [Written(**file) for file in files],
        )
        yield Row(row["path"], row["stamp"], answer)


def _as_tuples(objects: list[dict[str, Any]] | None) -> Any:
    return None if objects is None else [tuple(each.values()) for each in objects]


def _nested_lists(values: Sequence[bytes | None], record: np.dtype[Any]) -> dict[str, Any]:
    """Returns a column for each output, with a level of lists for each axis."""
    import pyarrow as pa

    if not record.names:
        return {}
    records = np.frombuffer(b"".join(filter(None, values)), record)
    missing, arrays = np.array([value is None for value in values], bool), {}
    for name in record.names:
        array = pa.array(records[name].ravel())
        for size in reversed(records[name].shape[1:]):
            array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
        arrays[name] = array.take(pa.array(np.cumsum(~missing) - 1, mask=missing)) if missing.any() else array
    return arrays


def _values(group: Any, columns: Columns, shapes: list[tuple[int, ...]] | None) -> Iterator[Answer]:
    """Yields the outputs of each row that has no error."""
    records = np.empty(group["error"].null_count, columns.record_of(shapes))
    for name in columns.names:
        array = group[name].drop_null()
        for _ in records[name].shape[1:]:
            array = array.flatten()
        records[name] = array.to_numpy(zero_copy_only=False).reshape(records[name].shape)
    return (Answer(values=record.tobytes() or None, shapes=shapes) for record in records)


def _ragged_values(group: Any, columns: Columns) -> Iterator[Answer]:
    for row in (group.slice(index, 1) for index in range(len(group))):
        if row["error"].null_count:
            pairs = zip(columns.names, columns.outputs, strict=True)
            yield from _values(row, columns, [_shape_of(row[name], len(output.shape)) for name, output in pairs])


def _shape_of(cell: Any, axes: int) -> tuple[int, ...]:
    shape = []
    for _ in range(axes):
        cell = cell.slice(0, 1).flatten()
        shape.append(len(cell))
    return tuple(shape)
