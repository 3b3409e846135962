"""What `--labels` takes: a `file,label` table, or a folder with a subfolder for each class."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.sources import imagenet
from vit_deploy.system.files import delimiter_of, read_text

_FILE_COLUMNS = ("file", "filename", "path", "image")
_LABEL_COLUMNS = ("class_index", "class_name", "label", "class")
_FILE_TITLE = re.compile(r'(?im)(^|[,;\t|])[ "]*(file|filename|path|image)[ "]*([,;\t|]|$)')  # with its delimiters


def labelled_folder(labels: Path | None, images: Path | None) -> Path | None:
    """The images to judge on: a folder of classes brings its own."""
    if labels is None:
        return images
    if images is None and not labels.is_dir():
        raise BadInput(f"{labels} is no folder of classes, and a table needs the images that it labels. Add `images`.")
    return images or labels


def read_labels(labels: Path, images: Sequence[Path], class_names: Sequence[str]) -> list[int]:
    """The class index of each image."""
    if not class_names:
        raise BadInput("`labels` measures top-1 accuracy, and there are no logits to measure it on.")
    return (_from_folders if labels.is_dir() else _from_table)(labels, images, class_names)


def _from_folders(root: Path, images: Sequence[Path], class_names: Sequence[str]) -> list[int]:
    folders = []
    for image in images:
        # The image itself may be a link to anywhere, and so may its class's folder.
        parents = Path(os.path.normpath(image.absolute())).parents
        depth = next((depth for depth, parent in enumerate(parents) if parent.samefile(root)), 0)
        if not depth:
            raise BadInput(f"{image} is in no subfolder of {root}, so it has no class. Move it, or leave `images` out.")
        folders.append(parents[depth - 1].name)
    classes = _folder_classes(root, sorted(set(folders)), class_names)
    return [classes[folder] for folder in folders]


def _folder_classes(root: Path, folders: list[str], class_names: Sequence[str]) -> dict[str, int]:
    """One way of naming has to hold for all folders. The more literal ones come first."""
    numbers = [[str(index)] for index in range(len(class_names))]
    unnamed = list(class_names) == [number for (number,) in numbers]
    ways: list[Callable[[], Sequence[Sequence[str]]]] = [
        lambda: [[name] for name in class_names],
        lambda: [[_plain(name)] for name in class_names],
        lambda: [[_plain(synonym) for synonym in name.split(",")] for name in class_names],
        lambda: [[wordnet_id] for wordnet_id in imagenet.classes(len(class_names))],
        lambda: numbers,
    ]
    unknown = folders
    for way in ways:
        meanings = defaultdict(set)
        for index, names in enumerate(way()):
            for name in names:
                meanings[name].add(index)
        found = {folder: meanings.get(folder) or meanings.get(_plain(folder), set()) for folder in folders}
        if all(len(indices) == 1 for indices in found.values()):
            return {folder: min(indices) for folder, indices in found.items()}
        unknown = min(unknown, [folder for folder, indices in found.items() if len(indices) != 1], key=len)
    if unnamed and len(folders) == len(class_names):
        progress.note(
            f"Assuming that the classes are the folders of {root} in sorted order, as ImageFolder numbers them. "
            "If not, pass `class_names`."
        )
        return {folder: index for index, folder in enumerate(folders)}
    raise BadInput(
        f"The folder {root / unknown[0]} names no single class, such as {class_names[0]!r}.\n"
        "Name every folder after its class, or every folder after its index from 0."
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
