"""The text tower at run time: strings to embeddings, on ONNX Runtime's CPU provider whatever runs the images."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Checksum
from vit_deploy.artefact.metrics import relative_errors, unit_rows
from vit_deploy.artefact.text import TEXTS, TextInfo, checked_templates, cleaned, is_blank, prompts
from vit_deploy.errors import BadInput, BadInputText, CheckFailed, MachineLacks
from vit_deploy.runtime.backends import ort
from vit_deploy.system.files import Watch
from vit_deploy.system.packages import install_command, require

MAX_CHARACTERS = 10_000  # in one text; no tower reads nearly so many
MAX_PROMPTS = 20_000  # labels times templates, in one call and in the cache
_BATCH = 16
_TOLERANCE = 1e-3  # of the self-check, in which both sides are FP32


class Embedded(NamedTuple):
    vectors: NDArray[np.float32]
    tokens: int  # in all the texts, without padding


class TextEncoder:
    """Safe from many threads. Nothing is loaded until it is first used."""

    def __init__(
        self, folder: Path, info: TextInfo, threads: int | None, files: Mapping[str, Checksum] | None = None
    ) -> None:
        """`files` are the manifest's. They are verified when they are opened, which may be long after `load`."""
        self.info, self._folder, self._threads = info, folder.absolute(), threads
        self._files = {self._folder / name: checksum for name, checksum in (files or {}).items()}
        self._opened: tuple[Any, Any] | None = None
        self._labels: OrderedDict[tuple[tuple[str, ...], tuple[str, ...]], NDArray[np.float32]] = OrderedDict()
        self._loading, self._caching = threading.Lock(), threading.Lock()

    def open(self) -> tuple[Any, Any]:
        """Returns the tokenizer and the session, which have passed the self-check."""
        with self._loading:
            if self._opened is None:
                tokenizer, session = self._read()
                self._check(tokenizer, session)
                self._opened = tokenizer, session
            return self._opened

    def close(self) -> None:
        self._opened = None

    def embed(self, texts: str | Iterable[str], *, truncate: bool = False) -> Embedded:
        return self._embed(*self.open(), as_texts(texts), truncate)

    def token_ids(self, texts: Sequence[str]) -> NDArray[np.int64]:
        """Returns what the graph is given for these texts."""
        return np.array([each.ids for each in self._encode(self.open()[0], texts, truncate=True)], np.int64)

    def label_rows(self, labels: Iterable[str], templates: str | Sequence[str] | None) -> NDArray[np.float32]:
        """Returns a unit vector for each label, which is the mean over the templates. Recent sets are remembered."""
        try:
            key = tuple(as_texts(labels)), checked_templates(templates)
        except BadInput as error:
            raise BadInputText(str(error)) from None
        for index, label in enumerate(key[0]):
            if is_blank(label):
                raise BadInputText(f"Label {index} of the `labels` is blank. Remove it, or the comma that made it.")
        if len(key[0]) < (2 if self.info.logit_bias is None else 1):
            raise BadInputText("There are too few `labels`. A model like CLIP scores two or more against each other.")
        if (count := len(key[0]) * len(key[1])) > MAX_PROMPTS:
            raise BadInputText(f"The `labels` and templates make {count:,} texts; the limit is {MAX_PROMPTS:,}.")
        with self._caching:  # held while they are embedded, so that calls which overlap do that once
            if key not in self._labels:
                rows = unit_rows(self.embed(prompts(*key)).vectors)
                self._labels[key] = unit_rows(rows.reshape(len(key[0]), len(key[1]), -1).mean(1))
            self._labels.move_to_end(key)
            while sum(map(len, self._labels.values())) > MAX_PROMPTS:
                self._labels.popitem(last=False)
            return self._labels[key]

    def _read(self) -> tuple[Any, Any]:
        watch = Watch(self._files)
        graph, tokenizer = self._folder / self.info.graph_file, self._folder / self.info.tokenizer_file
        for path, checksum in self._files.items():
            if not path.is_file():
                raise BadInput(f"{path} has gone since the model was loaded. Load it again.")
            if Checksum.of(path) != checksum:
                raise BadInput(f"{path} has been replaced since the model was loaded. Load it again.")
        weights = [path for path in self._files if path not in (graph, tokenizer)]
        try:
            return _read_tokenizer(tokenizer), ort.session(graph, threads=self._threads, weights=weights)
        finally:
            if watch.changed():
                raise BadInput(f"{graph} was replaced while it was being read. Load the model again.")

    def _encode(self, tokenizer: Any, texts: Sequence[str], *, truncate: bool) -> list[Any]:
        encodings = tokenizer.encode_batch([cleaned(text[:MAX_CHARACTERS], self.info.cleaning) for text in texts])
        for text, encoding in zip(texts, encodings, strict=True):
            if not truncate and (encoding.overflowing or len(text) > MAX_CHARACTERS):
                raise BadInputText(
                    f"The text tower reads {self.info.max_tokens} tokens, and this is longer: {text[:80]!r}.\n"
                    "Shorten it, or ask for it to be cut with truncate."
                )
        return encodings

    def _embed(self, tokenizer: Any, session: Any, texts: Sequence[str], truncate: bool) -> Embedded:
        vectors, tokens = np.empty((len(texts), session.get_outputs()[0].shape[1]), np.float32), 0
        starts = range(0, len(texts), _BATCH)
        if not truncate:  # so that a long text is refused before the slow part
            for start in starts[1:]:
                self._encode(tokenizer, texts[start : start + _BATCH], truncate=False)
        for start in starts:  # an encoding holds all that was cut off its text, so only one batch's are kept
            batch = self._encode(tokenizer, texts[start : start + _BATCH], truncate=truncate)
            ids = np.array([each.ids for each in batch], np.int64)
            tokens += sum(sum(each.attention_mask) for each in batch)
            try:
                vectors[start : start + _BATCH] = session.run(None, {"input_ids": ids})[0]
            except Exception as error:
                raise ort.translated(error, f"embed {len(batch)} texts") from error
        return Embedded(vectors, tokens)

    def _check(self, tokenizer: Any, session: Any) -> None:
        if not self.info.self_check and not self.info.worst_cosine:  # the export is still checking it
            return
        actual = self._embed(tokenizer, session, TEXTS, truncate=True).vectors
        if len(self.info.self_check) != actual.nbytes:
            raise BadInput("The manifest has no usable self-check for the text tower. Copy it again, or export again.")
        errors = relative_errors(actual, np.frombuffer(self.info.self_check, "<f4").reshape(actual.shape))
        if not errors.max() <= _TOLERANCE:
            raise CheckFailed(
                f"The text tower failed its self-check: {TEXTS[errors.argmax()]!r} has a relative error of "
                f"{errors.max():.3g}.\nCopy its files again, or export again."
            )


def _read_tokenizer(path: Path) -> Any:
    tokenizers = require("tokenizers", "text")
    if not tokenizers.__version__.startswith("0."):
        raise MachineLacks(
            f"Texts need a tokenizers release before 1.0, and this is {tokenizers.__version__}.\n"
            f"Install one with: {install_command('text')}"
        )
    return tokenizers.Tokenizer.from_file(str(path))


def as_texts(texts: str | Iterable[str]) -> list[str]:
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes) else [texts]
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise BadInputText(f"Text {index} is a {type(text).__name__}, not a string.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadInputText(f"Text {index} is not valid Unicode: it has half of a surrogate pair.") from None
    return listed
