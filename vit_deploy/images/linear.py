"""Bilinear resizing with no antialiasing, which Pillow lacks. OpenCV does it by default, and PyTorch if asked."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BITS = 22  # of Pillow's weights, so that enlarging gives its very pixels


def along(values: NDArray[Any], axis: int, resized: int, wanted: range) -> NDArray[Any]:
    """Resizes one axis of bytes or floats to `resized`, and returns the `wanted` positions."""
    length = values.shape[axis]
    centres = ((np.array(wanted) + 0.5) * (length / resized) - 0.5).clip(0, length - 1)
    first = centres.astype(np.intp)
    share = (centres - first).reshape(-1, *[1] * (values.ndim - axis - 1))
    near, far = values.take(first, axis), values.take(np.minimum(first + 1, length - 1), axis)
    if values.dtype != np.uint8:
        return (near * (1 - share) + far * share).astype(values.dtype)
    near_weight, far_weight = ((each * (1 << _BITS) + 0.5).astype(np.int32) for each in (1 - share, share))
    return ((near * near_weight + far * far_weight + (1 << _BITS - 1)) >> _BITS).astype(np.uint8)
