"""Compares our preprocessing with the library's own, from image files on."""

import io

import torch
from PIL import Image
from torch import Tensor

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.images import read_batch, read_pixels
from vit_deploy.photos import PHOTOS
from vit_deploy.sources.source import LibraryModel, blaming, quietly

# In grey levels. A library's own resizers differ by a level in some pixels, and by a few where a filter overshoots.
_MEAN_ERROR, _LARGEST_ERROR = 0.25, 4
_SHAPES = ((385, 256), (203, 251))  # wide and tall, with odd margins: a square hides a wrong crop


def normalise(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Turns uint8 [batch, height, width, 3] into the float32 [batch, 3, height, width] that a source takes."""
    mean, std = (torch.tensor(values, device=pixels.device) for values in (preprocessing.mean, preprocessing.std))
    return ((pixels.float() / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()


def sample_pixels(preprocessing: Preprocessing, count: int) -> Tensor:
    """Returns the first built-in photographs, normalised."""
    return normalise(torch.from_numpy(read_batch(PHOTOS[:count], preprocessing)), preprocessing)


def pixel_mismatch(model: LibraryModel, preprocessing: Preprocessing) -> str | None:
    """Returns how our pixels differ from the library's, or None if they agree."""
    mode = "L" if model.channels == "grey" else "RGB"
    pictures = [Image.open(path).convert(mode).crop((0, 0, *size)) for path, size in zip(PHOTOS, _SHAPES, strict=False)]
    with blaming(f"The image processor of {model.library}", "run", "Pass `preprocessing` in its place."), quietly():
        transform = model.transform(preprocessing.size)
        if len({transform(picture).shape for picture in pictures}) > 1 or model.pads:
            # Our one size is then the library's only for a square, or for an image that has that size already.
            pictures = [picture.crop((0, 0, 200, 200)) for picture in pictures]
            if transform(pictures[0]).shape[1:] == (200, 200):
                pictures = [picture.resize(preprocessing.size[::-1]) for picture in pictures]
        theirs = [transform(picture).expand(3, -1, -1) for picture in pictures]
    if theirs[0].shape[1:] != preprocessing.size:  # the library has no preprocessing for another size
        preprocessing = model.preprocessing(None)
    mean, std = (torch.tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    for picture, expected in zip(pictures, theirs, strict=True):
        picture.save(file := io.BytesIO(), "PNG", compress_level=0)
        ours = torch.tensor(read_pixels(file.getvalue(), preprocessing)).permute(2, 0, 1)
        if ours.shape != expected.shape:
            return f"the pixels: ours are {list(ours.shape[1:])}, and its are {list(expected.shape[1:])}"
        levels = 255 * ((expected.flip(0) if model.channels == "bgr" else expected) * std + mean)
        errors, rounding = (ours - levels).abs(), (levels - levels.round()).abs().mean()  # it may resize floats
        if not (errors.mean() <= _MEAN_ERROR + rounding and errors.max() <= _LARGEST_ERROR):
            return (
                f"the pixels: they differ by {errors.mean():.1f} grey levels on average and {errors.max():.0f} at "
                "most, so the resizing, the crop, the mean or the deviation is another"
            )
    return None
