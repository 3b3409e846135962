"""Images inside Parquet files: as bytes, paths or Hugging Face's {bytes, path}, or lists of any of those."""

import os
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

from vit_deploy.bulk.rows import Entry, Part
from vit_deploy.images.formats import has_image_suffix
from vit_deploy.system.packages import require

_IMAGE_NAMES = ("image", "images", "img")
_BYTES_NAMES = ("bytes", "content")  # as Ray and Spark call them, beside a column of paths
_MASK_WORDS = ("mask", "depth", "segment", "annotation", "label")
_BYTES, _TEXT = ("binary", "large_binary", "binary_view"), ("string", "large_string", "string_view")
_ROWS_AT_ONCE = 16
_ROWS_SAMPLED = 64  # to tell a column of paths from other text


def list_parquet(file: IO[bytes], path: str, column: str | None) -> Iterator[Entry]:
    table, numbers = _open(file), count()
    if not table.metadata.num_rows:
        return
    column = _image_column(table, column)
    for group in range(table.num_row_groups):
        if _has_only_single_files(table, column, group):  # so listing need not read it
            for row in range(table.metadata.row_group(group).num_rows):
                yield Entry(f"{path}#{next(numbers)}", path, Part(group, row, column))
            continue
        for row, cell in enumerate(_cells(table, column, group)):
            name, value = f"{path}#{next(numbers)}", cell.as_py()
            for item, image in enumerate(value) if isinstance(value, list) else [(None, value)]:
                yield _entry(name if item is None else f"{name}.{item}", path, Part(group, row, column, item), image)


def parquet_has_images(file: IO[bytes], column: str | None) -> bool:
    """Paths count only in a named column, since tables of metadata and of results have them too."""
    schema = _open(file).schema_arrow
    return column in schema.names if column else any(_holds(field.type, _BYTES) for field in schema)


class ParquetReader:
    """Reads on from the last row that was asked for, so that a row group is read once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._table = _open(file)
        self._group, self._row = -1, -1
        self._cells: Iterator[Any] = iter(())
        self._value: Any = None

    def read(self, part: Part) -> bytes:
        if part.start != self._group or part.extent < self._row:
            self._group, self._row, self._cells = part.start, -1, _cells(self._table, part.column, part.start)
        if part.extent > self._row:
            cell = next(islice(self._cells, part.extent - self._row - 1, None), None)
            if cell is None:  # an earlier failure has ended the cells
                raise ValueError("its row group is damaged")
            self._row, self._value = part.extent, cell.as_py()
        content = _content(self._value if part.item is None else self._value[part.item])
        if not isinstance(content, bytes):
            raise ValueError("it is null")
        return content


def _open(file: IO[bytes]) -> Any:
    """Takes an open file, because Arrow reads some names as addresses of remote stores."""
    return require("pyarrow.parquet", "parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def _cells(table: Any, column: str, group: int) -> Iterator[Any]:
    for batch in table.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False):
        yield from batch.column(0)


def _content(image: Any) -> bytes | str | None:
    if isinstance(image, dict):
        return image.get("path") if image.get("bytes") is None else image["bytes"]
    return image


def _entry(name: str, path: str, part: Part, image: Any) -> Entry:
    content = _content(image)
    if not isinstance(content, str):
        return Entry(name, path, part)
    if "://" in content or "\0" in content:
        return Entry(name, path, part, f"Cannot read {name}: it is not a path, and addresses are not fetched.")
    return Entry(name, os.fspath(Path(path).parent / content))


def _has_only_single_files(table: Any, column: str, group: int) -> bool:
    """Whether the file's footer shows that no cell of the row group is a list or a path."""
    if str(table.schema_arrow.field(column).type) in _BYTES:
        return True
    metadata = table.metadata.row_group(group)
    chunks = map(metadata.column, range(metadata.num_columns))
    statistics = next((chunk.statistics for chunk in chunks if chunk.path_in_schema == f"{column}.bytes"), None)
    return statistics is not None and statistics.has_null_count and not statistics.null_count


def _holds(kind: Any, types: tuple[str, ...]) -> bool:
    """Whether an Arrow type is one of `types`, a list of them, or a struct with one as its bytes or path."""
    if str(kind).startswith("struct"):
        return any(field.name in ("bytes", "path") and str(field.type) in types for field in kind)
    return _holds(kind.value_type, types) if hasattr(kind, "value_type") else str(kind) in types


def _image_column(table: Any, asked: str | None) -> str:
    schema = table.schema_arrow
    if asked is not None and asked not in schema.names:
        raise ValueError(f"it has no column {asked!r}. Choose `column` from {', '.join(schema.names)}")
    column = _obvious_column(table) if asked is None else asked
    if not _holds(kind := schema.field(column).type, _BYTES + _TEXT):
        raise ValueError(f"its column {column!r} holds {kind}, not bytes or paths. Choose another `column`")
    return column


def _obvious_column(table: Any) -> str:
    """Returns the only column that may hold the images, or the only one of several that is named for them."""
    schema = table.schema_arrow
    with_bytes = [field.name for field in schema if _holds(field.type, _BYTES)]
    found = [name for name in schema.names if name in with_bytes or _may_hold_paths(table, name)]
    if not found:
        raise ValueError(f"none of its columns ({', '.join(schema.names)}) holds images as bytes or paths")
    likeliest = (
        [name for name in with_bytes if name.lower() == "image"]
        or [name for name in found if name.lower() in _IMAGE_NAMES or has_image_suffix(f".{name}")]
        or [name for name in with_bytes if name in _BYTES_NAMES]
        or found
    )
    if len(likeliest) > 1:
        raise ValueError(f"any of its columns {', '.join(found)} may hold the images. Name the right one in `column`")
    if any(word in likeliest[0].lower() for word in _MASK_WORDS):
        raise ValueError(f"its only column of images is {likeliest[0]!r}. If that is meant, name it in `column`")
    return likeliest[0]


def _may_hold_paths(table: Any, column: str) -> bool:
    if column.lower() in _IMAGE_NAMES:
        return True
    if not _holds(table.schema_arrow.field(column).type, _TEXT):
        return False
    values = next(table.iter_batches(_ROWS_SAMPLED, columns=[column], use_threads=False)).column(0).to_pylist()
    images = (image for value in values for image in (value if isinstance(value, list) else [value]))
    return any(has_image_suffix(str(_content(image))) for image in images)
