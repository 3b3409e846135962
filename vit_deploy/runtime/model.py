"""A loaded artefact: images or tensors in, answers out. docs/development.md follows a call through it."""

import shlex
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest, manifest_path
from vit_deploy.artefact.metrics import unit_rows
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.artefact.spec import TensorSpec, is_whole_number
from vit_deploy.engine.plans import known_fault
from vit_deploy.errors import BadInput, BadInputText, CheckFailed
from vit_deploy.images import ImageLike
from vit_deploy.runtime.answers.classes import Prediction, TopK, TopLabels
from vit_deploy.runtime.backend import Arrays, Backend
from vit_deploy.runtime.calls import ImageCalls, wait
from vit_deploy.runtime.gpu.interchange import is_on_gpu
from vit_deploy.runtime.guard import Guard, interruptible
from vit_deploy.runtime.preprocessor import Preprocessor
from vit_deploy.runtime.scheduler import Scheduler
from vit_deploy.runtime.text import TextEncoder, as_texts
from vit_deploy.system.threads import Future, ThreadPool

T = TypeVar("T")
Images = ImageLike | Iterable[ImageLike]


class Model:
    """Made by `vit_deploy.load`. It is safe to share between threads, and calls that overlap share batches.

    `scheduler`, `calls`, `text` and `on_text_thread` are for the rest of this package, and are not public.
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

        A batch on the GPU (DLPack or the CUDA array interface) gives outputs that stay on the GPU.
        """
        with self._guard as backend:
            if type(batch) is not np.ndarray and is_on_gpu(batch):
                return backend.run_on_device(batch)
            batch = backend.checked_batch(batch)
            try:
                outputs: Arrays = wait(self.scheduler.submit(batch, dict, blocking=True)).rows
            except CheckFailed:
                if len(places := np.argwhere(~np.isfinite(batch))):
                    name = self.input.name
                    raise BadInput(f"Row {places[0][0]} of the input {name!r} holds NaN or infinity.") from None
                raise
            return outputs

    def preprocess(self, images: Images, *, order: str = "rgb") -> Any:
        """Decodes, resizes and crops as the source model does. Returns what `run` takes, one row per image.

        `order="bgr"`, here and below, is for OpenCV's arrays. Images on the GPU give a batch on the GPU.
        """
        return self.calls.preprocessor.batch(images, order)

    def classify(
        self,
        images: Images,
        top_k: int = 5,
        *,
        order: str = "rgb",
        output: str = "logits",
        labels: Iterable[str] | None = None,
        template: str | Sequence[str] | None = None,
    ) -> list[list[Prediction]]:
        """Returns the likeliest classes of each image, best first. `output` names the head, if there are several.

        With a text tower, `labels` may be any texts. Each is put in `template`, by default "a photo of a {}.".
        """
        ranking = self._ranking(top_k, output, labels, template)
        return list(chain.from_iterable(self.calls.run(images, order, ranking)))

    def embed(self, images: Images, normalize: bool = False, *, order: str = "rgb") -> NDArray[np.float32]:
        """Returns one vector per image, which has unit length with `normalize`."""
        return _vectors(self.calls.run(images, order, self._embedding), normalize)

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
    ) -> list[list[Prediction]]:
        """Does what `classify` does, without blocking the event loop."""
        make = partial(self._ranking, top_k, output, labels, template)
        ranking = make() if labels is None else await self.on_text_thread(lambda _: make())
        return list(chain.from_iterable(await self.calls.arun(images, order, ranking)))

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

    async def aembed(self, images: Images, normalize: bool = False, *, order: str = "rgb") -> NDArray[np.float32]:
        """Does what `embed` does, without blocking the event loop."""
        return _vectors(await self.calls.arun(images, order, self._embedding), normalize)

    def stream(self, images: Images, *, order: str = "rgb", skip_bad: bool = False) -> Iterator[dict[str, Any]]:
        """Yields each image's outputs, in order and in bounded memory, for iterables that are long or endless.

        An unreadable image raises when its turn comes. With `skip_bad` it gives `{"error": reason}` instead.
        """
        for outputs, errors in self.calls.stream(self.calls.preprocessor.items(images, order), dict):
            rows = deque(zip(*outputs.values(), strict=True))
            for index in range(len(rows) + len(errors)):
                if index not in errors:
                    yield {name: values.copy() for name, values in zip(outputs, rows.popleft(), strict=True)}
                elif skip_bad:
                    yield {"error": str(errors[index])}
                else:
                    raise errors[index]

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
        if labels is not None:
            if output != "logits" or isinstance(labels, str):
                raise BadInputText("`labels` takes a list of texts, which stand in place of a head and its output.")
            return self._label_ranking(as_texts(labels), template, top_k)
        if template is not None:
            raise BadInputText("`template` words the `labels`. Add those, or leave it out.")
        return TopK(self._head(output), top_k)

    def _label_ranking(self, labels: list[str], template: str | Sequence[str] | None, top_k: int) -> TopLabels:
        with self._guard:
            return TopLabels(self.text.info, labels, self.text.label_rows(labels, template), top_k)

    def _head(self, name: str) -> OutputSpec:
        manifest = self.require_manifest()
        if (spec := manifest.specs.get(name)) and spec.scoring:
            return spec
        heads = [each.name for each in manifest.specs.values() if each.scoring]
        if spec and len(spec.shape) == 1 and not spec.is_integer:
            raise BadInput(
                f"{name!r} is {spec}, and has no scoring.\nUse run, or export it with `kind='{name}=classes'`, "
                "multi-label or scores."
            )
        if spec:
            raise BadInput(f"{name!r} is {spec}, which is no list of classes. Use run or stream.")
        if heads or name != "logits":
            cure = f"Pass output={heads[0]!r}." if heads else "None of them is a classifier."
        elif manifest.text:
            cure = "Pass the labels to choose from, as in classify(images, labels=['cat', 'dog'])."
        elif not manifest.architecture.classes:
            cure = f"Its checkpoint has no classifier; use {'embed' if manifest.embedding else 'run or stream'}."
        else:
            cure = "Export it with `outputs='logits'`."
        raise self._lacks(name, cure)

    @cached_property
    def _embedding(self) -> Callable[[Arrays], NDArray[Any]]:
        """Takes the embedding from a batch's outputs. Calls that share this object are finished together."""
        if spec := self.require_manifest().embedding:
            return itemgetter(spec.name)
        raise self._lacks("embedding", "Export it with `outputs='embedding'`, or declare one with `kind`.")

    def _lacks(self, name: str, cure: str) -> BadInput:
        return BadInput(f"{self.path} has no {name!r} output, only {', '.join(self.require_manifest().specs)}. {cure}")


def _vectors(batches: list[NDArray[Any]], normalize: bool) -> NDArray[np.float32]:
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
