"""What a range of sizes costs on a CPU: DINOv2-S against an export of one size, and the stock export with free axes.

    python -m benchmarks.sizes

It exits 1 if a target is missed, or if the machine was too busy to tell.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import torch
import transformers
from PIL import Image

import vit_deploy
from benchmarks.support.report import conclude, table, this_cpu
from vit_deploy.measure.timing import time_in_turns, wall_ms
from vit_deploy.photos import PHOTOS

MODEL, RANGE, SIZE = "facebook/dinov2-small", "224..896", (336, 448)
PHOTOGRAPHS = 10_000
FIXED, RANGED, STOCK = "vit-deploy, one size", f"vit-deploy, {RANGE}", "ONNX Runtime, stock export with free axes"


def ours(path, size):
    if not path.exists():
        vit_deploy.export(MODEL, path, target="cpu", size=size, outputs="embedding,tokens", max_batch=1)
    model = vit_deploy.load(path)
    return partial(model.run, model.preprocess(PHOTOS[0], size=SIZE))


def stock(path):
    if not path.exists():
        model, example = transformers.AutoModel.from_pretrained(MODEL).eval(), torch.zeros(1, 3, *SIZE)
        axes = {"dynamic_axes": {"pixel_values": {0: "batch", 2: "height", 3: "width"}}}
        torch.onnx.export(model, (example,), path, input_names=["pixel_values"], dynamo=False, **axes)
    values = np.random.default_rng(0).normal(size=(1, 3, *SIZE)).astype(np.float32)
    return partial(onnxruntime.InferenceSession(path).run, None, {"pixel_values": values})


def megabytes_over_many_sizes(work):
    """Returns the memory in use after each tenth of the photographs. A thin DINOv2 keeps that quick."""
    if not (graph := work / "thin.onnx").exists():
        config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, image_size=518)
        transformers.AutoModel.from_config(config).save_pretrained(work / "thin")
        transformers.AutoImageProcessor.from_pretrained(MODEL).save_pretrained(work / "thin")
        vit_deploy.export(work / "thin", graph, target="cpu", size=RANGE)
    photo = np.asarray(Image.open(PHOTOS[0]).convert("RGB").resize((640, 640)))
    sizes = np.random.default_rng(0).integers(200, 640, (PHOTOGRAPHS, 2))
    with vit_deploy.load(graph) as model:
        rows = enumerate(model.stream((photo[:height, :width] for height, width in sizes), live=False), 1)
        return [psutil.Process().memory_info().rss // 10**6 for done, _ in rows if not done % (PHOTOGRAPHS // 10)]


def main():
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="delete it to measure afresh")
    (work := options.parse_args().work / "sizes").mkdir(parents=True, exist_ok=True)
    runs = {
        FIXED: ours(work / "fixed.onnx", SIZE),
        RANGED: ours(work / "range.onnx", RANGE),
        STOCK: stock(work / "stock.onnx"),
    }
    timings = time_in_turns({name: wall_ms(run) for name, run in runs.items()}, "Timing")
    times = timings.comparable_latencies()
    print(f"`{MODEL}` in FP32 at {SIZE[0]}x{SIZE[1]} and batch 1, on {this_cpu()}.\n")
    print(table(["", "ms"], [[name, f"{ms:.1f}"] for name, ms in times.items()]))
    cost, lead = times[RANGED] / times[FIXED], times[STOCK] / times[RANGED]
    del runs
    first, *_, last = memory = megabytes_over_many_sizes(work)
    print(f"\nMegabytes in use over {PHOTOGRAPHS:,} photographs of mixed sizes: {', '.join(map(str, memory))}.")
    conclude(
        [
            (f"memory goes from {first} to {last} MB (target: 50 more at most)", last <= first + 50),
            (f"the range takes {cost:.2f}x the time of one size (target 1.05)", cost <= 1.05),
            (f"the range is {lead:.2f}x the stock export (target 1.1)", lead >= 1.1),
            ("no other work took the cores", not timings.disturbed),
        ]
    )


if __name__ == "__main__":
    main()
