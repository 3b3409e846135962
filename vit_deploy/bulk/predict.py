"""Prediction for files and folders: in this process or on Ray, to a table or to the caller."""

import os
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vit_deploy import progress
from vit_deploy.artefact.manifest import manifest_path, parse_manifest, read_manifest
from vit_deploy.artefact.spec import Scoring
from vit_deploy.bulk.journal import Journal, journal_path, open_journal
from vit_deploy.bulk.rows import Entry, File, Row
from vit_deploy.bulk.shards import entries_of, list_files
from vit_deploy.bulk.tables import check_destination, write_table
from vit_deploy.bulk.worker import Finished, PredictJob, Worker
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.runtime.preprocessor import require_decoder
from vit_deploy.system.files import StrPath, protect_inputs, sha256_of


@dataclass(frozen=True, kw_only=True)
class PredictReport:
    files: int
    failed: int  # rows that hold an error
    resumed: int  # files that an earlier run had finished
    backends: tuple[str, ...]  # that really ran, each with its device
    seconds: float  # the whole call, loading the model included
    scoring: Scoring
    out: Path | None
    rows: list[dict[str, Any]] | None  # None when they went to `out`


def predict(
    engine: StrPath,
    images: StrPath | Iterable[StrPath],
    *,
    top_k: int = 5,
    out: StrPath | None = None,
    skip_bad: bool = False,
    ray: str | None = None,
    backend: str | None = None,
    device: int = 0,
    decode: str = "exact",
    column: str | None = None,
) -> PredictReport:
    """Classify or embed files, folders and shards, into `rows` or into `out`: a .parquet, .jsonl or .csv file.

    `column` names the images' column in Parquet files.
    Finished work is kept beside `out`, and the same call carries on after any interruption.
    """
    started = time.perf_counter()
    engine, table = Path(engine), None if out is None else Path(out)
    require_decoder(decode)
    if table:
        check_destination(table)
    if ray is not None and device:
        raise BadInput("`ray` uses every GPU, so it takes no `device`. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    loading_checks_it = ray is None and engine.is_file() and manifest_path(engine).is_file()  # so hash it only once
    manifest = parse_manifest(manifest_path(engine)) if loading_checks_it else read_manifest(engine)
    job = PredictJob.of(
        engine, manifest, top_k=top_k, keep_embedding=bool(table), backend=backend, device=device, decode=decode
    )
    settings = {"model": sha256_of(manifest_path(engine)), "--top-k": str(job.top_k)}
    settings["`decode`"] = "" if decode == "exact" else decode  # a journal that does not say was decoded exactly
    settings["`column`"] = column or ""
    paths = [images] if isinstance(images, str | os.PathLike) else list(images)
    written = [table, journal_path(table)] if table else []
    protect_inputs([engine, manifest_path(engine), *paths], written)
    with open_journal(table, settings) as journal:
        with progress.task("Listing images"):
            files, resumed = journal.set_files(_entries(paths, column, table))
        if resumed:
            progress.inform(f"Resuming: {resumed:,} of {files:,} files are done.")
        batch = manifest.batch
        if (manifest.plan or (job.backend and job.backend.builder)) and batch.opt < batch.max < files - resumed:
            progress.note(
                f"Running at batch {batch.opt}, which the plan is tuned for. "
                f"A large GPU is faster with one built with `opt_batch={batch.max}`."
            )
        with closing(_run(job, journal.unfinished(), files - resumed, ray)) as batches:
            failed, backends = _record(batches, journal, files, resumed, skip_bad=skip_bad, resumable=bool(table))
        if table:
            _write(table, journal, job)
        return PredictReport(
            files=files,
            failed=failed,
            resumed=resumed,
            backends=backends,
            scoring=manifest.architecture.scoring,
            out=table,
            rows=None if table else list(map(Row.plain, journal.rows())),
            seconds=time.perf_counter() - started,
        )


def _entries(paths: Sequence[StrPath], column: str | None, table: Path | None) -> Iterator[Entry]:
    replaced = [table] if table and table.exists() else []
    for path in list_files(paths, column):
        protect_inputs([path], replaced)
        yield from entries_of(path, column)


def _write(table: Path, journal: Journal, job: PredictJob) -> None:
    try:
        with progress.task(f"Writing {table}"):
            write_table(table, journal.rows(), job.top_k)
    except MachineLacks as error:
        if not isinstance(error.__cause__, OSError) or not journal.has_answers():
            raise
        raise MachineLacks(
            f"Cannot write {table}: {error.__cause__.strerror}.\n"
            f"The finished work is kept. Make room and run the same command again, or move {journal_path(table)}* to "
            f"another folder and point `out` at {table.name} in that folder."
        ) from error


def _run(job: PredictJob, files: Iterable[File], count: int, ray: str | None) -> Generator[Finished, None, None]:
    if not count:
        return
    if ray is None:
        with closing(Worker(job)) as worker:
            yield from worker.run(files)
    else:
        from vit_deploy.bulk.ray_job import run_on_ray

        yield from run_on_ray(ray, job, files, count)


def _record(
    batches: Iterable[Finished], journal: Journal, files: int, resumed: int, *, skip_bad: bool, resumable: bool
) -> tuple[int, tuple[str, ...]]:
    failed, backends = 0, set()
    with progress.task("Predicting", files) as advance:
        advance(resumed)
        for batch in batches:
            journal.save(batch.answers)
            advance(len(batch.answers))
            backends.add(batch.backend)
            errors = [answer.error for _, answer in batch.answers if answer.error]
            if errors and not skip_bad:
                kept = " Finished work is kept for the next run." if resumable and journal.has_answers() else ""
                raise BadInput(
                    f"{errors[0]}\nFix or remove the file, or add `skip_bad=True` to give it an error row.{kept}"
                )
            failed += len(errors)
    return failed, tuple(sorted(backends))
