"""Printing: users' text stays text on any terminal, and a result that is cut short is an error."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import click

from vit_deploy.errors import MachineLacks
from vit_deploy.summaries.text import inert


def echo(text: str = "", *, err: bool = False) -> None:
    click.echo(inert(text), err=err)


@contextmanager
def whole_stdout() -> Iterator[None]:
    """Python's own stdout raises on a character that it cannot encode and, unbuffered, drops what does not fit."""
    with redirect_stdout(io.StringIO()) as collected:
        yield
    stream = sys.stdout
    try:
        if not hasattr(stream, "buffer"):
            stream.write(collected.getvalue())
            return
        left = memoryview(collected.getvalue().replace("\n", os.linesep).encode(stream.encoding, "backslashreplace"))
        while left:
            left = left[stream.buffer.write(left) or 0 :]
        stream.flush()
    except BrokenPipeError:  # the reader has seen enough, which click handles
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python would try again as it exits
        raise MachineLacks(f"Cannot write the whole output: {error.strerror}.") from error
