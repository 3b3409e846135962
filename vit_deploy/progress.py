"""Notes, which go to the `vit_deploy` logger, and progress, which only the command line shows."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[int], None]  # thread-safe; counts finished units


class Listener:
    def task(self, description: str, total: int | None) -> AbstractContextManager[Advance]:
        return nullcontext(lambda units: None)


logger = logging.getLogger("vit_deploy")
_listener = Listener()
_collected: ContextVar[list[str] | None] = ContextVar("collected notes", default=None)
_muted = ContextVar("notes are muted", default=False)


def note(text: str, level: int = logging.WARNING) -> None:
    if _muted.get():
        return
    if (notes := _collected.get()) is not None and text not in notes:
        notes.append(text)
    logger.log(level, text)


def inform(text: str) -> None:
    note(text, logging.INFO)


@contextmanager
def collecting() -> Iterator[None]:
    """Keep this thread's notes, so that a result can carry them however logging is set up."""
    token = _collected.set([])
    try:
        yield
    finally:
        _collected.reset(token)


@contextmanager
def muted() -> Iterator[None]:
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def collected() -> tuple[str, ...]:
    return tuple(_collected.get() or ())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    global _listener
    previous, _listener = _listener, listener
    try:
        yield
    finally:
        _listener = previous


def task(description: str, total: int | None = None) -> AbstractContextManager[Advance]:
    return _listener.task(description, total)


def track(items: Iterable[T], description: str) -> Iterator[T]:
    with task(description, len(items) if isinstance(items, Sized) else None) as advance:
        for item in items:
            yield item
            advance(1)
