"""`predict` on a folder of JPEGs against the rate that `bench` reports, and the decode-and-resize rate per core.

    python -m benchmarks.predict_rate --engine vit.onnx --images photos/

The two alternate, and medians are compared. Exits 1 if `predict` reaches less than 90% of `bench`.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from PIL import Image

import vit_deploy
from vit_deploy import progress
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.bulk.predict import predict
from vit_deploy.images import find_images, read_batch
from vit_deploy.system.cpus import available_cpus

TARGET = 0.9


class FirstBatch(progress.Listener):
    """Marks the end of the first batch: `bench` also leaves out loading and warming up."""

    files = 0
    time = 0.0

    @contextmanager
    def task(self, description: str, total: int | None) -> Iterator[progress.Advance]:
        def advance(units: int) -> None:
            if not self.files:
                self.files, self.time = units, time.perf_counter()

        yield advance


def predict_rates(engine: Path, paths: list[Path], backend: str | None) -> tuple[float, float]:
    """Images per second from the first batch to the finished table, and over the whole call."""
    with tempfile.TemporaryDirectory() as folder, progress.listening(first := FirstBatch()):
        report = predict(engine, paths, out=Path(folder, "out.jsonl"), backend=backend)
        return (report.files - first.files) / (time.perf_counter() - first.time), report.files / report.seconds


def decode_rate(paths: list[Path], preprocessing: Preprocessing, threads: int) -> float:
    started = time.perf_counter()
    read_batch(paths, preprocessing, threads)
    return len(paths) / (time.perf_counter() - started)


def megapixels(path: Path) -> float:
    with Image.open(path) as image:
        return image.width * image.height / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--files", type=int, default=200, help="how many of them; a GPU needs thousands")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend")
    options = parser.parse_args()
    paths = find_images([options.images])[: options.files]
    manifest = read_manifest(options.engine)

    print(f"{len(paths)} images, of a median {median(map(megapixels, paths)):.2f} megapixels")
    for threads in sorted({1, available_cpus()}):
        rate = median(decode_rate(paths, manifest.preprocessing, threads) for _ in range(options.rounds))
        print(f"decode and resize, threads={threads}: {rate:.0f} images/s ({rate / threads:.0f} per core)")

    rounds = []
    for _ in range(options.rounds):
        result = vit_deploy.bench(options.engine, batch=[manifest.batch.opt], compare=False, backend=options.backend)
        rounds.append((result.batches[0].images_per_second, *predict_rates(options.engine, paths, options.backend)))
    bench, steady, whole = map(median, zip(*rounds, strict=True))
    print(f"bench at batch {manifest.batch.opt}: {bench:.2f} images/s")
    print(f"predict: {steady:.2f} images/s ({steady / bench:.1%} of bench; the target is {TARGET:.0%})")
    print(f"predict, with loading the model: {whole:.2f} images/s ({whole / bench:.1%} of bench)")
    return 0 if steady >= TARGET * bench else 1


if __name__ == "__main__":
    sys.exit(main())
