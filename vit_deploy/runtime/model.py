"""A loaded artefact: images or tensors in, answers out."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.engine.plans import known_fault
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.images import ImageLike, as_image_list, read_batch, stream_batches, to_model_input
from vit_deploy.manifest import Manifest, manifest_path
from vit_deploy.metrics import scores_of
from vit_deploy.runtime.backend import Arrays, Backend, mismatch
from vit_deploy.runtime.guard import Guard
from vit_deploy.runtime.interchange import is_on_gpu
from vit_deploy.spec import TensorSpec, is_whole_number

Images = ImageLike | Iterable[ImageLike]


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    score: float  # the class's probability, or a regression head's value


class Model:
    """Made by `vit_deploy.load`. One instance is safe to share between threads."""

    def __init__(self, path: Path, backend: Backend, manifest: Manifest | None, threads: int | None) -> None:
        self.backend: str = backend.name
        self.device_name: str = backend.device_name
        self.manifest = manifest
        self.input: TensorSpec = backend.input
        self.outputs: tuple[TensorSpec, ...] = backend.outputs
        self.max_batch: int = backend.max_batch
        self._path = path
        self._threads = threads
        self._dtype = np.dtype(backend.input.dtype)
        self._any_image_size = backend.any_image_size
        self._guard = Guard(backend)
        self._finalizer = weakref.finalize(self, self._guard.close)  # at exit too, while CUDA is still there

    def run(self, batch: Any) -> dict[str, Any]:
        """Every output for a batch of any length, as `preprocess` returns it, in arrays that the caller owns.

        A batch on the GPU (DLPack or the CUDA array interface) gives outputs that stay on the GPU.
        """
        with self._guard as backend:
            if type(batch) is not np.ndarray and is_on_gpu(batch):
                return backend.run_on_device(batch)
            batch = self._checked(batch)
            try:
                outputs = backend.run(batch) if 0 < len(batch) <= self.max_batch else self._in_pieces(backend, batch)
            except MemoryError as error:
                raise MachineLacks(f"Too little memory for a batch of {len(batch)}. Use smaller ones.") from error
        for name, values in outputs.items():
            if not np.isfinite(values).all():
                raise self._not_finite(name, values, batch)
        return outputs

    def preprocess(self, images: Images) -> NDArray[Any]:
        """Decode, resize and crop as the source model does. Returns what `run` takes, one row per image."""
        preprocessing = self._require_manifest().preprocessing
        return to_model_input(read_batch(images, preprocessing, self._threads), preprocessing, self.input)

    def classify(self, images: Images, top_k: int = 5) -> list[list[Prediction]]:
        """The likeliest classes of each image, best first."""
        manifest = self._require_output("logits")
        require_count("top_k", top_k)
        with self._guard:
            return [row for found in self._batches(images) for row in top_predictions(found["logits"], manifest, top_k)]

    def embed(self, images: Images, normalize: bool = False) -> NDArray[np.float32]:
        """One vector per image; of unit length with `normalize`."""
        self._require_output("embedding")
        with self._guard:
            parts = [outputs["embedding"] for outputs in self._batches(images)]
            vectors = np.concatenate(parts) if parts else self.run(self.preprocess([]))["embedding"]
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def stream(self, images: Images) -> Iterator[Arrays]:
        """Each image's outputs, in order, in bounded memory: for iterables too long to hold, or endless."""
        for outputs in self._batches(images):
            for row in zip(*outputs.values(), strict=True):
                yield {name: values.copy() for name, values in zip(outputs, row, strict=True)}

    def close(self) -> None:
        """Wait for calls in flight, then free the model's memory. Safe to repeat."""
        self._finalizer.detach()
        self._guard.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<vit_deploy.Model {str(self._path)!r} on {self.backend} ({self.device_name})>"

    def __reduce__(self) -> Any:
        raise BadInput("A model cannot be pickled or copied. Pass its path, and load it in each process.")

    def _batches(self, images: Images) -> Iterator[Arrays]:
        manifest = self._require_manifest()
        with self._guard:  # refuses a closed model before any decoding
            pass
        size = min(manifest.bulk_batch(self.backend), self.max_batch)
        if isinstance(images, list | tuple | str | bytes | Mapping | np.ndarray) or not isinstance(images, Iterable):
            images = as_image_list(images)
            if len(images) <= size:  # nothing to overlap
                yield self.run(self.preprocess(images))
                return
        for pixels in stream_batches(images, manifest.preprocessing, size, self._threads):
            yield self.run(to_model_input(pixels, manifest.preprocessing, self.input))

    def _checked(self, batch: Any) -> NDArray[Any]:
        if type(batch) is not np.ndarray:
            try:
                batch = np.asarray(batch)
            except (ValueError, TypeError, RuntimeError) as error:
                raise BadInput(f"The batch is not an array ({error}). Pass model.preprocess(images).") from error
        fits = batch.ndim == 1 + len(self.input.shape) if self._any_image_size else batch.shape[1:] == self.input.shape
        if not fits or batch.dtype != self._dtype:
            raise mismatch(self.input, str(batch.dtype), batch.shape)
        return batch

    def _in_pieces(self, backend: Backend, batch: NDArray[Any]) -> Arrays:
        if not len(batch):
            return {output.name: np.empty((0, *output.shape), output.dtype) for output in self.outputs}
        whole: Arrays = {}
        for start in range(0, len(batch), self.max_batch):
            for name, piece in backend.run(batch[start : start + self.max_batch]).items():
                if not start:
                    whole[name] = np.empty((len(batch), *piece.shape[1:]), piece.dtype)
                whole[name][start : start + len(piece)] = piece
        return whole

    def _not_finite(self, name: str, values: NDArray[Any], batch: NDArray[Any]) -> Exception:
        row = int(np.argwhere(~np.isfinite(values))[0][0])
        if not np.isfinite(batch[row]).all():
            return BadInput(f"Row {row} of the input {self.input.name!r} holds NaN or infinity.")
        return self._wrong(
            f"{self._path} gave NaN or infinity in {name!r} for row {row}, on {self.backend} ({self.device_name}).",
            "A layer has probably overflowed FP16. Export again with such images in `images`, or with `keep_fp32`.",
        )

    def _wrong(self, finding: str, cure: str) -> CheckFailed:
        return CheckFailed(f"{finding}\n{known_fault(self._path, self.manifest) or cure}")

    def _require_manifest(self) -> Manifest:
        if self.manifest is None:
            raise BadInput(
                f"{manifest_path(self._path)} is missing, and only that manifest says how to prepare images.\n"
                "Copy it beside the model, or prepare the batch yourself and call run."
            )
        return self.manifest

    def _require_output(self, name: str) -> Manifest:
        manifest = self._require_manifest()
        names = [output.name for output in self.outputs]
        if name not in names:
            headless = name == "logits" and not manifest.architecture.classes
            cure = "Its checkpoint has no classifier; use embed." if headless else f"Export it with `outputs='{name}'`."
            raise BadInput(f"{self._path} has no {name!r} output, only {', '.join(names)}. {cure}")
        return manifest


def top_predictions(logits: NDArray[Any], manifest: Manifest, top_k: int) -> list[list[Prediction]]:
    scores, labels = scores_of(logits, manifest.architecture.scoring), manifest.labels
    best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    return [
        [Prediction(index, labels[index] if labels else str(index), float(row[index])) for index in indices]
        for row, indices in zip(scores, best.tolist(), strict=True)
    ]


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if not is_whole_number(value) or value < minimum:
        raise BadInput(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
