"""Speed and accuracy against PyTorch, ONNX Runtime and OpenVINO, and on a GPU against PyTorch FP16 and a stock plan.

    python -m benchmarks.speed --calibration A --validation B --labels labels.csv

With --update-docs it rewrites the tables in docs/benchmarks.md, and the plot. Each ratio is
that of two times in the table. It exits 1 if a target is missed, or if the machine was too busy to tell.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

import vit_deploy
from benchmarks import detection
from benchmarks.support import peers
from benchmarks.support.report import conclude, percent, replace_section, table, this_cpu
from benchmarks.support.study import Study, parser
from vit_deploy.artefact.targets import TARGETS
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.measure.plot import BLUE, GREY, Point, speed_against_accuracy
from vit_deploy.measure.timing import time_in_turns, wall_ms
from vit_deploy.runtime.choice import choose_target
from vit_deploy.system.files import sha256_of, write_atomically

DOCS = Path(__file__).parents[1] / "docs"
STOCK = "ONNX Runtime, stock export"
FILES = 96  # that are timed from file to row
STOCK_PLAN = "TensorRT, stock FP16 export"
DEFAULT = " (default)"  # the backend that `load` takes with no flag
OURS = {"float": "vit-deploy {}", "int8": "vit-deploy INT8", "tune": "vit-deploy tune"}
# By model and row, the least lead over the fastest peer, and the least accuracy. Any other has to be ahead of its
# fastest peer, at no lower a cosine.
TARGETS_ON_A_CPU = {
    ("b16", "int8"): (1.25, "mean_cosine", 0.998),
    ("b16", "tune"): (1.6, "agreement", 0.975),
    (detection.MODEL, "int8"): (1.1, "boxes", 0.95),
}
FIGURES = {
    "mean_cosine": "Mean cosine",
    "top1": "Top-1",
    "agreement": "Same top-1",
    "boxes": "Boxes that come back",
    "clear_boxes": "With near misses",
}


@dataclass
class Contender:
    prepare: Callable  # files to its input, which is not timed
    run: Callable
    answers: Callable | None = None  # on all the validation images; FP32 graphs are only spot-checked
    from_files: Callable | None = None  # files to a table of rows, loading included


def ours(study, name, backends, command, *arguments):
    result = study.made(name, command, *arguments)
    print(f"{name}: {result['seconds']:.0f} s, {result['peak_gb']:.1f} GB")
    artefact = Path(result["plan"] or result["onnx"])
    exact = result["precision"] == "fp32" and not result["merge_schedule"]

    def on(backend):
        model = vit_deploy.load(artefact, backend=backend)
        answers = None if exact else partial(study.answers_of, artefact, backend=backend)
        return Contender(
            model.preprocess,
            lambda pixels: study.main_output(model.run(pixels)),
            answers,
            lambda files: vit_deploy.predict(artefact, files, backend=backend, out=study.work / "rows.jsonl"),
        )

    with vit_deploy.load(artefact) as default:
        return {backend + (DEFAULT if backend == default.backend else ""): on(backend) for backend in backends}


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


def cpu_rows(study, rows, batches):
    def peer(path, runner):
        is_exact = path == peers.stock(study) and runner is peers.on_onnxruntime  # OpenVINO may take BF16
        answers = None if is_exact else partial(peers.answers, study, path, runner)
        return Contender(study.pixel_values, runner(path), answers, partial(peers.plain_script, study, path, runner))

    contenders = {
        "PyTorch FP32": Contender(study.pixel_values, in_pytorch(study.original, "cpu"), lambda: study.expected),
        STOCK: peer(peers.stock(study), peers.on_onnxruntime),
        "OpenVINO, stock export": peer(peers.stock(study), peers.on_openvino),
    }
    if "float" in rows:  # it takes minutes, and is no match for 8 bits
        compiled = torch.compile(study.original, dynamic=False)
        contenders["torch.compile"] = Contender(study.pixel_values, in_pytorch(compiled, "cpu"))
    if isinstance(study, detection.DetrStudy):
        for name, linears in (("of the convolutions", False), ("of linear layers too", True)):
            graph = peers.static(study, linears=linears, convolutions=True)
            contenders[f"ONNX Runtime, quantize_static {name}"] = peer(graph, peers.on_onnxruntime)
            contenders[f"OpenVINO, quantize_static {name}"] = peer(graph, peers.on_openvino)
    elif set(rows) - {"float"}:
        contenders["ONNX Runtime, quantize_dynamic"] = peer(peers.dynamic(study), peers.on_onnxruntime)
        contenders["ONNX Runtime, quantize_static"] = peer(peers.static(study), peers.on_onnxruntime)
    if set(rows) - {"float"}:
        contenders["OpenVINO, NNCF INT8"] = peer(peers.nncf(study), peers.on_openvino)
    if set(rows) - {"float"} and max(batches) > 1:
        contenders["OpenVINO, NNCF INT8, streams"] = peer(peers.nncf(study), peers.on_openvino_streams)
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


def time_at(study, contenders, batch, rounds):
    """Returns each contender's milliseconds, and whether the machine was too busy to trust them."""
    files = list(islice(cycle(study.files), batch))
    runs = {name: wall_ms(partial(c.run, c.prepare(files))) for name, c in contenders.items()}
    timings = time_in_turns(runs, f"Timing batch {batch}", seconds=0, rounds=rounds)
    return {name: float(f"{ms:.4g}") for name, ms in timings.comparable_latencies().items()}, timings.disturbed


def fastest_peer(times, scores):
    """A detector's has to keep as many of the boxes as we have to."""
    least = TARGETS_ON_A_CPU[detection.MODEL, "int8"][2]
    fit = (name for name in times if "vit-deploy" not in name and scores[name].get("boxes", 1) >= least)
    return min(fit, key=times.get)


def by_default(row, names):
    return next(name for name in names if name.startswith(OURS[row]) and name.endswith(DEFAULT))


def speed_table(names, times, scores, stock):
    header = ["", *(f"Batch {batch}, {unit}" for batch in times for unit in ("ms", "speed-up"))]
    figures = [figure for figure in FIGURES if any(figure in score for score in scores.values())]
    rows = [
        [
            name,
            *(cell for ms in times.values() for cell in (f"{ms[name]:.4g}", f"{ms[stock] / ms[name]:.2f}x")),
            *(spelt(figure, scores[name].get(figure)) for figure in figures),
        ]
        for name in names
    ]
    return table([*header, *map(FIGURES.get, figures)], rows)


def spelt(figure, value):
    return f"{value:.5f}" if figure == "mean_cosine" else percent(value)


def against_the_fastest_peer(model, row, times, scores):
    """Returns a sentence on this row's lead, and its targets."""
    leads, targets = [], []
    for batch, ms in times.items():
        name, peer = by_default(row, ms), fastest_peer(ms, scores)
        least, figure, floor = TARGETS_ON_A_CPU.get((model, row), (1, "mean_cosine", scores[peer]["mean_cosine"]))
        lead = ms[peer] / ms[name]
        leads.append(f"{lead:.2f}x at batch {batch} (against {peer})")
        targets.append((f"{name}, batch {batch}: {lead:.2f}x {peer} (target {least})", lead >= least))
        if (found := scores[name].get(figure)) is not None:
            targets.append((f"{name}: {figure} of {found:.4f} (target {floor:.4f})", found >= floor))
    sentence = f"On its default backend, {OURS[row]}'s speed over the fastest peer's is {', and '.join(leads)}."
    return sentence, list(dict.fromkeys(targets))


def from_files(study, contenders, times, scores):
    """Returns a sentence on `predict` against a plain script around the fastest peer, and its target."""
    files, names = study.files[:FILES], (by_default("int8", times), fastest_peer(times, scores))
    runs = {name: wall_ms(partial(contenders[name].from_files, files)) for name in names}
    ours, theirs = time_in_turns(runs, "Timing from files", seconds=0, rounds=2).comparable_latencies().values()
    lead = (
        f"From {len(files)} JPEG files to rows, loading included, `predict` in INT8 is {theirs / ours:.2f}x as fast "
        f"as a plain script around {names[1]}."
    )
    return lead, (f"predict: {theirs / ours:.2f}x a plain script (target 1.3)", theirs >= 1.3 * ours)


def update_docs(section, heading, leads, times, scores, stock, machine):
    text = "\n\n".join([heading, speed_table(scores, times, scores, stock), *leads])
    replace_section(DOCS / "benchmarks.md", section, text)
    if section == "cpu-speed":
        points = [
            Point(name, score["mean_cosine"], times[1][stock] / times[1][name], BLUE if "vit-deploy" in name else GREY)
            for name, score in scores.items()
        ]
        plot = speed_against_accuracy(points, f"Speed-up at batch 1 ({machine})")
        write_atomically(DOCS / "speed.svg", plot.encode())


def main():
    options = parser(__doc__)
    options.add_argument("--rows", default="int8", help=f"which of ours: {', '.join(OURS)}; or detection alone")
    options.add_argument("--cpu", action="store_true", help="the CPU rows, even if there is a GPU")
    options.add_argument("--rounds", type=int, default=16, help="at batch 1; half as many at any other")
    options.add_argument("--batches", type=lambda text: tuple(map(int, text.split(","))), default=(1, 8))
    options.add_argument("--update-docs", action="store_true")
    options = options.parse_args()
    study, rows = (detection.DetrStudy if options.model == detection.MODEL else Study)(options), options.rows.split(",")
    if rows == ["detection"]:
        text, targets = detection.measure(study.files, options.calibration, options.work, options.rounds // 2)
        print(text)
        if options.update_docs:
            replace_section(DOCS / "benchmarks.md", "detection", text)
        conclude(targets)
    if gpu := None if options.cpu else gpu_for(TARGETS["tensorrt"]):
        contenders = gpu_rows(study, choose_target("auto", plan_only=True).name, rows)
        stock, machine, packages = STOCK_PLAN, gpu.name, ["torch"]
    else:
        contenders = cpu_rows(study, rows, options.batches)
        stock, machine, packages = STOCK, this_cpu(), ["torch", "onnxruntime", "openvino"]
    scores = {name: score_of(study, contender) for name, contender in contenders.items()}
    times, leads, targets = {}, [], []
    for batch in options.batches:
        rounds = options.rounds if batch == 1 else max(1, options.rounds // 2)
        times[batch], disturbed = time_at(study, contenders, batch, rounds)
        targets.append((f"batch {batch}: no other work took the cores", not disturbed))
        if disturbed:
            leads.append(f"Other work took the cores at batch {batch}, so those times are not to be trusted.")
    for row in [] if gpu else [row for row in rows if row != "float"]:
        lead, found = against_the_fastest_peer(study.model, row, times, scores)
        leads.append(lead)
        targets += found
    if not gpu and "int8" in rows and study.model == "b16":
        lead, target = from_files(study, contenders, times[max(times)], scores)
        leads.append(lead)
        targets.append(target)
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    size = f" at {study.size}" if study.size else ""
    heading = f"`{study.model}`{size} on {machine}; {versions}; {len(study.files)} images."
    print(heading, speed_table(scores, times, scores, stock), *leads, sep="\n\n")
    if options.update_docs:
        section = "gpu-speed" if gpu else "cpu-speed" if study.model == "b16" else study.work.name
        update_docs(section, heading, leads, times, scores, stock, machine)
    conclude(targets)


if __name__ == "__main__":
    main()
