"""Reading users' text files, and writing files so that nothing is ever left half-written."""

import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from vit_deploy.errors import BadInput, writing

StrPath = str | os.PathLike[str]

_STAGING_LOCK = "in-use.lock"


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


def publish(staged: Sequence[Path], folder: Path) -> None:
    """Rename staged files into `folder`, in order. If that fails or is interrupted, the earlier files come back."""
    with writing(folder):
        for file in staged:
            if (folder / file.name).is_dir():
                raise BadInput(f"Cannot write {folder / file.name}: it is a folder.")
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if len(staged) == 1:
            staged[0].replace(folder / staged[0].name)
            return
        try:
            for file in staged:
                with suppress(FileNotFoundError):
                    _keep_earlier(folder / file.name, _backup_of(file))
                file.replace(folder / file.name)
        except BaseException:
            for file in staged:
                if _backup_of(file).exists():
                    _backup_of(file).replace(folder / file.name)
                elif not file.exists():
                    (folder / file.name).unlink()
            raise


def _backup_of(staged: Path) -> Path:
    return staged.with_name(f"{staged.name}.earlier")


def _keep_earlier(current: Path, backup: Path) -> None:
    try:
        os.link(current, backup)  # leaves the name in place for readers
    except OSError:
        current.replace(backup)
