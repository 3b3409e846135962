"""Reading users' text files, and writing files so that nothing is ever left half-written."""

import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from vit_deploy.errors import BadInput, writing

StrPath = str | os.PathLike[str]

_STAGING_LOCK = "in-use.lock"
_PUBLISHING_LOCK = ".vit-deploy.lock"


def read_text(path: Path) -> str:
    """A UTF-8 text file, with or without a byte-order mark, with any line ends."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text (it holds zero bytes, as UTF-16 does). Save it as UTF-8.")
    return text


def delimiter_of(lines: Sequence[str], candidates: str = "\t;|,") -> str | None:
    """The one that most lines have; None for a single column. csv.Sniffer is misled by quotes and commas in names."""
    counts = {mark: sum(mark in line for line in lines) for mark in candidates}
    delimiter = max(counts, key=counts.__getitem__)
    return delimiter if 2 * counts[delimiter] > len(lines) else None


def printable(text: str) -> str:
    """A file name need not be UTF-8. The bytes that are not become \\xNN."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def cache_folder() -> Path:
    """Where engines and TensorRT's own caches are kept between runs."""
    return Path(os.environ.get("VIT_DEPLOY_CACHE") or user_cache_dir("vit-deploy", appauthor=False))


def protect_inputs(inputs: Collection[object], outputs: Iterable[Path]) -> None:
    """Raises if writing an output would replace an input, or a folder that holds one, under any name or link.

    Inputs that are not paths of existing files, such as a preset's name or a module, are passed over.
    """
    for output in outputs:
        if not (replaced := _status(output)):
            continue
        for given in (path for path in inputs if isinstance(path, str | os.PathLike)):
            folders = Path(given).resolve().parents if stat.S_ISDIR(replaced.st_mode) else ()
            if any(os.path.samestat(status, replaced) for status in map(_status, [given, *folders]) if status):
                raise BadInput(f"Writing {output} would replace the input {given}.\nChoose another `out`.")


def _status(path: StrPath) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None


class Watch:
    """Tells whether any file has been written, replaced or removed since it was added."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._versions: dict[Path, tuple[int, ...] | None] = {}
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._versions.setdefault(path, _version(path))

    def changed(self) -> bool:
        return any(_version(path) != version for path, version in self._versions.items())


def _version(path: Path) -> tuple[int, ...] | None:
    """`cp -p` and rsync set the modification time, but no program can set the time of the last change."""
    status = _status(path)
    return status and (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with staging(path) as folder, writing(path):
        (folder / path.name).write_bytes(content)
        publish([folder / path.name], path.parent)


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A hidden scratch folder beside `destination`. Those that killed runs left for it are removed."""
    prefix = f".{destination.name}.partial-"
    with writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        for sibling in destination.parent.iterdir():
            if sibling.name.startswith(prefix):
                _remove_if_abandoned(sibling)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=destination.parent))
    try:
        # The lock takes its name only once it is held, so no other run can mistake this folder for abandoned.
        with FileLock(folder / "starting.lock"):
            with suppress(OSError):  # without hard links the folder just goes unswept after a kill
                os.link(folder / "starting.lock", folder / _STAGING_LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    if (folder / _STAGING_LOCK).exists():
        with suppress(Timeout, OSError), FileLock(folder / _STAGING_LOCK, timeout=0):
            shutil.rmtree(folder, ignore_errors=True)


def publish(staged: Sequence[Path], folder: Path, obsolete: Callable[[], Iterable[Path]] = tuple) -> None:
    """Renames staged files into `folder`, in order. If that fails or is interrupted, the earlier files come back.

    A file that is replaced keeps its permissions, and a symbolic link stays a link to the new content. Sets of files
    take turns in a folder. `obsolete` is called in this set's turn, and returns files of `folder` to remove with it.
    """
    with writing(folder), ExitStack() as stack:
        moves = {}
        for file in staged:
            target = file_behind(folder / file.name)
            if target != folder / file.name:  # the link may lead to another disk, which no rename can reach
                file = Path(shutil.move(file, stack.enter_context(staging(target)) / file.name))
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
            _copy_permissions(target, file)
            moves[file] = target
        if len(moves) > 1:
            stack.enter_context(publishing_lock(folder))
        removed = {path: _backup_of(staged[0].with_name(path.name)) for path in obsolete()}
        if len(moves) == 1 and not removed:
            Path.replace(*moves.popitem())
        else:
            _replace_all(moves, removed)


def file_behind(path: Path) -> Path:
    """Returns the file that writing `path` replaces, which is another if `path` is a symbolic link."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    if target.is_dir():
        raise BadInput(f"Cannot write {path}: it is a folder.")
    if os.path.lexists(target) and not target.is_file():
        raise BadInput(f"Cannot write {path}: it is not a regular file.\nChoose another place.")
    if target != path and not target.parent.is_dir():
        raise BadInput(f"Cannot write {path}: it links into {target.parent}, which is missing.\nMend or remove it.")
    return target


@contextmanager
def publishing_lock(folder: Path) -> Iterator[None]:
    """Waits until nobody else publishes in the folder. Where it can, it locks the folder itself and leaves no file."""
    with ExitStack() as stack:
        if not _lock_folder(folder, stack):
            stack.enter_context(FileLock(folder / _PUBLISHING_LOCK))
        yield


def _lock_folder(folder: Path, stack: ExitStack) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:  # some network file systems lock only files
        return False
    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may have the descriptor too
    return True


def _copy_permissions(earlier: Path, file: Path) -> None:
    if not (status := _status(earlier)):
        return
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(file, owner, group)
    written = file.stat()
    with suppress(PermissionError):  # FAT and some shares have no permissions
        shutil.copystat(earlier, file)  # unlike copymode, it takes access control lists along
        os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))


def _replace_all(moves: dict[Path, Path], removed: dict[Path, Path]) -> None:
    try:
        for path, backup in removed.items():  # first, so that not even a kill leaves them beside the new files
            with suppress(FileNotFoundError):
                path.replace(backup)
        for file, target in moves.items():
            with suppress(FileNotFoundError):
                _keep_earlier(target, _backup_of(file))
            file.replace(target)
    except BaseException:
        for file, target in moves.items():
            if _backup_of(file).exists():
                _backup_of(file).replace(target)
            elif not file.exists():
                target.unlink()
        for path, backup in removed.items():
            if os.path.lexists(backup):
                backup.replace(path)
        raise


def _backup_of(staged: Path) -> Path:
    return staged.with_name(f"{staged.name}.earlier")


def _keep_earlier(current: Path, backup: Path) -> None:
    try:
        os.link(current, backup)  # leaves the name in place for readers
    except OSError:
        current.replace(backup)


def with_tilde(text: str) -> str:
    """Writes ~ for the home folder in a path, which may follow a name as in OUTPUT=FILE."""
    homes = [home for home in {Path.home(), Path.home().resolve()} if home.name]
    for home in homes:
        text = re.sub(rf"(?:^|(?<==)){re.escape(str(home))}(?![^/\\])", "~", text)
    return text


def with_home(text: str | None) -> str | None:
    """Undoes `with_tilde`, for this machine's user."""
    return str(Path(text).expanduser()) if text and text[:2] in ("~/", "~\\") else text
