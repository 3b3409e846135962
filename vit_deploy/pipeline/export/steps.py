"""The steps that make an export's files. Each returns what it made; `tune` runs the same ones for each finalist."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path

import onnx_ir as ir

from vit_deploy import __version__, progress
from vit_deploy.accuracy.check import AccuracyCheck, chunks
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.artefact.layer_names import ATTENTION, block_and_part, by_block, in_block
from vit_deploy.artefact.manifest import Checksum, Manifest, Quantization
from vit_deploy.artefact.precisions import FLOAT32, PrecisionName
from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.artefact.targets import CPU, OPENVINO, Target
from vit_deploy.engine.faults import find_faults
from vit_deploy.engine.gpus import gpu_for
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.graph import adopt as adopting
from vit_deploy.graph import lower as lowering
from vit_deploy.graph import simplify as simplifying
from vit_deploy.graph import storage
from vit_deploy.graph import trace as tracing
from vit_deploy.graph.products import SMALL_PRODUCT, spell_out_fp32_products
from vit_deploy.images.sizes import Size
from vit_deploy.network.block import PROJ
from vit_deploy.network.cpu import fuse_for_cpu
from vit_deploy.network.tensorrt import arrange_for_tensorrt
from vit_deploy.network.vit import Network
from vit_deploy.network.work import layer_work, quantizable_work, share_of_work, stock_work
from vit_deploy.pipeline.arguments import export_command
from vit_deploy.pipeline.export.backends import backends_to_time, time_on_backends, with_bf16_if_accurate
from vit_deploy.pipeline.export.job import ExportJob
from vit_deploy.pipeline.export.text import export_text
from vit_deploy.pipeline.memory import release_memory
from vit_deploy.pipeline.options import select_layers
from vit_deploy.pipeline.plans import Plan, compile_plan
from vit_deploy.quantize.calibration import Calibration, calibrate, for_schedule, quantized
from vit_deploy.quantize.convolution import QuantizedConv
from vit_deploy.quantize.formats import VNNI_INT8, format_for
from vit_deploy.quantize.linear import QuantizedLinear
from vit_deploy.quantize.plain_backgrounds import fragile_layers
from vit_deploy.quantize.search import least_to_keep_float
from vit_deploy.reference.capture import CANNOT_TRACE
from vit_deploy.reference.checkpoint import torch_device
from vit_deploy.sources.blame import blaming
from vit_deploy.sources.sizes import small_size
from vit_deploy.system.files import printable


@dataclass(frozen=True)
class Int8Layers:
    """What a repair has to know to take layers out of 8 bits, and cannot read from the graph."""

    partners: Mapping[str, str | None] = field(default_factory=dict)  # see `Network.int8_partners`
    corrections: storage.Arrays = field(default_factory=dict)  # see `Rounded.correction`
    feature_maps: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # see `RoundedConv.grids`

    @classmethod
    def of(cls, network: Network) -> "Int8Layers":
        corrections = {
            name: layer.correction
            for name, layer in network.named_modules()
            if isinstance(layer, QuantizedLinear) and layer.correction is not None
        }
        maps = {name: layer.feature_maps for name, layer in network.named_modules() if isinstance(layer, QuantizedConv)}
        return cls(network.int8_partners() if corrections else {}, corrections, maps)


@dataclass(frozen=True)
class Graph:
    model: ir.Model  # its weights are in the job's folder
    in_fp32: frozenset[str]  # layers
    simplified: bool = False
    int8: Int8Layers = field(default_factory=Int8Layers)


@dataclass(frozen=True)
class Saved:
    job: ExportJob
    path: Path
    manifest: Manifest  # all but the proof
    in_fp32: frozenset[str]  # these two are the graph's, for a repair
    int8: Int8Layers
    latency_ms: float | None = None  # for one small image, if the CPU's backends were timed


def rewrite(job: ExportJob) -> Network:
    network = Network(job.checkpoint, job.input, job.outputs).merged(job.schedule)
    in_fp32 = _kept_in_fp32(network, job)  # a misspelt name fails now, ahead of the slow steps
    if not job.has_fp32_products:
        work = layer_work(network.arch, job.outputs, job.schedule)
        _refuse_fp32_products([name for name in work if name in in_fp32 and work[name] > SMALL_PRODUCT], job)
    return network.with_stream_divided(job.stream_scale)


def quantize(network: Network, job: ExportJob) -> tuple[Network, Quantization | None]:
    if not job.precision.quantized_type:
        return network, None
    _asked_to_keep_float(job)  # a misspelt name fails now
    calibration = calibration_for(calibrate_layers(network, job), job)
    kept = layers_to_keep_float(calibration, job)
    return quantized(calibration, kept), describe_quantization(calibration, kept, job)


def calibrate_layers(network: Network, job: ExportJob) -> Calibration:
    """Does the part that is the same for every merge schedule."""
    format = format_for(job.precision, job.target, job.arguments.serving_cpu)
    calibration = calibrate(network.to(torch_device()), job.split.calibration.paths, format)
    fragile = fragile_layers(calibration, job.check(job.split.search), job.min_cosine, job.folder)
    fused = {in_block(block, PROJ) for block in job.attention_blocks if job.attention == "quantized"}
    return replace(calibration, always_float=calibration.always_float | (fragile - fused))


def calibration_for(layers: Calibration, job: ExportJob) -> Calibration:
    return for_schedule(layers, job.split.calibration.paths, job.schedule, job.attention_blocks)


def asked_in_float(calibration: Calibration, job: ExportJob) -> frozenset[str]:
    return calibration.in_float(_asked_to_keep_float(job) & {*calibration.layers})


def layers_to_keep_float(calibration: Calibration, job: ExportJob) -> frozenset[str]:
    asked = asked_in_float(calibration, job)
    if not calibration.in_8_bits(asked):
        raise BadInput(
            "`keep_float` leaves nothing that TensorRT gets right in INT8. Use a `precision` that is not quantized."
        )
    return least_to_keep_float(
        calibration,
        job.split.calibration.paths,
        job.check(job.split.search),
        job.min_cosine,
        asked,
        attention_stays=job.attention == "quantized",
    )


def describe_quantization(calibration: Calibration, kept: Collection[str], job: ExportJob) -> Quantization:
    return Quantization(
        calibration_images=len(job.split.calibration.paths),
        held_out_images=len(job.split.judge.paths),
        quantized_share=share_of_work(
            calibration.in_8_bits(kept), job.checkpoint.model.arch, job.outputs, job.schedule
        ),
        kept_float=tuple(name for name in _quantizable(job) if name in kept),
        neuron_copies={name: len(copies) for name, copies in calibration.neuron_copies(kept).items()},
        attention_blocks=tuple(block_and_part(name)[0] for name in calibration.attention_in_8_bits(kept)),
        for_vnni=calibration.format == VNNI_INT8,
    )


def trace(network: Network, job: ExportJob) -> Graph:
    network = network.cpu()
    if job.target.builder:
        network = arrange_for_tensorrt(network)
    elif job.precision.quantized_type and job.target.integer_operators:
        network = fuse_for_cpu(network)
    with progress.task("Tracing"), blaming("The model", "be traced to ONNX", CANNOT_TRACE):
        model = tracing.trace(network)
        storage.Scratch(job.folder).store(model)
    return Graph(model, _kept_in_fp32(network, job), int8=Int8Layers.of(network))


def adopt(job: ExportJob) -> Graph:
    """Stands for the three steps above, where the model is another tool's graph already."""
    source = job.checkpoint.source
    assert source is not None and source.graph is not None
    with progress.task("Reading the graph"):
        model = adopting.adopt(source.graph, job.input, source.preprocessing, source.shapes, job.outputs.names)
        storage.Scratch(job.folder).store(model)
    layers = list(map(tracing.layer_of, model.graph))
    return Graph(model, adopting.fp32_layers(model) | select_layers("keep_fp32", job.keep_fp32, layers))


def simplify(graph: Graph, job: ExportJob) -> Graph:
    release_memory()
    check = job.check(job.split.search)
    with progress.task("Simplifying"):
        model, done = simplifying.simplify(
            graph.model, check.inputs(range(2), check.small_size), storage.Scratch(job.folder)
        )
    return replace(graph, model=model, simplified=done)


def lower(graph: Graph, job: ExportJob) -> Graph:
    if not job.float_type.is_narrow:
        return graph
    checks = [job.check(images) for images in dict.fromkeys((job.split.search, ImageSet.of(None)))]
    parts: list[tuple[AccuracyCheck, list[int], Size | None]] = [
        (check, rows, None) for check in checks for rows in chunks(range(len(check)), min(check.batch_size, 2))
    ]
    parts += [(checks[0], rows, size) for rows, size in checks[0].across_the_range()]
    model, in_fp32 = lowering.lower(
        graph.model,
        job.float_type,
        storage.Scratch(job.folder),
        keep_fp32=graph.in_fp32,
        batches=(check.inputs(rows, size) for check, rows, size in progress.track(parts, "Measuring ranges")),
        sample=checks[0].sample,
        min_cosine=None if job.precision.quantized_type or job.schedule else job.min_cosine,
    )
    if not job.has_fp32_products:
        _refuse_fp32_products(spell_out_fp32_products(model), job)
    return replace(graph, model=model, in_fp32=in_fp32)


def save(graph: Graph, quantization: Quantization | None, job: ExportJob) -> Saved:
    path, arch = job.folder / job.destination.name, job.checkpoint.model.arch
    with progress.task("Saving"):
        external = storage.save(graph.model, path)
    storage.Scratch(job.folder).clear()
    copies = quantization.neuron_copies if quantization else None
    labels = {name: spec.labels for name, spec in job.specs.items() if spec.labels}
    manifest = Manifest(
        written_by=__version__,
        checksum=Checksum.of(path),
        external_data={file.name: Checksum.of(file) for file in external},
        source=job.checkpoint.origin,
        source_check=job.checkpoint.source_check,
        architecture=arch,
        preprocessing=job.checkpoint.preprocessing,
        input=job.input,
        output_tensors=tuple(map(_tensor_spec, graph.model.graph.outputs, repeat(job))),
        outputs=job.outputs,
        batch=job.batch,
        target=job.target.name,
        precision=job.precision.name,
        layer_precisions=_layer_precisions(graph, quantization, job),
        quantization=quantization,
        merge_schedule=job.schedule,
        stream_scale=job.stream_scale,
        multiply_adds=sum(layer_work(arch, job.outputs, job.schedule, copies).values()),
        stock_multiply_adds=stock_work(arch),
        simplified=graph.simplified,
        min_cosine=job.min_cosine,
        min_agreement=job.min_agreement,
        labels=labels.pop("logits", ()),
        output_labels=labels,
        command=_command(job),
    )
    return Saved(job, path, manifest, graph.in_fp32, graph.int8)


def add_text(saved: Saved) -> Saved:
    source = saved.job.checkpoint.source
    if not (saved.job.arguments.text and source and source.text_tower):
        return saved
    info, checksums = export_text(source.text_tower, saved.path)
    return replace(saved, manifest=replace(saved.manifest, text=info, text_files=checksums))


def choose_backend(saved: Saved, *, tries_bf16: bool = True) -> Saved:
    """Records which of the CPU's backends is the fastest here. On one small image that is quick to tell."""
    job = saved.job
    if not job.target.integer_operators:
        return saved
    fastest, *others = backends = backends_to_time(job.target) if job.target is CPU else [job.target]
    manifest = with_bf16_if_accurate(saved.path, saved.manifest, backends, job) if tries_bf16 else saved.manifest
    if others:
        size = small_size(job.checkpoint.preprocessing)
        ((latency, fastest),) = time_on_backends([(saved.path, manifest)], backends, job, batch=1, seconds=0, size=size)
        saved = replace(saved, latency_ms=latency)
    return on_backend(replace(saved, manifest=manifest), fastest)


def on_backend(saved: Saved, backend: Target) -> Saved:
    """Makes a CPU's backend the default. Only that one is proved, so BF16 stays allowed only if it is OpenVINO."""
    quantization = saved.manifest.quantization
    if quantization and backend is not OPENVINO:
        quantization = replace(quantization, bf16_allowed=False)
    return replace(saved, manifest=replace(saved.manifest, fastest_backend=backend.name, quantization=quantization))


def build(saved: Saved) -> Plan | None:
    job = saved.job
    if not job.target.builder:
        return None
    job.checkpoint.page_out(job.folder)  # the builder holds the weights three times over
    plan = compile_saved(saved)
    if not gpu_for(job.target, plan.info):  # with one, the plan's own answers decide
        for fault, layers in find_faults(saved.manifest, plan.info.kernels, plan.info.library, plan.info.version):
            if fault.is_certain:
                raise CheckFailed(
                    f"{job.target.title} compiled {fault.pattern}, which {fault.effect}.\n"
                    f"Export on the GPU that will serve it, or add `keep_float='{','.join(layers)}'`."
                )
    return plan


def compile_saved(saved: Saved) -> Plan:
    job = saved.job
    job.checkpoint.leave_gpu()  # the builder passes over any kernel that the free memory cannot hold
    release_memory()
    return compile_plan(saved.path, saved.manifest, saved.path.with_suffix(".plan"), job.target, job.capabilities)


def _command(job: ExportJob) -> str:
    """Leaves out what `build` may change. A failure on another machine adds it from the manifest."""
    portable = replace(
        job.resolved_arguments, out="vit", target="auto", compute_capability=None, max_batch=None, opt_batch=None
    )
    return printable(export_command(portable))


def _refuse_fp32_products(layers: list[str], job: ExportJob) -> None:
    if layers:
        raise BadInput(
            f"{job.target.title} has no FP32 matrix kernels for compute capability 7.5, and {by_block(layers)} must "
            "run in FP32.\nExport on that GPU with `target='tensorrt'`, or leave 7.5 out of `compute_capability`."
        )


def _tensor_spec(output: ir.Value, job: ExportJob) -> TensorSpec:
    """The shape of a traced output is the source's, as ONNX cannot always infer it."""
    name, source = str(output.name), job.checkpoint.source
    shape = source.shapes[name] if source and job.outputs.module else tuple(output.shape or ())[1:]
    shape = job.specs[name].shape if job.checkpoint.preprocessing.sizes else shape
    return TensorSpec(name, (output.dtype or ir.DataType.FLOAT).numpy().name, shape)  # type: ignore[arg-type]


def _quantizable(job: ExportJob) -> list[str]:
    arch = job.checkpoint.model.arch
    products = quantizable_work(arch, job.outputs)
    return [name for name in layer_work(arch, job.outputs) if name in products or name.endswith(ATTENTION)]


def _asked_to_keep_float(job: ExportJob) -> frozenset[str]:
    asked = select_layers("keep_float", job.keep_float, _quantizable(job))
    if asked >= quantizable_work(job.checkpoint.model.arch, job.outputs).keys():
        raise BadInput("`keep_float` leaves nothing to quantize. Use a `precision` that is not quantized.")
    return asked


def _kept_in_fp32(network: Network, job: ExportJob) -> frozenset[str]:
    layers = [name for name, _ in network.named_modules() if name]
    return network.always_fp32() | select_layers("keep_fp32", job.keep_fp32, layers)


def _layer_precisions(graph: Graph, quantization: Quantization | None, job: ExportJob) -> dict[str, PrecisionName]:
    layers = map(tracing.layer_of, graph.model.graph)
    precisions = {layer: (FLOAT32 if layer in graph.in_fp32 else job.float_type).precision for layer in layers}
    if quantization is None:
        return precisions
    products = quantizable_work(job.checkpoint.model.arch, job.outputs).keys() - set(quantization.kept_float)
    attention = [in_block(block, ATTENTION) for block in quantization.attention_blocks]
    return precisions | dict.fromkeys([*sorted(products), *attention], job.precision.name)
