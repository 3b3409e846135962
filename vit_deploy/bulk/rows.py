"""What bulk prediction takes and gives."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vit_deploy.artefact.spec import FREE, TensorSpec
from vit_deploy.system.files import printable

Prediction = tuple[int, str, float]  # index, label, score
Box = tuple[int, str, float, float, float, float, float]  # as `BOX_FIELDS` names them

BOX_FIELDS = ("index", "label", "score", "xmin", "ymin", "xmax", "ymax")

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
    targets: tuple[str, ...] = ()  # the name of its file for each of `Columns.files`


class FileColumn(NamedTuple):
    """Each image gets a file in a folder, and the column holds that file's path."""

    name: str
    option: str  # that names the folder
    folder: Path  # as the user wrote it
    real: Path
    suffix: str
    outputs: tuple[str, ...]  # that the file shows


class Written(NamedTuple):
    name: str  # inside its column's folder
    stamp: str = ""
    content: bytes | None = None  # until it is written


class Answer(NamedTuple):
    """One file's result, as it is sent between processes and stored."""

    error: str | None = None
    predictions: list[Prediction] | None = None
    values: bytes | None = None  # of the chosen outputs, as one `Columns.record`
    shapes: list[tuple[int, ...]] | None = None  # of those outputs, if any follows the image's size
    detections: list[Box] | None = None  # empty for an image in which nothing was found
    files: list[Written] | None = None  # one for each of `Columns.files`


class Row(NamedTuple):
    path: str
    stamp: str  # changes when the image may have: its file's size and modification time, and its place in a shard
    answer: Answer


@dataclass(frozen=True)
class Columns:
    """What a row holds besides its path and its error."""

    top_k: int  # 0 for no predictions
    outputs: tuple[TensorSpec, ...]
    embedding: str | None = "embedding"  # the output that goes into the column of that name
    detector: str | None = None  # the output that gives the detections
    files: tuple[FileColumn, ...] = ()

    @cached_property
    def names(self) -> list[str]:
        """The column of each output."""
        reserved = {*_RESERVED, "embedding", *(("detections", *BOX_FIELDS) if self.detector else ())}
        reserved |= {name for file in self.files for name in (file.name, "file_stamps")}
        names = {output.name: f"output_{output.name}" for output in self.outputs if output.name in reserved}
        names[self.embedding or ""] = "embedding"
        return [names.get(output.name, output.name) for output in self.outputs]

    @cached_property
    def arrays(self) -> list[str]:
        """The columns that hold arrays. Every table has the embedding's, if only with nulls."""
        return list(dict.fromkeys(["embedding", *self.names]))

    @cached_property
    def are_ragged(self) -> bool:
        """Whether the rows' arrays differ in shape."""
        return any(FREE in output.shape for output in self.outputs)

    @cached_property
    def record(self) -> np.dtype[Any]:
        """That of every row, unless they `are_ragged`."""
        return self.record_of([tuple(max(side, 1) for side in output.shape) for output in self.outputs])

    def record_of(self, shapes: list[tuple[int, ...]] | None) -> np.dtype[Any]:
        if shapes is None:
            return self.record
        fields = zip(self.names, self.outputs, shapes, strict=True)
        return np.dtype([(name, np.dtype(output.dtype).newbyteorder("<"), shape) for name, output, shape in fields])

    def paths(self, answer: Answer) -> dict[str, str | None]:
        """Returns the cells of the columns that name files."""
        if answer.files is None:
            return {column.name: None for column in self.files}
        pairs = zip(self.files, answer.files, strict=True)
        return {column.name: printable(str(column.folder / file.name)) for column, file in pairs}

    def plain(self, row: Row, convert: Callable[[np.ndarray], Any] | None = None) -> dict[str, Any]:
        """Returns the row in JSON's types, or with whatever `convert` makes of each output."""
        answer = row.answer
        ranked = [_as_object(prediction) for prediction in answer.predictions or ()]
        cells: dict[str, Any] = {"path": row.path, "error": answer.error, "predictions": ranked or None}
        if self.detector:
            cells["detections"] = answer.detections and [_as_object(box) for box in answer.detections]
        cells |= self.paths(answer) | dict.fromkeys(self.arrays)
        if answer.values is not None:
            record = np.frombuffer(answer.values, self.record_of(answer.shapes))
            for name in self.names:
                cells[name] = (convert or _as_lists)(record[name][0, ...])
        return cells


def _as_object(found: Prediction | Box) -> dict[str, Any]:
    index, label, *numbers = found
    return dict(zip(BOX_FIELDS, (index, label, *(float(f"{number:.9g}") for number in numbers)), strict=False))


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
