"""Finding the images in folders."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.images.formats import has_image_suffix, starts_as_image
from vit_deploy.system.files import StrPath

Wanted = Callable[[str], bool]  # tells by a file's path

# With every name that starts with a dot, these are what systems leave behind. Some hold thumbnails.
_JUNK = {"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
_JUNK |= {"thumbs.db", "ehthumbs.db", "desktop.ini"}
# Bulk prediction's journal. Opening and closing it from the process that writes it would drop SQLite's lock.
_JOURNALS = (".progress", ".progress-wal", ".progress-shm", ".progress-journal")


def find_images(paths: StrPath | Iterable[StrPath], *, arrays: bool = False) -> list[Path]:
    """With `arrays`, for a model whose images are deep, .npy files count too."""
    return [Path(path) for path in walk_images(paths, lambda folder: is_image_or_array if arrays else is_image)]


def is_image(path: str) -> bool:
    """Tells by the name or the content. A broken or unreadable file counts, so that reading it says what is wrong."""
    try:
        if has_image_suffix(path) or not Path(path).is_file():
            return has_image_suffix(path)
        with Path(path).open("rb") as file:
            return starts_as_image(file)
    except OSError:
        return True


def is_image_or_array(path: str) -> bool:
    """For a model whose images are deep. Beside photographs, an array is more likely to be labels or embeddings."""
    return path.lower().endswith(".npy") or is_image(path)


def files_under(folder: Path, wanted: Wanted) -> Iterator[str]:
    return _Walk().folder(folder, wanted)


def walk_images(
    paths: StrPath | Iterable[StrPath], wanted_in: Callable[[Path], Wanted] = lambda folder: is_image
) -> Iterator[str]:
    """Yields the named files and the images under the named folders, each once: in the order named, then sorted.

    Only one folder's names for each level are held in memory.
    """
    walk = _Walk()
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where a parent cannot be entered)
            wanted = wanted_in(path)
            if not any(files_under(path, wanted)):  # a walk of its own, as an earlier path may have covered this one
                raise BadInput(f"There are no images in {path} or below it.")
            yield from walk.folder(path, wanted)
        elif os.path.lexists(path):
            yield from walk.named_file(path)
        else:
            raise BadInput(f"There is no file or folder {path}.")
    if walk.others:
        progress.note(f"Files left out because they are not images: {walk.others:,}, such as {walk.first_other}.")


class _Walk:
    def __init__(self) -> None:
        self.others = 0
        self.first_other = ""
        self._folders: dict[str, Wanted] = {}  # what was taken, by real path, which also ends loops of links
        self._named_files: set[tuple[str, str]] = set()

    def named_file(self, path: Path) -> Iterator[str]:
        parent = os.path.realpath(path.parent)
        walked = parent in self._folders and not _is_junk(path.name) and self._folders[parent](str(path))
        if not walked and (parent, path.name) not in self._named_files:
            self._named_files.add((parent, path.name))
            yield str(path)

    def folder(self, folder: Path, wanted: Wanted) -> Iterator[str]:
        real = os.path.realpath(folder)
        if self._folders.get(real) is wanted:
            return
        self._folders[real] = wanted
        prefix = str(folder / "_")[:-1]  # joining strings is many times faster than joining paths
        for name, is_folder in _entries(folder):
            path = prefix + name
            if is_folder:
                yield from self.folder(Path(path), wanted)
            elif wanted(path):
                if (real, name) not in self._named_files:
                    yield path
            else:
                self.others += 1
                self.first_other = self.first_other or path


def _entries(folder: Path) -> list[tuple[str, bool]]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry.name, _is_folder(entry)) for entry in entries if not _is_junk(entry.name))
    except OSError as error:
        raise BadInput(f"Cannot read the folder {folder}: {error.strerror}.") from error


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK or name.endswith(_JOURNALS)
