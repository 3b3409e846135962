"""Reads what a transform does to colours from what it makes of flat images."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vit_deploy.artefact.spec import LUMA, Colour, Preprocessing
from vit_deploy.sources.transforms.transform import Transform

_SIZE = (64, 64)
_MIXED = (201, 90, 33)
_FLOAT_ERROR = 3e-7


def read_colours(transform: Transform) -> Preprocessing:
    """Returns the normalisation, the channels and the treatment of transparency. The sizes are placeholders."""
    black, white = (transform(Image.new("RGB", _SIZE, colour)).double().numpy() for colour in ("black", "white"))
    content = (black != white).all(0) if black.shape == white.shape else np.zeros(1, bool)  # the rest is padding
    if not content.any() or not np.isfinite(white - black).all():
        raise transform.unreadable("it does not keep black and white apart, as a fixed mean and deviation do")

    def flat(colour: tuple[int, ...]) -> NDArray[np.float64]:
        values = transform(Image.new("RGBA"[: len(colour)], _SIZE, colour)).double().numpy()
        return np.median(values[:, content], axis=1)

    low, high = np.median(black[:, content], axis=1), np.median(white[:, content], axis=1)

    def levels(colour: tuple[int, ...]) -> NDArray[np.float64]:
        return np.broadcast_to(255 * (flat(colour) - low) / (high - low), 3)

    mixed = levels(_MIXED)
    is_grey, is_bgr = np.allclose(mixed, np.dot(_MIXED, LUMA), atol=0.6), np.allclose(mixed, _MIXED[::-1], atol=0.1)
    if not (is_grey or is_bgr or np.allclose(mixed, _MIXED, atol=0.1)):
        raise transform.unreadable(f"it turns the colour {_MIXED} into {_colour(mixed)}, which is not RGB, BGR or grey")
    to_rgb = slice(None, None, -1 if is_bgr else 1)
    std = np.broadcast_to(1 / (high - low), 3)
    mean = -low * std
    found = Preprocessing(
        size=_SIZE,
        resize_to=_SIZE,
        mean=tuple(_shortest(value, max(abs(value), 1e-2)) for value in mean[to_rgb]),
        std=tuple(_shortest(value, abs(value)) for value in std[to_rgb]),
        background=None,
        grey=bool(is_grey),
        order="bgr" if is_bgr else "rgb",
        channels=1 if len(low) == 1 else 3,
    )
    try:
        clear, half_clear = (levels((77, 77, 77, alpha))[to_rgb] for alpha in (0, 128))
    except Exception:  # it takes only RGB, so whatever opens its images drops their alpha
        return found
    blends = not np.allclose(clear, 77, atol=1) and np.allclose(half_clear, (clear + 77) / 2, atol=1.5)
    return replace(found, background=_colour(clear)) if blends else found


def _colour(levels: NDArray[np.floating]) -> Colour:
    red, green, blue = (round(float(level)) for level in levels)
    return red, green, blue


def _shortest(value: float, scale: float) -> float:
    """Returns 0.485 for the 0.48500001 that FP32 arithmetic leaves of it."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next(each for each in candidates if abs(each - value) <= _FLOAT_ERROR * scale) + 0.0
