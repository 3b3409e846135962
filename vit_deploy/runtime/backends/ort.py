"""ONNX Runtime: sessions as the runtime sets them up, and the CPU backend."""

import errno
import os
import platform
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.spec import BatchProfile, TensorSpec
from vit_deploy.artefact.targets import CPU, Target
from vit_deploy.engine.library import version_numbers
from vit_deploy.engine.shapes import SIDES, filled, image_shape, require_one_input
from vit_deploy.errors import BadInput, MachineLacks, VitDeployError
from vit_deploy.runtime.backend import Arrays, Backend
from vit_deploy.system.cpus import available_cores, cpu_name, saturates_8_bit_sums
from vit_deploy.system.packages import install_command, require

_FATAL_ONLY = 4  # errors arrive as exceptions, so logging them says everything twice
_DTYPES = {"float": "float32", "double": "float64"}
_OUT_OF_MEMORY = ("bad_alloc", "bad allocation", "failed to allocate", "out of memory")
_GPU_FAULTS = ("cuda failure", "cuda error", "cublas failure", "cudnn failure")
_FIRST_FOR_OFFLINE_CORES = (1, 25)
_CPUS = Path("/sys/devices/system/cpu")


@cache
def installed_packages() -> dict[str, str]:
    """Versions of the distributions that each provide the `onnxruntime` module."""
    found = {}
    for name in ("onnxruntime", "onnxruntime-gpu"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def require_onnxruntime() -> Any:
    if len(installed_packages()) > 1:
        raise MachineLacks(
            "onnxruntime and onnxruntime-gpu are both installed, and each overwrites the other's files.\n"
            "Remove both with: pip uninstall -y onnxruntime onnxruntime-gpu\n"
            f"Then install one (the cpu extra, if there is no NVIDIA GPU): {install_command('gpu')}"
        )
    _refuse_known_crash()
    # Read on import. Otherwise it uploads usage data, from a thread that also hangs a forked child as that exits.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = require("onnxruntime", "cpu")
    onnxruntime.disable_telemetry_events()  # for Windows, and for an application that imported it first
    return onnxruntime


def _refuse_known_crash() -> None:
    """On ARM Linux, early releases index a table of the online cores by a core's number, and abort the process."""
    if platform.machine() != "aarch64":
        return
    for name, version in installed_packages().items():
        if version_numbers(version) < _FIRST_FOR_OFFLINE_CORES and _has_offline_cores():
            raise MachineLacks(
                f"{name} {version} crashes on an ARM machine with cores offline, as in a Jetson's lower power modes.\n"
                "Choose a mode that uses every core with nvpmodel (/etc/nvpmodel.conf lists them), "
                f"or install {name} 1.25 or later, which needs Python 3.11."
            )


def _has_offline_cores() -> bool:
    """Linux's own list of offline cores also counts empty sockets, which do no harm."""
    try:
        return (_CPUS / "online").read_text() != (_CPUS / "present").read_text()
    except OSError:
        return False


def fuses_qdq(manifest: Manifest | None) -> bool:
    """Our graphs for TensorRT run as written, to be checked. Any other gets the speed that its maker meant."""
    return manifest is None or manifest.quantized_for_cpu


def has_one_size(manifest: Manifest | None) -> bool:
    return not (manifest and manifest.preprocessing.sizes)


def session_options(
    *, threads: int | None, optimize: bool = True, fuse_qdq: bool = False, one_size: bool = True
) -> Any:
    onnxruntime = require_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or available_cores()  # its own default counts the host's cores
    options.inter_op_num_threads = 1
    options.enable_mem_pattern = one_size  # it keeps a pattern for every shape that it has ever run
    # Workers spin between operators, which is fastest, but not between runs, when image decoding needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if saturates_8_bit_sums():  # full 8-bit weights then take a kernel that is right, and half as fast
        options.add_session_config_entry("session.x64quantprecision", "1")
    if not fuse_qdq:
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # fused kernels round unlike TensorRT's
        # It would drop a ReLU ahead of an FP8 quantizer, as if that too cut off negative values.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "ReluQuantRewrite")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The file's own order. The default puts off side branches, and holds every tensor that they read until then.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    return options


def open_session(model: Path | bytes, options: Any, providers: list[Any], weights: Sequence[Path] = ()) -> Any:
    """`weights` are files beside the graph. The session gets a copy, as it would map them and see later changes."""
    onnxruntime = require_onnxruntime()
    with ExitStack() as stack:
        source = model if isinstance(model, bytes) else str(stack.enter_context(_detached(model, weights, options)))
        try:
            return onnxruntime.InferenceSession(source, options, providers=providers, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise translated(error, f"load {'the graph' if isinstance(model, bytes) else model}") from error


@contextmanager
def _detached(graph: Path, weights: Sequence[Path], options: Any) -> Iterator[Path]:
    """Yields the graph to open: a temporary copy, whose mapped parts outlive its removal, or else the graph itself.

    Where no disk has room the weights go through memory, which more than doubles the peak.
    """
    if not weights or sys.platform == "win32":  # Windows lets nobody write to a mapped file
        yield graph
        return
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="vit-deploy-", ignore_cleanup_errors=True)))
            if shutil.disk_usage(folder).free < sum(file.stat().st_size for file in (graph, *weights)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            for file in (graph, *weights):
                shutil.copyfile(file, folder / file.name)
            graph = folder / graph.name
        except OSError as error:
            stack.close()
            if not hasattr(options, "add_external_initializers_from_files_in_memory"):
                raise MachineLacks(
                    f"Cannot make a temporary copy of the weights of {graph}: {error.strerror}.\n"
                    "Point TMPDIR at a disk with room for them, or upgrade ONNX Runtime, which then needs none."
                ) from error
            progress.note(f"Loading {graph} takes more memory, as TMPDIR has no room for a copy of its weights.")
            try:
                contents = [file.read_bytes() for file in weights]  # they must last until the session is made
            except (OSError, MemoryError) as failure:
                raise translated(failure, f"load {graph}") from failure
            names, sizes = [file.name for file in weights], list(map(len, contents))
            options.add_external_initializers_from_files_in_memory(names, contents, sizes)
        yield graph


def session(
    model: Path | bytes,
    *,
    threads: int | None = None,
    optimize: bool = True,
    fuse_qdq: bool = False,
    weights: Sequence[Path] = (),
    one_size: bool = True,
) -> Any:
    """A CPU session. Q/DQ nodes are evaluated as written, unless `fuse_qdq`."""
    options = session_options(threads=threads, optimize=optimize, fuse_qdq=fuse_qdq, one_size=one_size)
    return open_session(model, options, ["CPUExecutionProvider"], weights)


def translated(error: Exception, action: str, library: str = CPU.title) -> VitDeployError:
    text = str(error).strip()
    if isinstance(error, MemoryError) or any(sign in text.lower() for sign in _OUT_OF_MEMORY):
        return MachineLacks(f"{library} has too little memory to {action}: {text}\nFree some, or use smaller batches.")
    kind = MachineLacks if any(sign in text.lower() for sign in _GPU_FAULTS) else BadInput
    return kind(f"{library} cannot {action}: {text}")


class Signature:
    """A session's input, outputs and batch limits."""

    def __init__(self, path: Path, opened: Any, manifest: Manifest | None, library: str = CPU.title) -> None:
        self._library = library
        inputs = opened.get_inputs()
        require_one_input(path, [tensor.name for tensor in inputs])
        dims = _dims(inputs[0])
        self.sizes = manifest.preprocessing.sizes if manifest else None
        shape = manifest.input.shape if manifest and self.sizes else image_shape(path, inputs[0].name, dims)
        self.input = TensorSpec(inputs[0].name, _dtype(path, inputs[0]), shape)
        self.any_image_size = min(dims[1:]) < 0 and not self.sizes
        self.min_batch = max(dims[0], 1)
        self.max_batch = dims[0] if dims[0] > 0 else (manifest.batch if manifest else BatchProfile()).max
        self.outputs = manifest.output_tensors if manifest else self._probe_outputs(path, opened)

    def _probe_outputs(self, path: Path, opened: Any) -> tuple[TensorSpec, ...]:
        """Other tools often leave output shapes symbolic, so ask the graph itself."""
        tensors = opened.get_outputs()
        dtypes = [_dtype(path, tensor) for tensor in tensors]
        rows = self.min_batch
        values = self._run_on_zeros(path, opened)
        for tensor, value in zip(tensors, values, strict=True):
            if value.shape[:1] != (rows,):
                raise BadInput(f"The output {tensor.name!r} of {path} does not have one row per image.")
        described = zip(tensors, dtypes, values, strict=True)
        return tuple(TensorSpec(tensor.name, dtype, value.shape[1:]) for tensor, dtype, value in described)

    def _run_on_zeros(self, path: Path, opened: Any) -> list[NDArray[Any]]:
        """A graph that declares its size open may have positions for just one, which then becomes the input's."""
        dims, failure = _dims(opened.get_inputs()[0]), None
        for side in SIDES if self.any_image_size else SIDES[:1]:
            shape = filled(dims[1:], side)
            try:
                values = opened.run(None, {self.input.name: np.zeros((self.min_batch, *shape), self.input.dtype)})
            except Exception as error:
                failure = failure or translated(error, f"run {path} on {[self.min_batch, *shape]}", self._library)
            else:
                if shape != self.input.shape:
                    progress.note(f"{path} runs only at another size; taking {list(shape)}.")
                self.input = replace(self.input, shape=shape)
                return values
        assert failure is not None
        raise failure


class CpuBackend(Backend):
    name, title = CPU.name, CPU.title

    @staticmethod
    def require(target: Target) -> None:
        require_onnxruntime()

    def __init__(
        self, path: Path, manifest: Manifest | None, device: int, threads: int | None, weights: Sequence[Path] = ()
    ) -> None:
        if manifest and not manifest.float_type.runs_on_cpu:
            raise MachineLacks(
                f"{path} is in {manifest.precision.upper()}, which {self.title} cannot run on a CPU.\n"
                "Use a TensorRT backend, or export in another `precision`. verify simulates it."
            )
        self._session = self._open(path, manifest, threads, weights)
        signature = Signature(path, self._session, manifest, self.title)
        self.device_name = cpu_name()
        self.input, self.outputs, self.max_batch = signature.input, signature.outputs, signature.max_batch
        self.sizes, self.any_image_size = signature.sizes, signature.any_image_size
        self.at_once = max(1, available_cores() // threads) if threads else 1
        self._min_batch = signature.min_batch
        self._output_names = [output.name for output in self.outputs]

    def run(self, batch: NDArray[Any]) -> Arrays:
        rows = len(batch)
        if rows < self._min_batch:
            batch = np.concatenate([batch, np.repeat(batch[-1:], self._min_batch - rows, axis=0)])
        try:
            values = self._session.run(self._output_names, {self.input.name: np.ascontiguousarray(batch)})
        except Exception as error:
            raise translated(error, f"run a batch of {rows}", self.title) from error
        # Copies, because one result left in ONNX Runtime's arena keeps the whole arena alive.
        return {name: value[:rows].copy() for name, value in zip(self._output_names, values, strict=True)}

    def close(self) -> None:
        self._session = None

    def _open(self, path: Path, manifest: Manifest | None, threads: int | None, weights: Sequence[Path]) -> Any:
        return session(
            path, threads=threads, fuse_qdq=fuses_qdq(manifest), weights=weights, one_size=has_one_size(manifest)
        )


def _dims(tensor: Any) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in tensor.shape]


def _dtype(path: Path, tensor: Any) -> str:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    dtype = _DTYPES.get(element, element)
    if dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biuf":
        raise BadInput(f"{tensor.name!r} of {path} is a {tensor.type}, which NumPy cannot hold. Export it as float32.")
    return dtype
