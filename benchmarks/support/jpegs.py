"""JPEGs of the kinds that bulk work meets, made from ordinary photographs."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vit_deploy.photos import PHOTOS

LARGE = 4000, 3000


def kinds(paths: list[Path], count: int) -> dict[str, list[bytes]]:
    """Returns the photographs, and `count` 12-megapixel files of each kind. Mosaics have detail in every pixel."""
    return {
        "photographs": [path.read_bytes() for path in paths],
        "enlarged to 12 megapixels, with noise": [enlarged(path) for path in paths[:count]],
        "the same, with a phone's EXIF rotation": [enlarged(path, 6) for path in paths[:count]],
        "mosaics of 12 megapixels": [mosaic(paths, 47 * index) for index in range(count)],
    }


def as_a_phone_saves(image: Image.Image, orientation: int = 1) -> bytes:
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(file := io.BytesIO(), "JPEG", quality=92, exif=exif)
    return file.getvalue()


def enlarged(path: Path, orientation: int = 1) -> bytes:
    with Image.open(path) as photo:
        pixels = np.asarray(photo.convert("RGB").resize(LARGE, Image.Resampling.BICUBIC))
    noise = np.random.default_rng(0).standard_normal((*pixels.shape[:2], 1), np.float32) * 4
    return as_a_phone_saves(Image.fromarray((pixels + noise).round().clip(0, 255).astype(np.uint8)), orientation)


def mosaic(paths: list[Path], first: int) -> bytes:
    whole, tile = Image.new("RGB", LARGE), (LARGE[0] // 8, LARGE[1] // 8)
    for index in range(64):
        with Image.open(paths[(first + index) % len(paths)]) as photo:
            whole.paste(ImageOps.fit(photo.convert("RGB"), tile), (index % 8 * tile[0], index // 8 * tile[1]))
    return as_a_phone_saves(whole)


def write_small(folder: Path, count: int) -> None:
    folder.mkdir()
    with Image.open(PHOTOS[0]) as photo:
        picture = photo.convert("RGB").resize((320, 240))
    for index in range(count):
        picture.crop((index % 100, index // 100 % 100, 320, 240)).save(folder / f"{index:06}.jpg")
