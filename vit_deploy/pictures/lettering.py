"""Class names as lines of text, in a font that has their letters."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from PIL import ImageDraw, ImageFont

from vit_deploy.artefact.spec import Colour

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's own font has little more than ASCII. It looks for these among the system's.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "segoeui.ttf", "msyh.ttc")
_LONGEST = 200  # characters
_NO_CHARACTER = "\uffff"


class Line(NamedTuple):
    text: str
    font: Font

    @property
    def width(self) -> int:
        return round(self.font.getlength(self.text))

    def draw(self, pen: ImageDraw.ImageDraw, left: float, middle: float, colour: Colour) -> None:
        _, top, _, bottom = self.font.getbbox("Hg")
        pen.text((round(left), round(middle - (top + bottom) / 2)), self.text, colour, self.font)


def line_of(text: str, size: int, room: float, ending: str = "") -> Line:
    """Cuts the text to fit `room` pixels before its `ending`. A letter that no font has becomes an escape."""
    text = text[:_LONGEST]
    name = min((None, *_SYSTEM_FONTS), key=lambda name: _lacking(name, text)) if _lacking(None, text) else None
    letters = [each if _has(name, each) else each.encode("unicode_escape").decode() for each in text]
    font = _font(name, size)
    assert font is not None
    line = Line("".join(letters) + ending, font)
    while line.width > room and len(letters) > 1:
        letters.pop()
        line = Line(f"{''.join(letters)}...{ending}", font)
    return line


def _lacking(name: str | None, text: str) -> int:
    return sum(not _has(name, character) for character in text)


@lru_cache(maxsize=8192)
def _has(name: str | None, character: str) -> bool:
    font = _font(name, 24)
    if font is None or not character.isprintable():
        return False
    if character.isascii() or not isinstance(font, ImageFont.FreeTypeFont):
        return character.isascii()
    return bytes(font.getmask(character)) != bytes(font.getmask(_NO_CHARACTER))


@lru_cache(maxsize=256)
def _font(name: str | None, size: int) -> Font | None:
    if name is None:
        return ImageFont.load_default(size)
    with suppress(OSError, ImportError):  # the system lacks it, or Pillow lacks FreeType
        return ImageFont.truetype(name, size)
    return None
