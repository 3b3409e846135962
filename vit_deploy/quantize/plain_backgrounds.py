"""Finds the layers that 8 bits would spoil for an object on a plain background, such as a product's photograph.

All the tokens of such a background are rounded alike, so their errors add up instead of averaging out. DINOv2-S falls
from a cosine of 0.997 to 0.9 on them. They are one photograph in thirty, so a sample may well hold none.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from vit_deploy import progress
from vit_deploy.accuracy.check import AccuracyCheck
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.errors import CheckFailed, writing
from vit_deploy.quantize.calibration import Calibration
from vit_deploy.quantize.search import least_to_keep_float

_BACKGROUNDS = ("white", "black", "white", "lightgrey", "white", "skyblue")
_ALLOWANCE = 2  # times the error that the budget allows a mean
_KINDS = ("embedding", "tokens", "classes", "multi-label")  # a few images say too little about boxes or masks


def fragile_layers(calibration: Calibration, search: AccuracyCheck, min_cosine: float, within: Path) -> frozenset[str]:
    """Tries some of the search's images, each shrunk to half its size on a plain background."""
    specs = [search.specs[name] for name in search.outputs.judged]
    judged = tuple(spec.name for spec in specs if spec.kind in _KINDS and not spec.is_few_values)
    if not judged or search.checkpoint.preprocessing.is_deep:
        return frozenset()
    with TemporaryDirectory(dir=within) as folder, progress.task("Checking images with a plain background"):
        images = ImageSet("plain backgrounds", _shrunk(search, Path(folder)))
        check = AccuracyCheck(search.checkpoint, search.input, replace(search.outputs, judged=judged), images)
        try:
            with progress.muted():
                return least_to_keep_float(calibration, images.paths, check, 1 - _ALLOWANCE * (1 - min_cosine))
        except CheckFailed:
            progress.note(
                "In 8 bits this model is less accurate for an object on a plain background than the budget allows. If "
                "it will see such images, add some to `calibration`, and they will be held to it."
            )
            return frozenset()


def _shrunk(search: AccuracyCheck, folder: Path) -> tuple[Path, ...]:
    rows: Sequence[int] = search.spread(len(_BACKGROUNDS))
    for row, colour in zip(rows, _BACKGROUNDS, strict=False):
        photo = Image.fromarray(search.pixels([row])[0])
        image = Image.new("RGB", photo.size, colour)
        image.paste(photo.reduce(2), (photo.width // 4, photo.height // 4))
        with writing(folder):
            image.save(folder / f"{row}.png")
    return tuple(folder / f"{row}.png" for row in rows)
