"""The row `detection` of benchmarks.speed: the real DETR against transformers, from image files to boxes."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import vit_deploy
from benchmarks.support.report import measured_run, percent, table, this_cpu
from vit_deploy.accuracy.boxes import matched
from vit_deploy.accuracy.simulated import simulated_model
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.measure.timing import time_in_turns, wall_ms
from vit_deploy.system.files import sha256_of, write_atomically

MODEL = "facebook/detr-resnet-50"
IMAGES, TIMED_IMAGES = 100, 4
THRESHOLD = 0.5  # the default of transformers and of `detect`
# The least share of transformers' boxes that come back, and the most that may be extra.
TARGETS = {"fp32": (0.99, 0.01), "fp16": (0.99, 0.01), "int8": (0.95, 0.05)}
LEAST_SPEED_UP = 1.5


@cache
def pipeline():
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(MODEL, backend="pil")
    return transformers.pipeline("object-detection", MODEL, image_processor=processor, device="cpu")


def expected_boxes(file, folder):
    """By the model and its processor, since the pipeline rounds boxes to whole pixels."""
    import torch

    record = folder / f"{sha256_of(file)[:16]}.json"
    if not record.exists():
        image, processor = ImageOps.exif_transpose(Image.open(file)).convert("RGB"), pipeline().image_processor
        with torch.inference_mode():
            outputs = pipeline().model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, THRESHOLD, [image.size[::-1]])
        write_atomically(record, json.dumps({name: values.tolist() for name, values in found.items()}).encode())
    found = {name: np.array(values) for name, values in json.loads(record.read_text()).items()}
    return vit_deploy.Detections(
        found["boxes"].reshape(-1, 4), found["scores"], found["labels"], ("",) * len(found["labels"])
    )


def exported(precision, calibration, folder):
    graph = folder / f"{precision}.onnx"
    if not graph.exists():
        images = ["--calibration", str(calibration)] if precision == "int8" else []
        measured_run(
            [
                "export",
                "--model",
                MODEL,
                "--target",
                "cpu",
                "--precision",
                precision,
                *images,
                "--out",
                str(graph),
                "--json",
            ]
        )
    return graph


def boxes_kept(graph, files, folder):
    """Returns the number of transformers' boxes, and the shares of that which come back and which are extra."""
    manifest = read_manifest(graph)
    with simulated_model(graph, manifest) if manifest.precision == "fp16" else vit_deploy.load(graph) as model:
        rows = np.vstack([matched(model.detect(file)[0], expected_boxes(file, folder)) for file in files])
    theirs, ours = (rows[:, :2] > 0).T
    return theirs.sum(), (theirs & ours).sum() / theirs.sum(), (ours & ~theirs).sum() / theirs.sum()


def speed_up(graph, files, rounds):
    names = [str(file) for file in files]
    with vit_deploy.load(graph) as model:
        runs = {"ours": wall_ms(lambda: model.detect(names)), "theirs": wall_ms(lambda: pipeline()(names))}
        timings = time_in_turns(runs, "Timing from files to boxes", seconds=0, rounds=rounds)
    ours, theirs = (ms / len(files) for ms in timings.comparable_latencies().values())
    return ours, theirs, timings.disturbed


def measure(files: list[Path], calibration: Path, work: Path, rounds: int):
    """Returns the text for the docs, and each target with whether it was met."""
    (folder := work / "detr").mkdir(parents=True, exist_ok=True)
    files = files[:: max(len(files) // IMAGES, 1)][:IMAGES]
    rows, targets = [], []
    for precision, (least, most) in TARGETS.items():
        count, kept, extra = boxes_kept(exported(precision, calibration, folder), files, folder)
        rows.append([precision.upper(), percent(kept), percent(extra)])
        targets.append(
            (f"DETR in {precision}: {kept:.1%} of the boxes, {extra:.1%} extra", kept >= least and extra <= most)
        )
    ours, theirs, disturbed = speed_up(folder / "fp32.onnx", files[:TIMED_IMAGES], rounds)
    targets.append(
        (f"DETR: {theirs / ours:.2f}x the pipeline (target {LEAST_SPEED_UP})", theirs >= LEAST_SPEED_UP * ours)
    )
    targets.append(("DETR: no other work took the cores", not disturbed))
    paragraphs = [
        f"`{MODEL}` on {this_cpu()}. transformers finds {count} boxes in {len(files)} images.",
        table(["Export", "Boxes that come back", "Extra boxes"], rows),
        f"From files to boxes, our FP32 graph is {theirs / ours:.2f}x as fast as transformers' pipeline: "
        f"{ours:.0f} ms for an image, against {theirs:.0f} ms.",
    ]
    return "\n\n".join(paragraphs), targets
