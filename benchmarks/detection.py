"""The real DETR in benchmarks.speed: against transformers from image files to boxes, and against the peers."""

import json
from argparse import Namespace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import vit_deploy
from benchmarks.support.report import measured_run, percent, table, this_cpu
from benchmarks.support.study import Study
from vit_deploy.accuracy.boxes import matched
from vit_deploy.accuracy.simulated import simulated_model
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.metrics import cosines
from vit_deploy.measure.timing import time_in_turns, wall_ms
from vit_deploy.system.files import sha256_of, write_atomically

MODEL = "facebook/detr-resnet-50"
IMAGES, TIMED_IMAGES = 100, 4
THRESHOLD = 0.5  # the default of transformers and of `detect`
NEAR = 0.05  # to the threshold, as `--min-agreement` counts it
# The least share of transformers' boxes that come back, and the most that may be extra.
TARGETS = {"fp32": (0.99, 0.01), "fp16": (0.99, 0.01), "int8": (0.95, 0.05)}
LEAST_SPEED_UP = 1.5


class DetrStudy(Study):
    """At one size, which is what the peers' quantizers are best at. An answer is each query's logits and box."""

    def __init__(self, options):
        super().__init__(Namespace(**vars(options) | {"size": options.size or "384x512"}))

    @cached_property
    def original(self):
        import torch

        class Joined(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.source = pipeline().model

            def forward(self, pixel_values):
                result = self.source(pixel_values=pixel_values)
                return torch.cat([result.logits, result.pred_boxes], dim=2)

        return Joined().eval().requires_grad_(False)

    def pixel_values(self, files):
        size = dict(zip(("height", "width"), map(int, self.size.split("x")), strict=True))
        images = [Image.open(file).convert("RGB") for file in files]
        return pipeline().image_processor(images, size=size, return_tensors="np").pixel_values

    def main_output(self, outputs):
        return np.concatenate([outputs["logits"], outputs["pred_boxes"]], axis=2)

    def score(self, answers):
        import torch

        def boxes(values, threshold):
            outputs = Namespace(logits=torch.tensor(values[..., :-4]), pred_boxes=torch.tensor(values[..., -4:]))
            return map(as_detections, pipeline().image_processor.post_process_object_detection(outputs, threshold))

        rows = np.vstack(list(map(matched, boxes(answers, THRESHOLD - NEAR), boxes(self.expected, THRESHOLD))))
        shares = {"boxes": share_kept(rows), "clear_boxes": share_kept(rows, NEAR)}
        return {"mean_cosine": cosines(answers, self.expected).mean()} | shares


def share_kept(rows, margin=0):
    """A box is lost if its score falls from above the threshold to below it, by this margin on both sides."""
    theirs, ours = rows[:, :2].T
    return 1 - ((theirs > THRESHOLD + margin) & (ours <= THRESHOLD - margin)).sum() / (theirs > THRESHOLD).sum()


def as_detections(found):
    boxes, scores, labels = (np.asarray(found[name]) for name in ("boxes", "scores", "labels"))
    return vit_deploy.Detections(boxes.reshape(-1, 4), scores, labels, ("",) * len(labels))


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
    return as_detections(json.loads(record.read_text()))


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


def matched_boxes(graph, files, folder):
    manifest = read_manifest(graph)
    with simulated_model(graph, manifest) if manifest.precision == "fp16" else vit_deploy.load(graph) as model:
        found = [model.detect(file, threshold=THRESHOLD - NEAR)[0] for file in files]
    return np.vstack([matched(ours, expected_boxes(file, folder)) for ours, file in zip(found, files, strict=True)])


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
        boxes = matched_boxes(exported(precision, calibration, folder), files, folder)
        theirs, ours = (boxes[:, :2] > THRESHOLD).T
        count, kept, extra = theirs.sum(), share_kept(boxes), (ours & ~theirs).sum() / theirs.sum()
        rows.append([precision.upper(), percent(kept), percent(share_kept(boxes, NEAR)), percent(extra)])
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
        table(["Export", "Boxes that come back", "With near misses", "Extra boxes"], rows),
        f"From files to boxes, our FP32 graph is {theirs / ours:.2f}x as fast as transformers' pipeline: "
        f"{ours:.0f} ms for an image, against {theirs:.0f} ms.",
    ]
    return "\n\n".join(paragraphs), targets
