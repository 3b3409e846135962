"""Tells a live source of images, such as a camera, from one that has them ready."""

from collections.abc import Iterable, Iterator
from time import perf_counter, thread_time
from typing import TypeVar

from vit_deploy.images.batches import batched

T = TypeVar("T")

_ALLOWED_S = 0.004  # of waiting for each image, on average: no camera is so fast, and no disk so slow
_SLACK_S = 0.010  # beyond that, in all
_PROOF = 8  # images in a row that come without waiting


def paced_batches(items: Iterable[T], size: int, live: bool | None) -> Iterator[tuple[list[T], bool]]:
    """Yields batches, each with whether it must be answered before the source is asked for more.

    Unless `live` says, a source counts as live until it has proved fast, and again whenever it makes us wait. It stays
    on the caller's thread, to which its database cursor or its CUDA stream may be tied. If it fails, what it gave
    before comes first.
    """
    if live is not None:
        return ((batch, live) for batch in batched(items, 1 if live else size))
    return _by_its_pace(iter(items), size)


def _by_its_pace(source: Iterator[T], size: int) -> Iterator[tuple[list[T], bool]]:
    batch: list[T] = []
    overdue, prompt = 0.0, 0
    while True:
        start = _idle_time()
        try:
            batch.append(next(source))
        except StopIteration:
            break
        except Exception:
            if batch:
                yield batch, False
            raise
        overdue, prompt = max(overdue + _idle_time() - start - _ALLOWED_S, 0), prompt + 1
        if overdue > _SLACK_S:
            overdue, prompt = 0, 0
        if (at_once := prompt <= _PROOF) or len(batch) == size:
            yield batch, at_once
            batch = []
    if batch:
        yield batch, False


def _idle_time() -> float:
    """A clock that stands while this thread computes. A source that decodes a video is busy, and not live."""
    return perf_counter() - thread_time()
