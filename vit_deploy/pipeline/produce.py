"""The steps from a loaded checkpoint to published artefacts, which `export` and `tune` share."""

import ctypes
import gc
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir
import torch

from vit_deploy import __version__, progress
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.files import publish
from vit_deploy.graph import storage
from vit_deploy.graph.cpu import fuse_for_cpu
from vit_deploy.graph.judge import ImageSet, Judge
from vit_deploy.graph.network import Network
from vit_deploy.graph.precision import in_true_fp16, lower_to_fp16
from vit_deploy.graph.simplify import simplify
from vit_deploy.graph.storage import Arrays, Scratch
from vit_deploy.graph.trace import layer_of, trace
from vit_deploy.graph.work import layer_work, linear_work, stock_work
from vit_deploy.manifest import Checksum, Manifest, Quantization, oldest_format, write_manifest
from vit_deploy.measure.labels import read_labels
from vit_deploy.measure.parity import measure_fp16_parity, measure_parity
from vit_deploy.metrics import DEFAULT_MIN_COSINE, MERGED_MIN_COSINE, Parity, allowed_relative_error
from vit_deploy.pipeline.build import stage_plan
from vit_deploy.pipeline.options import select_layers
from vit_deploy.quantize.formats import format_for
from vit_deploy.quantize.images import Split, unseen_images
from vit_deploy.quantize.recipe import Recipe
from vit_deploy.quantize.search import meet_budget, quantized_share
from vit_deploy.reference.checkpoint import Checkpoint, torch_device
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import open_model
from vit_deploy.runtime.model import Model
from vit_deploy.spec import PLAN_TARGETS, BatchProfile, Outputs, Precision, Target, TensorSpec

_MAX_TOLERANCE = 0.7  # an unrelated answer has a relative error of about 1.4

_SPEED_NOTES = {
    ("tensorrt", "int8"): "INT8 may be no faster than FP16 at batch 1 on a large GPU. Compare them with bench or tune.",
    ("rtx", "int8"): "TensorRT-RTX documents INT8 as weight-only, so this plan may be smaller but no faster than FP16.",
    ("cpu", "fp16"): "ONNX Runtime widens FP16 on most CPUs: the file is smaller, and no faster than fp32.",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    checkpoint: Checkpoint
    input: TensorSpec
    outputs: Outputs
    target: Target
    precision: Precision
    min_cosine: float
    batch: BatchProfile
    schedule: tuple[int, ...] = ()
    keep_float: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    may_keep_more_float: bool = True
    classes: Mapping[Path, int] = field(default_factory=dict)  # of the labelled images

    @property
    def is_quantized(self) -> bool:
        return self.precision in ("int8", "fp8")

    @property
    def uses_fp16(self) -> bool:
        return self.precision == "fp16" or (self.is_quantized and self.target != "cpu")

    def with_labels(self, labels: Path, images: ImageSet) -> "Job":
        names = self.checkpoint.labels if "logits" in self.outputs.names else ()
        return replace(self, classes=dict(zip(images.paths, read_labels(labels, images.paths, names), strict=True)))

    def parity(self, model: Model, judge: Judge) -> Parity:
        paths = judge.images.paths
        classes = [self.classes[path] for path in paths] if self.classes.keys() >= set(paths) else None
        if self.classes and not classes:
            progress.note("Top-1 accuracy was not measured: every labelled image set the scales.")
        return _passing(self, measure_parity(model, judge, self.min_cosine, classes))

    def network(self) -> Network:
        return Network(self.checkpoint, self.input, self.outputs, self.schedule)

    def judge(self, images: ImageSet) -> Judge:
        return Judge(self.checkpoint, self.input, self.outputs, images)


@dataclass(frozen=True)
class Artefacts:
    onnx: Path
    plan: Path | None
    manifest: Manifest  # the plan's, if there is one


def produce(job: Job, folder: Path, destination: Path, images: ImageSet | None, split: Split | None) -> Artefacts:
    """Make everything in the staging `folder`, prove it, and only then move it to `destination`."""
    if note := _SPEED_NOTES.get((job.target, job.precision)):
        progress.note(note)
    network = job.network()
    _check_layer_names(job, network)
    judge = job.judge(_images_to_judge(job, images, split))
    quantization = None
    if job.is_quantized:
        assert split is not None
        quantization = _quantize(
            job, network, split, judge if judge.images == split.held_out else job.judge(split.held_out)
        )
    scratch, onnx = Scratch(folder), folder / destination.name
    graph, manifest = write_graph(job, network, quantization, judge, scratch, onnx)
    del network
    _release_memory()

    manifest = _prove_graph(job, graph, manifest, judge, scratch, onnx)
    del graph
    _release_memory()
    files, manifests = [*(folder / name for name in manifest.external_data), onnx], [(onnx, manifest)]
    plan = onnx.with_suffix(".plan")
    if job.target in PLAN_TARGETS:
        manifest = _build_and_prove_plan(job, manifest, judge, onnx, plan)
        files, manifests = [*files, plan], [*manifests, (plan, manifest)]
    publish([*files, *(write_manifest(*pair) for pair in manifests)], destination.parent)
    published_plan = destination.with_suffix(".plan")
    if not manifest.plan and published_plan.exists():
        progress.note(f"{published_plan} is from an earlier export. Delete it, or build it again.")
    return Artefacts(destination, published_plan if manifest.plan else None, manifest)


def write_graph(
    job: Job, network: Network, quantization: Quantization | None, judge: Judge, scratch: Scratch, path: Path
) -> tuple[ir.Model, Manifest]:
    """The saved graph and its manifest, with nothing proved yet."""
    network = network.cpu()
    with progress.task("Tracing"):
        graph = trace(fuse_for_cpu(network) if quantization and job.target == "cpu" else network)
        scratch.store(graph)
    with progress.task("Simplifying"):
        graph, simplified = simplify(graph, judge.model_input(judge.pixels(range(2))), scratch)
    layers = list(dict.fromkeys(map(layer_of, graph.graph)))
    precisions: dict[str, Precision] = dict.fromkeys(layers, "fp32")
    if job.uses_fp16:
        sources = [judge, *([job.judge(ImageSet.of(None))] if judge.images != ImageSet.of(None) else [])]
        asked = select_layers("--keep-fp32", job.keep_fp32, [*layers, *_module_names(network)])
        rounding_budget = None if job.is_quantized or job.schedule else job.min_cosine
        graph, in_fp32 = lower_to_fp16(graph, sources, scratch, asked, rounding_budget)
        precisions |= dict.fromkeys(set(layers) - in_fp32, "fp16")
    if quantization:
        quantized = linear_work(network.arch, job.outputs).keys() - set(quantization.kept_float)
        precisions |= dict.fromkeys(sorted(quantized), job.precision)
    with progress.task("Saving"):
        external = storage.save(graph, path)
    shapes = {value.name: tuple(value.shape or ())[1:] for value in graph.graph.outputs}
    copies = quantization.neuron_copies if quantization else None
    return graph, Manifest(
        format_version=oldest_format(network.arch),
        written_by=__version__,
        checksum=Checksum.of(path),
        external_data={file.name: Checksum.of(file) for file in external},
        source=job.checkpoint.source,
        source_check=job.checkpoint.source_check,
        architecture=network.arch,
        preprocessing=job.checkpoint.preprocessing,
        input=job.input,
        output_tensors=tuple(TensorSpec(name, "float32", shapes[name]) for name in job.outputs.names),  # type: ignore[arg-type]
        outputs=job.outputs,
        batch=job.batch,
        target=job.target,
        precision=job.precision,
        layer_precisions=precisions,
        quantization=quantization,
        merge_schedule=job.schedule,
        multiply_adds=sum(layer_work(network.arch, job.outputs, job.schedule, copies).values()),
        stock_multiply_adds=stock_work(network.arch),
        simplified=simplified,
        min_cosine=job.min_cosine,
        labels=job.checkpoint.labels if "logits" in job.outputs.names else (),
    )


def describe_quantization(recipe: Recipe, split: Split) -> Quantization:
    return Quantization(
        calibration_images=len(split.fitting.paths),
        held_out_images=len(split.held_out.paths),
        quantized_share=quantized_share(recipe),
        kept_float=tuple(name for name in recipe.layers if name in recipe.kept_float),
        neuron_copies=recipe.neuron_copies,
    )


def _release_memory() -> None:
    """Traces and graphs hold their weights in reference cycles, and the next step needs that room."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":  # which keeps freed memory for itself
        ctypes.CDLL(None).malloc_trim(0)


def _module_names(network: Network) -> list[str]:
    return [name for name, _ in network.named_modules() if name]


def _check_layer_names(job: Job, network: Network) -> None:
    """Ahead of the slow steps."""
    select_layers("--keep-fp32", job.keep_fp32, _module_names(network))
    linears = list(linear_work(network.arch, job.outputs))
    if len(select_layers("--keep-float", job.keep_float, linears)) == len(linears):
        raise BadInput("--keep-float leaves nothing to quantize. Use --precision fp16 or fp32.")


def _images_to_judge(job: Job, images: ImageSet | None, split: Split | None) -> ImageSet:
    if images is None or split is None:
        return images or (split.held_out if split else ImageSet.of(None))
    unseen = unseen_images(images, split.fitting, job.checkpoint.preprocessing)
    return unseen if unseen.paths else split.held_out


def _quantize(job: Job, network: Network, split: Split, held_out: Judge) -> Quantization:
    recipe = Recipe(network.to(torch_device()), split.fitting.paths, format_for(job.precision, job.target))
    keep_float = select_layers("--keep-float", job.keep_float, recipe.layers)
    meet_budget(recipe, split.fitting.paths, held_out, job.min_cosine, keep_float, search=job.may_keep_more_float)
    return describe_quantization(recipe, split)


def _prove_graph(job: Job, graph: ir.Model, manifest: Manifest, judge: Judge, scratch: Scratch, path: Path) -> Manifest:
    photos = judge if judge.images == ImageSet.of(None) else job.judge(ImageSet.of(None))
    pixels = photos.pixels(range(len(photos)))
    with open_model(path, manifest, backend="cuda" if job.target == "cuda" else "cpu") as model:
        parity = [job.parity(model, judge)]
        answers = [model.run(photos.model_input(pixels))]
    if job.uses_fp16 and model.backend == "cpu":
        run = in_true_fp16(graph, scratch)
        parity.append(_passing(job, measure_fp16_parity(run, judge, job.min_cosine, model.device_name)))
        answers.append(run(photos.model_input(pixels)))
    tolerance = _tolerance(job, answers, photos.expected(range(len(photos)), pixels))
    return replace(manifest, parity=tuple(parity), self_check=selfcheck.record(answers[0], tolerance))


def _build_and_prove_plan(job: Job, manifest: Manifest, judge: Judge, onnx: Path, plan: Path) -> Manifest:
    manifest = stage_plan(onnx, manifest, plan, target=job.target, compute_capabilities=job.capabilities)
    gpu = gpu_for(job.target, manifest.plan)
    if gpu is None:
        return manifest
    with open_model(plan, manifest, device=gpu.index) as model:
        return replace(manifest, parity=(*manifest.parity, job.parity(model, judge)))


def _tolerance(job: Job, answers: list[Arrays], expected: Arrays) -> float:
    """Another device rounds its own way, so it may differ from this graph by about as much as both do from FP32."""
    own_error = max(
        float(selfcheck.errors(name, actual[name], expected[name]).max()) for actual in answers for name in actual
    )
    usual_error = allowed_relative_error(MERGED_MIN_COSINE if job.schedule else DEFAULT_MIN_COSINE[job.precision])
    return round(min(max(2 * own_error, usual_error), _MAX_TOLERANCE), 4)


def _passing(job: Job, parity: Parity) -> Parity:
    if parity.failures:
        cures = [
            *(["less --merge-tokens"] if job.schedule else []),
            *(["--keep-float"] if job.is_quantized else ["--keep-fp32"] if job.uses_fp16 else []),
            *(["a higher --precision"] if job.precision != "fp32" else []),
        ]
        raise CheckFailed(
            f"The export missed its accuracy budget on {parity.image_set} ({parity.backend}), so nothing was written: "
            f"{'; '.join(parity.failures)}.\nTry {', '.join([*cures, 'a lower --min-cosine'])}."
        )
    return parity
