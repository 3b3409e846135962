"""A loaded artefact: images or tensors in, answers out. docs/development.md follows a call through it."""

import shlex
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest, manifest_path
from vit_deploy.artefact.metrics import unit_rows
from vit_deploy.artefact.spec import TensorSpec, is_whole_number
from vit_deploy.engine.plans import known_fault
from vit_deploy.errors import BadInput, BadInputImage, BadInputText, CheckFailed
from vit_deploy.images import ImageLike
from vit_deploy.runtime.answers.boxes import Detections
from vit_deploy.runtime.answers.choice import Answers, ImageOutputs
from vit_deploy.runtime.answers.classes import Prediction, TopK, TopLabels
from vit_deploy.runtime.answers.maps import Segmentation
from vit_deploy.runtime.backend import Arrays, Backend
from vit_deploy.runtime.calls import ImageCalls, wait
from vit_deploy.runtime.gpu.interchange import is_on_gpu
from vit_deploy.runtime.guard import Guard, interruptible
from vit_deploy.runtime.preprocessor import Preprocessor
from vit_deploy.runtime.scheduler import Scheduler
from vit_deploy.runtime.shapes import equal_groups, in_order
from vit_deploy.runtime.text import TextEncoder, as_texts
from vit_deploy.system.arguments import require_type
from vit_deploy.system.threads import Future, ThreadPool

T = TypeVar("T")
Images = ImageLike | Iterable[ImageLike]
Size = int | Sequence[int] | None  # the shorter side, or a height and a width


class Model:
    """Made by `vit_deploy.load`. It is safe to share between threads, and calls that overlap share batches.

    `scheduler`, `calls`, `answers`, `text` and `on_text_thread` are for the rest of this package, and are not public.
    """

    def __init__(
        self, path: Path, backend: Backend, manifest: Manifest | None, threads: int | None, decode: str = "exact"
    ) -> None:
        self.path = path
        self.backend: str = backend.name
        self.device_name: str = backend.device_name
        self.manifest = manifest
        self.input: TensorSpec = backend.input
        self.outputs: tuple[TensorSpec, ...] = backend.outputs
        self.max_batch: int = backend.max_batch
        self._guard = guard = Guard(backend)
        weakref.finalize(self, guard.close, wait=False).atexit = False
        preprocessor = Preprocessor(guard, backend, manifest, threads, decode) if manifest else None
        check = partial(_require_finite, path, manifest, f"{self.backend} ({self.device_name})")
        self.scheduler = Scheduler(guard, backend, preprocessor, check)
        if preprocessor:
            self._calls = ImageCalls(self.scheduler, preprocessor)
        self._text = None
        if manifest and manifest.text:
            self._text = TextEncoder(path.parent, manifest.text, threads, manifest.text_files)
            self._text_thread = ThreadPool(1, "vit-deploy-text")
            guard.on_close += [self._text.close, partial(self._text_thread.shutdown, wait=False)]

    @property
    def calls(self) -> ImageCalls:
        self.require_manifest()
        return self._calls

    @cached_property
    def answers(self) -> Answers:
        return Answers(self.path, self.require_manifest())

    @property
    def text(self) -> TextEncoder:
        if self._text is None:
            model = shlex.quote(self.require_manifest().source.model or "MODEL")
            raise BadInput(
                f"{self.path} has no text tower.\n"
                f"If the model is like CLIP or SigLIP, export it with: vit-deploy export --model {model} --text"
            )
        return self._text

    @interruptible
    def run(self, batch: Any) -> dict[str, Any]:
        """Returns every output for a batch of any length, as `preprocess` makes it, in arrays that the caller owns.

        A batch on the GPU (DLPack or the CUDA array interface) gives outputs that stay on the GPU. For a list of
        rows of several sizes, an output that follows the size is a list too.
        """
        with self._guard as backend:
            if type(batch) is not np.ndarray and is_on_gpu(batch):
                return backend.run_on_device(batch)
            if backend.sizes and isinstance(batch, list | tuple):
                places = equal_groups([getattr(row, "shape", None) for row in batch], max(len(batch), 1))
                if len(places) > 1:
                    parts = [self.run([batch[index] for index in indices]) for indices in places]
                    return dict(in_order(parts, places))
            batch = backend.checked_batch(batch)
            try:
                outputs: Arrays = wait(self.scheduler.submit(batch, dict, blocking=True)).rows
            except CheckFailed:
                if len(faults := np.argwhere(~np.isfinite(batch))):
                    name = self.input.name
                    raise BadInput(f"Row {faults[0][0]} of the input {name!r} holds NaN or infinity.") from None
                raise
            return outputs

    def preprocess(self, images: Images, *, order: str = "rgb", size: Size = None) -> Any:
        """Decodes, resizes and crops as the source model does. Returns what `run` takes, one row per image.

        `order="bgr"`, here and below, is for OpenCV's arrays. Images on the GPU give a batch on the GPU.
        `size` is the shorter side, or a height and a width, for an export with a range. Rows that differ in size come
        as a list.
        """
        return self.calls.preprocessor.batch(images, order, size)

    def classify(
        self,
        images: Images,
        top_k: int = 5,
        *,
        order: str = "rgb",
        output: str = "logits",
        labels: Iterable[str] | None = None,
        template: str | Sequence[str] | None = None,
        size: Size = None,
    ) -> list[list[Prediction]]:
        """Returns the likeliest classes of each image, best first. `output` names the head, if there are several.

        With a text tower, `labels` may be any texts. Each is put in `template`, by default "a photo of a {}.".
        """
        ranking = self._ranking(top_k, output, labels, template)
        return list(chain.from_iterable(self.calls.run(images, order, ranking, size)))

    def embed(
        self, images: Images, normalize: bool = False, *, order: str = "rgb", size: Size = None
    ) -> NDArray[np.float32]:
        """Returns one vector per image, which has unit length with `normalize`."""
        return _vectors(self.calls.run(images, order, self.answers.embedding, size), normalize)

    def detect(
        self,
        images: Images,
        threshold: float | None = None,
        *,
        order: str = "rgb",
        output: str | None = None,
        size: Size = None,
    ) -> list[Detections]:
        """Returns each image's boxes, in its own upright pixels. The default `threshold` is its library's."""
        return self.calls.answer(images, order, self.answers.detect(threshold, output), size)

    def segment(
        self, images: Images, *, order: str = "rgb", output: str | None = None, size: Size = None
    ) -> list[Segmentation]:
        """Returns a class for each pixel of each upright image."""
        return self.calls.answer(images, order, self.answers.segment(output), size)

    def depth(
        self, images: Images, *, order: str = "rgb", output: str | None = None, size: Size = None
    ) -> list[NDArray[np.float32]]:
        """Returns [height, width] for each upright image, in the model's own units."""
        return self.calls.answer(images, order, self.answers.depth(output), size)

    def patches(
        self, images: Images, size: Size = None, *, order: str = "rgb", output: str | None = None
    ) -> list[NDArray[np.float32]]:
        """Returns [rows, columns, width] for each image: the features of its patches, over the whole of it."""
        return self.calls.answer(images, order, self.answers.patches(output), size)

    @interruptible
    def embed_text(
        self, texts: str | Iterable[str], normalize: bool = False, *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """Returns one vector per text, in the space of `embed`'s. A text that is too long raises, or is cut."""
        with self._guard:
            return _vectors([self.text.embed(texts, truncate=truncate).vectors], normalize)

    async def aclassify(
        self,
        images: Images,
        top_k: int = 5,
        *,
        order: str = "rgb",
        output: str = "logits",
        labels: Iterable[str] | None = None,
        template: str | Sequence[str] | None = None,
        size: Size = None,
    ) -> list[list[Prediction]]:
        """Does what `classify` does, without blocking the event loop."""
        make = partial(self._ranking, top_k, output, labels, template)
        ranking = make() if labels is None else await self.on_text_thread(lambda _: make())
        return list(chain.from_iterable(await self.calls.arun(images, order, ranking, size)))

    async def aembed_text(
        self, texts: str | Iterable[str], normalize: bool = False, *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """Does what `embed_text` does, without blocking the event loop."""
        return await self.on_text_thread(lambda _: self.embed_text(texts, normalize, truncate=truncate))

    async def on_text_thread(self, function: Callable[[TextEncoder], T]) -> T:
        """Texts take turns on one thread, since each run uses every core."""
        import asyncio  # not for programs that never await

        return await asyncio.wrap_future(self._start_on_text_thread(function))

    @interruptible
    def _start_on_text_thread(self, function: Callable[[TextEncoder], T]) -> Future[T]:
        def call(encoder: TextEncoder) -> T:
            with self._guard.continuing():
                return function(encoder)

        with self._guard:
            encoder = self.text
            future = self._text_thread.submit(call, encoder)
            self._guard.hold_until(future)
        return future

    async def aembed(
        self, images: Images, normalize: bool = False, *, order: str = "rgb", size: Size = None
    ) -> NDArray[np.float32]:
        """Does what `embed` does, without blocking the event loop."""
        return _vectors(await self.calls.arun(images, order, self.answers.embedding, size), normalize)

    async def adetect(
        self,
        images: Images,
        threshold: float | None = None,
        *,
        order: str = "rgb",
        output: str | None = None,
        size: Size = None,
    ) -> list[Detections]:
        """Does what `detect` does, without blocking the event loop."""
        return await self.calls.aanswer(images, order, self.answers.detect(threshold, output), size)

    async def asegment(
        self, images: Images, *, order: str = "rgb", output: str | None = None, size: Size = None
    ) -> list[Segmentation]:
        """Does what `segment` does, without blocking the event loop."""
        return await self.calls.aanswer(images, order, self.answers.segment(output), size)

    async def adepth(
        self, images: Images, *, order: str = "rgb", output: str | None = None, size: Size = None
    ) -> list[NDArray[np.float32]]:
        """Does what `depth` does, without blocking the event loop."""
        return await self.calls.aanswer(images, order, self.answers.depth(output), size)

    async def apatches(
        self, images: Images, size: Size = None, *, order: str = "rgb", output: str | None = None
    ) -> list[NDArray[np.float32]]:
        """Does what `patches` does, without blocking the event loop."""
        return await self.calls.aanswer(images, order, self.answers.patches(output), size)

    def stream(
        self,
        images: Images,
        *,
        order: str = "rgb",
        skip_bad: bool = False,
        method: str = "run",
        size: Size = None,
        live: bool | None = None,
        **options: Any,
    ) -> Iterator[Any]:
        """Yields what `method` gives each image, in order and in bounded memory, for sources that are long or endless.

        `options` are that method's own, such as `threshold`. An unreadable image raises when its turn comes. With
        `skip_bad` it gives `{"error": reason}` instead. A `live` source has each image answered before the next is
        read. By default, a source counts as live while it makes the stream wait.
        """
        require_type("skip_bad", skip_bad, bool)
        require_type("live", live, bool | None)
        answer = self._one_answer(method, options)
        return _answered(self._each(images, order, size, live), answer, skip_bad)

    def close(self) -> None:
        """Waits for calls in flight, and then frees the model's memory. It is safe to repeat."""
        self._guard.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<vit_deploy.Model {str(self.path)!r} on {self.backend} ({self.device_name})>"

    def __reduce__(self) -> Any:
        raise BadInput("A model cannot be pickled or copied. Pass its path, and load it in each process.")

    def require_manifest(self) -> Manifest:
        if self.manifest is None:
            raise BadInput(
                f"{manifest_path(self.path)} is missing, and only that manifest says how to prepare images.\n"
                "Copy it beside the model, or prepare the batch yourself and call run."
            )
        return self.manifest

    def _ranking(
        self, top_k: int, output: str, labels: Iterable[str] | None, template: str | Sequence[str] | None
    ) -> TopK | TopLabels:
        require_count("top_k", top_k)
        require_type("output", output, str)
        if labels is not None:
            if output != "logits" or isinstance(labels, str):
                raise BadInputText("`labels` takes a list of texts, which stand in place of a head and its output.")
            return self._label_ranking(as_texts(labels), template, top_k)
        if template is not None:
            raise BadInputText("`template` words the `labels`. Add those, or leave it out.")
        return TopK(self.answers.head(output), top_k)

    def _label_ranking(self, labels: list[str], template: str | Sequence[str] | None, top_k: int) -> TopLabels:
        with self._guard:
            return TopLabels(self.text.info, labels, self.text.label_rows(labels, template), top_k)

    def _each(self, images: Images, order: str, size: Size, live: bool | None) -> Iterator[Any]:
        """Holds the model for as long as a stream lives, since a model that is forgotten closes."""
        yield from self.calls.each(images, order, size, live)

    def _one_answer(self, method: str, options: dict[str, Any]) -> Callable[[ImageOutputs], Any]:
        answers = self.answers

        def classify(top_k: int = 5, output: str = "logits", labels: Any = None, template: Any = None) -> Any:
            return partial(_as_batch, self._ranking(top_k, output, labels, template))

        def embed(normalize: bool = False) -> Any:
            embedding = answers.embedding
            return partial(_as_batch, lambda outputs: _vectors([embedding(outputs)], normalize))

        makers: dict[str, Callable[..., Any]] = {"run": lambda: _own_copies, "classify": classify, "embed": embed}
        makers |= {make.__name__: make for make in (answers.detect, answers.segment, answers.depth, answers.patches)}
        if not isinstance(method, str) or method not in makers:
            raise BadInput(f"method is one of {', '.join(makers)}, not {method!r}.")
        known = signature(makers[method]).parameters
        if unknown := [name for name in options if name not in known]:
            takes = f"It takes {', '.join(known)}." if known else "Name one, as in method='detect'."
            raise BadInput(f"A stream of {method} has no option {unknown[0]!r}. {takes}")
        answer: Callable[[ImageOutputs], Any] = makers[method](**options)
        return answer


def _answered(
    images: Iterator[ImageOutputs | BadInputImage], answer: Callable[[ImageOutputs], Any], skip_bad: bool
) -> Iterator[Any]:
    for image in images:
        if not isinstance(image, BadInputImage):
            yield answer(image)
        elif skip_bad:
            yield {"error": str(image)}
        else:
            raise image


def _own_copies(image: ImageOutputs) -> Arrays:
    return {name: values.copy() for name, values in image.outputs.items()}


def _as_batch(function: Callable[[Arrays], Any], image: ImageOutputs) -> Any:
    return function({name: values[None] for name, values in image.outputs.items()})[0]


def _vectors(batches: list[NDArray[Any]], normalize: bool) -> NDArray[np.float32]:
    require_type("normalize", normalize, bool)
    vectors = np.concatenate(batches)
    return unit_rows(vectors) if normalize else vectors


def _require_finite(path: Path, manifest: Manifest | None, device: str, outputs: Arrays) -> None:
    for name, values in outputs.items():
        if not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0][0]
            cure = known_fault(path, manifest) or (
                "A layer has probably overflowed FP16. Export again with such images in `images`, or with `keep_fp32`."
            )
            raise CheckFailed(f"{path} gave NaN or infinity in {name!r} for row {row}, on {device}.\n{cure}")


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if not is_whole_number(value) or value < minimum:
        raise BadInput(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
