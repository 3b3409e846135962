"""Any export of a preset against transformers, from the image files, with the export's time and peak memory.

    python -m benchmarks.accuracy --model siglip-b16 --calibration A --validation B -- --precision int8

What follows `--` goes to `vit-deploy export`. Graphs with FP16 in them are evaluated with its rounding simulated.
Exits 1 if the mean cosine is under --at-least, which defaults to the export's own budget, or if the export
needed more than 16 GB.
"""

import hashlib
from pathlib import Path

from benchmarks.study import Study, conclude, parser, percent
from vit_deploy.artefact.manifest import read_manifest

MOST_GB = 16


def main():
    options = parser(__doc__)
    options.add_argument("--at-least", type=float)
    options.add_argument("export", nargs="*")
    options = options.parse_args()
    study, arguments = Study(options), options.export
    if {"int8", "fp8"} & set(arguments):
        arguments = [*arguments, "--calibration", str(study.calibration)]
    result = study.made(f"export-{hashlib.sha256(' '.join(arguments).encode()).hexdigest()[:8]}", "export", *arguments)
    graph = Path(result["onnx"])
    manifest = read_manifest(graph)
    score = study.score(study.answers_of(graph, true_fp16="fp16" in manifest.layer_precisions.values()))
    figures = {
        "export": f"{study.model} {' '.join(options.export)}",
        "time and peak memory": f"{result['seconds']:.0f} s, {result['peak_gb']:.1f} GB",
        "plan": f"{Path(result['plan']).stat().st_size / 1e6:.0f} MB" if result["plan"] else "none",
        "multiply-adds": f"{manifest.multiply_adds / manifest.stock_multiply_adds:.1%} of the original's",
        "in 8 bits": percent(manifest.quantization and manifest.quantization.quantized_share),
        "kept in float": ", ".join(manifest.quantization.kept_float) if manifest.quantization else "-",
        "cosine": f"mean {score['mean_cosine']:.6f}, worst {score['worst_cosine']:.6f}, on {score['images']} images",
        "top-1": f"{percent(score.get('top1'))}, the same as the original's for {percent(score.get('agreement'))}",
    }
    print("\n".join(f"{name}: {value}" for name, value in figures.items()))
    least = options.at_least or manifest.min_cosine
    accurate, fits = score["mean_cosine"] >= least, result["peak_gb"] <= MOST_GB
    conclude([(f"mean cosine >= {least}", accurate), (f"peak memory <= {MOST_GB} GB", fits)])


if __name__ == "__main__":
    main()
