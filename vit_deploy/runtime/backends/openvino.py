"""The OpenVINO backend. It runs the same ONNX files as the cpu backend, and is faster on some CPUs."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.targets import OPENVINO, Target
from vit_deploy.errors import MachineLacks
from vit_deploy.runtime.backends.openvino_operators import extensions
from vit_deploy.runtime.backends.ort import CpuBackend, has_one_size, translated
from vit_deploy.system.cpus import available_cores, saturates_8_bit_sums
from vit_deploy.system.packages import require

MAX_SHAPES = 128  # in a range of sizes, that one compiled model runs
_LARGE_IMAGE = 384 * 384  # pixels


def require_openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or the import alone would report itself
    return require("openvino", "openvino")


def has_bf16() -> bool:
    return "BF16" in require_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoBackend(CpuBackend):
    name, title = OPENVINO.name, OPENVINO.title

    @staticmethod
    def require(target: Target) -> None:
        require_openvino()

    def __init__(
        self, path: Path, manifest: Manifest | None, device: int, threads: int | None, weights: Sequence[Path] = ()
    ) -> None:
        super().__init__(path, manifest, device, threads, weights)
        self.at_once = 1

    def _open(self, path: Path, manifest: Manifest | None, threads: int | None, weights: Sequence[Path]) -> "_Session":
        if manifest and manifest.has_full_8_bit_weights and saturates_8_bit_sums():
            raise MachineLacks(
                f"{path} has full 8-bit weights, whose sums OpenVINO would overflow on this CPU, as it has no VNNI.\n"
                "Use `backend='cpu'`, which is right here too, or export again on this machine with `target='cpu'`."
            )
        openvino = require_openvino()
        in_bf16 = manifest and manifest.quantization and manifest.quantization.bf16_allowed and has_bf16()
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",  # by itself it would take BF16 unchecked
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # with VNNI it would quantize more than the graph says
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or available_cores(),
            "ENABLE_CPU_PINNING": False,  # the cores are shared with decoding, and with other processes
        }
        try:
            core = openvino.Core()
            core.set_property({"ENABLE_MMAP": not weights})
            core.add_extension(extensions(openvino))
            return _Session(core.read_model(path), lambda model: core.compile_model(model, "CPU", settings), manifest)
        except RuntimeError as error:
            raise translated(error, f"load {path}", self.title) from error


class _Port(NamedTuple):
    name: str
    shape: list[int | None]
    type: str


class _Session:
    """A compiled model, called as ONNX Runtime's sessions are.

    It keeps kernels for thousands of shapes, and no public setting limits that. So in a range it is compiled anew.
    """

    def __init__(self, model: Any, compile_model: Callable[[Any], Any], manifest: Manifest | None) -> None:
        self._inputs, self._outputs = list(map(_described, model.inputs)), list(map(_described, model.outputs))
        self._model, self._compile_model, self._is_range = model, compile_model, not has_one_size(manifest)
        self._one_by_one = _runs_one_by_one(manifest)
        self._fixes_one_image = self._one_by_one or _computes_shapes(manifest)
        self._requests: dict[bool, Any] = {}  # by whether it is compiled for one image
        self._request_for(1)
        self._shapes: set[tuple[int, ...]] = set()
        self._lock = threading.Lock()  # one stream runs one request at a time anyway

    def get_inputs(self) -> list[_Port]:
        return self._inputs

    def get_outputs(self) -> list[_Port]:
        return self._outputs

    def run(self, names: list[str] | None, inputs: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        ((name, batch),) = inputs.items()
        if self._one_by_one and len(batch) > 1:
            rows = [self.run(names, {name: image[None]}) for image in batch]
            return [np.concatenate(output) for output in zip(*rows, strict=True)]
        with self._lock:
            if self._is_range:
                self._shapes.add(batch.shape)
                if len(self._shapes) > MAX_SHAPES:
                    self._requests, self._shapes = {}, {batch.shape}
            results = self._request_for(len(batch)).infer(inputs)
        return [results[name] for name in names] if names else list(results.values())

    def _request_for(self, images: int) -> Any:
        """Each compiled model has its own copy of the weights, so it is made only once it is needed."""
        is_fixed = images == 1 and self._fixes_one_image
        if is_fixed not in self._requests:
            model = self._model.clone()
            if is_fixed:
                model.reshape([1, *self._inputs[0].shape[1:]])
            self._requests[is_fixed] = self._compile_model(model).create_infer_request()
        return self._requests[is_fixed]


def _runs_one_by_one(manifest: Manifest | None) -> bool:
    """A model that is compiled for one shape is up to a fifth faster, and a large image gains nothing from a batch."""
    if manifest is None or not has_one_size(manifest):
        return False
    return manifest.batch.max == 1 or math.prod(manifest.preprocessing.size) >= _LARGE_IMAGE


def _computes_shapes(manifest: Manifest | None) -> bool:
    """A model that was traced whole reshapes by its batch size throughout, which takes a sixth of Swin's time."""
    return manifest is not None and has_one_size(manifest) and not manifest.architecture.depth


def _described(port: Any) -> _Port:
    shape = [size.get_length() if size.is_static else None for size in port.get_partial_shape()]
    # An output also answers to the names of what was optimised away before it. Its node begins with the graph's own.
    own = (name for name in port.get_names() if port.get_node().get_friendly_name().startswith(f"{name}/"))
    return _Port(next(own, port.get_any_name()), shape, port.get_element_type().to_dtype().name)
