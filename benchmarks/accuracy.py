"""Accuracy against transformers, with each export's kernels, multiply-adds, time and memory. It needs no GPU.

    python -m benchmarks.accuracy --calibration A --validation B --rows stock,fp16,int8
    python -m benchmarks.accuracy --calibration A --validation B --model siglip-b16 -- --precision int8

The first form compares exports for TensorRT; in the second, what follows `--` goes to `vit-deploy export`. Graphs run
on the CPU, ours with FP16 rounding simulated, and kernels are those that TensorRT-RTX compiles for batch 32 and compute
capability 8.9. It exits 1 if an export misses its own budget on the validation images.
"""

import hashlib
import json
from pathlib import Path

from benchmarks.support import peers
from benchmarks.support.report import conclude, percent, table, this_cpu
from benchmarks.support.study import Study, parser
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.precisions import PRECISIONS
from vit_deploy.artefact.targets import RTX, TARGETS
from vit_deploy.engine.builder import kernel_work
from vit_deploy.system.files import sha256_of

BATCH, CAPABILITY = 32, "8.9"
OURS = {
    "fp16": "--precision fp16",
    "merged": "--precision fp16 --merge-tokens 0,0,45,0,0,72 --outputs logits",
    "fp8": "--precision fp8",
    "int8": "--precision int8",
    "int8-logits": "--precision int8 --outputs logits",
    "int8-linears": "--precision int8 --attention float",
}
MODELOPT = {"modelopt": "ModelOpt, defaults", "modelopt-linears": "ModelOpt, linears only, max calibration"}


def kernel_cells(study, graph, precision):
    record = study.work / f"kernels-{sha256_of(graph)[:12]}.json"
    if not record.exists():
        record.write_text(json.dumps(kernel_work(graph, RTX, PRECISIONS[precision], CAPABILITY, BATCH)))
    work = json.loads(record.read_text())
    return {"Kernels": len(work), "G multiply-adds": f"{sum(work) / BATCH / 1e9:.2f}"}


def accuracy_cells(score):
    return {
        "Mean cosine": f"{score['mean_cosine']:.6f}",
        "Worst": f"{score['worst_cosine']:.4f}",
        "Top-1": percent(score.get("top1")),
        "Same top-1": percent(score.get("agreement")),
    }


def our_row(study, arguments):
    """Returns the row's cells, and whether the export met its budget."""
    if {"int8", "fp8"} & set(arguments):
        arguments = [*arguments, "--calibration", str(study.calibration)]
    elif "--merge-tokens" in arguments:
        arguments = [*arguments, "--images", str(study.calibration)]
    result = study.made(f"export-{hashlib.sha256(' '.join(arguments).encode()).hexdigest()[:8]}", "export", *arguments)
    graph = Path(result["onnx"])
    manifest = read_manifest(graph)
    score = study.score(study.answers_of(graph, true_fp16=manifest.float_type.is_narrow))
    cells = kernel_cells(study, graph, manifest.precision) if TARGETS[manifest.target].builds_anywhere else {}
    cells |= accuracy_cells(score) | {"Export": f"{result['seconds']:.0f} s, {result['peak_gb']:.1f} GB"}
    if manifest.quantization:
        cells["Linears in 8 bits"] = percent(manifest.quantization.quantized_share)
    return cells, score["mean_cosine"] >= manifest.min_cosine


def modelopt_row(study, python, tuned):
    graph = peers.modelopt(study, python, tuned=tuned)
    score = study.score(peers.answers(study, graph, peers.on_onnxruntime, as_written=True))
    return accuracy_cells(score) | {"Linears in 8 bits": percent(peers.quantized_share(graph))}


def main():
    options = parser(__doc__)
    options.add_argument("--rows", default="stock,fp16,merged,fp8,int8", help=", ".join(["stock", *OURS, *MODELOPT]))
    options.add_argument("--modelopt-python", help="the Python of an environment with ModelOpt; by default one is made")
    options.add_argument("export", nargs="*")
    options = options.parse_args()
    study, names = Study(options), [] if options.export else options.rows.split(",")
    rows, targets = {"Original, FP32": accuracy_cells(study.score(study.expected))}, []
    if "stock" in names:
        rows["Stock export, FP16"] = kernel_cells(study, peers.stock(study, half=True), "fp16")
    for_rtx = ["--target", "rtx", "--compute-capability", CAPABILITY]
    exports = {OURS[name]: [*OURS[name].split(), *for_rtx] for name in names if name in OURS}
    for title, arguments in ({" ".join(options.export): options.export} if options.export else exports).items():
        rows[f"`{title}`"], met = our_row(study, arguments)
        targets.append((f"{title}: its budget", met))
    for name in sorted(MODELOPT.keys() & names):
        rows[MODELOPT[name]] = modelopt_row(study, options.modelopt_python, tuned=name.endswith("linears"))
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    print(f"`{study.model}`, {len(study.files)} images; exported on {this_cpu()}.\n")
    print(
        table(["", *columns], [[name, *(cells.get(column, "-") for column in columns)] for name, cells in rows.items()])
    )
    conclude(targets)


if __name__ == "__main__":
    main()
