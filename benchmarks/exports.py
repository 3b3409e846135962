"""The time and peak memory of whole exports. With --against, the aim is half those of another checkout."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.study import conclude, measured_run, table
from vit_deploy.system.cpus import available_cores, cpu_name, matrix_instructions

# Each command, and the figure that its target is for.
ROWS = {
    "fp16": ("export --model b16 --target rtx", "seconds"),
    "int8": ("export --model b16 --target rtx --precision int8 --calibration PHOTOS", "seconds"),
    "int8-cpu": ("export --model b16 --target cpu --precision int8 --calibration PHOTOS", "seconds"),
    "tune": ("tune --model b16 --target cpu --images PHOTOS", "seconds"),
    "h14": ("export --model h14 --target rtx --precision fp32", "peak_gb"),
}


def run(command, photos, checkout):
    with TemporaryDirectory() as folder:
        words = [str(photos.resolve()) if word == "PHOTOS" else word for word in command.split()]
        return measured_run([*words, "--out", str(Path(folder, "vit")), "--json"], checkout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    checkouts = [None, options.against] if options.against else [None]
    body, targets = [], []
    for row in options.rows:
        command, figure = ROWS[row]
        ours, *others = results = [run(command, options.calibration, checkout) for checkout in checkouts]
        body.append([command, *(f"{result['seconds']:.0f} s, {result['peak_gb']:.1f} GB" for result in results)])
        for share in (ours[figure] / other[figure] for other in others):
            targets.append((f"{row}: {share:.0%} of the {figure} (target 50%)", share <= 0.5))
    print(f"{cpu_name()} ({', '.join(matrix_instructions())}), {available_cores()} cores")
    print(table(["Command", *(checkout or "This checkout" for checkout in checkouts)], body))
    conclude(targets)


if __name__ == "__main__":
    main()
