"""Sets of images: vetting them, and parting those that set the scales from those that judge the result."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vit_deploy import progress
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.images import find_images, stream_batches
from vit_deploy.photos import BUILT_IN, PHOTOS
from vit_deploy.system.files import printable

Pixels = NDArray[np.uint8]

MIN_IMAGES = 16
_ENOUGH_IMAGES = 64
_MAX_HELD_OUT = 128
_BLANK_DEVIATION = 1.0  # in grey levels
_NOISE_CORRELATION = 0.1  # of pixels two apart, which resizing does not blend; photographs are near 0.9


@dataclass(frozen=True)
class ImageSet:
    name: str
    paths: tuple[Path, ...]

    @classmethod
    def of(cls, folder: Path | None) -> "ImageSet":
        if folder is None:
            return cls(BUILT_IN, PHOTOS)
        return cls(printable(folder.resolve().name), tuple(find_images([folder])))


@dataclass(frozen=True)
class Split:
    fitting: ImageSet
    held_out: ImageSet


def check_count(images: ImageSet, minimum: int = MIN_IMAGES) -> ImageSet:
    if len(images.paths) < minimum:
        raise BadInput(
            f"{images.name} holds {len(images.paths)} images; at least {minimum} are needed, and 100 or more are best."
        )
    return images


def usable_images(images: ImageSet, preprocessing: Preprocessing, minimum: int = MIN_IMAGES) -> ImageSet:
    """The distinct photographs, in an order that is shuffled but depends on their pixels alone."""
    usable: dict[bytes, Path] = {}
    left_out = defaultdict(list)
    for path, pixels, digest in _read(images, preprocessing):
        if flaw := _flaw(pixels) or ("duplicate" if digest in usable else None):
            left_out[flaw].append(path)
        else:
            usable[digest] = path
    reasons = "; ".join(f"{len(paths)} {flaw}, such as {paths[0].name}" for flaw, paths in left_out.items())
    if len(usable) < minimum:
        raise BadInput(
            f"Only {len(usable)} of the {len(images.paths)} images in {images.name} are usable ({reasons}).\n"
            f"Give at least {minimum} different real images, like those that the model will see."
        )
    if left_out:
        progress.note(f"Left out of {images.name}: {reasons}.")
    if len(usable) < _ENOUGH_IMAGES:
        progress.note(f"Only {len(usable)} images: 100 or more give better scales and a tighter verdict.")
    return ImageSet(images.name, tuple(usable[digest] for digest in sorted(usable)))


def hold_out(images: ImageSet) -> Split:
    count = min(len(images.paths) // 3, _MAX_HELD_OUT)
    return Split(
        ImageSet(images.name, images.paths[count:]), ImageSet(f"{images.name} (held out)", images.paths[:count])
    )


def unseen_images(images: ImageSet, fitting: ImageSet, preprocessing: Preprocessing) -> ImageSet:
    """Those that did not set the scales, under any name."""
    seen = {digest for _, _, digest in _read(fitting, preprocessing)}
    unseen = tuple(path for path, _, digest in _read(images, preprocessing) if digest not in seen)
    if count := len(images.paths) - len(unseen):
        progress.note(f"{count} of the `images` set the scales, so they do not judge the result.")
    return ImageSet(images.name, unseen)


def _read(images: ImageSet, preprocessing: Preprocessing) -> Iterator[tuple[Path, Pixels, bytes]]:
    decoded = (pixels for batch in stream_batches(images.paths, preprocessing, 8) for pixels in batch)
    for path, pixels in zip(progress.track(images.paths, "Reading the images"), decoded, strict=True):
        yield path, pixels, hashlib.sha256(pixels).digest()


def _flaw(pixels: Pixels) -> str | None:
    centred = pixels - pixels.mean((0, 1), dtype=np.float32)
    variance = float(np.square(centred).mean())
    if variance < _BLANK_DEVIATION**2:
        return "blank"
    neighbours = max(float((centred[2:] * centred[:-2]).mean()), float((centred[:, 2:] * centred[:, :-2]).mean()))
    return "noise" if neighbours < _NOISE_CORRELATION * variance else None
