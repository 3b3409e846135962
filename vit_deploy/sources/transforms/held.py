"""An export's preprocessing together with the source's own transform, to which it is held."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from vit_deploy.artefact.spec import LUMA, Preprocessing
from vit_deploy.images import ImageLike, read_batch
from vit_deploy.images.decode import decoded
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.pixels import normalise, with_model_channels
from vit_deploy.sources.transforms.reading import Reading
from vit_deploy.sources.transforms.transform import Difference, Transform, levels_of


@dataclass(frozen=True)
class HeldTransform:
    preprocessing: Preprocessing  # what the export is to do
    own: Transform | None = None  # the source's; None where only settings were given
    reading: Reading | None = None  # of that; None also if it cannot be read, and settings take its place

    @property
    def is_changed(self) -> bool:
        """Whether settings, a size or a map's need for the whole image have taken the place of the source's own."""
        return self.reading is None or self.reading.varies or self.reading.preprocessing != self.preprocessing

    @property
    def differs_only_in_size(self) -> bool:
        """Whether the source's transform and the size are enough to make this again."""
        if self.reading is None:
            return False
        return self.preprocessing in (self.reading.preprocessing, self.reading.at_size(self.preprocessing.size))

    def original(self, file: ImageLike) -> Tensor:
        """Returns what the source's own transform makes of a file, as a batch of one."""
        assert self.own is not None
        with blaming(self.own.name, "run"), quietly():
            return self.own(self._opened(file))[None]

    def expected(self, file: ImageLike) -> Tensor:
        """Returns what the module should be given for a file: the same, with any changes."""
        if not self.is_changed:
            return self.original(file)
        pixels = torch.from_numpy(read_batch(file, self.preprocessing))
        return with_model_channels(normalise(pixels, self.preprocessing), self.preprocessing)

    def mismatch(self, file: ImageLike, pixels: NDArray[Any]) -> Difference | None:
        """Returns how an artefact's `pixels` for a file are wrong by more than rounding, if they are.

        Where the preprocessing was changed, the reading that it was changed from is still held to the source.
        """
        if self.preprocessing.channels == 1 and not self.preprocessing.grey:  # only the graph mixes the colours
            pixels = np.repeat(pixels @ np.array(LUMA)[:, None], 3, axis=2)
        differences = [Difference.between(pixels, levels_of(self.expected(file)[0], self.preprocessing))]
        if self.is_changed and self.reading and not self.preprocessing.is_deep:
            differences.append(self.reading.difference(self._opened(file), self.original(file)[0]))
        exact = self.reading is None or self.reading.exact
        return next((each for each in differences if not each.is_rounding(exact=exact)), None)

    def _opened(self, file: ImageLike) -> Image.Image:
        """Alpha is dropped, as by every library's loader, unless the transform does something with it."""
        with decoded(file) as (picture, turn, *_):
            keeps_alpha = picture.mode == "RGBA" and self.reading and self.reading.preprocessing.background
            picture = picture.convert("RGBA" if keeps_alpha else "RGB")
        picture.info = {}  # or its EXIF would have it turned a second time
        return picture if turn is None else picture.transpose(turn)
