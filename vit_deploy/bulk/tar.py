"""Images inside WebDataset tar files."""

import lzma
import os
import sqlite3
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import IO

from vit_deploy.bulk.rows import Entry, Part
from vit_deploy.images.formats import has_image_suffix, starts_as_image

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_MAX_BYTES = 1 << 30  # of one image, which is read whole
_MAX_ENDING = tarfile.RECORDSIZE + tarfile.BLOCKSIZE  # two blocks of zeros, padded to a whole record


def list_tar(file: IO[bytes], path: str, arrays: bool) -> Iterator[Entry]:
    """Yields the images, and then raises for any damage that may hide more. A failed checksum gives no images."""
    # Members wait in a temporary database for the checksum, which comes last. Hard links are looked up there too.
    with _open(file) as archive, closing(sqlite3.connect("")) as members:
        members.executescript("CREATE TABLE members (name, is_image, start, size); CREATE INDEX i ON members (name)")
        with suppress(tarfile.ReadError, EOFError, OSError, lzma.LZMAError, zlib.error):  # its end then shows it
            for member in _members(archive):
                place = _place(member, members)
                is_image = _is_image(archive, member.name, *place, arrays=arrays)
                members.execute("INSERT INTO members VALUES (?, ?, ?, ?)", (os.fsencode(member.name), is_image, *place))
        damage = _damage(archive)
        files, images = members.execute("SELECT count(*), sum(is_image) FROM members").fetchone()
        for stored, start, size in members.execute("SELECT name, start, size FROM members WHERE is_image"):
            name = f"{path}#{'/'.join(part for part in os.fsdecode(stored).split('/') if part not in ('', '.'))}"
            error = f"Cannot read {name}: it is not a plain file." if size is None else None
            yield Entry(name, path, Part(start, size or 0), error)
    if damage or (files and not images):
        raise ValueError(damage or "it holds files, but no images")


def tar_has_images(file: IO[bytes], arrays: bool) -> bool:
    with _open(file) as archive:
        members = _members(archive)
        return any(_is_image(archive, each.name, each.offset_data, each.size, arrays=arrays) for each in members)


class TarReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._archive = _open(file)

    def read(self, part: Part) -> bytes:
        if part.extent > _MAX_BYTES:
            raise ValueError(f"it has {part.extent:,} bytes, and the limit is {_MAX_BYTES:,}")
        return _content(self._archive, part.start, part.extent).read()


def _open(file: IO[bytes]) -> tarfile.TarFile:
    try:
        return tarfile.open(fileobj=file)
    except tarfile.ReadError as error:
        raise ValueError("it is not a tar file") from error


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
        if not member.isdir():
            yield member


def _place(member: tarfile.TarInfo, earlier: sqlite3.Connection) -> tuple[int, int | None]:
    """Returns where a member's bytes start, and how many there are: None if it is not a plain file."""
    if member.islnk():
        query = "SELECT start, size FROM members WHERE name = ? ORDER BY rowid DESC"
        if target := earlier.execute(query, (os.fsencode(member.linkname),)).fetchone():
            return target
    return member.offset_data, member.size if member.isfile() and not member.issparse() else None


def _is_image(archive: tarfile.TarFile, name: str, start: int, size: int | None, *, arrays: bool) -> bool:
    """Goes by the name or else the content, as in a folder. macOS names its resource forks after their files."""
    is_fork = name.rpartition("/")[2].startswith("._") or "__MACOSX/" in name
    if (has_image_suffix(name) or (arrays and name.lower().endswith(".npy"))) and not is_fork:
        return True
    return size is not None and starts_as_image(_content(archive, start, size))


def _content(archive: tarfile.TarFile, start: int, size: int) -> IO[bytes]:
    member = tarfile.TarInfo()
    member.offset_data, member.size = start, size
    content = archive.extractfile(member)
    assert content
    return content


def _damage(archive: tarfile.TarFile) -> str | None:
    """Says what follows the last member, unless that is the archive's end. tarfile stops silently at anything."""
    stream, end = archive.fileobj, archive.offset
    cut_short = f"it is cut short or damaged after byte {end:,}"
    try:
        stream.seek(end)
        ending = stream.read(_MAX_ENDING + 1)
        while stream.read(1 << 20):  # to a compressed stream's checksum
            pass
    except EOFError:
        return cut_short
    if len(ending) < tarfile.BLOCKSIZE or any(ending[: tarfile.BLOCKSIZE]):
        return cut_short
    if any(ending) or len(ending) > _MAX_ENDING:
        return (
            f"it goes on after a block of zeros at byte {end:,}, so it is damaged, or is several tar files joined. "
            "Unpack joined ones with tar --ignore-zeros, or pass them separately"
        )
    return None
