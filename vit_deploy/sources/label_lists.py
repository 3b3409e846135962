"""What people write around a list of labels. Zero-shot labels have no class count that would show a misreading."""

import csv
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

from vit_deploy.errors import BadInput

_COMMENT = re.compile(r'\s*"?(#+|//)\s+[^\s,;|]|```')  # "#1 fan", "#sunset" and "#" are names
_HEADER = re.compile(
    r"((class|label|category|display|candidate|text|zero.?shot)[ _-]?)?"
    r"(names?|class(es)?|labels?|categor(y|ies)|prompts?|tags?|captions?|descriptions?|texts?)",
    re.IGNORECASE,
)
_SURE_HEADER = re.compile(r".*(names?|class(es)?|labels?|categor(y|ies)|prompts?)", re.IGNORECASE)
_BULLET = re.compile(r"([-*\u2022]|[0-9]{1,6}[.)])\s+")
_RULE = re.compile(r"[-=_*~]{3,}")
_FOOTER = re.compile(r"(grand |sub)?totals?\b\W*[0-9]*|\(?[0-9]+ (rows?|labels|classes)\b.*", re.IGNORECASE)
_MOST_TITLES = 5


def without_comments(text: str) -> str:
    """Returns the text less its comment lines, and less the blank lines above what is left."""
    return "\n".join(line for line in text.split("\n") if not _COMMENT.match(line)).lstrip("\n")


def below_titles(rows: list[list[str]]) -> list[list[str]]:
    """Returns a table of several columns from its header on, if rows of one cell stand above that."""
    rest = list(dropwhile(lambda row: sum(map(bool, row)) == 1, rows))
    return rest if rest and any(map(_HEADER.fullmatch, rest[0])) else rows


def labels_in(cells: list[str], text: str, path: Path, *, is_table: bool) -> list[str]:
    """Returns the labels in the one column that was read from `text`, or raises for a line that may be none."""
    blocks = [block for block in re.split(r'\n(?:[ \t,;|"]*\n)+', text.strip()) if not re.fullmatch("sep=.", block)]
    above_a_gap = len(blocks[0].split("\n")) if len(blocks) > 1 else 0
    if is_table and (header := _header_row(cells, above_a_gap)) is not None:
        cells = cells[header + 1 :]
    elif 0 < above_a_gap < min(_MOST_TITLES, len(cells) - above_a_gap) and len(blocks) == 2:
        raise _doubt(path, cells[0], "a title, as a blank line sets it apart")
    elif title := next(filter(_is_sure_header, cells[: min(_MOST_TITLES, len(cells) - 1)]), None):
        raise _doubt(path, title, "a header")
    for cell in cells:
        if cell.endswith(":") or _RULE.fullmatch(cell) or re.fullmatch(r"\[.+\]", cell):
            raise _doubt(path, cell, "a heading")
        if cell.startswith("#") and len(cell) > 1 and not all(each.startswith("#") for each in cells):
            raise _doubt(path, cell, "a comment")
        if re.search(r"\s#\s", cell):
            raise _doubt(path, cell, "a label with a comment")
    if all(map(_BULLET.match, cells)):
        cells = [_BULLET.sub("", cell, count=1) for cell in cells]
    elif any(map(_BULLET.match, cells)) and all(map(_BULLET.match, cells[1:])):
        raise _doubt(path, cells[0], "a title")
    if is_table:
        return cells
    if all(cell.endswith(",") for cell in cells[:-1]) and len(cells) > 1:  # one list, on several lines
        return [label for row in csv.reader(cells, skipinitialspace=True) for label in map(str.strip, row) if label]
    if stray := next((cell for cell in cells if cell.endswith(",")), None):
        raise _doubt(path, stray, "a list")
    if cells and all("," in cell for cell in cells):  # in some lines, commas part synonyms: "tench, Tinca tinca"
        raise _doubt(path, cells[0], "a list")
    return cells


def check_ends(labels: Sequence[str], path: Path) -> None:
    """Raises if a header or a total is left at an end of the labels, whatever the file's form."""
    for label in labels[:2]:
        if _is_sure_header(label):
            raise _doubt(path, label, "a header")
    if _FOOTER.fullmatch(labels[-1]):
        raise _doubt(path, labels[-1], "a total")


def _doubt(path: Path, cell: str, kind: str) -> BadInput:
    return BadInput(
        f"{cell!r} in {path} may be {kind}, and not a label.\n"
        'Leave just one label on each line, or save the labels as a JSON list, such as ["cat", "dog"].'
    )


def _is_sure_header(cell: str) -> bool:
    """A tag or a text may well be what a photograph shows."""
    return bool(_HEADER.fullmatch(cell) and _SURE_HEADER.fullmatch(cell))


def _header_row(cells: list[str], above_a_gap: int) -> int | None:
    """A header is the first row, or the first below the titles that a blank line sets apart."""
    rows = (above_a_gap, 0) if above_a_gap < min(_MOST_TITLES, len(cells)) else (0,)
    return next((row for row in rows if _HEADER.fullmatch(cells[row])), None)
