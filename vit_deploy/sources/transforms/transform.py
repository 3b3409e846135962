"""A source's own code that turns an image into a tensor, and how far our pixels are from that tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput

Levels = NDArray[np.float32]  # [height, width, 3], in RGB from 0 to 255

# In grey levels. Resizers round differently in many pixels, and clip differently in the few where a filter overshoots.
_MEAN_ERROR, _LARGE_ERROR, _SHARE_OF_LARGE = 0.25, 4, 1e-3
_LARGEST_IF_EXACT = 1.01  # we resize a thin strip in part, and blend transparency in our own way


class Unreadable(BadInput):
    """A transform does something that the runtime cannot do in the same way."""


@dataclass(frozen=True)
class Transform:
    name: str  # what messages call it
    call: Callable[[Image.Image], Any]
    mode: Literal["RGB", "L"] | None = None  # that its library converts a file to first, if it is a library's

    @classmethod
    def of(cls, given: Any, name: str, mode: Literal["RGB", "L"] | None = None) -> "Transform":
        """`given` is a processor from transformers, or anything else that can be called on a PIL image."""
        given = getattr(given, "image_processor", given)
        is_processor = hasattr(given, "preprocess") and hasattr(given, "model_input_names")
        return cls(name, partial(given, return_tensors="pt") if is_processor else given, mode)

    def __call__(self, image: Image.Image) -> Tensor:
        """Returns float32 [channels, height, width]."""
        result = self.call(image.convert(self.mode) if self.mode else image.copy())
        if isinstance(result, Mapping):
            result = self._pixel_values(result)
        if not isinstance(result, Tensor | np.ndarray):
            raise self.unreadable(f"it returns a {type(result).__name__}, not a tensor such as ToTensor() makes")
        values = torch.as_tensor(result).detach().to("cpu", torch.float32)
        if values.ndim < 3 or values.shape[-3] not in (1, 3) or values.shape[:-3].numel() != 1:
            raise self.unreadable(f"it returns the shape {list(values.shape)}, not one image of 1 or 3 channels")
        return values.reshape(values.shape[-3:])

    def _pixel_values(self, result: Mapping[str, Any]) -> Any:
        if "pixel_values" not in result:
            raise self.unreadable(f"it returns {', '.join(result)}, and no pixel_values")
        for name in ("pixel_mask", "pixel_attention_mask"):
            if name in result and not np.all(np.asarray(result[name])):
                raise self.unreadable(f"it hides its padding from the model with {name}, and an export takes no mask")
        values = result["pixel_values"]
        return np.asarray(values) if isinstance(values, list) else values

    def unreadable(self, reason: str) -> Unreadable:
        return Unreadable(
            f"{self.name} cannot be reproduced, and is never approximated: {reason}.\n"
            "Give `preprocessing` another transform, or settings such as "
            '{"size": 224, "mean": 0.5, "std": 0.5, "interpolation": "bicubic"}.'
        )


@dataclass(frozen=True)
class Difference:
    """Between our pixels and a transform's, in grey levels."""

    mean: float
    largest: float
    share_large: float = 1
    rounding: float = 0  # what no 8-bit pixels could avoid, where the transform resizes or pads in floats

    @classmethod
    def between(cls, ours: NDArray[Any], theirs: Levels) -> "Difference":
        if ours.shape != theirs.shape or not np.isfinite(theirs).all():
            return cls(np.inf, np.inf)
        errors, rounding = np.abs(ours - theirs), np.abs(theirs - theirs.round()).mean()
        return cls(float(errors.mean()), float(errors.max()), float((errors > _LARGE_ERROR).mean()), float(rounding))

    def is_rounding(self, *, exact: bool = False) -> bool:
        """With `exact`, the transform is known to resize with Pillow, as we do."""
        few_are_large = self.largest <= _LARGEST_IF_EXACT if exact else self.share_large <= _SHARE_OF_LARGE
        return few_are_large and self.mean <= _MEAN_ERROR + self.rounding

    def __str__(self) -> str:
        if self.mean == np.inf:
            return "in their size, or by values that are not finite"
        return f"by {self.mean:.1f} grey levels on average and {self.largest:.0f} at most"


def levels_of(values: Tensor, preprocessing: Preprocessing) -> Levels:
    """Undoes the normalisation and the channel order of a transform's result."""
    planes = values.flip(0) if preprocessing.order == "bgr" else values
    mean, std = (np.array(levels, np.float32) for levels in (preprocessing.mean, preprocessing.std))
    levels = 255 * (planes.permute(1, 2, 0).numpy() * std + mean)
    if preprocessing.is_deep:
        return levels
    return np.where(np.abs(levels - 127.5) < 160, levels.clip(0, 255), levels)  # a filter on floats may overshoot
