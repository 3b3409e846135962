"""From our 8-bit pixels to the tensor that a source's module takes."""

import torch
from torch import Tensor

from vit_deploy.artefact.spec import LUMA, Preprocessing
from vit_deploy.images import read_batch
from vit_deploy.photos import PHOTOS


def normalise(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Turns [batch, height, width, channels] into float32 [batch, channels, height, width], still in RGB."""
    mean, std = (torch.tensor(values, device=pixels.device) for values in (preprocessing.mean, preprocessing.std))
    return ((pixels.float() / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()


def with_model_channels(pixel_values: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Turns normalised RGB images into the channels that the model takes."""
    if preprocessing.channels == 1 and not preprocessing.is_deep:
        return (pixel_values * pixel_values.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
    return pixel_values.flip(1) if preprocessing.order == "bgr" else pixel_values


def sample_pixels(preprocessing: Preprocessing, count: int) -> Tensor:
    """Returns the first built-in photographs, normalised. With a range of sizes, they have the typical one."""
    preprocessing = preprocessing.at(preprocessing.size) if preprocessing.sizes else preprocessing
    return normalise(torch.from_numpy(read_batch(PHOTOS[:count], preprocessing)), preprocessing)
