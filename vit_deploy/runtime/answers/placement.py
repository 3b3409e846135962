"""Where a model's input lies on the photograph that it was made from."""

from typing import NamedTuple

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.images.resize import axes, leading_padding


class Span(NamedTuple):
    """Along one side of a photograph of `length` pixels, the input starts at `start` and covers `extent` of them."""

    length: int
    start: float
    extent: float


class Placement(NamedTuple):
    rows: Span
    columns: Span

    @classmethod
    def of(cls, height: int, width: int, preprocessing: Preprocessing) -> "Placement":
        """Takes the upright photograph's own size."""
        spans = []
        for length, axis in zip((height, width), axes(height, width, preprocessing), strict=True):
            scale, lead = axis.length / axis.resized, leading_padding(length, axis.length, preprocessing)
            spans.append(Span(length, axis.start * scale - lead, axis.kept * scale))
        return cls(*spans)

    @classmethod
    def whole(cls, height: int, width: int) -> "Placement":
        return cls(Span(height, 0, height), Span(width, 0, width))
