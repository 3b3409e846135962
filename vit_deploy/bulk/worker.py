"""Files in, answers out: the part of bulk prediction that is the same in one process and in a Ray actor."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.targets import Target
from vit_deploy.bulk.folders import NO_FOLDERS, Folders
from vit_deploy.bulk.rows import Answer, Box, Columns, File, FileColumn, Written
from vit_deploy.bulk.shards import Reader
from vit_deploy.bulk.tables import check_row_size
from vit_deploy.errors import BadInput, BadInputImage
from vit_deploy.images.batches import batched, map_all
from vit_deploy.pictures import encoding
from vit_deploy.pictures.photo import open_photo
from vit_deploy.pictures.plot import draw, in_a_row
from vit_deploy.runtime.answers.boxes import Detections
from vit_deploy.runtime.answers.choice import METHODS, ImageOutputs
from vit_deploy.runtime.answers.classes import Prediction, top_predictions
from vit_deploy.runtime.loading import load
from vit_deploy.system.files import printable

_MOST_WRITERS = 8  # each holds a map at its photograph's size


@dataclass(frozen=True, kw_only=True)
class PredictJob:
    engine: Path
    manifest: Manifest
    columns: Columns
    normalize: bool = False
    backend: Target | None = None
    device: int = 0
    decode: str = "exact"
    threshold: float | None = None  # set for a detector
    size: tuple[int, ...] | None = None
    folders: Folders = NO_FOLDERS
    table: Path | None = None


class AnsweredBatch(NamedTuple):
    backend: str
    answers: list[tuple[int, Answer]]  # by the file's position


class _Unfinished(NamedTuple):
    file: File
    image: Any  # to draw on
    outputs: ImageOutputs | BadInputImage
    ranked: list[Prediction]


class Worker:
    def __init__(self, job: PredictJob, threads: int | None = None) -> None:
        self._job = job
        self._reader = Reader()
        self._writes = job.folders.are_in_reach()
        self._model = load(
            job.engine,
            backend=job.backend.name if job.backend else None,
            device=job.device,
            threads=threads,
            decode=job.decode,
        )
        if self._model.manifest != job.manifest:
            self.close()
            raise BadInput(f"{job.engine} was replaced while the job was running.")

    def close(self) -> None:
        self._reader.close()
        self._model.close()

    def run(self, files: Iterable[File]) -> Iterator[AnsweredBatch]:
        """A batch at a time, in order, decoding the next meanwhile. A bad file's answer is its error."""
        backend = f"{self._model.backend} on {self._model.device_name}"
        calls, batch_size = self._model.calls, self._job.manifest.bulk_batch(self._model.backend)
        waiting: deque[tuple[File, Any]] = deque()
        draws = any(column.option == "plot" for column in self._job.columns.files)

        def images() -> Iterator[Any]:
            for file in files:
                image = self._reader.image(file)
                waiting.append((file, image if draws else None))
                yield image

        def finish(each: _Unfinished) -> tuple[int, Answer]:
            return each.file.position, self._answer(each)

        for batch in batched(calls.each(images(), size=self._job.size), batch_size):
            pairs = zip(batch, self._ranked(batch), strict=True)
            work = [_Unfinished(*waiting.popleft(), outputs, ranked) for outputs, ranked in pairs]
            threads = min(calls.preprocessor.threads, _MOST_WRITERS) if self._job.columns.files else 1
            yield AnsweredBatch(backend, map_all(finish, work, threads))

    def _ranked(self, batch: list[ImageOutputs | BadInputImage]) -> list[list[Prediction]]:
        """Ranks the whole batch at once, which is several times faster."""
        top_k = self._job.columns.top_k
        logits = [each.outputs["logits"] for each in batch if top_k and isinstance(each, ImageOutputs)]
        ranked = iter(top_predictions(np.stack(logits), self._job.manifest.specs["logits"], top_k) if logits else ())
        return [next(ranked) if top_k and isinstance(each, ImageOutputs) else [] for each in batch]

    def _answer(self, work: _Unfinished) -> Answer:
        file, image, outputs, ranked = work
        job, columns = self._job, self._job.columns
        if isinstance(outputs, BadInputImage):
            return Answer(printable(str(outputs)))
        answers: dict[str, Any] = {"logits": ranked} if ranked else {}
        for name in (columns.detector, *(name for column in columns.files for name in column.outputs)):
            if name is not None and name not in answers:
                answers[name] = self._decoded(name, outputs)
        try:
            contents = [self._content(column, answers, image) for column in columns.files]
        except BadInputImage as error:  # it is read again to be drawn on, and may have gone
            return Answer(printable(str(error)))
        values, shapes = self._values(outputs.outputs)
        answer = Answer(
            predictions=[(each.index, each.label, each.score) for each in ranked] or None,
            values=values,
            shapes=shapes,
            detections=_boxes(answers[columns.detector]) if columns.detector else None,
            files=[Written(name, content=each) for name, each in zip(file.targets, contents, strict=True)] or None,
        )
        return job.folders.stored(answer) if self._writes else answer

    def _decoded(self, name: str, outputs: ImageOutputs) -> Any:
        answers = self._model.answers
        if name == self._job.columns.detector:
            return answers.detect(self._job.threshold, name)(outputs)
        return getattr(answers, METHODS[self._job.manifest.specs[name].kind])(name)(outputs)

    def _content(self, column: FileColumn, answers: dict[str, Any], image: Any) -> bytes:
        manifest, first = self._job.manifest, column.outputs[0]
        if column.option == "maps":
            spec = manifest.specs[first]
            return encoding.npy(answers[first]) if spec.kind == "depth" else encoding.mask_png(answers[first], spec)
        photo = open_photo(image, deep=manifest.preprocessing.is_deep)
        pictures = {name: draw(photo, answers[name]) for name in column.outputs}
        return encoding.jpeg(in_a_row(photo, pictures) if len(pictures) > 1 else pictures[first])

    def _values(self, outputs: dict[str, Any]) -> tuple[bytes | None, list[tuple[int, ...]] | None]:
        job, columns = self._job, self._job.columns
        arrays = {output.name: outputs[output.name] for output in columns.outputs}
        if job.normalize and columns.embedding:
            vector = arrays[columns.embedding]
            arrays[columns.embedding] = vector / np.maximum(np.linalg.norm(vector, axis=-1, keepdims=True), 1e-12)
        shapes = [array.shape for array in arrays.values()] if columns.are_ragged else None
        if shapes:
            check_row_size(columns, job.table, shapes)
        return np.array(tuple(arrays.values()), columns.record_of(shapes)).tobytes() or None, shapes


def _boxes(found: Detections) -> list[Box]:
    columns = found.class_id.tolist(), found.labels, found.confidence.tolist(), *found.xyxy.T.tolist()
    return list(zip(*columns, strict=True))
