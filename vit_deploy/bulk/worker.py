"""Files in, answers out: the part of bulk prediction that is the same in one process and in a Ray actor."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.targets import Target
from vit_deploy.bulk.rows import Answer, File
from vit_deploy.bulk.shards import Reader
from vit_deploy.errors import BadInput
from vit_deploy.images.batches import batched
from vit_deploy.runtime.loading import backend_named, load
from vit_deploy.runtime.model import require_count
from vit_deploy.runtime.predictions import top_predictions
from vit_deploy.system.files import printable


@dataclass(frozen=True, kw_only=True)
class PredictJob:
    engine: Path
    manifest: Manifest
    top_k: int  # 0 for a model with no head
    embedding: bool
    backend: Target | None
    device: int
    decode: str

    @classmethod
    def of(
        cls,
        engine: Path,
        manifest: Manifest,
        *,
        top_k: int,
        keep_embedding: bool,
        backend: str | None,
        device: int,
        decode: str = "exact",
    ) -> "PredictJob":
        widths = {output.name: output.shape[-1] for output in manifest.output_tensors}
        if not widths.keys() & {"logits", "embedding"}:
            raise BadInput(
                f"{engine} gives only tokens.\nExport it with `outputs='embedding,tokens'`, or use Model.run."
            )
        require_count("`top_k`", top_k)
        return cls(
            engine=engine,
            manifest=manifest,
            top_k=min(top_k, widths.get("logits", 0)),
            embedding="embedding" in widths and (keep_embedding or "logits" not in widths),
            backend=backend_named(backend),
            device=device,
            decode=decode,
        )


class Finished(NamedTuple):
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

    def run(self, files: Iterable[File]) -> Iterator[Finished]:
        """A batch at a time, in order, decoding the next meanwhile. A bad file's answer is its error."""
        backend = f"{self._model.backend} on {self._model.device_name}"
        positions: deque[int] = deque()

        def images() -> Iterator[Any]:
            for file in files:
                positions.append(file.position)
                yield self._reader.image(file)

        results = self._model.stream(images(), skip_bad=True)
        for batch in batched(results, self._job.manifest.bulk_batch(self._model.backend)):
            yield Finished(backend, [(positions.popleft(), answer) for answer in self._answers(batch)])

    def _answers(self, batch: list[dict[str, Any]]) -> Iterator[Answer]:
        job = self._job
        logits = [outputs["logits"] for outputs in batch if job.top_k and "logits" in outputs]
        ranked = iter(top_predictions(np.stack(logits), job.manifest, job.top_k) if logits else ())
        for outputs in batch:
            if isinstance(error := outputs.get("error"), str):
                yield Answer(printable(error))
                continue
            yield Answer(
                predictions=[(guess.index, guess.label, guess.score) for guess in next(ranked)] if logits else None,
                embedding=outputs["embedding"].astype("<f4", copy=False).tobytes() if job.embedding else None,
            )
