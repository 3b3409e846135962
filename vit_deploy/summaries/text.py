"""A summary is a run of lines and tables. Users' text stays text in them, on any terminal."""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

_CONTROL = re.compile("[\\x00-\\x09\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069]")  # the last ones reorder text
NEVER_WRAPPED = 400  # columns


class Table(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Sequence[object]]


class Prose(str):
    """A line of our own that names options, which the command line spells as flags."""

    __slots__ = ()


Summary = Iterable[str | Table]


def inert(text: str) -> str:
    """File and class names may hold what a terminal would obey."""
    from vit_deploy.system.files import printable

    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), printable(text))


def as_text(summary: Summary, width: int = NEVER_WRAPPED, spell: Callable[[str], str] = str) -> str:
    def lines(part: str | Table) -> str:
        if isinstance(part, Table):
            return _laid_out(part, width)
        return inert(spell(part) if isinstance(part, Prose) else part)

    return "\n".join(map(lines, summary))


def _laid_out(table: Table, width: int) -> str:
    """Cells are plain text, never markup, and are never cut short."""
    from rich import console, text
    from rich import table as tables

    grid = tables.Table(box=None, pad_edge=False, show_header=any(table.header))
    for title in table.header:
        grid.add_column(text.Text(title), overflow="fold")
    for row in table.rows:
        grid.add_row(*(text.Text(inert(str(cell))) for cell in row))
    console.Console(file=(page := io.StringIO()), width=width, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())
