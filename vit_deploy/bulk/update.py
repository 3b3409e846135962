"""What `update` takes from an earlier table. A row goes only when its image is gone from a place that was named."""

import os
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from vit_deploy import progress
from vit_deploy.bulk.journal import Journal
from vit_deploy.bulk.rows import Answer, File, Row, stamp_of
from vit_deploy.bulk.shards import shard_of
from vit_deploy.bulk.tables import REPLACE_IT, Origin, working_folder
from vit_deploy.errors import BadInput
from vit_deploy.system.files import StrPath, printable

_SAMPLED_ROWS = 8
_SCORE_TOLERANCE = 0.1  # backends differ by far less, and a softmax and a sigmoid by far more


class Update:
    def __init__(self, table: Path, journal: Journal, named: Sequence[StrPath], whole_shards: Iterable[str]) -> None:
        """`whole_shards` are those that were listed to their end, with no damage."""
        self._table, self._journal = table, journal
        self._real_folder = lru_cache(4096)(lambda folder: printable(os.path.realpath(_on_disk(folder))))
        spellings = (spell(path) for path in named for spell in (os.path.abspath, os.path.realpath))
        self._named = {Path(printable(path)) for path in spellings}
        self._whole_shards = {self._identity(printable(path)) for path in whole_shards}
        self._listed = self._kept = self._dropped = 0
        self._relative = self._found = self._unchanged = False  # whether any row with a relative path is so
        self._sample: dict[int, Answer] = {}  # some of the reused rows, by their files' positions

    def take(self, rows: Iterable[Row], recorded: Origin, run: Callable[[list[File]], dict[int, Answer]]) -> None:
        """Puts the rows that last into the journal, or raises and puts none. `run` answers files afresh."""
        with self._journal.indexed_by(self._identity):
            for row in rows:
                self._take_row(row)
            self._check_folder(recorded.get("folder"))
            if self._dropped and not self._listed and not self._kept:
                raise BadInput(
                    f"None of these images is in {self._table}, so `update` would drop all {self._dropped:,} of its "
                    f"rows.\n{REPLACE_IT}"
                )
            if "scoring" not in recorded and recorded["top_k"] != "0":
                self._check_scoring(run)
        if self._kept:
            progress.inform(f"Rows kept in {self._table} for images that this run did not read: {self._kept:,}.")
        if self._dropped:
            progress.note(f"Rows dropped from {self._table} because their images are gone: {self._dropped:,}.")

    def _take_row(self, row: Row) -> None:
        listed = self._journal.listed_as(self._identity(row.path))
        unchanged = [position for position, stamp in listed if stamp == row.stamp]
        if not self._unchanged and not os.path.isabs(row.path):  # noqa: PTH117
            now = stamp_of(_on_disk(_holder(row.path)))
            self._relative, self._found = True, self._found or bool(now)
            self._unchanged = bool(now) and (bool(unchanged) or row.stamp.split()[:2] == now.split())
        if listed:
            self._listed += 1
            if row.answer.error is None:
                self._reuse(row, unchanged, unreachable=[position for position, stamp in listed if not stamp])
        elif self._is_gone(row.path):
            self._dropped += 1
        else:
            self._kept += 1
            self._journal.keep(row, first=not self._listed)

    def _reuse(self, row: Row, unchanged: list[int], unreachable: list[int]) -> None:
        for position in unchanged:
            self._journal.reuse(position, row.answer)
            if len(self._sample) < _SAMPLED_ROWS:
                self._sample[position] = row.answer
        for position in unreachable:  # such as a link to a disk that is not mounted
            self._kept += 1
            self._journal.reuse(position, row.answer, stamp=row.stamp)

    def _identity(self, name: str) -> str:
        """Returns the same text however the path to the file's folder is spelt."""
        holder = shard_of(name) or name
        folder, file = os.path.split(holder)
        return os.path.join(self._real_folder(folder), file) + name[len(holder) :]  # noqa: PTH118

    def _is_gone(self, name: str) -> bool:
        holder = _holder(name)
        if self._identity(holder) in self._whole_shards:
            return True
        places = [Path(os.path.abspath(name)), Path(self._identity(holder))]  # noqa: PTH100
        was_named = any(not self._named.isdisjoint(place.parents) for place in places)
        return was_named and _is_missing(Path(_on_disk(holder)).absolute())

    def _check_folder(self, recorded: str | None) -> None:
        """From another folder, the same relative paths mean other files. The table may also have moved with them."""
        if not self._relative or self._unchanged or recorded == working_folder(self._table):
            return
        if recorded is None and not self._found:
            raise BadInput(
                f"None of the images in {self._table} is found from this folder.\n"
                f"Run the command where the table was made. {REPLACE_IT}"
            )
        if recorded is not None:
            folder = os.path.normpath(self._table.resolve().parent / recorded)
            raise BadInput(
                f"The paths in {self._table} start from {folder}, and from here they lead to none of its images.\n"
                f"Run the command in that folder. {REPLACE_IT}"
            )

    def _check_scoring(self, run: Callable[[list[File]], dict[int, Answer]]) -> None:
        """A table that does not record its scoring shows it in its scores."""
        differences = [
            max(abs(old[2] - new[2]) / max(abs(old[2]), 1) for old, new in zip(earlier, now, strict=True))
            for position, answer in run(self._journal.files_at(self._sample)).items()
            if (earlier := self._sample[position].predictions) and (now := answer.predictions)
        ]
        if differences and statistics.median(differences) > _SCORE_TOLERANCE:
            raise BadInput(f"{self._table} was made with another scoring.\n{REPLACE_IT}")
        if self._kept and not differences:
            raise BadInput(
                f"{self._table} does not record how its classes were scored.\n"
                "This once, also name some images that it already holds, so that their scores can be compared."
            )


def _holder(name: str) -> str:
    """Returns the file that a row's image is, or is inside."""
    shard = shard_of(name)
    return shard if shard and not os.path.lexists(_on_disk(name)) else name


def _on_disk(name: str) -> str:
    """Undoes `printable`, unless a file really has that name."""
    if "\\x" in name and not os.path.lexists(name):
        with suppress(UnicodeError):  # Windows has no such names
            return os.fsdecode(re.sub(rb"\\x([89a-f][0-9a-f])", lambda m: bytes([int(m[1], 16)]), name.encode()))
    return name


def _is_missing(path: Path) -> bool:
    """Returns whether a folder that can be read lacks it. Behind a broken link, nobody knows."""
    for place in (path, *path.parents):
        try:
            place.lstat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return False
        return place != path and bool(stamp_of(os.fspath(place)))
    return False
