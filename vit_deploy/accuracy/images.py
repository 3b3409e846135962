"""Vets sets of images, and splits them into those that calibrate, those that search and those that judge."""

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
from vit_deploy.images import stream_batches, walk_images
from vit_deploy.images.folders import Wanted, files_under, is_image, is_image_or_array
from vit_deploy.photos import BUILT_IN, PHOTOS
from vit_deploy.system.files import printable

Pixels = NDArray[np.uint8]

MIN_IMAGES = 16
_ENOUGH_IMAGES = 64
_MOST_IN_A_PART = 128  # to search or to judge; any more calibrate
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
        return cls(printable(folder.resolve().name), tuple(map(Path, walk_images([folder], _wanted_in))))


def _wanted_in(folder: Path) -> Wanted:
    """Arrays are the images of a folder that has no others."""
    return is_image if any(files_under(folder, is_image)) else is_image_or_array


@dataclass(frozen=True)
class Split:
    """The three uses of images. Every choice is made on the first two, and the third only passes or fails it."""

    calibration: ImageSet  # set the 8-bit scales
    search: ImageSet  # choose the layers that stay in float or FP32, and the merge schedule
    judge: ImageSet

    @classmethod
    def whole(cls, images: ImageSet) -> "Split":
        """Returns the split of a float export, which fits nothing and only looks for values that would overflow."""
        return cls(images, images, images)


def check_count(images: ImageSet, minimum: int = MIN_IMAGES) -> ImageSet:
    if len(images.paths) < minimum:
        raise BadInput(
            f"{images.name} holds {len(images.paths)} images; at least {minimum} are needed, and 100 or more are best."
        )
    return images


def split_images(
    given: ImageSet, judge: ImageSet | None, preprocessing: Preprocessing, minimum: int = MIN_IMAGES, to_judge: int = 0
) -> Split:
    """Splits the `given` images in thirds, by their pixels alone, so that names and order do not matter.

    If there are other images to `judge`, the last third calibrates too. Copies of those that calibrate or search never
    judge. `to_judge` is the number that a budget on agreement needs.
    """
    usable, flawed = _vetted(given, preprocessing, minimum)
    others = [(path, digest) for path, _, digest in _read(judge, preprocessing)] if judge else []
    third, most = len(usable) // 3, max(_MOST_IN_A_PART, to_judge)
    may_judge = sorted(usable.keys() & {digest for _, digest in others} if judge else usable)
    held_out = may_judge[: max(min(third, most), to_judge)]
    rest = sorted(usable.keys() - set(held_out))
    count = min(third, len(rest) // 2, most)
    # Changed answers are rare, so a search for agreement needs all the images that it may see.
    search, calibration = rest[: most if to_judge else count], rest[count:]

    def image_set(digests: list[bytes], name: str = given.name) -> ImageSet:
        return ImageSet(name, tuple(usable[digest] for digest in digests))

    if judge is None:
        return Split(image_set(calibration), image_set(search), image_set(held_out, f"{given.name} (held out)"))
    used = {*rest, *flawed}
    unseen = tuple(path for path, digest in others if digest not in used)
    if left_out := len(others) - len(unseen):
        progress.inform(f"{left_out} of the `images` calibrate or search, so the other {len(unseen)} judge the result.")
    return Split(image_set(calibration), image_set(search), ImageSet(judge.name, unseen))


def halves(images: ImageSet, preprocessing: Preprocessing) -> tuple[ImageSet, ImageSet]:
    """Splits them by their pixels alone. Of several copies, one is kept."""
    by_digest = {digest: path for path, _, digest in _read(images, preprocessing)}
    paths = tuple(by_digest[digest] for digest in sorted(by_digest))
    return ImageSet(images.name, paths[::2]), ImageSet(images.name, paths[1::2])


def _vetted(images: ImageSet, preprocessing: Preprocessing, minimum: int) -> tuple[dict[bytes, Path], set[bytes]]:
    """Returns the distinct photographs by the digest of their pixels, and the digests of blanks and noise."""
    digests = set()
    usable: dict[bytes, Path] = {}
    left_out = defaultdict(list)
    for path, pixels, digest in _read(images, preprocessing):
        digests.add(digest)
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
    return usable, digests - usable.keys()


def _read(images: ImageSet, preprocessing: Preprocessing) -> Iterator[tuple[Path, Pixels, bytes]]:
    decoded = (
        pixels
        for batch in stream_batches(images.paths, preprocessing, 1 if preprocessing.sizes else 8)
        for pixels in batch
    )
    for path, pixels in zip(progress.track(images.paths, "Reading the images"), decoded, strict=True):
        yield path, pixels, hashlib.sha256(pixels).digest()


def _flaw(pixels: Pixels) -> str | None:
    centred = pixels - pixels.mean((0, 1), dtype=np.float32)
    variance = float(np.square(centred).mean())
    if variance < _BLANK_DEVIATION**2:
        return "blank"
    neighbours = max(float((centred[2:] * centred[:-2]).mean()), float((centred[:, 2:] * centred[:, :-2]).mean()))
    return "noise" if neighbours < _NOISE_CORRELATION * variance else None
