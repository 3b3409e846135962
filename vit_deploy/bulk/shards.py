"""The images of a bulk job, loose or inside tar and Parquet shards: listing them, and reading any one of them."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from vit_deploy.bulk import tar
from vit_deploy.bulk.parquet import ParquetReader, list_parquet, parquet_has_images
from vit_deploy.bulk.rows import Entry, File, Part, stamp_of
from vit_deploy.errors import BadInput, BadInputImage
from vit_deploy.images.decode import Named, naming_failures, open_file
from vit_deploy.images.folders import files_under, is_image, is_image_or_array, walk_images
from vit_deploy.system.files import StrPath
from vit_deploy.system.packages import require

DAMAGE = Part(-1, -1)  # the entry stands for whatever of a shard could not be listed

_IN_A_SHARD = re.compile(
    rf"(.*?(?:{'|'.join(map(re.escape, (*tar.SUFFIXES, '.parquet')))}))#", re.IGNORECASE | re.DOTALL
)


def list_files(paths: Sequence[StrPath], column: str | None, arrays: bool = False) -> Iterator[str]:
    """Yields the named files, and each named folder's images or shards. With `arrays`, .npy files are images."""
    named = {os.path.realpath(path) for path in paths if is_shard(os.fspath(path))}
    found_parquet = False
    for path in walk_images(paths, lambda folder: _wanted_in(folder, named, column, arrays)):
        found_parquet = found_parquet or _is_parquet(path)
        yield path
    if column is not None and not found_parquet:
        raise BadInput(f"`column` is for Parquet files, and there is none with a column {column!r}.")


def entries_of(path: str, column: str | None, arrays: bool = False) -> Iterator[Entry]:
    """Yields the file itself, or a shard's images and then any damage to it."""
    if not is_shard(path):
        yield Entry(path, path)
        return
    if _is_parquet(path):
        require("pyarrow.parquet", "parquet")
    try:
        with naming_failures(path, None), open_file(path) as file:
            stamp = stamp_of(file.fileno())
            for entry in tar.list_tar(file, path, arrays) if _is_tar(path) else list_parquet(file, path, column):
                yield entry._replace(stamp=stamp) if entry.part else entry
    except BadInputImage as error:
        yield Entry(path, path, DAMAGE, str(error))


def shard_of(name: str) -> str | None:
    """Returns the shard that an entry's name leads into, if it has that form."""
    match = _IN_A_SHARD.match(name) if "#" in name else None
    return match[1] if match else None


class Reader:
    """Keeps the last shard open, as its images are asked for in order."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._open: dict[str, tar.TarReader | ParquetReader] = {}
        self._file: IO[bytes] | None = None

    def image(self, file: File) -> Named | BadInputImage:
        if file.error:
            return BadInputImage(file.error)
        if file.content is not None or file.part is None:
            return Named(file.location if file.content is None else file.content, file.name)
        try:
            with naming_failures(file.name, None):
                return Named(self._shard(file.location).read(file.part), file.name)
        except BadInputImage as error:
            return BadInputImage(str(error))  # without the traceback, whose frames hold the shard's buffers
        finally:  # after the reading, as the shard may be overwritten while it is open
            if self._file and stamp_of(self._file.fileno()) != file.stamp:
                raise BadInput(
                    f"{file.location} has changed since it was listed, so its images may have moved.\n"
                    "Run the same command again."
                )

    def with_content(self, file: File) -> File:
        """Returns the file with its bytes or its error, for a worker that cannot reach the disk."""
        image = self.image(file)
        try:
            if isinstance(image, BadInputImage):
                raise image
            with naming_failures(image, None), open_file(image) as opened:
                return file._replace(content=opened.read())
        except BadInputImage as error:
            return file._replace(error=str(error))

    def close(self) -> None:
        self._open.clear()
        self._file = None
        self._cleanup.close()

    def _shard(self, location: str) -> tar.TarReader | ParquetReader:
        if location not in self._open:
            self.close()
            self._file = file = self._cleanup.enter_context(open_file(location))
            self._open[location] = tar.TarReader(file) if _is_tar(location) else ParquetReader(file)
        return self._open[location]


def _wanted_in(folder: Path, named: set[str], column: str | None, arrays: bool) -> Callable[[str], bool]:
    """Chooses what a folder stands for. Of several kinds, one may be a teaser or a backup, and nothing says which."""

    def has_images(path: str) -> bool:
        try:
            with open_file(path) as file:
                return tar.tar_has_images(file, arrays) if _is_tar(path) else parquet_has_images(file, column)
        except Exception:  # listing it will say why
            return True

    def is_table_of_images(path: str) -> bool:
        return _is_parquet(path) and has_images(path)

    def first(kind: Callable[[str], bool]) -> str | None:
        return next(files_under(folder, kind), None)

    is_loose = is_image_or_array if arrays else is_image
    if not first(is_shard):
        return is_loose
    if column is not None and first(is_table_of_images):
        return is_table_of_images
    examples = {
        is_loose: first(is_loose),
        _is_tar: first(lambda path: _is_tar(path) and os.path.realpath(path) not in named and has_images(path)),
        is_table_of_images: first(lambda path: is_table_of_images(path) and os.path.realpath(path) not in named),
    }
    found = {kind: example for kind, example in examples.items() if example}
    if len(found) > 1:
        raise BadInput(
            f"{folder} holds images in more than one form, such as {' and '.join(found.values())}.\n"
            "Name the files or the subfolders that are meant, or move the others out of it."
        )
    return next(iter(found), None) or (is_table_of_images if first(is_table_of_images) else _is_tar)


def _is_tar(path: str) -> bool:
    return path.lower().endswith(tar.SUFFIXES)


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def is_shard(path: str) -> bool:
    return _is_tar(path) or _is_parquet(path)
