"""A server's log. Lines that cannot be written are lost, so that a log which is full or closed never stops it."""

import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from queue import Full, Queue
from typing import Any, TextIO

import click

_WAITING_WRITES = 1_000
_LAST_WRITES_S = 1.0


def with_lossy_log(command: click.Command) -> click.Command:
    """Makes a log of the command's stderr, and of its stdout unless that is for a JSON result."""
    run = command.callback
    assert run

    def run_with_log(**options: Any) -> None:
        with ExitStack() as stack:
            if not options["as_json"]:
                stack.enter_context(redirect_stdout(stack.enter_context(lossy(sys.stdout))))
            stack.enter_context(redirect_stderr(stack.enter_context(lossy(sys.stderr))))
            run(**options)

    command.callback = run_with_log
    return command


@contextmanager
def lossy(stream: TextIO | None) -> Iterator[TextIO]:
    """Yields a stream to the same file, whose writes neither wait nor fail. Python has None for one that is closed."""
    if stream is None:
        descriptor, encoding = os.open(os.devnull, os.O_WRONLY), None
    else:
        try:
            descriptor, encoding = stream.fileno(), stream.encoding
        except io.UnsupportedOperation:  # it is in memory
            yield stream
            return
    file: Any = _LossyFile(descriptor)
    try:
        yield io.TextIOWrapper(file, encoding, "backslashreplace", write_through=True)
    finally:
        file.finish()


class _LossyFile(io.RawIOBase):
    """A thread does the writing, because a pipe that nobody reads holds up its writer for ever."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waiting: Queue[bytes | None] = Queue(_WAITING_WRITES)
        self._writer = threading.Thread(target=self._write_all, name="vit-deploy-log", daemon=True)
        self._writer.start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        with suppress(Full):
            self._waiting.put_nowait(bytes(data))
        return len(data)

    def finish(self) -> None:
        with suppress(Full):
            self._waiting.put(None, timeout=_LAST_WRITES_S)
            self._writer.join(_LAST_WRITES_S)

    def _write_all(self) -> None:
        while (data := self._waiting.get()) is not None:
            with suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]
