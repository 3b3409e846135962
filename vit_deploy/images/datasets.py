"""Images that come from Python, with their labels: lists, torchvision's `ImageFolder` and Hugging Face datasets.

None of those libraries is imported. An image that is in memory is written to a file without loss, so that every later
step can read it again, as often as it needs and with flat memory.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vit_deploy.errors import BadInput, writing
from vit_deploy.images.decode import image_in_row, naming_failures
from vit_deploy.system.files import StrPath

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_LABEL_COLUMNS = ("label", "labels", "class")
_FORMS = "a folder, a list of paths, PIL images or arrays, an ImageFolder, or a Hugging Face dataset"


@dataclass(frozen=True)
class Dataset:
    """Each item is an image and its label, which is None where it has none."""

    name: str
    items: Iterable[tuple[Any, Any]]
    class_names: Sequence[str] | None = None  # that its whole-number labels stand for


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def as_dataset(given: Any, option: str) -> Dataset:
    if isinstance(given, Mapping):
        cure = f"Choose one of its splits, as in dataset[{next(iter(given))!r}]." if given else ""
        raise BadInput(f"`{option}` takes {_FORMS}, not a {type(given).__name__}.\n{cure}".strip())
    if hasattr(given, "samples") and hasattr(given, "classes"):  # the files themselves, with no transform
        return Dataset(Path(getattr(given, "root", option)).name, given.samples, given.classes)
    if hasattr(given, "dataset") and hasattr(given, "indices"):  # as random_split makes
        if hasattr(given.dataset, "samples") or hasattr(given.dataset, "indices"):
            whole = as_dataset(given.dataset, option)
            items = list(whole.items)
            return replace(whole, items=[items[index] for index in given.indices])
        given_names = getattr(given.dataset, "classes", None)
    elif hasattr(given, "features") and hasattr(given, "cast_column"):
        return _of_hugging_face(given, option)
    else:
        given_names = getattr(given, "classes", None)
    return Dataset(option, map(_with_label, _items(given, option)), given_names)


def as_files(dataset: Dataset, folder: Path) -> Iterator[tuple[StrPath, Any]]:
    """Yields each image's file and its label. One that has no file is written to `folder`, named by its index."""
    for index, (item, label) in enumerate(dataset.items):
        image = image_in_row(item)
        yield image if is_path(image) else _written(image, folder / f"image {index}", index), label


def _written(image: Any, stem: Path, index: int) -> Path:
    if hasattr(image, "__array__") and not isinstance(image, np.ndarray):
        raise BadInput(
            f"Image {index} is a {type(image).__name__}, which a transform has probably prepared already.\n"
            "Give the dataset with no transform: images are prepared as the export says."
        )
    if isinstance(image, np.ndarray) and (image.dtype.kind not in "uif" or image.ndim not in (2, 3)):
        raise BadInput(f"Image {index} is an array of {image.dtype} and shape {image.shape}, which is no image.")
    if not isinstance(image, bytes | bytearray | memoryview | np.ndarray | Image.Image):
        raise BadInput(f"Image {index} is a {type(image).__name__}, not a path, a PIL image, an array or bytes.")
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] in ((), (1,), (3,)):
        image = Image.fromarray(image.reshape(image.shape[:2]) if image.shape[2:] == (1,) else image)
    if isinstance(image, Image.Image):
        with naming_failures(image, index):
            image = ImageOps.exif_transpose(image)
    with writing(stem):
        if isinstance(image, np.ndarray):
            np.save(path := stem.with_suffix(".npy"), image, allow_pickle=False)
        elif isinstance(image, Image.Image):
            image.save(path := stem.with_suffix(".png" if image.mode in _PNG_MODES else ".tiff"), compress_level=1)
        else:
            (path := stem).write_bytes(image)
    return path


def _items(given: Any, option: str) -> Iterator[Any]:
    is_one_array = isinstance(given, np.ndarray) and given.ndim < 4 and given.dtype.kind not in "OU"
    if is_one_array or isinstance(given, bytes | Image.Image):
        raise BadInput(f"`{option}` takes several images, and this is one. Put them in a list.")
    if not isinstance(given, Iterable) and not (hasattr(given, "__len__") and hasattr(given, "__getitem__")):
        raise BadInput(f"`{option}` takes {_FORMS}, not {given!r:.60}.")
    return iter(given) if isinstance(given, Iterable) else (given[index] for index in range(len(given)))


def _with_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return item, next((item[key] for key in _LABEL_COLUMNS if key in item), None)
    return (item[0], item[1]) if isinstance(item, tuple | list) and len(item) == 2 else (item, None)


def _of_hugging_face(dataset: Any, option: str) -> Dataset:
    features = dict(dataset.features or {})
    images = [name for name, feature in features.items() if type(feature).__name__ == "Image"]
    if len(images) != 1:
        raise BadInput(
            f"The dataset in `{option}` needs one column of images, and has {len(images)} among {', '.join(features)}."
            "\nChoose with select_columns, or make one with cast_column."
        )
    classes = [name for name, feature in features.items() if hasattr(feature, "names")]
    columns = [name for name in _LABEL_COLUMNS if name in features][:1] or classes
    label = columns[0] if len(columns) == 1 else None
    undecoded = dataset.with_format(None).cast_column(images[0], type(features[images[0]])(decode=False))
    items = ((row[images[0]], row[label] if label else None) for row in undecoded)
    return Dataset(option, items, features[label].names if label in classes else None)
