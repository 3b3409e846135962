"""Numbers that lie over a photograph, as colours: a depth map, and patch features by their principal components."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from vit_deploy.errors import BadInput
from vit_deploy.pictures.lettering import line_of
from vit_deploy.pictures.marks import GREY, INK, with_panel
from vit_deploy.pictures.photo import Photo, require_same_size, stretched

_STOPS = np.array([(8, 6, 32), (84, 18, 112), (186, 56, 86), (248, 142, 14), (252, 252, 170)])  # ever lighter
_RAMP = np.stack([np.interp(np.linspace(0, 4, 256), range(5), levels) for levels in _STOPS.T], 1).astype(np.uint8)
_ENDS = (1, 99)  # percentiles, as a few extreme values would leave no colours for the rest


def draw_depth(photo: Photo, depth: NDArray[Any], scale: NDArray[Any]) -> Image.Image:
    """The colours span the values of `scale`, so that two maps can be compared."""
    require_same_size(photo, depth.shape, "depth map")
    shown, known = photo.shown(depth), photo.shown(scale)
    known = known[np.isfinite(known)]
    low, high = np.percentile(known, _ENDS) if known.size else (0, 0)
    if known.size and low == high:
        low, high = known.min(), known.max()
    colours = _RAMP[(255 * stretched(shown, low, high)).round().astype(np.uint8)]
    colours[np.isnan(shown)] = GREY
    size = photo.text_size
    page, (middle,) = with_panel(Image.fromarray(colours), size, 1)
    first, last = (line_of(f"{end:.4g}", size, page.width) for end in (low, high))
    pen = ImageDraw.Draw(page)
    first.draw(pen, size / 2, middle, INK)
    last.draw(pen, page.width - size / 2 - last.width, middle, INK)
    bar = Image.fromarray(_RAMP[None]).resize((page.width - first.width - last.width - 2 * size, size))
    page.paste(bar, (first.width + size, round(middle - size / 2)))
    return page


def draw_patches(photo: Photo, features: NDArray[Any], basis: NDArray[Any]) -> Image.Image:
    """Red, green and blue are the first three principal components of `basis`."""
    rows = basis[np.isfinite(basis).all(2)].astype(np.float64)
    if not len(rows):
        raise BadInput("Every patch holds NaN or infinity, so the features have no principal components.")
    mean = rows.mean(0)
    rows -= mean
    directions = np.linalg.eigh(rows.T @ rows)[1][:, ::-1][:, :3]
    directions = np.pad(directions, ((0, 0), (0, 3 - directions.shape[1])))
    directions *= np.where(((rows @ directions) ** 3).sum(0) < 0, -1, 1)  # the solver's own signs are arbitrary
    shares = stretched((features - mean) @ directions, *np.percentile(rows @ directions, _ENDS, axis=0))
    colours = (255 * shares).round().astype(np.uint8)
    colours[~np.isfinite(features).all(2)] = GREY
    return Image.fromarray(photo.shown(colours))
