"""Shows the library's notes and progress on stderr."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    Task,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from vit_deploy import progress
from vit_deploy.cli.flags import with_flags
from vit_deploy.summaries.text import inert

_LOG_EVERY_S = 30


class _TimeLeft(TimeRemainingColumn):
    def render(self, task: Task) -> Text:
        return Text("") if task.time_remaining is None else super().render(task).append(" left")


class _Terminal(logging.Handler, progress.Listener):
    def __init__(self, bars: Progress) -> None:
        super().__init__()
        self._bars = bars
        self._last_logged = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.print(with_flags(record.getMessage()))

    def print(self, text: str) -> None:
        self._bars.console.print(inert(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    @contextmanager
    def task(self, description: str, total: int | None) -> Iterator[progress.Advance]:
        if self._bars.disable and not self._bars.tasks and description != self._last_logged:
            self._last_logged = description
            self.print(f"{description}...")  # a log file gets a line for each outermost step
        task = self._bars.add_task(inert(description), total=total)
        started = logged = monotonic()
        done = 0

        def advance(units: int) -> None:
            nonlocal logged, done
            self._bars.advance(task, units)
            done += units
            if self._bars.disable and total and 0 < done < total and (now := monotonic()) - logged > _LOG_EVERY_S:
                logged, left = now, timedelta(seconds=round((now - started) / done * (total - done)))
                self.print(f"{description}: {done:,} of {total:,}, {left} left")

        try:
            yield advance
        finally:
            self._bars.remove_task(task)


@contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True)
    count = TaskProgressColumn("{task.completed}/{task.total}")  # empty for a step with no total
    columns = TextColumn("{task.description}", markup=False), BarColumn(), count, TimeElapsedColumn(), _TimeLeft()
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2)
    terminal, logger = _Terminal(bars), progress.logger
    logger.setLevel(logging.INFO)
    logger.addHandler(terminal)
    logger.propagate = False  # some libraries give the root logger a handler as they are imported
    try:
        # Stdout is for the result alone, whatever other libraries print.
        with redirect_stdout(sys.stderr), bars, progress.listening(terminal), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: progress.note(f"Warning: {message}")
            yield
    finally:
        logger.removeHandler(terminal)
        logger.propagate = True
