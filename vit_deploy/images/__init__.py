"""From images as people have them to the pixels that a model takes."""

from vit_deploy.images.batches import read_batch, read_image, read_pixels, stream_batches, to_model_input
from vit_deploy.images.decode import ImageLike
from vit_deploy.images.folders import find_images, walk_images

__all__ = [
    "ImageLike",
    "find_images",
    "read_batch",
    "read_image",
    "read_pixels",
    "stream_batches",
    "to_model_input",
    "walk_images",
]
