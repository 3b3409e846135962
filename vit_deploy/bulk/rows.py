"""What bulk prediction takes and gives."""

from typing import Any, NamedTuple

import numpy as np

Guess = tuple[int, str, float]  # index, label, score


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
    predictions: list[Guess] | None = None
    embedding: bytes | None = None  # little-endian float32


class Row(NamedTuple):
    path: str
    error: str | None
    predictions: list[Guess] | None
    embedding: np.ndarray | None

    @classmethod
    def of(cls, path: str, answer: Answer) -> "Row":
        embedding = None if answer.embedding is None else np.frombuffer(answer.embedding, "<f4")
        return cls(path, answer.error, answer.predictions, embedding)

    def plain(self) -> dict[str, Any]:
        """As JSON's types."""
        guesses = [
            {"index": index, "label": label, "score": float(f"{score:.9g}")}
            for index, label, score in self.predictions or ()
        ]
        embedding = None if self.embedding is None else nine_digits(self.embedding)
        return {"path": self.path, "error": self.error, "predictions": guesses or None, "embedding": embedding}


def nine_digits(values: np.ndarray) -> list[Any]:
    """Nine digits give back the same float32, in half the text. Formatting values one by one is far slower."""
    wide = values.astype(np.float64)
    scale = 10.0 ** (8 - np.floor(np.log10(np.abs(wide), where=wide != 0, out=np.zeros_like(wide))))
    rounded: list[Any] = (np.rint(wide * scale) / scale).tolist()
    return rounded
