"""A coloured mask over its photograph, with a legend."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from vit_deploy.artefact.spec import Colour
from vit_deploy.pictures.lettering import line_of
from vit_deploy.pictures.marks import GREY, INK, Tags, colour_of, panel_width, with_panel
from vit_deploy.pictures.photo import Photo, require_same_size
from vit_deploy.runtime.answers.maps import UNSEEN, Segmentation

_OPACITY = 0.55
_MOST_IN_LEGEND = 24
_COLUMN = 14  # text sizes
_LEAST_TAGGED = 0.01  # of the picture
_COARSE = 8  # pixels; the step at which a place for a tag is looked for


def draw_mask(photo: Photo, mask: Segmentation) -> Image.Image:
    require_same_size(photo, mask.class_id.shape, "mask")
    shown = photo.shown(mask.class_id)
    ids, counts = np.unique(shown, return_counts=True)
    colours = [GREY if class_id == UNSEEN else colour_of(class_id) for class_id in ids.tolist()]
    painted = Image.fromarray(np.array(colours, np.uint8)[ids.searchsorted(shown)])
    picture = Image.blend(photo.picture, painted, _OPACITY)
    picture.paste(painted, mask=_edges(shown))
    tags, entries = Tags(picture, photo.text_size), []
    for index in np.argsort(-counts, kind="stable").tolist():
        class_id, share = int(ids[index]), counts[index] / shown.size
        name = "not seen by the model" if class_id == UNSEEN else mask.label_of(class_id)
        entries.append((name, f" ({share:.0%})" if share >= 0.01 else " (<1%)", colours[index]))
        if share >= _LEAST_TAGGED and class_id != UNSEEN:  # many classes have colours that are much alike
            tags.add(name, "", colours[index], _inside(shown[::_COARSE, ::_COARSE] == class_id), centred=True)
    return _with_legend(picture, photo.text_size, entries)


def _edges(ids: NDArray[Any]) -> Image.Image:
    edges = np.zeros(ids.shape, bool)
    across, down = ids[:, 1:] != ids[:, :-1], ids[1:] != ids[:-1]
    edges[:, 1:] |= across
    edges[:, :-1] |= across
    edges[1:] |= down
    edges[:-1] |= down
    return Image.fromarray(edges)


def _inside(region: NDArray[np.bool_]) -> list[tuple[float, float]]:
    """Returns a point far from the region's edges, if it has one. The centre of a ring would lie outside it."""
    padded = Image.fromarray(np.pad(region, 1).astype(np.uint8) * 255)
    depth = np.asarray(padded.filter(ImageFilter.GaussianBlur(max(region.shape) / 10)))[1:-1, 1:-1].astype(np.int32)
    depth = (depth + np.asarray(padded.filter(ImageFilter.MinFilter(5)))[1:-1, 1:-1]) * region
    if not depth.any():
        return []
    points = np.argwhere(depth == depth.max())
    row, column = points[len(points) // 2].tolist()
    return [(column * _COARSE, row * _COARSE)]


def _with_legend(picture: Image.Image, size: int, entries: list[tuple[str, str, Colour]]) -> Image.Image:
    listed, others = entries[:_MOST_IN_LEGEND], len(entries) - _MOST_IN_LEGEND
    width = panel_width(picture, size) - size
    columns = max(width // (_COLUMN * size), 1)
    page, middles = with_panel(picture, size, -(-len(listed) // columns) + (others > 0))
    pen = ImageDraw.Draw(page)
    for index, (name, share, colour) in enumerate(listed):
        left, middle = size / 2 + index % columns * width / columns, middles[index // columns]
        pen.rectangle((left, middle - size / 2, left + size, middle + size / 2), colour)
        line_of(name, size, width / columns - 2 * size, share).draw(pen, left + 1.5 * size, middle, INK)
    if others > 0:
        line_of(f"and {others:,} more", size, width).draw(pen, size / 2, middles[-1], INK)
    return page
