"""Keeps a graph's weights on disk, so that any size of model can be edited, run and saved."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from vit_deploy.errors import writing
from vit_deploy.runtime.backends import ort

Arrays = dict[str, NDArray[Any]]

SINGLE_FILE_LIMIT = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_INLINE_BYTES = 1024  # shape constants must stay in the graph, where shape inference can read them


class Scratch:
    """A folder where variants of one graph share their weight files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def new_path(self, suffix: str) -> Path:
        return self.folder / f"scratch-{uuid.uuid4().hex}{suffix}"

    def clear(self) -> None:
        for file in self.folder.glob("scratch-*"):
            with suppress(OSError):  # Windows keeps a mapped file; it goes with the folder
                file.unlink()

    def store(self, model: ir.Model) -> None:
        """Move the weights that are still in memory to a file, and map them from there."""
        values = [
            value
            for value in model.graph.initializers.values()
            if not isinstance(value.const_value, ir.ExternalTensor) and tensor_of(value).nbytes > _INLINE_BYTES
            if value.dtype != ir.DataType.INT64
        ]
        if values:
            with writing(self.folder):
                stored = ir.external_data.convert_tensors_to_external(
                    [tensor_of(value) for value in values], self.folder, self.new_path(".weights").name
                )
            for value, tensor in zip(values, stored, strict=True):
                value.const_value = tensor

    def open(self, model: ir.Model, *, quantized_for_cpu: bool = False) -> "Runner":
        """Runs the graph node by node, as written."""
        self.store(model)
        path = self.new_path(".graph")
        with writing(self.folder):
            ir.save(model, path, format="protobuf")
        return Runner(ort.session(path, optimize=False, fuse_qdq=quantized_for_cpu))


class Runner:
    """A graph on ONNX Runtime's CPU provider."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._input = session.get_inputs()[0].name
        self._takes_one_image = session.get_inputs()[0].shape[0] == 1
        self._outputs = [output.name for output in session.get_outputs()]

    def __call__(self, batch: NDArray[Any]) -> Arrays:
        if self._takes_one_image and len(batch) > 1:
            rows = [self(row[None]) for row in batch]
            return {name: np.concatenate([np.atleast_1d(row[name]) for row in rows]) for name in self._outputs}
        values = self._session.run(None, {self._input: batch})
        # Copies, so that the session's memory goes when the session does.
        return {name: value.copy() for name, value in zip(self._outputs, values, strict=True)}


def save(model: ir.Model, path: Path) -> list[Path]:
    """Write the finished graph, as one file if it fits. Returns the weight files written beside it."""
    model = model.clone()
    with writing(path):
        if sum(tensor_of(value).nbytes for value in model.graph.initializers.values()) < SINGLE_FILE_LIMIT:
            ir.save(ir.external_data.load_to_model(model), path)
            return []
        weights = path.with_name(f"{path.name}.data")
        ir.save(model, path, external_data=weights.name, size_threshold_bytes=_INLINE_BYTES)
        return [weights]


@contextmanager
def reopened(path: Path, within: Path | None = None) -> Iterator[tuple[ir.Model, Scratch]]:
    """A saved graph, to be probed or simulated, with a scratch folder of its own."""
    with TemporaryDirectory(prefix="vit-deploy-", dir=within, ignore_cleanup_errors=True) as folder:
        graph, scratch = ir.external_data.load_to_model(ir.load(path, format="protobuf")), Scratch(Path(folder))
        scratch.store(graph)
        yield graph, scratch


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def read(tensor: ir.TensorProtocol, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """A copy. A weight on disk is unmapped again, or reading them all would keep them all in memory."""
    array = np.array(tensor.numpy(), dtype)
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return array


def largest_magnitude(value: ir.Value) -> float:
    array = read(tensor_of(value))
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))
