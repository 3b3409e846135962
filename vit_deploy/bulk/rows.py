"""What bulk prediction takes and gives."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vit_deploy.artefact.spec import TensorSpec

Prediction = tuple[int, str, float]  # index, label, score

_RESERVED = ("path", "error", "predictions", "stamp")


class Part(NamedTuple):
    """Where an image is inside a shard."""

    start: int  # a byte offset, or a row group
    extent: int  # a size, or a row of that group
    column: str = ""
    item: int | None = None  # in a cell that holds a list


class Entry(NamedTuple):
    """An image as it is listed, or a shard's own damage."""

    name: str  # the path as the user wrote it; in a shard, then # and a member's name or a row's number
    path: str  # of the file that holds it
    part: Part | None = None
    error: str | None = None
    stamp: str | None = None  # of the shard that was listed, which may not be the one at `path` by now


class File(NamedTuple):
    """An entry as a worker gets it."""

    position: int  # in the job
    name: str
    location: str  # the absolute path of the file that holds it
    stamp: str  # that file's size and modification time, when it was listed
    part: Part | None = None
    error: str | None = None
    content: bytes | None = None  # for a worker that cannot reach the disk


class Answer(NamedTuple):
    """One file's result, as it is sent between processes and stored."""

    error: str | None = None
    predictions: list[Prediction] | None = None
    values: bytes | None = None  # of the chosen outputs, as one `Columns.record`


class Row(NamedTuple):
    path: str
    stamp: str  # changes when the image may have: its file's size and modification time, and its place in a shard
    answer: Answer


@dataclass(frozen=True)
class Columns:
    """What a row holds besides its path and its error."""

    top_k: int  # 0 for no predictions
    outputs: tuple[TensorSpec, ...]

    @cached_property
    def names(self) -> list[str]:
        """The column of each output."""
        return [f"output_{output.name}" if output.name in _RESERVED else output.name for output in self.outputs]

    @cached_property
    def arrays(self) -> list[str]:
        """The columns that hold arrays. Every table has the embedding's, if only with nulls."""
        return list(dict.fromkeys(["embedding", *self.names]))

    @cached_property
    def record(self) -> np.dtype[Any]:
        pairs = zip(self.names, self.outputs, strict=True)
        return np.dtype([(name, np.dtype(output.dtype).newbyteorder("<"), output.shape) for name, output in pairs])

    def plain(self, row: Row, convert: Callable[[np.ndarray], Any] | None = None) -> dict[str, Any]:
        """Returns the row in JSON's types, or with whatever `convert` makes of each output."""
        error, predictions, values = row.answer
        ranked = [
            {"index": index, "label": label, "score": float(f"{score:.9g}")}
            for index, label, score in predictions or ()
        ]
        cells = {"path": row.path, "error": error, "predictions": ranked or None} | dict.fromkeys(self.arrays)
        if values is not None:
            record = np.frombuffer(values, self.record)
            for name in self.names:
                cells[name] = (convert or _as_lists)(record[name][0, ...])
        return cells


def stamp_of(file: str | int) -> str:
    """Returns the size and modification time of a path or an open descriptor."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return ""  # reading it will say why
    return f"{status.st_size} {status.st_mtime_ns}"


def _as_lists(values: np.ndarray) -> Any:
    return nine_digits(values[None])[0] if values.dtype.kind == "f" else values.tolist()


def nine_digits(values: np.ndarray) -> list[Any]:
    """Nine digits give back the same float32, in half the text. Formatting values one by one is far slower."""
    wide = values.astype(np.float64)
    scale = 10.0 ** (8 - np.floor(np.log10(np.abs(wide), where=wide != 0, out=np.zeros_like(wide))))
    rounded: list[Any] = (np.rint(wide * scale) / scale).tolist()
    return rounded
