"""One strongly typed build path for TensorRT 10, TensorRT 11 and TensorRT-RTX. Precision comes from the graph."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from vit_deploy import progress
from vit_deploy.artefact.manifest import Kernel, PlanInfo
from vit_deploy.artefact.precisions import Precision
from vit_deploy.artefact.spec import BatchProfile, Preprocessing, is_whole_number
from vit_deploy.artefact.targets import Target
from vit_deploy.engine import kernels
from vit_deploy.engine.cache import KernelCache
from vit_deploy.engine.callbacks import plan_writer, progress_monitor
from vit_deploy.engine.capabilities import check_precision, plan_capabilities, rtx_enum
from vit_deploy.engine.cuda import Cuda
from vit_deploy.engine.gpus import Gpu, gpu_for, require_gpu
from vit_deploy.engine.library import Library, load_library
from vit_deploy.engine.plans import refuse_wrong_graph
from vit_deploy.engine.scales import split_channel_scales
from vit_deploy.engine.shapes import image_shape, profile_shapes, require_one_input
from vit_deploy.errors import BadInput, MachineLacks, VitDeployError, writing

_BATCH_LIMIT = 65536

# Raise it when the same graph gives another plan. From 1 on, TF32 is off and 8-bit sums are scaled before they narrow.
# From 2 on, a graph with a known fault gives none.
REVISION = 2


def check_target(
    target: Target, precision: Precision | None, compute_capabilities: Sequence[str] = ()
) -> tuple[str, ...]:
    """Returns the compute capabilities to build for. Raises, before any slow work, if it cannot be built or run."""
    if compute_capabilities and not target.builder:
        raise BadInput(f'`compute_capability` is for plans, and the {target.name} target has none. Add `target="rtx"`.')
    if precision:
        check_precision(target, precision)
    if not target.builder:
        return ()
    return plan_capabilities(load_library(target), precision, compute_capabilities, _build_gpu(target))


def batch_profile(max_batch: int | None, opt_batch: int | None, default: BatchProfile | None = None) -> BatchProfile:
    """A size that was not given follows `default`, and yields to one that was."""
    default = default or BatchProfile()
    for option, size in (("max_batch", max_batch), ("opt_batch", opt_batch)):
        if size is not None and (not is_whole_number(size) or not 1 <= size <= _BATCH_LIMIT):
            raise BadInput(f"`{option}` must be a whole number from 1 to {_BATCH_LIMIT}, not {size!r}.")
    largest = max_batch or max(default.max, opt_batch or 1)
    if opt_batch and opt_batch > largest:
        raise BadInput(f"`opt_batch={opt_batch}` is above `max_batch={largest}`. Lower the one or raise the other.")
    return BatchProfile(opt=int(opt_batch or min(default.opt, largest)), max=int(largest))


def build_settings(precision: Precision | None) -> dict[str, object]:
    """All that shapes a plan besides its graph, batch sizes, library and GPU, and so belongs in a cache's key."""
    # TF32 has FP16's mantissa, so it would undo what our graphs keep in FP32. Other tools' graphs get the default.
    return {"revision": REVISION, "tf32": precision is None}


def build_plan(
    onnx_path: Path,
    plan_path: Path,
    *,
    target: Target,
    profile: BatchProfile,
    precision: Precision | None,
    compute_capabilities: Sequence[str] = (),
    graph_hash: str,
    gpu: Gpu | None = None,
    preprocessing: Preprocessing | None = None,
) -> PlanInfo:
    """Write the plan straight to `plan_path`. `precision` is None for a graph from another tool.

    `preprocessing` gives the range of a graph whose sides are free.
    """
    library = load_library(target)
    gpu = gpu or _build_gpu(target)
    capabilities = plan_capabilities(library, precision, compute_capabilities, gpu)
    if precision:
        refuse_wrong_graph(onnx_path, library)
    cancelled = threading.Event()

    def compile_graph(advance: progress.Advance) -> tuple[Kernel, ...]:
        with _on(gpu):
            library.take_errors()
            builder = library.trt.Builder(library.logger)
            network, _parser = _parse(library, builder, onnx_path)  # the parser owns the weights
            _scales = split_channel_scales(library, network) if precision and precision.quantized_type else None
            config = _configure(library, builder, precision, capabilities)
            _add_profile(library, builder, config, network, onnx_path, profile, preprocessing)
            # Named, because the configuration does not own it.
            config.progress_monitor = _held = progress_monitor(library.trt, advance, cancelled)
            if library.is_rtx:
                with writing(plan_path), plan_writer(library.trt, plan_path) as writer:
                    built = builder.build_serialized_network_to_stream(network, config, writer)
                if not built:
                    raise _build_failure(library, onnx_path)
                return kernels.from_log(library.take_kernel_listing())
            save_timings = _use_timing_cache(library, config, gpu) if gpu else None
            plan = library.checked(builder.build_serialized_network(network, config), f"build {onnx_path}", BadInput)
            with writing(plan_path):
                plan_path.write_bytes(plan)
            if save_timings:
                save_timings()
            return _kernels_of(library, plan)

    # On a thread of its own, so that Ctrl-C reaches Python here and not inside one of TensorRT's callbacks.
    with progress.task(f"Building with {library.title}", 100) as advance, ThreadPoolExecutor(1) as pool:
        build = pool.submit(compile_graph, advance)
        try:
            while not wait([build], timeout=0.5).done:
                pass
        finally:
            cancelled.set()
    if precision:  # only the kernels show the patterns in a model that was traced whole
        refuse_wrong_graph(onnx_path, library, build.result())
    return PlanInfo(
        library=library.name,
        version=library.version,
        compute_capabilities=capabilities,
        gpu=gpu.name if gpu else None,
        graph_file=onnx_path.name,
        graph_hash=graph_hash,
        builder_revision=REVISION,
        kernels=build.result(),
    )


def kernel_work(onnx_path: Path, target: Target, precision: Precision, capability: str, batch: int) -> tuple[int, ...]:
    """Returns the multiply-adds of each kernel that a graph compiles to at exactly this batch. It needs no GPU."""
    library = load_library(target)
    with progress.task("Reading the kernels"):
        builder = library.trt.Builder(library.logger)
        network, _parser = _parse(library, builder, onnx_path)
        pixels = network.get_input(0)
        pixels.shape = (batch, *tuple(pixels.shape)[1:])
        config = _configure(library, builder, precision, [capability])
        library.checked(builder.build_serialized_network(network, config), f"build {onnx_path}", BadInput)
    return kernels.multiply_adds_from_log(library.take_kernel_listing())


def _build_failure(library: Library, graph: Path) -> VitDeployError:
    error = library.failure(f"build {graph}", BadInput)
    if "FP32 GEMM is not supported" not in str(error):
        return error
    return BadInput(
        f"{error}\nUse `target='tensorrt'` on that GPU. Or export the model again with `compute_capability='7.5'`, "
        "which computes small FP32 products in another way."
    )


def _kernels_of(library: Library, plan: Any) -> tuple[Kernel, ...]:
    runtime = library.trt.Runtime(library.logger)
    return kernels.from_engine(library, library.checked(runtime.deserialize_cuda_engine(plan), "load its own plan"))


def _build_gpu(target: Target) -> Gpu | None:
    if target.builds_anywhere:
        return gpu_for(target)
    try:
        return require_gpu(0)
    except MachineLacks as error:
        raise MachineLacks(f"TensorRT needs a GPU to build. {error}\n`target='rtx'` builds without one.") from error


def _on(gpu: Gpu | None) -> AbstractContextManager[None]:
    return Cuda().on(gpu.index) if gpu else nullcontext()


def _parse(library: Library, builder: Any, path: Path) -> tuple[Any, Any]:
    flags = 1 << int(library.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = library.checked(builder.create_network(flags), "create a network")
    parser = library.trt.OnnxParser(network, library.logger)
    library.take_errors()  # without a GPU, TensorRT-RTX has by now complained about the driver
    if not parser.parse_from_file(str(path.absolute())):  # by path, so that external weights are found
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        described = [f"{error.node_operator()} {error.node_name()!r}: {error.desc()}" for error in errors]
        logged = library.take_errors()
        reasons = "\n".join(described or logged or ["It is not a valid ONNX file."])
        raise BadInput(f"{library.title} {library.version} cannot read {path}:\n{reasons}")
    return network, parser


def _configure(library: Library, builder: Any, precision: Precision | None, capabilities: Sequence[str]) -> Any:
    config = library.checked(builder.create_builder_config(), "configure the build")
    config.profiling_verbosity = library.trt.ProfilingVerbosity.DETAILED  # lets `inspect` see types and fusions
    if not build_settings(precision)["tf32"]:
        config.clear_flag(library.trt.BuilderFlag.TF32)
    if library.is_rtx and capabilities:
        config.num_compute_capabilities = len(capabilities)
        for index, capability in enumerate(capabilities):
            accepted = config.set_compute_capability(rtx_enum(library, capability), index)
            library.checked(accepted, f"target compute capability {capability}", BadInput)
    return config


def _add_profile(
    library: Library,
    builder: Any,
    config: Any,
    network: Any,
    path: Path,
    batch: BatchProfile,
    preprocessing: Preprocessing | None,
) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    require_one_input(path, [tensor.name for tensor in inputs])
    name, dims = inputs[0].name, tuple(inputs[0].shape)
    images = profile_shapes(dims[1:], preprocessing) if preprocessing else [image_shape(path, name, dims)] * 3
    if dims[0] >= 0:
        progress.note(f"{path} has a fixed batch of {dims[0]}, so the plan has too.")
    sizes = (1, batch.opt, batch.max) if dims[0] < 0 else (dims[0],) * 3
    profile = builder.create_optimization_profile()
    profile.set_shape(name, *((size, *image) for size, image in zip(sizes, images, strict=True)))
    library.checked(config.add_optimization_profile(profile) >= 0, f"accept batches up to {batch.max}", BadInput)


def _use_timing_cache(library: Library, config: Any, gpu: Gpu) -> Callable[[], None]:
    """Start from the kernel timings of earlier builds. Returns what saves them, merged with other builds' since."""
    stored = KernelCache("timings", library, gpu)
    timings = config.create_timing_cache(stored.read())
    if timings is None or not config.set_timing_cache(timings, False):
        library.take_errors()
        timings = library.checked(config.create_timing_cache(b""), "create a timing cache")
        library.checked(config.set_timing_cache(timings, False), "use a timing cache")

    def merged(latest: bytes) -> Any:
        if latest and (others := config.create_timing_cache(latest)) is not None:
            timings.combine(others, False)
        return timings.serialize()

    return lambda: stored.update(merged)
