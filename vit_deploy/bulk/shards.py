"""Images inside WebDataset tar files and Parquet files: listing them, and reading any one of them."""

import os
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from vit_deploy.bulk.rows import File, Part
from vit_deploy.errors import BadInputImage
from vit_deploy.images import walk_images
from vit_deploy.images.decode import Named, naming_failures, open_file
from vit_deploy.images.folders import is_litter
from vit_deploy.images.formats import SUFFIXES
from vit_deploy.system.files import StrPath
from vit_deploy.system.packages import require

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_IMAGE_COLUMNS = ("img", *sorted(suffix[1:] for suffix in SUFFIXES))
_ROWS_AT_ONCE = 16
_MAX_BYTES = 1 << 30  # of one image, which is read whole


def list_images(paths: StrPath | Iterable[StrPath]) -> Iterator[tuple[str, Part | None]]:
    """A folder's shards count only if it has no loose images: beside those, they are backups and results."""
    for path in walk_images(paths, otherwise=(_is_tar, _is_parquet_of_images)):
        if not _is_tar(path) and not _is_parquet(path):
            yield path, None
            continue
        if _is_parquet(path):
            require("pyarrow.parquet", "parquet")
        try:
            with naming_failures(path, None), open_file(path) as file:
                part = None
                for part in _tar_parts(file, path) if _is_tar(path) else _parquet_parts(file):
                    yield path, part
                if part is None:
                    raise ValueError("it holds no images")
        except BadInputImage as error:  # it gets a row, after those that came before the damage
            yield path, Part("", -1, -1, str(error))


class Reader:
    """Keeps the last shard open, as its images are asked for in order."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._location: str | None = None
        self._shard: Any = None
        self._cursor: tuple[int, int, Iterator[Any]] | None = None  # a row group, its next row, and its cells

    def image(self, file: File) -> Named | BadInputImage:
        if error := file.error or (file.part and file.part.error):
            return BadInputImage(error)
        if file.content is not None or file.part is None:
            return Named(file.location if file.content is None else file.content, file.path)
        try:
            with naming_failures(file.path, None):
                return Named(self._read(file.location, file.part), file.path)
        except BadInputImage as failure:
            self.close()
            return failure

    def with_content(self, file: File) -> File:
        """For a worker that cannot reach the disk."""
        image = self.image(file)
        try:
            if isinstance(image, BadInputImage):
                raise image
            with naming_failures(image, None), open_file(image) as opened:
                return file._replace(content=opened.read())
        except BadInputImage as error:
            return file._replace(error=str(error))

    def close(self) -> None:
        self._location = self._shard = self._cursor = None
        self._cleanup.close()

    def _read(self, location: str, part: Part) -> bytes | str:
        if location != self._location:
            self.close()
            file = self._cleanup.enter_context(open_file(location))
            opened = tarfile.open(fileobj=file) if _is_tar(location) else _open_parquet(file)  # noqa: SIM115
            self._shard, self._location = self._cleanup.enter_context(opened), location
        if _is_tar(location):
            if part.extent > _MAX_BYTES:
                raise ValueError(f"it has {part.extent:,} bytes, and the limit is {_MAX_BYTES:,}")
            return _tar_bytes(self._shard, part.start, part.extent)
        cell = self._cell(part.start, part.extent).as_py()
        if isinstance(cell, dict) and cell["bytes"] is None and cell.get("path"):
            return os.fspath(Path(location).parent / cell["path"])  # a dataset that was saved without its files
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is None:
            raise ValueError("it is null")
        return bytes(content)

    def _cell(self, group: int, row: int) -> Any:
        if self._cursor is None or self._cursor[0] != group or self._cursor[1] > row:
            batches = self._shard.iter_batches(_ROWS_AT_ONCE, [group], [_image_column(self._shard)], use_threads=False)
            self._cursor = group, 0, (cell for batch in batches for cell in batch.column(0))
        _, position, cells = self._cursor
        for _ in range(row - position):
            next(cells)
        self._cursor = group, row + 1, cells
        return next(cells)


def _is_tar(path: str) -> bool:
    return path.lower().endswith(_TAR_SUFFIXES)


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def _is_parquet_of_images(path: str) -> bool:
    """One that cannot be opened counts, so that listing it says why."""
    if _is_parquet(path):
        with suppress(Exception), open_file(path) as file:
            return bool(_image_columns(_open_parquet(file)))
    return _is_parquet(path)


def _tar_parts(file: Any, path: str) -> Iterator[Part]:
    try:
        archive = tarfile.open(fileobj=file)  # noqa: SIM115
    except tarfile.ReadError as error:
        raise ValueError("it is not a tar file") from error
    with archive:
        end = 0
        for member in archive:
            end = member.offset_data + -(-member.size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
            names = [name for name in member.name.split("/") if name not in ("", ".")]
            if member.isdir() or Path(member.name).suffix.lower() not in SUFFIXES or any(map(is_litter, names)):
                continue
            holder = archive.getmember(member.linkname) if member.islnk() else member
            if holder.isfile() and not holder.issparse():
                yield Part("/".join(names), holder.offset_data, holder.size)
            else:
                yield Part(
                    "/".join(names), member.offset_data, 0, f"Cannot read {path}#{member.name}: it is not a plain file."
                )
        # tarfile stops without a word at a header that is damaged or missing.
        with suppress(tarfile.ReadError):
            if not any(_tar_bytes(archive, end, tarfile.BLOCKSIZE)):
                return
        raise ValueError(f"it is cut short or damaged after byte {end:,}")


def _tar_bytes(archive: tarfile.TarFile, start: int, size: int) -> bytes:
    member = tarfile.TarInfo()
    member.offset_data, member.size = start, size
    content = archive.extractfile(member)
    assert content
    return content.read()


def _open_parquet(file: Any) -> Any:
    """From an open file, because Arrow reads some names as addresses of remote stores."""
    return require("pyarrow.parquet", "parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def _parquet_parts(file: Any) -> Iterator[Part]:
    table, first = _open_parquet(file), 0
    _image_column(table)
    for group in range(table.num_row_groups):
        rows = table.metadata.row_group(group).num_rows
        yield from (Part(str(first + row), group, row) for row in range(rows))
        first += rows


def _image_columns(table: Any) -> list[str]:
    """Those that hold bytes, plainly or as Hugging Face datasets do."""

    def holds_bytes(kind: Any) -> bool:
        if str(kind).startswith("struct"):
            return any(field.name == "bytes" for field in kind)
        return str(kind) in ("binary", "large_binary", "binary_view")

    return [field.name for field in table.schema_arrow if holds_bytes(field.type)]


def _image_column(table: Any) -> str:
    found = _image_columns(table)
    if not found:
        raise ValueError(f"none of its columns ({', '.join(table.schema_arrow.names)}) holds images as bytes")
    named = [name for name in found if name.lower() == "image"] or [n for n in found if n.lower() in _IMAGE_COLUMNS]
    if len(named or found) > 1:
        raise ValueError(f"any of its columns {', '.join(found)} may hold the images. Name the right one 'image'")
    return (named or found)[0]
