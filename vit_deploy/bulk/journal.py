"""The files of a bulk job and their finished rows, in SQLite: constant memory, and whole after a kill."""

import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby, starmap
from operator import attrgetter
from pathlib import Path

import msgspec

from vit_deploy.bulk.rows import Answer, Entry, File, Part, Row, stamp_of
from vit_deploy.errors import BadInput, MachineLacks, writing
from vit_deploy.system.files import printable

_SCHEMA = """
CREATE TABLE IF NOT EXISTS job (setting TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS answers (location BLOB PRIMARY KEY, stamp TEXT, failed INTEGER, answer BLOB);
DROP TABLE IF EXISTS files;
CREATE TABLE files (
    position INTEGER PRIMARY KEY, name TEXT, location BLOB, stamp TEXT, place TEXT, part BLOB, error TEXT
);
DROP TABLE IF EXISTS identities;
CREATE TABLE identities (identity TEXT, position INTEGER, PRIMARY KEY (identity, position)) WITHOUT ROWID;
DROP TABLE IF EXISTS kept;
CREATE TABLE kept (is_first INTEGER, name TEXT, stamp TEXT, answer BLOB);
"""
_SAVE = "INSERT OR REPLACE INTO answers SELECT location, stamp, ?, ?, ? FROM files WHERE position = ?"
_PAGE = 256


def journal_path(out: Path) -> Path:
    out = Path(os.path.realpath(out)) if out.is_symlink() else out  # so that runs on one table find each other
    return out.with_name(f"{out.name}.progress")


@contextmanager
def open_journal(out: Path | None, settings: dict[str, str]) -> Iterator["Journal"]:
    """The journal beside `out`. It outlives the block only if that fails with work worth keeping."""
    path = journal_path(out) if out else None
    if path:
        with writing(out):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(out.stat().st_mode & 0o666 | 0o600 if out and out.exists() else 0o666)  # it holds the same rows
    # With no path, SQLite makes a temporary database, and deletes it itself.
    with _naming_failures(path), closing(sqlite3.connect(path or "", timeout=0)) as database:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")  # one run at a time, and no shared memory, so NFS works
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        database.executescript(_SCHEMA)
        if "checksum" not in (column[1] for column in database.execute("PRAGMA table_info(answers)").fetchall()):
            database.execute("ALTER TABLE answers ADD COLUMN checksum INTEGER")  # older journals have none
        database.create_function("crc32", 1, zlib.crc32)
        journal = Journal(database, path)
        try:
            journal.claim(settings)
            yield journal
        except BaseException:
            database.rollback()
            if not journal.has_answers():
                _remove(database, path)
            raise
        _remove(database, path)


def _remove(database: sqlite3.Connection, path: Path | None) -> None:
    database.close()
    if path:
        path.unlink(missing_ok=True)


@contextmanager
def _naming_failures(path: Path | None) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        if "locked" in str(error):
            raise BadInput(f"Another run is using {path}.\nWait for it, or choose another `out`.") from error
        cure = "Make room and run the same command again, which keeps any finished work."
        raise MachineLacks(
            f"Cannot write {path}: {error}.\n{cure}" if path else f"Cannot write a temporary file: {error}."
        ) from error
    except sqlite3.DatabaseError as error:
        raise BadInput(f"{path} is damaged ({error}).\nDelete it to start again.") from error


class Journal:
    """An answer is kept by the file's absolute path, and holds while its size and modification time do."""

    def __init__(self, database: sqlite3.Connection, path: Path | None) -> None:
        self._database = database
        self._path = path

    def has_answers(self) -> bool:
        return self._count("SELECT EXISTS (SELECT 1 FROM answers WHERE NOT failed)") > 0

    def claim(self, settings: dict[str, str]) -> None:
        """Records the job's settings, unless other ones have left answers. A missing setting counts as empty."""
        earlier = dict(self._database.execute("SELECT setting, value FROM job"))
        differing = [setting for setting, value in settings.items() if earlier.get(setting, "") != value]
        if differing and self.has_answers():
            raise self._another_job(f"with another {' and '.join(differing).replace('--top-k', '`top_k`')}")
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO job VALUES (?, ?)", settings.items())

    def set_files(self, entries: Iterable[Entry]) -> None:
        """Replaces the list of files."""
        with self._database:
            self._database.execute("DELETE FROM files")
            self._database.executemany("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?)", _records(entries))
            known = self._count("SELECT EXISTS (SELECT 1 FROM files JOIN answers USING (location) WHERE NOT failed)")
            if not known and self.has_answers():
                raise self._another_job("on other files")
            self._database.execute("DELETE FROM answers WHERE failed")  # the cause may have been put right
            self._database.execute("DELETE FROM answers WHERE checksum != crc32(CAST(ifnull(answer, '') AS BLOB))")

    @contextmanager
    def indexed_by(self, identity: Callable[[str], str]) -> Iterator[None]:
        """A transaction in which `listed_as` finds files by what `identity` makes of their names."""
        self._database.create_function("identity", 1, identity)
        with self._database:
            self._database.execute("INSERT INTO identities SELECT identity(name), position FROM files")
            yield

    def listed_as(self, identity: str) -> list[tuple[int, str]]:
        """Returns the position and the row's stamp of each such file. A shard may have several of one name."""
        query = "SELECT position, stamp || place FROM identities JOIN files USING (position) WHERE identity = ?"
        return self._database.execute(query, (identity,)).fetchall()

    def reuse(self, position: int, answer: Answer, stamp: str | None = None) -> None:
        """Takes an earlier table's answer for a file, and with `stamp` also the state in which the file then was."""
        if stamp is not None:
            self._database.execute("UPDATE files SET stamp = ? WHERE position = ?", (stamp, position))
        self._database.execute(_SAVE, _stored(position, answer))

    def keep(self, row: Row, *, first: bool) -> None:
        """Takes an earlier table's row for an image that is not listed. It goes before those that are, or after."""
        values = first, row.path, row.stamp, msgspec.msgpack.encode(row.answer)
        self._database.execute("INSERT INTO kept VALUES (?, ?, ?, ?)", values)

    def forget(self, is_whole: Callable[[Answer], bool]) -> None:
        """Drops the answers that are not whole any more, so that their files are run again."""
        decoder = msgspec.msgpack.Decoder(Answer)
        self._database.create_function("is_whole", 1, lambda answer: is_whole(decoder.decode(answer)))
        with self._database:
            self._database.execute("DELETE FROM answers WHERE answer IS NOT NULL AND NOT is_whole(answer)")

    def twins_by_case(self) -> tuple[str, str] | None:
        """Returns the names of two files whose paths differ only in case, if there are any."""
        self._database.create_function("folded", 1, lambda path: os.fsencode(os.fsdecode(path).casefold()))
        query = "SELECT min(name), max(name) FROM files GROUP BY folded(location) HAVING min(location) < max(location)"
        return self._database.execute(query).fetchone()

    def files_at(self, positions: Iterable[int]) -> list[File]:
        query = "SELECT position, name, location, stamp, part, error FROM files WHERE position = ?"
        return [_file(*self._database.execute(query, (position,)).fetchone()) for position in positions]

    def progress(self) -> tuple[int, int]:
        """Returns how many files there are, and how many of those are finished."""
        finished = self._count("SELECT count(*) FROM files JOIN answers USING (location, stamp)")
        return self._count("SELECT count(*) FROM files"), finished

    def unfinished(self) -> Iterator[File]:
        """Yields the files that have no answer. It reads a page at a time, as answers are saved in between."""
        query = """
            SELECT position, name, location, stamp, part, error FROM files LEFT JOIN answers USING (location, stamp)
            WHERE position > ? AND answer IS NULL ORDER BY position LIMIT ?
        """
        position = 0
        while page := self._database.execute(query, (position, _PAGE)).fetchall():
            yield from starmap(_file, page)
            position = page[-1][0]

    def save(self, answers: Iterable[tuple[int, Answer]]) -> None:
        with self._database:
            self._database.executemany(_SAVE, starmap(_stored, answers))

    def rows(self) -> Iterator[Row]:
        """Yields one row for each file, in the order of the files, between the rows that were kept."""
        listed = """
            SELECT name, stamp || place, answer FROM files LEFT JOIN answers USING (location, stamp) ORDER BY position
        """
        kept = "SELECT name, stamp, answer FROM kept WHERE {} ORDER BY rowid"
        decoder = msgspec.msgpack.Decoder(Answer)
        for query in (kept.format("is_first"), listed, kept.format("NOT is_first")):
            for name, stamp, answer in self._database.execute(query):
                if answer is None:
                    raise MachineLacks(f"No answer came back for {name}.\nRun the same command again.")
                yield Row(name, stamp, decoder.decode(answer))

    def _count(self, query: str) -> int:
        return int(self._database.execute(query).fetchone()[0])

    def _another_job(self, difference: str) -> BadInput:
        return BadInput(
            f"{self._path} holds the unfinished work of a run {difference}.\n"
            "Repeat that run's command to finish it, delete the file to start again, or choose another `out`."
        )


def _stored(position: int, answer: Answer) -> tuple[bool, bytes, int, int]:
    """SQLite would not notice damage inside a value."""
    encoded = msgspec.msgpack.encode(answer)
    return answer.error is not None, encoded, zlib.crc32(encoded), position


def _file(position: int, name: str, location: bytes, stamp: str, part: bytes | None, error: str | None) -> File:
    holder = os.fsdecode(location.partition(b"\0")[0])
    return File(position, name, holder, stamp, msgspec.msgpack.decode(part, type=Part) if part else None, error)


def _records(entries: Iterable[Entry]) -> Iterator[tuple[str, bytes, str, str, bytes | None, str | None]]:
    folder = os.getcwd()  # noqa: PTH109
    for path, of_one_file in groupby(entries, key=attrgetter("path")):
        location, stamp = os.fsencode(os.path.join(folder, path)), stamp_of(path)  # noqa: PTH118
        for name, _, part, error, listed_stamp in of_one_file:
            if part is None:  # where a Parquet cell names the file, the cell may come to name another
                key, place, stored = location, "" if name == path else f" {printable(path)}", None
            else:
                numbers = " ".join(str(number) for number in (part.start, part.extent, part.item) if number is not None)
                key, place, stored = location + f"\0{numbers}".encode(), f" {numbers}", msgspec.msgpack.encode(part)
            yield printable(name), key, listed_stamp or stamp, place, stored, error and printable(error)
