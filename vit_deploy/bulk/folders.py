"""The folders of `maps` and `plot`: a name of its own for each image's file, written whole and never over an input."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from vit_deploy.bulk.rows import Answer, File, FileColumn, Written, stamp_of
from vit_deploy.errors import BadInput, writing
from vit_deploy.system.files import StrPath, printable, staging

_LONGEST_NAME = 240  # bytes; file systems take 255, and a suffix follows
_UP = "_"  # stands for ".."


class Folders(NamedTuple):
    """Each file is written in a scratch folder first. A worker that sees those shares this machine's disk."""

    columns: tuple[FileColumn, ...] = ()
    scratch: tuple[Path, ...] = ()  # one for each column

    def are_in_reach(self) -> bool:
        return all(folder.is_dir() for folder in self.scratch)

    def ignore_case(self) -> bool:
        return any(folder.with_name(folder.name.upper()).exists() for folder in self.scratch)

    def named(self, file: File) -> File:
        """Returns the file with the names that it gets in the folders."""
        return file._replace(targets=tuple(_name_in(column.real, file) + column.suffix for column in self.columns))

    def stored(self, answer: Answer) -> Answer:
        """Writes the files that the answer carries, and returns it with their stamps instead."""
        if not answer.files:
            return answer
        places = zip(self.columns, self.scratch, answer.files, strict=True)
        return answer._replace(files=[_stored(*place) for place in places])

    def hold(self, answer: Answer) -> bool:
        """Whether an earlier answer's files are still as they were written. Another run may have replaced them."""
        pairs = zip(self.columns, answer.files or (), strict=False)
        return all(stamp_of(os.fspath(column.real / file.name)) == file.stamp for column, file in pairs)


NO_FOLDERS = Folders()


@contextmanager
def open_folders(columns: tuple[FileColumn, ...]) -> Iterator[Folders]:
    with ExitStack() as stack:
        yield Folders(columns, tuple(stack.enter_context(staging(column.real / "files")) for column in columns))


def check_folders(columns: Sequence[FileColumn], named: Sequence[StrPath]) -> None:
    """Raises for a folder whose files the next run would take for images."""
    for column in columns:
        if column.real.exists() and not column.real.is_dir():
            raise BadInput(f"`{column.option}` takes a folder, and {column.folder} is a file.")
        for path in named:
            if column.real.is_relative_to(os.path.realpath(path)):
                raise BadInput(
                    f"{column.folder} is among the images in {path}, so its files would be taken for images.\n"
                    f"Give `{column.option}` a folder outside {path}, or name the images themselves."
                )
    for path in named:
        check_outside(columns, path)


def check_outside(columns: Sequence[FileColumn], path: StrPath) -> None:
    for column in columns:
        if Path(os.path.realpath(path)).is_relative_to(column.real):
            raise BadInput(
                f"The input {path} is inside {column.folder}, where it could be replaced.\n"
                f"Give `{column.option}` a folder of its own."
            )


def _stored(column: FileColumn, scratch: Path, file: Written) -> Written:
    if file.content is None:
        return file
    target, partial = column.real / file.name, scratch / uuid.uuid4().hex
    if not Path(os.path.realpath(target.parent)).is_relative_to(column.real):
        raise BadInput(
            f"A link leads {column.folder / file.name} out of {column.folder}, where it could replace an image.\n"
            f"Remove the link, or give `{column.option}` another folder."
        )
    with writing(column.folder / file.name):
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(file.content)
        partial.replace(target)
    return Written(file.name, stamp_of(os.fspath(target)))


def _name_in(folder: Path, file: File) -> str:
    """Returns the image's path from the folder's parent. It keeps its suffix, as cat.jpg and cat.png may both exist."""
    parent, name = os.path.split(file.location)
    if not file.part and not os.path.lexists(file.name):  # it was in memory, and its file is a temporary one
        return _plain(Path(file.name).name)
    parts = [*_way(folder.parent, parent), _plain(name)]
    if file.part:  # a tar file may have several members of one name, and their offsets tell them apart
        inside = file.name.rpartition("#" if file.part.column else "/")[2].rpartition("#")[2].replace("\\", "_")
        parts.append(_plain(inside if file.part.column else f"{file.part.start}-{inside}"))
    return "/".join(parts)


@lru_cache(maxsize=256)
def _way(start: Path, folder: str) -> tuple[str, ...]:
    path = Path(os.path.realpath(folder) if ".." in Path(folder).parts else folder)  # a link may come before it
    try:
        parts = Path(os.path.relpath(path, start)).parts
    except ValueError:  # another drive
        parts = (*[".."] * len(start.parts), _hashed(path.drive), *path.parts[1:])
    return tuple(_UP if part == ".." else _plain(part) for part in parts)


def _plain(name: str) -> str:
    """Returns a name that is UTF-8, short enough, not `_UP`, and different for different names."""
    if not name.strip(_UP):
        name += _UP
    text = printable(name)
    if text == name and len(text.encode()) <= _LONGEST_NAME:
        return name
    start = text.replace("\\", "").encode()[: _LONGEST_NAME - 20].decode(errors="ignore")
    return f"{start}-{_hashed(name)}"


def _hashed(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
