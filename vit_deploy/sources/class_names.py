"""Users' class names: a text file with one a line, a table with an index column, JSON, or printed Python."""

import ast
import csv
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vit_deploy.artefact.text import is_blank
from vit_deploy.errors import BadInput
from vit_deploy.sources import label_lists
from vit_deploy.system.files import StrPath, delimiter_of, read_text

Names = tuple[str, ...]
ClassNames = StrPath | Sequence[str] | Mapping[str, StrPath | Sequence[str]]

_NAME_TITLE = re.compile(r"(class|label|category|display)?[ _-]?names?|class(es)?|labels?|category", re.IGNORECASE)
_NUMBERED_LINE = re.compile(r"([0-9]{1,9})(?:\s*[:,]\s*|\s+)(.+)")
_INDEX = re.compile(r"([0-9]{1,9})([.,]0+)?")
_WORDNET_ROW = re.compile(r"n[0-9]{8}\s*[\s,;:|]\s*(.+)")
_FORMS = "Write one name a line, or rows of index and name."


def read_class_names(given: StrPath | Sequence[str], *, counted: bool = False) -> tuple[str, ...]:
    """Returns the names. Unless a head's size will show a misreading, as `counted` says, a doubtful line is refused."""
    if not isinstance(given, str | os.PathLike):
        return _checked(list(given), "class_names")
    path = Path(given)
    text = label_lists.without_comments(read_text(path))
    if path.suffix.lower() == ".json" or re.match(r"""\s*([\[({]\s*["']|\{\s*[0-9]+\s*:)""", text):
        return _checked(_from_literal(text, path), path)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if lines and all(matches := [_WORDNET_ROW.fullmatch(line) for line in lines]):  # in the head's order
        return _checked([match[1].strip('"') for match in matches if match], path)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    try:
        rows = _rows(text, is_table)
    except csv.Error as error:
        raise BadInput(f"{path} is not a valid table: {error}.\n{_FORMS}") from error
    if counted:
        return _checked(_from_rows(rows, path), path)
    if len(rows) > 1 and len(rows[0]) == 1:
        labels = _checked(label_lists.labels_in([row[0] for row in rows], text, path, is_table=is_table), path)
    else:
        labels = _checked(_from_rows(label_lists.below_titles(rows), path), path)
    label_lists.check_ends(labels, path)
    return tuple(label.replace("\xa0", " ") for label in labels)  # a tokenizer may not know a no-break space


def read_names_by_output(given: ClassNames | None) -> dict[str, Names]:
    """Names that are given for no output in particular are those of `logits`."""
    by_output = {} if given is None else given if isinstance(given, Mapping) else {"logits": given}
    return {output: read_class_names(names, counted=True) for output, names in by_output.items()}


def _checked(names: Sequence[object], origin: object) -> tuple[str, ...]:
    if not names:
        raise BadInput(f"There are no class names in {origin}.")
    for index, name in enumerate(names):
        if not isinstance(name, str) or is_blank(name):
            raise BadInput(f"Class {index} in {origin} is {name!r}, which is not a name.")
    return tuple(map(str, names))


def _from_literal(text: str, path: Path) -> Sequence[object]:
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*[\[{]\s*"', text)
    try:
        data = json.loads(text if is_json else json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise BadInput(f"{path} is not valid {'JSON' if is_json else 'as a Python list or dict'}: {error}.") from error
    if isinstance(data, dict):
        data = data.get("id2label", data)
    if isinstance(data, list):
        return data
    if isinstance(data, dict) and all(isinstance(index, int) for index in data.values()):
        return _in_order([(index, name) for name, index in data.items()], path)
    if isinstance(data, dict) and all(map(_INDEX.fullmatch, data)):
        # Keras and torchvision tutorials pair each ImageNet name with its WordNet id.
        pairs = [(_index(key), name[-1] if isinstance(name, list) and name else name) for key, name in data.items()]
        return _in_order(pairs, path)
    raise BadInput(f"{path} must hold a list of names, or an object that maps indices to names or names to indices.")


def _rows(text: str, is_table: bool) -> list[list[str]]:
    """Cells, with no blank rows or columns. In a plain list a comma belongs to the name: "tench, Tinca tinca"."""
    lines = [line for line in text.split("\n") if line.strip().strip(',;|" \t') and not re.fullmatch("sep=.", line)]
    delimiter = delimiter_of(lines, "\t;|," if is_table or len(lines) == 1 else "\t;")
    if delimiter is None:
        if not is_table:
            return _numbered(lines) or [[line.strip()] for line in lines]
        delimiter = "\t"  # one column
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows = [[cell.strip().replace("\n", " ") for cell in row] for row in reader]
    used = sorted({column for row in rows for column, cell in enumerate(row) if cell})
    return [[row[column] if column < len(row) else "" for column in used] for row in rows]


def _numbered(lines: list[str]) -> list[list[str]]:
    """Lines such as "0: cat", under an optional header. Empty if the numbers are part of the names: "0 stars"."""
    titled = len(lines) > 1 and "," in lines[0] and any(map(_NAME_TITLE.fullmatch, lines[0].split(",")))
    body = lines[1 if titled else 0 :]
    matches = [match for line in body if (match := _NUMBERED_LINE.fullmatch(line.strip()))]
    rows = [[match[1], match[2].strip('"')] for match in matches]
    counts_from_zero = sorted(int(index) for index, _ in rows) == list(range(len(body)))
    distinct = len({name.rstrip("s") for _, name in rows}) > len(rows) / 2
    return rows if counts_from_zero and distinct else []


def _from_rows(rows: list[list[str]], path: Path) -> Sequence[object]:
    if len(rows) <= 1:
        return rows[0] if rows else []
    columns = range(len(rows[0]))
    if len(columns) == 1:
        titled = path.suffix.lower() in (".csv", ".tsv") and _NAME_TITLE.fullmatch(rows[0][0])
        return [row[0] for row in rows[1 if titled else 0 :]]

    # Titles and the header end where the numbers start.
    start = next((number for number, row in enumerate(rows) if any(map(_INDEX.fullmatch, row))), 1)
    header, body = rows[start - 1] if start else [""] * len(columns), rows[start:]
    numeric = [column for column in columns if all(_INDEX.fullmatch(row[column]) for row in body)]
    textual = [column for column in columns if column not in numeric]
    titled_names = [column for column in columns if _NAME_TITLE.fullmatch(header[column])]
    if numeric and len(textual) == 1:
        named = textual
    else:  # in "label,name,synset" the label is the index; in "index,name" the names may be numbers
        named = [column for column in titled_names if column in textual] or titled_names
        numeric = [column for column in numeric if column not in named]
    if len(named) != 1:
        raise BadInput(f"Cannot tell which column of {path} holds the names, and which the indices.\n{_FORMS}")
    if not numeric:
        if start != 1 or any(map(_INDEX.fullmatch, body[0])):
            raise BadInput(f"Some rows of {path} have an index and some do not.\n{_FORMS}")
        return [row[named[0]] for row in body]
    orders = {tuple(_index(row[column]) for row in body) for column in numeric}
    complete = [order for order in orders if sorted(order) == list(range(len(body)))]
    if len(complete) > 1:
        raise BadInput(f"{path} has several columns that could be the index.\n{_FORMS}")
    indices = complete[0] if complete else min(orders)
    return _in_order([(index, row[named[0]]) for index, row in zip(indices, body, strict=True)], path)


def _index(cell: str) -> int:
    return int(re.split("[.,]", cell)[0])


def _in_order(pairs: Sequence[tuple[int, object]], path: Path) -> list[object]:
    names = dict(pairs)
    if missing := [index for index in range(len(pairs)) if index not in names]:
        raise BadInput(f"{path} has no class {missing[0]}.\nNumber its {len(pairs)} classes from 0, each once.")
    return [names[index] for index in range(len(pairs))]
