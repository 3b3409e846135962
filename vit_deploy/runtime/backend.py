"""The contract between `Model` and the libraries that do the work."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.spec import SizeRange, TensorSpec
from vit_deploy.artefact.targets import Target
from vit_deploy.errors import BadInput
from vit_deploy.runtime.shapes import has_shape, size_in

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Timing:
    """One run, in trtexec's terms. What a backend cannot tell apart is None."""

    total_ms: float  # on the host's clock, from the caller's array to arrays that the caller owns
    compute_ms: float | None = None  # on the GPU's clock, as are the two copies
    copy_in_ms: float | None = None
    copy_out_ms: float | None = None
    enqueue_ms: float | None = None  # host time in the call that launches the work


class Backend(ABC):
    """Safe from many threads. Its `Guard` never closes it while it is running.

    One that runs ONNX files is made as `Backend(path, manifest, device, threads, weights)`. The last are files of
    weights that may be overwritten later, so it must not leave them mapped.
    """

    name: str
    device_name: str
    input: TensorSpec
    outputs: tuple[TensorSpec, ...]
    max_batch: int
    sizes: SizeRange | None = None  # that it takes, where the input's sides are free
    any_image_size = False  # another tool's graph, which names no range
    at_once = 1  # batches that are worth running side by side; further calls wait, and share the next

    @staticmethod
    @abstractmethod
    def require(target: Target) -> None:
        """Raise `MachineLacks`, with the cure, if this machine cannot export for the target."""

    @abstractmethod
    def run(self, batch: NDArray[Any]) -> Arrays:
        """From one to `max_batch` rows, with any strides. Returns new arrays."""

    def run_on_device(self, tensor: object) -> dict[str, Any]:
        raise self.no_gpu()

    def run_in_pieces(self, batch: NDArray[Any]) -> Arrays:
        """Does what `run` does, for a batch that may be longer than `max_batch`."""
        if len(batch) <= self.max_batch:
            return self.run(batch)
        whole: Arrays = {}
        for start in range(0, len(batch), self.max_batch):
            for name, piece in self.run(batch[start : start + self.max_batch]).items():
                if not start:
                    whole[name] = np.empty((len(batch), *piece.shape[1:]), piece.dtype)
                whole[name][start : start + len(piece)] = piece
        return whole

    def empty_outputs(self) -> Arrays:
        return {output.name: no_rows(output) for output in self.outputs}

    def checked_batch(self, batch: Any) -> NDArray[Any]:
        """Returns a caller's batch as an array, or raises if its type or shape is not the input's."""
        try:
            array = np.asarray(batch)
        except (ValueError, TypeError, RuntimeError) as error:
            raise BadInput(f"The batch is not an array ({error}). Pass model.preprocess(images).") from error
        self.require_input(array.dtype, array.shape)
        return array

    def require_input(self, dtype: np.dtype[Any] | str, shape: tuple[int, ...]) -> None:
        fits = len(shape) == 1 + len(self.input.shape) if self.any_image_size else has_shape(self.input, shape[1:])
        if not fits or dtype != self.input.dtype:
            raise mismatch(self.input, str(dtype), shape)
        if self.sizes and shape[0] and not self.sizes.holds(size := size_in(self.input, shape[1:])):
            raise BadInput(
                f"The batch's images are {size[0]}x{size[1]}, and the model takes {self.sizes}.\n"
                "model.preprocess(images) gives each image one of those."
            )

    def time(self, batch: NDArray[Any]) -> Timing:
        start = perf_counter()
        self.run(batch)
        return Timing(1000 * (perf_counter() - start))

    @abstractmethod
    def close(self) -> None: ...

    def no_gpu(self) -> BadInput:
        return BadInput(
            f"The batch is on a GPU, and this model runs on the {self.name} backend.\n"
            "Copy the batch to the host, or load the model with a GPU backend."
        )


def backend_of(target: Target) -> Any:
    module, _, name = target.backend.partition(".")
    return getattr(import_module(f"vit_deploy.runtime.backends.{module}"), name)


def no_rows(tensor: TensorSpec) -> NDArray[Any]:
    return np.empty((0, *(max(side, 0) for side in tensor.shape)), tensor.dtype)


def mismatch(expected: TensorSpec, dtype: str, shape: tuple[int, ...]) -> BadInput:
    wanted = ", ".join(["batch", *(str(side) if side >= 0 else "any" for side in expected.shape)])
    cure = "Add the batch axis." if has_shape(expected, shape) else "model.preprocess(images) returns that."
    return BadInput(
        f"The input {expected.name!r} must be {expected.dtype} [{wanted}], not {dtype} {list(shape)}. {cure}"
    )
