"""What `labels` takes: a `file,label` table, a folder with a subfolder for each class, or a list."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.sources import imagenet
from vit_deploy.system.files import delimiter_of, read_text

_FILE_COLUMNS = ("file", "filename", "path", "image")
_LABEL_COLUMNS = ("class_index", "class_name", "label", "class")
_FILE_TITLE = re.compile(r'(?im)(^|[,;\t|])[ "]*(file|filename|path|image)[ "]*([,;\t|]|$)')  # with its delimiters


@dataclass(frozen=True)
class ListedLabels:
    """One for each image, in order: a class's name, or an index into `class_names` or else into the model's classes."""

    values: tuple[str | int, ...]
    class_names: Sequence[str] | None = None  # a dataset's own


Labels = Path | ListedLabels


def read_labels(labels: Labels, images: Sequence[Path], class_names: Sequence[str]) -> list[int]:
    """The class index of each image."""
    if not class_names:
        raise BadInput("`labels` measures top-1 accuracy, and there are no logits to measure it on.")
    if isinstance(labels, ListedLabels):
        return _from_list(labels, class_names)
    return (_from_folders if labels.is_dir() else _from_table)(labels, images, class_names)


def _from_list(labels: ListedLabels, class_names: Sequence[str]) -> list[int]:
    known = labels.class_names or class_names
    for place, value in enumerate(labels.values):
        if not isinstance(value, str) and not 0 <= value < len(known):
            raise BadInput(f"The label of image {place} is {value}, and the classes go from 0 to {len(known) - 1}.")
    named = [value if isinstance(value, str) or not labels.class_names else known[value] for value in labels.values]
    names = sorted({name for name in named if isinstance(name, str)})
    classes = _classes_named(names, class_names, list(labels.class_names or names), lambda name: f"The label {name!r}")
    return [classes[name] if isinstance(name, str) else int(name) for name in named]


def _from_folders(root: Path, images: Sequence[Path], class_names: Sequence[str]) -> list[int]:
    folders = []
    for image in images:
        # The image itself may be a link to anywhere, and so may its class's folder.
        parents = Path(os.path.normpath(image.absolute())).parents
        depth = next((depth for depth, parent in enumerate(parents) if parent.samefile(root)), 0)
        if not depth:
            raise BadInput(f"{image} is in no subfolder of {root}, so it has no class. Move it, or leave `images` out.")
        folders.append(parents[depth - 1].name)
    names = sorted(set(folders))
    classes = _classes_named(names, class_names, names, lambda folder: f"The folder {root / folder}")
    return [classes[folder] for folder in folders]


def _classes_named(
    given: list[str], class_names: Sequence[str], in_order: list[str], called: Callable[[str], str]
) -> dict[str, int]:
    """One way of naming has to hold for all. `in_order` is their dataset's numbering, for a model with no names."""
    numbers = [[str(index)] for index in range(len(class_names))]
    unnamed = list(class_names) == [number for (number,) in numbers]
    ways: list[Callable[[], Sequence[Sequence[str]]]] = [
        lambda: [[name] for name in class_names],
        lambda: [[_plain(name)] for name in class_names],
        lambda: [[_plain(synonym) for synonym in name.split(",")] for name in class_names],
        lambda: [[wordnet_id] for wordnet_id in imagenet.classes(len(class_names))],
        lambda: numbers,
    ]
    unknown = given
    for way in ways:
        meanings = defaultdict(set)
        for index, names in enumerate(way()):
            for name in names:
                meanings[name].add(index)
        found = {name: meanings.get(name) or meanings.get(_plain(name), set()) for name in given}
        if all(len(indices) == 1 for indices in found.values()):
            return {name: min(indices) for name, indices in found.items()}
        unknown = min(unknown, [name for name, indices in found.items() if len(indices) != 1], key=len)
    if unnamed and len(in_order) == len(class_names):
        progress.note(
            f"The model's classes have no names, so they are taken to be in their dataset's order, {in_order[0]!r} "
            "first, as ImageFolder numbers them. If not, pass `class_names`."
        )
        return {name: index for index, name in enumerate(in_order)}
    raise BadInput(
        f"{called(unknown[0])} names no single class, such as {class_names[0]!r}.\n"
        "Name every one after its class, or every one after its index from 0."
    )


def _plain(name: str) -> str:
    """Folder names lose case, spaces and slashes, and gain leading zeros."""
    words = re.sub(r"[\W_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
    return re.sub(r"^0+(?=\d+$)", "", words)


def _from_table(table: Path, images: Sequence[Path], class_names: Sequence[str]) -> list[int]:
    """A label is an index or a class name; a file is any ending of the image's path."""
    by_file: dict[tuple[str, ...], int] = {}
    column, entries = _entries(table)
    for line, file, label in entries:
        index = _class_index(label, column, class_names, f"{table}, line {line}")
        if by_file.setdefault(_parts(file), index) != index:
            raise BadInput(f"{table}, line {line}: {file} already has another label.")
    claimed = defaultdict(list)
    labels = []
    for image in images:
        parts = _parts(image.absolute().as_posix())
        ending = next((parts[start:] for start in range(len(parts)) if parts[start:] in by_file), None)
        if ending is None:
            raise BadInput(f"{table} has no label for {image}.")
        claimed[ending].append(image)
        if len(claimed[ending]) > 1:
            first, second = claimed[ending]
            raise BadInput(f"In {table}, {'/'.join(ending)} could be {first} or {second}. Add the folder to its name.")
        labels.append(by_file[ending])
    return labels


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", path).replace("\\", "/")).parts


def _entries(table: Path) -> tuple[str, list[tuple[int, str, str]]]:
    """The title of the labels' column, and each row's line, file and label."""
    text = read_text(table)
    header = _FILE_TITLE.search(text)
    delimiter = header and delimiter_of([header[0]])
    reader = csv.reader(io.StringIO(text), delimiter=delimiter or ",", skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise BadInput(f"{table}, line {reader.line_num}: {error}.") from error
    for position, (_, cells) in enumerate(rows):
        titles = [cell.lower() for cell in cells]
        columns = [
            next((titles.index(n) for n in names if n in titles), -1) for names in (_FILE_COLUMNS, _LABEL_COLUMNS)
        ]
        if min(columns) >= 0:
            return titles[columns[1]], [_entry(table, line, cells, columns) for line, cells in rows[position + 1 :]]
    raise BadInput(f"{table} needs a header row with the columns file and label.")


def _entry(table: Path, line: int, cells: list[str], columns: list[int]) -> tuple[int, str, str]:
    file, label = (cells[column] if column < len(cells) else "" for column in columns)
    if not file or not label:
        raise BadInput(f"{table}, line {line}: a row needs both a file and a label.")
    return line, file, label


def _class_index(label: str, column: str, class_names: Sequence[str], where: str) -> int:
    named = [index for index, name in enumerate(class_names) if name == label and column != "class_index"]
    digits = label.removesuffix(".0")  # as spreadsheets and pandas write whole numbers
    number = int(digits) if digits.isdecimal() and len(digits) < 10 and int(digits) < len(class_names) else None
    meanings = {*named, *([] if number is None or column == "class_name" else [number])}
    if len(meanings) > 1:
        raise BadInput(
            f"{where}: {label!r} could mean class {' or '.join(map(str, sorted(meanings)))}.\n"
            "Title the column class_index or class_name to say which it holds."
        )
    if not meanings:
        raise BadInput(f"{where}: {label!r} is neither a class name nor an index from 0 to {len(class_names) - 1}.")
    return meanings.pop()
