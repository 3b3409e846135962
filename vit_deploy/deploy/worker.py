"""Files in, answers out: the part of bulk prediction that is the same in one process and in a Ray actor."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vit_deploy.cpus import available_cpus
from vit_deploy.deploy.rows import Answer, File
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.files import printable
from vit_deploy.images import read_pixels, to_model_input
from vit_deploy.images.batches import batched, map_ahead
from vit_deploy.manifest import Manifest
from vit_deploy.runtime.loading import backend_named, load
from vit_deploy.runtime.model import require_count, top_predictions
from vit_deploy.targets import Target


@dataclass(frozen=True, kw_only=True)
class PredictJob:
    engine: Path
    manifest: Manifest
    top_k: int  # 0 for a model with no head
    embedding: bool
    backend: Target | None
    device: int

    @classmethod
    def of(
        cls, engine: Path, manifest: Manifest, *, top_k: int, keep_embedding: bool, backend: str | None, device: int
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
        )


class Finished(NamedTuple):
    backend: str
    answers: list[tuple[int, Answer]]  # by the file's position


class Worker:
    def __init__(self, job: PredictJob, threads: int | None = None) -> None:
        self._job = job
        self._threads = threads or available_cpus()
        self._model = load(
            job.engine, backend=job.backend.name if job.backend else None, device=job.device, threads=threads
        )
        if self._model.manifest != job.manifest:
            self.close()
            raise BadInput(f"{job.engine} was replaced while the job was running.")

    def close(self) -> None:
        self._model.close()

    def run(self, files: Iterable[File]) -> Iterator[Finished]:
        """A batch at a time, in order, decoding the next meanwhile. A bad file's answer is its error."""
        backend = f"{self._model.backend} on {self._model.device_name}"
        size = self._job.manifest.bulk_batch(self._model.backend)
        with closing(map_ahead(self._read, files, self._threads, size + self._threads)) as decoded:
            for batch in batched(decoded, size):
                good = iter(self._answer([(file, read) for file, read in batch if not isinstance(read, str)]))
                answers = (Answer(read) if isinstance(read, str) else next(good) for _, read in batch)
                yield Finished(backend, list(zip((file.position for file, _ in batch), answers, strict=True)))

    def _read(self, file: File) -> tuple[File, np.ndarray | str]:
        if file.error:
            return file, printable(file.error)
        try:
            image = file.path if file.content is None else file.content
            return file, read_pixels(image, self._job.manifest.preprocessing, file.path)
        except BadInput as error:
            return file, printable(str(error))

    def _answer(self, batch: list[tuple[File, np.ndarray]]) -> list[Answer]:
        try:
            return self._infer([pixels for _, pixels in batch]) if batch else []
        except CheckFailed as error:  # the model names only a row of the batch
            if len(batch) == 1:
                raise CheckFailed(f"{batch[0][0].path}: {error}") from error
            for one in batch:
                self._answer([one])
            raise

    def _infer(self, pixels: list[np.ndarray]) -> list[Answer]:
        job, manifest = self._job, self._job.manifest
        outputs = self._model.run(to_model_input(np.stack(pixels), manifest.preprocessing, manifest.input))
        ranked = top_predictions(outputs["logits"], manifest, job.top_k) if job.top_k else None
        return [
            Answer(
                predictions=[(guess.index, guess.label, guess.score) for guess in ranked[row]] if ranked else None,
                embedding=outputs["embedding"][row].astype("<f4", copy=False).tobytes() if job.embedding else None,
            )
            for row in range(len(pixels))
        ]
