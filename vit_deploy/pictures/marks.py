"""What the pictures share: the colour of a class, tags on a photograph, and a panel below it."""

import colorsys

from PIL import Image, ImageDraw

from vit_deploy.artefact.spec import LUMA, Colour
from vit_deploy.pictures.lettering import line_of

Box = tuple[float, float, float, float]  # left, top, right, bottom

INK: Colour = (24, 24, 28)
PAPER: Colour = (255, 255, 255)
GREY: Colour = (128, 128, 128)  # of what the model did not see
LINE_HEIGHT = 1.5  # in text sizes

_GOLDEN = 0.618034  # of the colour wheel: such steps keep neighbouring ids far apart
_SHADES = ((0.8, 1.0), (0.5, 0.95), (0.7, 0.8))  # saturation and value
_NARROWEST_PANEL = 22  # text sizes


def colour_of(class_id: int) -> Colour:
    """A class has the same colour in every picture, so that video does not flicker."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + class_id * _GOLDEN) % 1, *_SHADES[class_id // 2 % len(_SHADES)])
    return round(255 * red), round(255 * green), round(255 * blue)


class Tags:
    """Names on patches of colour. Each stays inside the picture and, where it can, clear of the earlier ones."""

    def __init__(self, picture: Image.Image, text_size: int) -> None:
        self.height = round(text_size * LINE_HEIGHT)
        self._picture, self._size = picture, text_size
        self._taken: list[Box] = []

    def add(
        self, name: str, ending: str, colour: Colour, places: list[tuple[float, float]], centred: bool = False
    ) -> None:
        """Takes the first of `places` that is free, and draws nothing if none is."""
        margin = self._size // 3
        line = line_of(name, self._size, min(self._picture.width - 2 * margin, 20 * self._size), ending)
        width = line.width + 2 * margin
        for left, top in places:
            left, top = (left - width / 2, top - self.height / 2) if centred else (left, top)
            x = max(min(left, self._picture.width - width), 0)
            y = max(min(top, self._picture.height - self.height), 0)
            box = round(x), round(y), round(x) + width, round(y) + self.height
            if not any(_overlap(box, other) for other in self._taken):
                self._taken.append(box)
                pen = ImageDraw.Draw(self._picture)
                pen.rectangle((box[0], box[1], box[2] - 1, box[3] - 1), colour)
                line.draw(pen, box[0] + margin, box[1] + self.height / 2, _legible_on(colour))
                return


def panel_width(picture: Image.Image, text_size: int) -> int:
    return max(picture.width, _NARROWEST_PANEL * text_size)


def with_panel(picture: Image.Image, text_size: int, lines: int) -> tuple[Image.Image, list[float]]:
    """Returns the picture with blank lines below it, and the middle of each line."""
    step = text_size * LINE_HEIGHT
    size = panel_width(picture, text_size), picture.height + round(lines * step + text_size)
    page = Image.new("RGB", size, PAPER)
    page.paste(picture)
    return page, [picture.height + text_size / 2 + (line + 0.5) * step for line in range(lines)]


def _legible_on(colour: Colour) -> Colour:
    return INK if sum(share * level for share, level in zip(LUMA, colour, strict=True)) > 135 else PAPER


def _overlap(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]
