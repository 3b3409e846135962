"""Decoding and resizing on one core against Pillow, and what `fast` does to the pixels and to the model's answers.

    python -m benchmarks.decoding --engine vit.onnx --images photos/

The engine must squash its images, as ViT-B/16 does. The 12-megapixel JPEGs are made from the photographs: some are
enlarged and given a sensor's noise, and some are mosaics of 64, which have detail in every pixel.
Exits 1 if a target is missed.
"""

import argparse
import io
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image, ImageOps

import vit_deploy
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.images import find_images, read_pixels
from vit_deploy.system.cpus import cpu_name

LARGE, LEAST_COSINE = (4000, 3000), 0.9995


def by_pillow(content: bytes, recipe: Preprocessing, *, draft: bool = False) -> np.ndarray:
    """As transformers' load_image and processor do it, without their copies."""
    image = Image.open(io.BytesIO(content))
    if draft:
        image.draft(None, (2 * recipe.size[1], 2 * recipe.size[0]))
    ImageOps.exif_transpose(image, in_place=True)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.resize(recipe.size[::-1], Image.Resampling[recipe.interpolation.upper()]))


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


def seconds(readers: dict[str, Callable], files: list[bytes]) -> dict[str, float]:
    """They take turns every few files, so that all meet the same machine."""
    spent, step = dict.fromkeys(readers, 0.0), max(1, len(files) // 15)
    for start in range(0, len(files), step):
        for name, read in readers.items():
            before = time.process_time()
            for content in files[start : start + step]:
                read(content)
            spent[name] += time.process_time() - before
    return spent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True, help="a folder of ImageNet-sized JPEGs")
    parser.add_argument("--large", type=int, default=8, help="12-megapixel files of each kind")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    paths, model, met = find_images(options.images), vit_deploy.load(options.engine), True
    recipe, output = model.manifest.preprocessing, model.manifest.outputs.judged[0]
    if recipe.keep_aspect or recipe.size != recipe.resize_to:
        parser.error("this engine crops its images")
    readers = {
        "Pillow": partial(by_pillow, recipe=recipe),
        "Pillow's draft": partial(by_pillow, recipe=recipe, draft=True),
        "exact": partial(read_pixels, preprocessing=recipe),
        "fast": partial(read_pixels, preprocessing=recipe, fast=True),
    }
    print(f"{cpu_name()}, one core, Pillow {Image.__version__}, medians of {options.rounds} interleaved rounds")
    for title, target, files in [
        ("the photographs", 1.6, [path.read_bytes() for path in paths]),
        ("12 megapixels, enlarged", 4, [enlarged(path) for path in paths[: options.large]]),
        ("12 megapixels, enlarged and turned", 4, [enlarged(path, 6) for path in paths[: options.large]]),
        ("12 megapixels, mosaics", 4, [mosaic(paths, 47 * index) for index in range(options.large)]),
    ]:
        print(f"{title}: {len(files)} files of a median {median(map(len, files)) / 1e3:,.0f} kB")
        rounds = [seconds(readers, files) for _ in range(options.rounds)]
        gains = {name: median(each["Pillow"] / each[name] for each in rounds) for name in readers}
        for name, gain in gains.items():
            print(f"  {name:15}{len(files) / median(each[name] for each in rounds):6.1f} a second, {gain:.2f}x")
        exact, fast = (np.stack([readers[name](content) for content in files]) for name in ("exact", "fast"))
        assert all((readers["Pillow"](content) == pixels).all() for content, pixels in zip(files, exact, strict=True))
        levels = np.abs(fast.astype(np.int16) - exact)
        ours, theirs = (np.stack([row[output] for row in model.stream(pixels)]) for pixels in (fast, exact))
        cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        print(f"  fast is off by {levels.mean():.3f} levels on average and {levels.max()} at most;", end=" ")
        print(f"cosine of {output}: mean {cosines.mean():.6f}, worst {cosines.min():.6f}", flush=True)
        met &= gains["fast"] >= target and cosines.mean() >= LEAST_COSINE
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
