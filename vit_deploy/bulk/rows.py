"""What bulk prediction takes and gives."""

from typing import Any, NamedTuple

import numpy as np

Guess = tuple[int, str, float]  # index, label, score


class Part(NamedTuple):
    """An image inside a shard."""

    name: str  # of a tar file's member, or a Parquet file's row number; empty for the shard's own damage
    start: int  # a byte offset, or a row group
    extent: int  # a size, or a row of that group
    error: str | None = None


class File(NamedTuple):
    position: int  # in the job
    path: str  # as the user wrote it, then # and the part's name
    location: str  # the absolute path of the file, or of its shard
    stamp: str  # of that, when it was listed
    part: Part | None = None
    content: bytes | None = None  # for a worker that cannot reach the disk
    error: str | None = None  # why that content could not be read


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
