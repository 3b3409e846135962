"""The CPU time and the peak memory of exports, against another checkout of the project.

    git worktree add ../earlier COMMIT
    python -m benchmarks.export_time --against ../earlier --calibration photos

It exits 1 if a target is missed.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.support.report import conclude, measured_run, table, this_cpu
from vit_deploy.system.files import write_atomically

# Each command, in which PHOTOS is the folder, and how many times less CPU time it should take than release 0.3.
ROWS = {
    "fp16": ("export --model b16 --target rtx --precision fp16", 1.3),
    "int8": ("export --model b16 --target cpu --precision int8 --calibration PHOTOS", 1.5),
    "tune": ("tune --model b16 --target cpu --images PHOTOS --min-agreement 0.98", 1.5),
    "detr": ("export --model facebook/detr-resnet-50 --target cpu", 2),
}
_MEMORY_NOISE = 1.02


def measured(row, checkout, photos, record):
    if not record.exists():
        words = [str(photos.resolve()) if word == "PHOTOS" else word for word in ROWS[row][0].split()]
        with tempfile.TemporaryDirectory() as folder:
            result = measured_run([*words, "--out", f"{folder}/vit", "--json"], checkout)
        write_atomically(record, json.dumps([result["cpu_seconds"], result["peak_gb"]]).encode())
    return json.loads(record.read_text())


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--against", type=Path, required=True, help="the other checkout")
    options.add_argument("--calibration", type=Path, required=True, help="images for calibrating and searching")
    options.add_argument("--rows", default=",".join(ROWS))
    options.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="delete it to measure afresh")
    options = options.parse_args()
    (work := options.work / "export-time").mkdir(parents=True, exist_ok=True)
    rows, targets = [], []
    for row in options.rows.split(","):
        (before, peak_before), (now, peak) = (
            measured(row, checkout, options.calibration, work / f"{row}-{name}.json")
            for name, checkout in (("other", options.against), ("this", Path(__file__).parents[1]))
        )
        rows.append([f"`{ROWS[row][0]}`", f"{now:.0f}", f"{before:.0f}", f"{peak:.1f}", f"{peak_before:.1f}"])
        targets.append(
            (f"{row}: {before / now:.2f}x less CPU time (target {ROWS[row][1]})", before >= ROWS[row][1] * now)
        )
        targets.append(
            (f"{row}: a peak of {peak:.2f} GB, against {peak_before:.2f}", peak <= _MEMORY_NOISE * peak_before)
        )
    print(f"On {this_cpu()}.\n")
    print(table(["Command", "CPU seconds", "The other's", "Peak, GB", "The other's"], rows))
    conclude(targets)


if __name__ == "__main__":
    main()
