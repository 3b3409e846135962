"""INT8 and FP8 for TensorRT against ModelOpt: accuracy, and each one's share of work in 8 bits.

Ours are evaluated with FP16 rounding simulated, and built by TensorRT-RTX. Exits 1 if a target is missed.
"""

import shutil
from pathlib import Path

from benchmarks import peers
from benchmarks.study import Study, conclude, parser, percent, table
from vit_deploy.images import find_images


def ours(study, name, *arguments, calibration=None):
    return study.made(name, "export", "--target", "rtx", "--calibration", calibration or study.calibration, *arguments)


def our_rows(study):
    return {
        "vit-deploy INT8": ours(study, "rtx-int8", "--precision", "int8", "--attention", "float"),
        "vit-deploy INT8, --min-cosine 0.998": ours(
            study, "rtx-int8-tight", "--precision", "int8", "--min-cosine", 0.998
        ),
        "vit-deploy FP8": ours(study, "rtx-fp8", "--precision", "fp8", "--compute-capability", "8.9"),
        "vit-deploy INT8, attention too": ours(
            study, "rtx-int8-all", "--precision", "int8", "--attention", "quantized"
        ),
    }


def peer_rows(study, python):
    """ModelOpt's graphs, with their Q/DQ evaluated as written."""
    for name, tuned in (("ModelOpt, defaults", False), ("ModelOpt, linears only, max calibration", True)):
        path = peers.modelopt(study, python, tuned=tuned)
        yield name, path, peers.answers(study, path, peers.on_onnxruntime, as_written=True)


def peak_with(study, files, count):
    """Only the memory is reported, so here the validation images may calibrate too."""
    folder = study.work / f"{count}-images"
    folder.mkdir(exist_ok=True)
    for index, file in enumerate(files[:count]):
        shutil.copyfile(file, folder / f"{index}{file.suffix}")
    return ours(study, f"rtx-int8-{count}", "--precision", "int8", calibration=folder)["peak_gb"]


def main():
    options = parser(__doc__)
    options.add_argument("--modelopt-python", help="the Python of an environment with ModelOpt; by default one is made")
    options.add_argument("--no-peers", action="store_true")
    options.add_argument("--memory", action="store_true", help="also compare peak memory with 50 and 500 images")
    options = options.parse_args()
    study = Study(options)
    made = our_rows(study)
    rows = {"FP32 original": (0, study.score(study.expected))}
    for name, result in made.items():
        answers = study.answers_of(Path(result["onnx"]), true_fp16=True)
        rows[name] = result["quantization"]["quantized_share"], study.score(answers)
    for name, path, answers in () if options.no_peers else peer_rows(study, options.modelopt_python):
        rows[name] = peers.quantized_share(path), study.score(answers)
    body = [
        (
            name,
            percent(share),
            f"{s['mean_cosine']:.5f}",
            f"{s['worst_cosine']:.3f}",
            percent(s.get("top1")),
            percent(s.get("agreement")),
        )
        for name, (share, s) in rows.items()
    ]
    print(table(("", "Linears' work in 8 bits", "Mean cosine", "Worst", "Top-1", "Same top-1"), body))

    (_, original), *results = rows.values()
    targets = [
        (f"{name}: cosine >= {cosine} with >= {share:.0%} in 8 bits", found["mean_cosine"] >= cosine and part >= share)
        for name, (part, found), (cosine, share) in zip(
            made, results, ((0.996, 0.98), (0.998, 0.9), (0.998, 0.5), (0.995, 0.5)), strict=False
        )
    ]
    if options.labels:
        targets.append(("INT8 top-1 within 0.6 points", original["top1"] - results[0][1]["top1"] <= 0.006))
    seconds, peak = (made["vit-deploy INT8"][figure] for figure in ("seconds", "peak_gb"))
    targets.append((f"INT8 export: {seconds:.0f} s and {peak:.1f} GB (under 360 and 6)", seconds < 360 and peak < 6))
    if options.memory:
        files = find_images([options.calibration, options.validation])
        counts = 50, min(500, len(files))
        few, many = (peak_with(study, files, count) for count in counts)
        targets.append(
            (f"peak with {counts[0]} images {few:.2f} GB, with {counts[1]} {many:.2f} GB", many <= 1.2 * few)
        )
    conclude(targets)


if __name__ == "__main__":
    main()
