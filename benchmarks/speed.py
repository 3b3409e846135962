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
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.measure.plot import BLUE, GREY, Point, speed_against_accuracy
from vit_deploy.measure.timing import interleave, wall_ms
from vit_deploy.runtime.choice import choose_target
from vit_deploy.system.cpus import available_cores, cpu_name, matrix_instructions
from vit_deploy.system.files import sha256_of, write_atomically

DOCS = Path(__file__).parents[1] / "docs"
STOCK = "ONNX Runtime, stock export"
STOCK_PLAN = "TensorRT, stock FP16 export"
OURS = {"float": "vit-deploy {}", "int8": "vit-deploy INT8", "tune": "vit-deploy tune"}


@dataclass
class Contender:
    prepare: Callable  # files to its input, which is not timed
    run: Callable
    answers: Callable | None = None  # on all the validation images; FP32 graphs are only spot-checked


def ours(study, name, backends, command, *arguments):
    result = study.made(name, command, *arguments)
    print(f"{name}: {result['seconds']:.0f} s, {result['peak_gb']:.1f} GB")
    artefact = Path(result["plan"] or result["onnx"])
    exact = result["precision"] == "fp32" and not result["merge_schedule"]

    def on(backend):
        model = vit_deploy.load(artefact, backend=backend)
        answers = None if exact else partial(study.answers_of, artefact, backend=backend)
        return Contender(model.preprocess, lambda pixels: model.run(pixels)[model.manifest.outputs.judged[0]], answers)

    return {backend: on(backend) for backend in backends}


def our_rows(study, target, rows):
    recipes = {
        "float": ("export",),
        "int8": ("export", "--precision", "int8", "--calibration", study.calibration),
        "tune": ("tune", "--images", study.calibration, "--min-agreement", 0.98),
    }
    plain, backends = ("FP32", ("cpu", "openvino")) if target == "cpu" else ("FP16", (target,))
    return {
        f"{OURS[row].format(plain)}, {backend}": contender
        for row in rows
        for backend, contender in ours(study, f"{target}-{row}", backends, *recipes[row], "--target", target).items()
    }


def cpu_rows(study, rows):
    def peer(path, runner):
        answers = None if path == peers.stock(study) else partial(peers.answers, study, path, runner)
        return Contender(study.pixel_values, runner(path), answers)

    contenders = {
        "PyTorch FP32": Contender(study.pixel_values, in_pytorch(study.original, "cpu"), lambda: study.expected),
        "torch.compile": Contender(study.pixel_values, in_pytorch(torch.compile(study.original, dynamic=False), "cpu")),
        STOCK: peer(peers.stock(study), peers.on_onnxruntime),
        "OpenVINO, stock export": peer(peers.stock(study), peers.on_openvino),
    }
    if set(rows) - {"float"}:
        contenders["ONNX Runtime, quantize_dynamic"] = peer(peers.dynamic(study), peers.on_onnxruntime)
        contenders["ONNX Runtime, quantize_static"] = peer(peers.static(study), peers.on_onnxruntime)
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
        machine = f"{cpu_name()} ({', '.join(matrix_instructions())}), {available_cores()} cores"
        contenders, stock = cpu_rows(study, rows), STOCK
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
    leads = {} if gpu else {row: lead_over_peers(times, OURS[row]) for row in rows if row != "float"}
    for row, found in leads.items():
        over = (f"{gain:.2f}x at batch {batch} ({peer})" for batch, (_, peer, gain) in found.items())
        text += f"\n\n{OURS[row]} over the fastest peer: {', '.join(over)}."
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
    conclude([] if gpu else cpu_targets(leads, scores))


def lead_over_peers(times, row):
    """By batch: the row's faster backend, the fastest peer, and the ratio."""

    def at(found):
        in_order = sorted(found, key=lambda name: np.median(found[name]))
        best = next(name for name in in_order if name.startswith(row))
        peer = next(name for name in in_order if not name.startswith("vit-deploy"))
        return best, peer, ratio(found, best, peer)

    return {batch: at(found) for batch, found in times.items()}


def cpu_targets(leads, scores):
    targets = []
    for row, found in leads.items():
        least = {"int8": 1.15, "tune": 1.5}[row]
        for batch, (name, peer, gain) in found.items():
            targets.append((f"{name}, batch {batch}: {gain:.2f}x {peer} (target {least})", gain >= least))
        for name in dict.fromkeys(name for name, _, _ in found.values()):
            if row == "int8":
                cosine = scores[name]["mean_cosine"]
                targets.append((f"{name}: mean cosine {cosine:.5f} (target 0.998)", cosine >= 0.998))
            elif "top1" in scores[name]:
                lost = 100 * (scores["PyTorch FP32"]["top1"] - scores[name]["top1"])
                targets.append((f"{name}: {lost:.1f} points of top-1 lost (target 0.8)", round(lost, 6) <= 0.8))
    return targets


if __name__ == "__main__":
    main()
