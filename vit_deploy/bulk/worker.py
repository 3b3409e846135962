"""Files in, answers out: the part of bulk prediction that is the same in one process and in a Ray actor."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.targets import Target
from vit_deploy.bulk.rows import Answer, Columns, File
from vit_deploy.bulk.shards import Reader
from vit_deploy.errors import BadInput
from vit_deploy.images.batches import batched
from vit_deploy.runtime.answers.classes import top_predictions
from vit_deploy.runtime.loading import load
from vit_deploy.system.files import printable


@dataclass(frozen=True, kw_only=True)
class PredictJob:
    engine: Path
    manifest: Manifest
    columns: Columns
    normalize: bool = False
    backend: Target | None = None
    device: int = 0
    decode: str = "exact"


class AnsweredBatch(NamedTuple):
    backend: str
    answers: list[tuple[int, Answer]]  # by the file's position


class Worker:
    def __init__(self, job: PredictJob, threads: int | None = None) -> None:
        self._job = job
        self._reader = Reader()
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
        positions: deque[int] = deque()

        def images() -> Iterator[Any]:
            for file in files:
                positions.append(file.position)
                yield self._reader.image(file)

        results = self._model.stream(images(), skip_bad=True)
        for batch in batched(results, self._job.manifest.bulk_batch(self._model.backend)):
            yield AnsweredBatch(backend, [(positions.popleft(), answer) for answer in self._answers(batch)])

    def _answers(self, batch: list[dict[str, Any]]) -> Iterator[Answer]:
        job, top_k = self._job, self._job.columns.top_k
        logits = [outputs["logits"] for outputs in batch if top_k and "logits" in outputs]
        ranked = iter(top_predictions(np.stack(logits), job.manifest.specs["logits"], top_k) if logits else ())
        for outputs in batch:
            if isinstance(error := outputs.get("error"), str):
                yield Answer(printable(error))
                continue
            if job.normalize:
                outputs["embedding"] /= np.maximum(np.linalg.norm(outputs["embedding"], axis=-1, keepdims=True), 1e-12)
            record = np.array(tuple(outputs[output.name] for output in job.columns.outputs), job.columns.record)
            yield Answer(
                predictions=[(each.index, each.label, each.score) for each in next(ranked)] if top_k else None,
                values=record.tobytes() or None,
            )
