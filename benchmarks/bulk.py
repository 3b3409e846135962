"""Bulk work: the rate of `predict`, the decoders against Pillow, and memory as the number of files grows.

    python -m benchmarks.bulk --engine vit.onnx --images photos/ --parts rate,decoding,memory

`decoding` needs an engine that squashes its images, as ViT-B/16 does. For `memory` a small model is the harder test,
since its weights hide nothing. It exits 1 if a target is missed.
"""

import argparse
import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import vit_deploy
from benchmarks.support import jpegs
from benchmarks.support.report import conclude, measured_run, table, this_cpu
from vit_deploy.artefact.metrics import cosines
from vit_deploy.images import find_images, read_pixels
from vit_deploy.measure.timing import time_in_turns, wall_ms

ROUNDS = 6
NOISY = "The machine was busy, so these times are not to be trusted."


def rate(options, folder):
    paths = find_images([options.images])[: options.files]
    with vit_deploy.load(options.engine) as model:
        batch = model.preprocess(paths[: model.manifest.batch.opt])
        contenders = {
            "engine": wall_ms(partial(model.run, batch)),
            "predict": wall_ms(lambda: vit_deploy.predict(options.engine, paths, out=folder / "rate.jsonl")),
        }
        timings = time_in_turns(contenders, "Timing predict", seconds=0, rounds=3)
    times = timings.comparable_latencies()
    engine, predict = 1000 * len(batch) / times["engine"], 1000 * len(paths) / times["predict"]
    print(f"The engine alone, at batch {len(batch)}: {engine:.2f} images/s.")
    print(f"predict on {len(paths)} files, with loading: {predict:.2f} images/s. {NOISY * timings.disturbed}\n")
    return [(f"predict reaches {predict / engine:.1%} of the engine's rate (target 90%)", predict >= 0.9 * engine)]


def by_pillow(content, preprocessing, *, draft=False):
    """Reads an image as transformers' load_image and processor do, without their copies."""
    image = Image.open(io.BytesIO(content))
    if draft:
        image.draft(None, (2 * preprocessing.size[1], 2 * preprocessing.size[0]))
    ImageOps.exif_transpose(image, in_place=True)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.resize(preprocessing.size[::-1], Image.Resampling[preprocessing.interpolation.upper()]))


def decoding(options, _):
    paths, model = find_images([options.images])[: options.files], vit_deploy.load(options.engine)
    preprocessing, output = model.manifest.preprocessing, model.manifest.outputs.judged[0]
    if preprocessing.keep_aspect or preprocessing.size != preprocessing.resize_to:
        raise SystemExit("This engine crops its images. Leave `decoding` out of --parts.")
    readers = {
        "Pillow": partial(by_pillow, preprocessing=preprocessing),
        "`exact`": partial(read_pixels, preprocessing=preprocessing),
        "`fast`": partial(read_pixels, preprocessing=preprocessing, fast=True),
        "Pillow's `draft`": partial(by_pillow, preprocessing=preprocessing, draft=True),
    }

    def read_all(read, files):
        return np.stack([read(content) for content in files])

    rows, targets = [], []
    for title, files in jpegs.kinds(paths, options.large).items():
        contenders = {name: wall_ms(partial(read_all, read, files)) for name, read in readers.items()}
        timings = time_in_turns(contenders, f"Timing {title}", seconds=0, rounds=ROUNDS)
        pillow_ms, *others = timings.comparable_latencies().values()
        rates = [f"{1000 * len(files) / pillow_ms:.1f}", *(f"{pillow_ms / ms:.2f}x" for ms in others)]
        pillow, exact, fast = (read_all(readers[name], files) for name in ("Pillow", "`exact`", "`fast`"))
        similarity = cosines(*(np.stack([row[output] for row in model.stream(pixels)]) for pixels in (fast, exact)))
        levels, cosine = (
            np.abs(fast.astype(np.int16) - exact).max(),
            f"{similarity.mean():.5f} ({similarity.min():.4f})",
        )
        rows.append([f"{len(files)} {title}{' (noisy)' * timings.disturbed}", *rates, levels, cosine])
        targets.append((f"{title}: exact gives Pillow's pixels", (pillow == exact).all()))
        targets.append((f"{title}: fast keeps a cosine of 0.9995", similarity.mean() >= 0.9995))
    model.close()
    print(f"On one core: images a second for Pillow {Image.__version__}, and the speed of the others over it.\n")
    print(table(["JPEGs", *readers, "Most levels off", "Mean cosine (worst)"], rows), end="\n\n")
    return targets


def memory(options, folder):
    counts, rows = (options.many // 10, options.many), []
    for count in counts:
        jpegs.write_small(folder / str(count), count)
    for format in ("parquet", "jsonl", "csv"):
        command = ["predict", "--engine", str(options.engine), "--json", "--out"]
        runs = (measured_run([*command, str(folder / f"{n}.{format}"), str(folder / str(n))]) for n in counts)
        rows.append((format, *(round(1000 * run["peak_gb"]) for run in runs)))
    print(table(["Output", *(f"Peak for {count:,} files, MB" for count in counts)], rows), end="\n\n")
    return [(f"{format}: memory grows {many / few:.2f}x (target 1.2)", many <= 1.2 * few) for format, few, many in rows]


PARTS = {"memory": memory, "rate": rate, "decoding": decoding}  # memory first: a child's peak starts from its parent's


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True, help="a folder of ImageNet-sized JPEGs")
    parser.add_argument("--parts", default="rate,decoding", help=", ".join(PARTS))
    parser.add_argument("--files", type=int, default=375, help="how many of the images; a GPU needs thousands")
    parser.add_argument("--large", type=int, default=8, help="12-megapixel files of each kind, for decoding")
    parser.add_argument("--many", type=int, default=10_000, help="files in the larger job, for memory")
    options = parser.parse_args()
    if unknown := set(options.parts.split(",")) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    print(f"On {this_cpu()}.\n")
    with tempfile.TemporaryDirectory() as folder:
        parts = (part for name, part in PARTS.items() if name in options.parts.split(","))
        conclude([target for part in parts for target in part(options, Path(folder))])


if __name__ == "__main__":
    main()
