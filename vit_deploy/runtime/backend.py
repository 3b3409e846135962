"""The contract between `Model` and the libraries that do the work."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.artefact.targets import Target
from vit_deploy.errors import BadInput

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
    any_image_size = False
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
        return {output.name: np.empty((0, *output.shape), output.dtype) for output in self.outputs}

    def checked_batch(self, batch: Any) -> NDArray[Any]:
        """Returns a caller's batch as an array, or raises if its type or shape is not the input's."""
        try:
            array = np.asarray(batch)
        except (ValueError, TypeError, RuntimeError) as error:
            raise BadInput(f"The batch is not an array ({error}). Pass model.preprocess(images).") from error
        fits = array.ndim == 1 + len(self.input.shape) if self.any_image_size else array.shape[1:] == self.input.shape
        if not fits or array.dtype != self.input.dtype:
            raise mismatch(self.input, str(array.dtype), array.shape)
        return array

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


def mismatch(expected: TensorSpec, dtype: str, shape: tuple[int, ...]) -> BadInput:
    wanted = ", ".join(["batch", *map(str, expected.shape)])
    cure = "Add the batch axis." if shape == expected.shape else "model.preprocess(images) returns that."
    return BadInput(
        f"The input {expected.name!r} must be {expected.dtype} [{wanted}], not {dtype} {list(shape)}. {cure}"
    )
