"""Speed and accuracy against PyTorch, ONNX Runtime and OpenVINO, and on a GPU against PyTorch FP16 and a stock plan.

With --update-docs it rewrites the table in docs/benchmarks.md and the README's plot. Exits 1 if a target is missed.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import torch

import vit_deploy
from benchmarks import peers
from benchmarks.study import Study, conclude, parser, percent, replace_section, table
from vit_deploy.cpus import available_cores, cpu_name
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.files import sha256_of, write_atomically
from vit_deploy.measure.plot import BLUE, GREY, Point, speed_against_accuracy
from vit_deploy.measure.timing import interleave, wall_ms
from vit_deploy.runtime.choice import choose_target
from vit_deploy.targets import TARGETS

DOCS = Path(__file__).parents[1] / "docs"
STOCK, DYNAMIC = "ONNX Runtime, stock export", "ONNX Runtime, quantize_dynamic"
STOCK_PLAN = "TensorRT, stock FP16 export"
OURS = {"float": "vit-deploy {}", "int8": "vit-deploy INT8", "tune": "vit-deploy tune"}


@dataclass
class Contender:
    prepare: Callable  # files to its input, which is not timed
    run: Callable
    answers: Callable | None = None  # on all the validation images; FP32 graphs are only spot-checked


def ours(study, name, command, *arguments):
    result = study.made(name, command, *arguments)
    print(f"{name}: {result['seconds']:.0f} s, {result['peak_gb']:.1f} GB")
    artefact = Path(result["plan"] or result["onnx"])
    model = vit_deploy.load(artefact)
    main_output = model.manifest.outputs.judged[0]
    exact = result["precision"] == "fp32" and not result["merge_schedule"]
    answers = None if exact else partial(study.answers_of, artefact)
    return Contender(model.preprocess, lambda pixels: model.run(pixels)[main_output], answers)


def our_rows(study, target, rows):
    recipes = {
        "float": ("export",),
        "int8": ("export", "--precision", "int8", "--calibration", study.calibration),
        "tune": ("tune", "--images", study.calibration, "--min-cosine", 0.99),
    }
    plain = "FP32" if target == "cpu" else "FP16"
    return {OURS[row].format(plain): ours(study, f"{target}-{row}", *recipes[row], "--target", target) for row in rows}


def cpu_rows(study, rows):
    def peer(path, runner):
        answers = None if path == peers.stock(study) else partial(peers.answers, study, path, runner)
        return Contender(study.pixel_values, runner(path), answers)

    contenders = {
        "PyTorch FP32": Contender(study.pixel_values, in_pytorch(study.original, "cpu"), lambda: study.expected),
        STOCK: peer(peers.stock(study), peers.on_onnxruntime),
        "OpenVINO, stock export": peer(peers.stock(study), peers.on_openvino),
    }
    if set(rows) - {"float"}:
        contenders[DYNAMIC] = peer(peers.dynamic(study), peers.on_onnxruntime)
        contenders["OpenVINO, NNCF INT8"] = peer(peers.nncf(study), peers.on_openvino)
    return contenders | our_rows(study, "cpu", rows)


def gpu_rows(study, target, rows):
    def halves(files):
        return study.pixel_values(files).astype(np.float16)

    def on_gpu(key, run):
        return Contender(halves, run, lambda: study.answers(key, lambda: lambda files: run(halves(files))))

    plan = vit_deploy.build(peers.stock(study, half=True), target=target).plan
    stock = vit_deploy.load(plan, backend=target, check=False)
    contenders = {STOCK_PLAN: on_gpu(sha256_of(plan)[:12], lambda values: stock.run(values)["output"])}
    if torch.cuda.is_available():
        contenders["PyTorch FP16"] = on_gpu("pytorch-fp16", in_pytorch(copy.deepcopy(study.original).half(), "cuda"))
    else:
        print("PyTorch FP16 is left out: this build of PyTorch cannot use the GPU.")
    return contenders | our_rows(study, target, rows)


def in_pytorch(model, device):
    model = model.to(device)
    return torch.inference_mode()(lambda values: model(torch.from_numpy(values).to(device)).cpu().numpy())


def score_of(study, contender):
    if contender.answers:
        return study.score(contender.answers())
    return study.spot_check(lambda files: contender.run(contender.prepare(files)))


def race(study, contenders, batch, rounds, seconds):
    """Each contender's median milliseconds in each round."""
    files = list(islice(cycle(study.files), batch))
    runs = {name: wall_ms(partial(c.run, c.prepare(files))) for name, c in contenders.items()}
    timed = interleave(runs, f"Timing batch {batch}", rounds=rounds, seconds=seconds, least_runs=1)
    return {name: np.array([median(samples) for samples in found]) for name, found in timed.items()}


def ratio(times, name, peer):
    """The median of the rounds' own ratios: on a shared machine, neighbours in time see the same conditions."""
    return float(np.median(times[peer] / times[name]))


def main():
    options = parser(__doc__)
    options.add_argument("--rows", default="float,int8,tune", help="which of ours; `float` alone is quick")
    options.add_argument("--cpu", action="store_true", help="the CPU rows, even if there is a GPU")
    options.add_argument("--rounds", type=int, default=48, help="at batch 1; a quarter as many at batch 8")
    options.add_argument("--update-docs", action="store_true")
    options = options.parse_args()
    study, rows = Study(options), options.rows.split(",")
    gpu = None if options.cpu else gpu_for(TARGETS["tensorrt"])
    if gpu:
        contenders, stock, machine = (
            gpu_rows(study, choose_target("auto", plan_only=True).name, rows),
            STOCK_PLAN,
            gpu.name,
        )
    else:
        contenders, stock, machine = cpu_rows(study, rows), STOCK, f"{cpu_name()}, {available_cores()} cores"
    scores = {name: score_of(study, contender) for name, contender in contenders.items()}
    rounds = {1: options.rounds, 8: max(3, options.rounds // 4)}
    times = {batch: race(study, contenders, batch, count, 0.05 * count) for batch, count in rounds.items()}

    header = ["", "Batch 1, ms", "Speed-up", "Batch 8, ms", "Speed-up", "Mean cosine", "Top-1", "Same top-1"]
    body = [
        [
            name,
            *(cell for t in times.values() for cell in (f"{np.median(t[name]):.4g}", f"{ratio(t, name, stock):.2f}x")),
            f"{score['mean_cosine']:.5f}",
            percent(score.get("top1")),
            percent(score.get("agreement")),
        ]
        for name, score in scores.items()
    ]
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", *([] if gpu else ["onnxruntime", "openvino"])))
    text = f"`{study.model}` on {machine}; {packages}; {len(study.files)} images.\n\n{table(header, body)}"
    if DYNAMIC in contenders:
        over = [f"{name} {ratio(times[1], name, DYNAMIC):.2f}x" for name in contenders if name in OURS.values()]
        text += f"\n\nOver `quantize_dynamic` at batch 1: {', '.join(over)}."
    print(text)
    if options.update_docs:
        replace_section(DOCS / "benchmarks.md", "gpu-speed" if gpu else "cpu-speed", text)
        points = [
            Point(name, score["mean_cosine"], ratio(times[1], name, stock), BLUE if "vit-deploy" in name else GREY)
            for name, score in scores.items()
        ]
        write_atomically(
            DOCS / "speed.svg", speed_against_accuracy(points, f"Speed-up at batch 1 ({machine})").encode()
        )
    conclude([] if gpu else cpu_targets(times, scores))


def cpu_targets(times, scores):
    speeds = [
        ("vit-deploy FP32", STOCK, 1, 1.10),
        ("vit-deploy FP32", STOCK, 8, 1.10),
        (OURS["int8"], DYNAMIC, 1, 1.15),
        (OURS["tune"], STOCK, 1, 2.5),
        (OURS["tune"], DYNAMIC, 1, 1.5),
    ]
    targets = [
        (
            f"{name}, batch {batch}: {(found := ratio(times[batch], name, peer)):.2f}x {peer} (target {least})",
            found >= least,
        )
        for name, peer, batch, least in speeds
        if name in scores
    ]
    return targets + [
        (
            f"{name}: mean cosine {scores[name]['mean_cosine']:.5f} (target {least})",
            scores[name]["mean_cosine"] >= least,
        )
        for name, least in ((OURS["int8"], 0.997), (OURS["tune"], 0.99))
        if name in scores
    ]


if __name__ == "__main__":
    main()
