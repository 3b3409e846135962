"""The top classes, as bars below their photograph."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from vit_deploy.pictures.lettering import line_of
from vit_deploy.pictures.marks import INK, with_panel
from vit_deploy.pictures.photo import Photo
from vit_deploy.runtime.answers.classes import Prediction

_MOST_LISTED = 20
_BAR, _TRACK = (166, 206, 250), (240, 241, 244)


def draw_classes(photo: Photo, predictions: Sequence[Prediction]) -> Image.Image:
    """Scores that cannot be probabilities, such as a regression head's, get no bars."""
    size, listed, others = photo.text_size, predictions[:_MOST_LISTED], len(predictions) - _MOST_LISTED
    are_shares = all(0 <= each.score <= 1 for each in predictions)
    page, middles = with_panel(photo.picture, size, len(listed) + (others > 0))
    pen, left, width = ImageDraw.Draw(page), size / 2, page.width - size
    for each, middle in zip(listed, middles, strict=False):
        top, bottom = middle - 0.65 * size, middle + 0.65 * size
        pen.rectangle((left, top, left + width, bottom), _TRACK)
        if are_shares:
            pen.rectangle((left, top, left + width * each.score, bottom), _BAR)
        score = line_of(format(each.score, ".3f" if are_shares else ".6g"), size, width)
        score.draw(pen, left + width - score.width - size / 3, middle, INK)
        line_of(each.label, size, width - score.width - 2 * size).draw(pen, left + size / 3, middle, INK)
    if others > 0:
        line_of(f"and {others:,} more", size, width).draw(pen, left, middles[-1], INK)
    return page
