"""Bulk `predict`: peak memory at 10,000 files against 1,000, and a run that is killed half-way and repeated.

    python -m benchmarks.bulk --engine vit.onnx

A small model is the harder test of memory: its weights hide nothing. Exits 1 if a target is missed.
"""

import argparse
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from PIL import Image

from vit_deploy import progress

MOST_GROWTH = 1.2


def write_photos(folder: Path, count: int) -> set[str]:
    folder.mkdir()
    with Image.open(str(files("vit_deploy.photos") / "coffee.png")) as photo:
        picture = photo.convert("RGB").resize((320, 240))
    paths = [folder / f"{index:06}.jpg" for index in range(count)]
    for index, path in enumerate(paths):
        picture.crop((index % 100, index // 100 % 100, 320, 240)).save(path)
    return set(map(str, paths))


def predict_command(engine: Path, folder: Path, out: Path) -> tuple[dict, float]:
    """The command's report, and its peak resident memory in MB."""
    command = [sys.executable, "-m", "vit_deploy", "predict", "--engine", engine, folder, "--out", out, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        report = json.load(process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(report["error"])
    return report, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


class DieHalfWay(progress.Listener):
    done = 0

    @contextmanager
    def task(self, description: str, total: int | None) -> Iterator[progress.Advance]:
        def advance(units: int) -> None:
            self.done += units
            if total and self.done >= total / 2:
                os.kill(os.getpid(), signal.SIGKILL)

        yield advance


def killed_half_way(engine: Path, folder: Path, out: Path) -> bool:
    if not (child := os.fork()):
        try:
            from vit_deploy.bulk.predict import predict

            with progress.listening(DieHalfWay()):
                predict(engine, [folder], out=out)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def paths_in(table: Path) -> list[str]:
    if table.suffix == ".parquet":
        import pyarrow.parquet as pq

        return pq.read_table(table, columns=["path"])["path"].to_pylist()
    with table.open(encoding="utf-8", newline="") as file:
        return [row["path"] for row in (csv.DictReader(file) if table.suffix == ".csv" else map(json.loads, file))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", type=Path, required=True)
    parser.add_argument("--files", type=int, default=10_000, help="the larger job; the smaller is a tenth of it")
    parser.add_argument("--formats", default="parquet,jsonl,csv")
    options = parser.parse_args()
    formats, met = options.formats.split(","), True
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_photos(root / "few", options.files // 10)
        expected = write_photos(root / "many", options.files)
        resumed = {}
        for format in formats:
            out = root / f"out.{format}"
            few, many = (predict_command(options.engine, root / name, out)[1] for name in ("few", "many"))
            print(
                f"{format}: {few:.0f} MB for {options.files // 10:,} files, {many:.0f} MB for {options.files:,}", end=""
            )
            print(f" ({many / few:.2f}x; the target is {MOST_GROWTH}x or less)")
            out.unlink()
            met &= many <= MOST_GROWTH * few and killed_half_way(options.engine, root / "many", out)
            resumed[out] = predict_command(options.engine, root / "many", out)[0]["resumed"]
        # Read last: a child's peak memory starts from its parent's, and Arrow is large.
        for out, kept in resumed.items():
            paths = paths_in(out)
            once = len(paths) == len(expected) and set(paths) == expected
            print(f"{out.suffix[1:]}, killed half-way: {kept:,} rows kept; each file exactly once: {once}")
            met &= once and kept >= options.files / 2
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
