"""ONNX Runtime's CUDA provider, bound to our own device buffers. It runs on the GPU or raises."""

import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.targets import CUDA, Target
from vit_deploy.engine.gpus import Gpu, require_gpu
from vit_deploy.engine.library import version_numbers
from vit_deploy.errors import BadInput, MachineLacks, VitDeployError
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.backend import Timing
from vit_deploy.runtime.backends.ort import (
    Signature,
    fuses_qdq,
    has_one_size,
    open_session,
    require_onnxruntime,
    session_options,
    translated,
)
from vit_deploy.runtime.gpu.backend import GpuBackend
from vit_deploy.runtime.gpu.lanes import Executor, Lane
from vit_deploy.runtime.shapes import Shape, shape_at
from vit_deploy.system.packages import install_command

_PROVIDER = "CUDAExecutionProvider"
_HEAVY_OPERATORS = {"MatMul", "Gemm", "Conv", "FusedMatMul", "MatMulInteger", "DynamicQuantizeMatMul"}
_FIRST_WITH_PAD = (1, 25)  # at opset 21

# The ONNX model `y = Relu(x)` for one float (IR 8, opset 13): only opening a session shows that the provider loads.
PROBE = (
    b'\x08\x08:3\n\x0c\n\x01x\x12\x01y"\x04Relu\x12\x01g'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x04\n\x00\x10\r"
)


def require_cuda_provider(device: int) -> Gpu:
    try:
        gpu = require_gpu(device)
    except MachineLacks as error:
        raise MachineLacks(f"The cuda backend needs an NVIDIA GPU. {error}") from error
    onnxruntime = require_onnxruntime()
    if _PROVIDER not in onnxruntime.get_available_providers():
        raise MachineLacks(
            f"The installed onnxruntime cannot use {gpu.name}: it is the build for CPUs.\n"
            f"Replace it with: pip uninstall -y onnxruntime && {install_command('cuda')}"
        )
    _preload_libraries(onnxruntime)
    try:
        _cuda_session(PROBE, session_options(threads=1), {"device_id": device})
    except VitDeployError as error:  # the probe is sound, so the machine is at fault
        raise MachineLacks(f"ONNX Runtime's CUDA provider does not start on {gpu.name}. {error}") from error
    return gpu


@cache
def _preload_libraries(onnxruntime: Any) -> None:
    with redirect_stdout(StringIO()):  # it prints what it cannot find
        onnxruntime.preload_dlls()  # the CUDA and cuDNN that pip installed are on no library path


def _cuda_session(model: Path | bytes, options: Any, settings: dict[str, object], weights: Sequence[Path] = ()) -> Any:
    opened = open_session(model, options, [(_PROVIDER, settings)], weights)
    if opened.get_providers()[0] != _PROVIDER:  # it only warns, and carries on with the CPU
        raise MachineLacks(
            "ONNX Runtime could not load its CUDA provider: CUDA or cuDNN is missing, or of another major version.\n"
            f"Install matching ones with: {install_command('cuda')}"
        )
    return opened


class CudaBackend(GpuBackend):
    name = CUDA.name

    @staticmethod
    def require(target: Target) -> None:
        require_cuda_provider(0)

    def __init__(
        self, path: Path, manifest: Manifest | None, device: int, threads: int | None, weights: Sequence[Path] = ()
    ) -> None:
        super().__init__(require_cuda_provider(device))
        version = require_onnxruntime().__version__
        if manifest and manifest.architecture.prefix_tokens and version_numbers(version) < _FIRST_WITH_PAD:
            warnings.warn(
                f"onnxruntime-gpu {version} runs this graph's Pad on the CPU, which copies every token out and back.\n"
                f"Use a TensorRT backend, or 1.25 or later (it needs Python 3.11): {install_command('cuda')}",
                stacklevel=6,
            )
        options = session_options(threads=threads or 1, fuse_qdq=fuses_qdq(manifest), one_size=has_one_size(manifest))
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        settings: dict[str, object] = {
            "device_id": device,
            "use_tf32": int(not manifest),  # its mantissa is FP16's, and would undo what our graphs keep in FP32
            "cudnn_conv_algo_search": "HEURISTIC",  # the default searches anew for every batch size
        }
        with self.cuda.on(device):
            self._session = _cuda_session(path, options, settings, weights)
            _refuse_work_on_cpu(path, self._session)
            signature = Signature(path, self._session, manifest)
            self.input, self.outputs, self.sizes = signature.input, signature.outputs, signature.sizes
            self.min_batch, self.max_batch = signature.min_batch, signature.max_batch
            self._open_lanes(self._shapes_at)

    def time(self, batch: NDArray[Any]) -> Timing:
        return replace(super().time(batch), enqueue_ms=None)  # ONNX Runtime returns only when it has finished

    def _shapes_at(self, size: Size) -> list[Shape]:
        """ONNX Runtime tells them only by running."""
        batch = np.zeros((self.min_batch, *shape_at(self.input, size)), self.input.dtype)
        try:
            values = self._session.run([output.name for output in self.outputs], {self.input.name: batch})
        except Exception as error:
            raise translated(error, f"run an image of {size[0]}x{size[1]}") from error
        return [each.shape[1:] for each in values]

    def _executor(self, lane: Lane) -> Executor:
        return _BoundSession(self._session, lane, self.gpu.index)

    def _release(self) -> None:
        self._session = None


def _refuse_work_on_cpu(path: Path, opened: Any) -> None:
    """Shape arithmetic belongs on the CPU, but a matrix product there is a fallback in all but name."""
    if not hasattr(opened, "get_provider_graph_assignment_info"):  # older releases do not tell
        return
    for part in opened.get_provider_graph_assignment_info():
        heavy = sorted(_HEAVY_OPERATORS.intersection(node.op_type for node in part.get_nodes()))
        if heavy and part.ep_name != _PROVIDER:
            raise BadInput(
                f"ONNX Runtime has no CUDA kernel for {', '.join(heavy)} as {path} uses it, and would run it on the "
                "CPU.\nUse the tensorrt or the cpu backend."
            )


class _BoundSession:
    def __init__(self, opened: Any, lane: Lane, device: int) -> None:
        self._session = opened
        self._lane = lane
        self._device = device
        self._binding = opened.io_binding()
        self._bound: Shape = ()
        self._has_free_outputs = any(output.is_free for output in lane.outputs)

    def enqueue(self, rows: int) -> None:
        self._lane.synchronize()  # ONNX Runtime computes on a stream of its own, and waits for that one
        try:
            if (shape := (rows, *self._lane.input.shape)) != self._bound:
                self._bound = ()
                self._bind(rows)
                self._bound = shape
            self._session.run_with_iobinding(self._binding)
        except Exception as error:
            raise translated(error, f"run a batch of {rows}") from error
        if self._has_free_outputs:
            for output, value in zip(self._lane.outputs, self._binding.get_outputs(), strict=True):
                if output.is_free:  # the binding keeps the value until the next run, which waits for this copy
                    output.reshape(tuple(value.shape()[1:]))
                    self._lane.copy(output.device, value.data_ptr(), rows * output.row_bytes)

    def finished(self, rows: int) -> None:
        pass

    def close(self) -> None:
        self._binding = self._session = None

    def _bind(self, rows: int) -> None:
        for buffer in (self._lane.input, *self._lane.outputs):
            name, is_input = buffer.tensor.name, buffer is self._lane.input
            bind = self._binding.bind_input if is_input else self._binding.bind_output
            if buffer.is_free and not is_input:  # only ONNX Runtime knows its shape, so it comes from that arena
                bind(name, "cuda", self._device)
            else:
                bind(name, "cuda", self._device, buffer.host.dtype.type, (rows, *buffer.shape), buffer.device)
