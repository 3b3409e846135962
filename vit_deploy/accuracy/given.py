"""What `images`, `calibration` and `labels` take, from a command line or from Python, as files with their labels."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from vit_deploy import progress
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.labels import Labels, ListedLabels
from vit_deploy.errors import BadInput
from vit_deploy.images.datasets import as_dataset, as_files, is_path
from vit_deploy.system.files import printable


@dataclass(frozen=True)
class Given:
    images: ImageSet | None
    calibration: ImageSet | None
    labels: Labels | None
    scratch: Path  # holds the images that were in memory

    def title_of(self, path: Path) -> str:
        """Returns what to call an image in a result that outlives the scratch folder."""
        return path.stem if path.is_relative_to(self.scratch) else printable(str(path))


class _Read(NamedTuple):
    images: ImageSet
    labels: Labels | None  # its own


@contextmanager
def given_images(
    images: Any, labels: Any = None, calibration: Any = None, *, needs_labels: bool = False
) -> Iterator[Given]:
    """With `needs_labels`, a dataset in `images` brings its own. One object that is given twice is read once."""
    if labels is not None and brings_images(labels):
        if images is not None and images is not labels and not (is_path(images) and is_path(labels)):
            raise BadInput("`labels` brings its own images. Leave `images` out, or give a list of labels for them.")
        images = labels if images is None else images
    elif labels is not None and images is None:
        what = f"{labels} is no folder of classes, and a table" if is_path(labels) else "A list of `labels`"
        raise BadInput(f"{what} needs the images that it labels. Add `images`.")
    with tempfile.TemporaryDirectory(prefix="vit-deploy-") as folder:
        scratch = Path(folder)
        judge = None if images is None else _read(images, "labels" if images is labels else "images", scratch)
        if calibration is None or calibration is images:
            calibrating = None if calibration is None else judge
        else:
            calibrating = _read(calibration, "calibration", scratch)
        found = _labels(labels, images, judge, needs_labels) if judge else None
        yield Given(judge and judge.images, calibrating and calibrating.images, found, scratch)


def brings_images(labels: Any) -> bool:
    """Whether `labels` is a folder of classes or a dataset, and not a table or a list of labels alone."""
    if is_path(labels):
        return Path(labels).is_dir()
    return _as_list(labels) is None


def _labels(labels: Any, images: Any, judge: _Read, needs_labels: bool) -> Labels | None:
    if is_path(labels):
        return Path(labels)
    if labels is None:
        return judge.labels if needs_labels else None
    if (listed := _as_list(labels)) is None:
        if judge.labels is None:
            raise BadInput("Not every image in `labels` has a label.\nGive pairs of an image and its class's name.")
        return judge.labels
    if is_path(images):
        raise BadInput("A list of `labels` needs a list of `images` in the same order, and not a folder.")
    if len(listed) != len(judge.images.paths):
        raise BadInput(f"There are {len(listed):,} `labels` for {len(judge.images.paths):,} `images`.")
    return ListedLabels(tuple(listed))


def _read(given: Any, option: str, scratch: Path) -> _Read:
    if is_path(given):
        return _Read(ImageSet.of(Path(given)), None)
    dataset, folder = as_dataset(given, option), scratch / option
    folder.mkdir()
    paths, labels = [], []
    with progress.task("Reading the images"):
        for path, label in as_files(dataset, folder):
            paths.append(Path(path))
            labels.append(_plain(label))
    if not paths:
        raise BadInput(f"`{option}` holds no images.")
    if missing := next((path for path in paths if not path.is_file()), None):
        raise BadInput(f"There is no file {missing}, which `{option}` lists.")
    own = ListedLabels(tuple(labels), dataset.class_names) if all(map(_is_label, labels)) else None
    return _Read(ImageSet(printable(dataset.name), tuple(paths)), own)


def _as_list(labels: Any) -> list[str | int] | None:
    """Returns the labels, if that is all that it holds. Only one item of a dataset is looked at."""
    if hasattr(labels, "samples") or not (hasattr(labels, "__len__") and hasattr(labels, "__iter__")):
        return None
    if not _is_label(_plain(next(iter(labels), None))) or hasattr(labels, "column_names") or isinstance(labels, dict):
        return None
    listed: Sequence[Any] = [_plain(label) for label in labels]
    if wrong := [repr(label) for label in listed if not _is_label(label)]:
        raise BadInput(f"Each of the `labels` is a class's name or its index, not {wrong[0]:.60}.")
    return list(listed)


def _plain(label: Any) -> Any:
    return label.item() if getattr(label, "ndim", None) == 0 else label


def _is_label(label: Any) -> bool:
    return isinstance(label, str | Integral)
