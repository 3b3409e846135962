"""A loaded artefact: images or tensors in, answers out."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest, manifest_path
from vit_deploy.artefact.metrics import scores_of
from vit_deploy.artefact.spec import TensorSpec, is_whole_number
from vit_deploy.engine.plans import known_fault
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.images import ImageLike
from vit_deploy.runtime.awaiting import Awaiting
from vit_deploy.runtime.backend import Arrays, Backend, mismatch
from vit_deploy.runtime.batcher import Batcher, Finish
from vit_deploy.runtime.feed import Batch, Feed
from vit_deploy.runtime.gpu.images import GpuRows
from vit_deploy.runtime.gpu.interchange import is_on_gpu
from vit_deploy.runtime.guard import Guard
from vit_deploy.runtime.streaming import Answered, answer_all, outputs_of_all

Images = ImageLike | Iterable[ImageLike]


@dataclass(frozen=True)
class Prediction:
    index: int
    label: str
    score: float  # the class's probability, or a regression head's value


class Model:
    """Made by `vit_deploy.load`. It is safe to share between threads, and calls that overlap share batches."""

    def __init__(
        self, path: Path, backend: Backend, manifest: Manifest | None, threads: int | None, decode: str = "exact"
    ) -> None:
        self.backend: str = backend.name
        self.device_name: str = backend.device_name
        self.manifest = manifest
        self.input: TensorSpec = backend.input
        self.outputs: tuple[TensorSpec, ...] = backend.outputs
        self.max_batch: int = backend.max_batch
        self._path = path
        self._dtype = np.dtype(backend.input.dtype)
        self._any_image_size = backend.any_image_size
        self._guard = Guard(backend)
        self._finalizer = weakref.finalize(self, self._guard.close)  # at exit too, while CUDA is still there
        # Only our own graphs are known to keep each row's answer apart from its neighbours'.
        self._batcher = Batcher(self._guard, backend.max_batch if manifest else 1, backend.at_once)
        if manifest:
            size = min(manifest.bulk_batch(backend.name), backend.max_batch)
            self._feed = Feed(self._guard, manifest.preprocessing, backend.input, size, threads, decode)
            self._awaiting = Awaiting(self._guard, self._feed, self._batcher)

    def run(self, batch: Any) -> dict[str, Any]:
        """Every output for a batch of any length, as `preprocess` returns it, in arrays that the caller owns.

        A batch on the GPU (DLPack or the CUDA array interface) gives outputs that stay on the GPU.
        """
        outputs: dict[str, Any] = self._run(batch, self._finite)
        return outputs

    def preprocess(self, images: Images, *, order: str = "rgb") -> Any:
        """Decode, resize and crop as the source model does. Returns what `run` takes, one row per image.

        `order="bgr"`, here and below, is for OpenCV's arrays. Images on the GPU give a batch on the GPU.
        """
        self._require_manifest()
        return self._feed.preprocess(self._feed.take(images, order))

    def classify(self, images: Images, top_k: int = 5, *, order: str = "rgb") -> list[list[Prediction]]:
        """The likeliest classes of each image, best first."""
        return list(chain.from_iterable(self._each_batch(images, order, self._ranking(top_k))))

    def embed(self, images: Images, normalize: bool = False, *, order: str = "rgb") -> NDArray[np.float32]:
        """One vector per image; of unit length with `normalize`."""
        self._require_output("embedding")
        return self._vectors(self._each_batch(images, order, self._embeddings), normalize)

    async def aclassify(self, images: Images, top_k: int = 5, *, order: str = "rgb") -> list[list[Prediction]]:
        """`classify`, without blocking the event loop."""
        ranking = self._ranking(top_k)
        return list(chain.from_iterable(await self._awaiting.outputs(self, images, order, ranking)))

    async def aembed(self, images: Images, normalize: bool = False, *, order: str = "rgb") -> NDArray[np.float32]:
        """`embed`, without blocking the event loop."""
        self._require_output("embedding")
        return self._vectors(await self._awaiting.outputs(self, images, order, self._embeddings), normalize)

    def stream(self, images: Images, *, order: str = "rgb", skip_bad: bool = False) -> Iterator[dict[str, Any]]:
        """Each image's outputs, in order, in bounded memory: for iterables too long to hold, or endless.

        An unreadable image raises when its turn comes. With `skip_bad` it gives `{"error": reason}` instead.
        """
        for outputs, errors in self._answers(images, order):
            rows = zip(*outputs.values(), strict=True)
            for error in errors:
                if error is None:
                    yield {name: values.copy() for name, values in zip(outputs, next(rows), strict=True)}
                elif skip_bad:
                    yield {"error": str(error)}
                else:
                    raise error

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

    def _answers(self, images: Any, order: str = "rgb") -> Iterator[Answered]:
        self._require_manifest()
        with self._guard:  # refuses a closed model before any decoding
            pass
        return answer_all(self._feed, self.run, self._feed.take(images, order))

    def _run(self, batch: Any, finish: Finish) -> Any:
        with self._guard as backend:
            if type(batch) is not GpuRows:
                if type(batch) is not np.ndarray and is_on_gpu(batch):
                    return backend.run_on_device(batch)
                batch = self._checked(batch)
            try:
                if 0 < len(batch) <= self.max_batch:
                    return self._batcher.run(backend, batch, finish)
                return finish(self._in_pieces(backend, batch), batch)
            except MemoryError as error:
                raise MachineLacks(f"Too little memory for a batch of {len(batch)}. Use smaller ones.") from error

    def _each_batch(self, images: Images, order: str, finish: Finish) -> list[Any]:
        with self._guard:
            return list(outputs_of_all(self._feed, partial(self._run, finish=finish), self._feed.take(images, order)))

    def _ranking(self, top_k: int) -> "_Ranking":
        self._require_output("logits")
        require_count("top_k", top_k)
        return _Ranking(self, top_k)

    def _embeddings(self, outputs: Arrays, batch: Batch) -> NDArray[Any]:
        return self._finite(outputs, batch)["embedding"]

    def _vectors(self, parts: list[NDArray[Any]], normalize: bool) -> NDArray[np.float32]:
        vectors = np.concatenate(parts) if parts else self._no_outputs()["embedding"]
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _no_outputs(self) -> Arrays:
        return {output.name: np.empty((0, *output.shape), output.dtype) for output in self.outputs}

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
            return self._no_outputs()
        whole: Arrays = {}
        for start in range(0, len(batch), self.max_batch):
            for name, piece in backend.run(batch[start : start + self.max_batch]).items():
                if not start:
                    whole[name] = np.empty((len(batch), *piece.shape[1:]), piece.dtype)
                whole[name][start : start + len(piece)] = piece
        return whole

    def _finite(self, outputs: Arrays, batch: Batch) -> Arrays:
        for name, values in outputs.items():
            if not np.isfinite(values).all():
                raise self._not_finite(name, values, batch)
        return outputs

    def _not_finite(self, name: str, values: NDArray[Any], batch: Batch) -> Exception:
        row = int(np.argwhere(~np.isfinite(values))[0][0])
        if isinstance(batch, np.ndarray) and not np.isfinite(batch[row]).all():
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


@dataclass(frozen=True)
class _Ranking:
    """Equal for calls that want the same, which are then ranked together."""

    model: Model
    top_k: int

    def __call__(self, outputs: Arrays, batch: Batch) -> list[list[Prediction]]:
        return top_predictions(self.model._finite(outputs, batch)["logits"], self.model._require_manifest(), self.top_k)


def top_predictions(logits: NDArray[Any], manifest: Manifest, top_k: int) -> list[list[Prediction]]:
    best, labels = _best(logits, min(top_k, logits.shape[1])), manifest.labels
    scores = scores_of(logits, manifest.architecture.scoring)[np.arange(len(best))[:, None], best]
    return [
        [Prediction(index, labels[index] if labels else str(index), score) for index, score in zip(*row, strict=True)]
        for row in zip(best.tolist(), scores.tolist(), strict=True)
    ]


def _best(logits: NDArray[Any], count: int) -> NDArray[Any]:
    """Of equals, the first. Sorting a thousand classes would take longer than all the rest of a call."""
    rows, columns = (logits >= np.partition(logits, -count)[:, -count, None]).nonzero()
    ranked = columns[np.lexsort((-logits[rows, columns], rows))]
    return ranked[rows.searchsorted(np.arange(len(logits)))[:, None] + np.arange(count)]


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if not is_whole_number(value) or value < minimum:
        raise BadInput(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
