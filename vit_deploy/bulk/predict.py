"""Prediction for files and folders: in this process or on Ray, to a table or to the caller."""

import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest, manifest_path, parse_manifest, read_manifest
from vit_deploy.artefact.outputs import Scoring
from vit_deploy.bulk.columns import choose_columns
from vit_deploy.bulk.folders import Folders, check_folders, check_outside, open_folders
from vit_deploy.bulk.journal import Journal, journal_path, open_journal
from vit_deploy.bulk.origin import journal_settings, origin_of, released_hash
from vit_deploy.bulk.rows import Answer, Columns, Entry, File
from vit_deploy.bulk.shards import DAMAGE, entries_of, is_shard, list_files
from vit_deploy.bulk.tables import Origin, check_destination, check_row_size, is_parquet, open_table, write_table
from vit_deploy.bulk.update import Update
from vit_deploy.bulk.worker import AnsweredBatch, PredictJob, Worker
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.images.datasets import as_dataset, as_files, is_path
from vit_deploy.images.sizes import parse_size, with_size
from vit_deploy.runtime.answers.choice import Answers
from vit_deploy.runtime.loading import artefact_at, backend_named
from vit_deploy.runtime.preprocessor import require_decoder
from vit_deploy.summaries.predict import predicted_rows, predicted_totals
from vit_deploy.summaries.text import as_text
from vit_deploy.system.arguments import checked_arguments
from vit_deploy.system.files import StrPath, protect_inputs

_MOST_SHOWN = 20  # rows, when Python prints a report


@dataclass(frozen=True, kw_only=True, repr=False)
class PredictReport:
    files: int
    failed: int  # rows that hold an error
    resumed: int  # files that an earlier run had finished, those that `update` reused included
    backends: tuple[str, ...]  # that really ran, each with its device
    seconds: float  # the whole call, loading the model included
    scoring: Scoring
    out: Path | None
    rows: list[dict[str, Any]] | None  # None when they went to `out`

    def __repr__(self) -> str:
        return as_text([*predicted_rows(self, _MOST_SHOWN), predicted_totals(self)])


@checked_arguments
def predict(
    engine: StrPath,
    images: Any,
    *,
    top_k: int = 5,
    out: StrPath | None = None,
    skip_bad: bool = False,
    ray: str | None = None,
    backend: str | None = None,
    device: int = 0,
    decode: str = "exact",
    column: str | None = None,
    outputs: str | Sequence[str] | None = None,
    normalize: bool = False,
    update: bool = False,
    threshold: float | None = None,
    size: int | Sequence[int] | str | None = None,
    maps: StrPath | None = None,
    plot: StrPath | None = None,
) -> PredictReport:
    """Run a model on files, folders and shards, into `rows` or into `out`: a .parquet, .jsonl or .csv file.

    `column` names the images' column in Parquet files, and `outputs` the model's outputs to keep.
    `normalize` gives embeddings unit length. `update` reuses the rows of `out` for files that have not changed,
    and keeps those of images that are not named.
    `threshold` is the score that a detector's boxes must pass, and `size` the shorter side, or a height and a width.
    Each image gets its mask or depth map as a file in the folder `maps`, and a picture of its answer in `plot`.
    Finished work is kept beside `out`, and the same call carries on after any interruption.
    """
    options = {name: value for name, value in locals().items() if name != "images"}
    if is_path(images):
        return predict_as(None, images=[images], **options)
    with tempfile.TemporaryDirectory(prefix="vit-deploy-") as folder:
        paths = [path for path, _ in as_files(as_dataset(images, "images"), Path(folder))]
        return predict_as(None, images=paths, scratch=Path(folder) if any(Path(folder).iterdir()) else None, **options)


def predict_as(
    convert: Callable[[np.ndarray], Any] | None,
    engine: StrPath,
    images: Sequence[StrPath],
    *,
    top_k: int,
    out: StrPath | None,
    skip_bad: bool,
    ray: str | None,
    backend: str | None,
    device: int,
    decode: str,
    column: str | None,
    outputs: str | Sequence[str] | None,
    normalize: bool,
    update: bool,
    threshold: float | None,
    size: int | Sequence[int] | str | None,
    maps: StrPath | None,
    plot: StrPath | None,
    scratch: Path | None = None,
) -> PredictReport:
    """Does what `predict` does. With `convert`, the report's rows hold only what that makes of each array.

    `scratch` holds the images that were in memory. No later call could know them again, so nothing is kept for one.
    """
    started = time.perf_counter()
    engine, table = artefact_at(engine, backend), None if out is None else Path(out)
    paths = list(images)
    if update and scratch:
        raise BadInput("`update` knows an image by its file, and these are in memory. Leave it out.")
    require_decoder(decode)
    if table:
        check_destination(table)
        protect_inputs([engine, manifest_path(engine), *paths], [table, journal_path(table)])
    if update and not is_parquet(table):
        raise BadInput("`update` needs an `out` that ends in .parquet, as only such a table records what made it.")
    if ray is not None and device:
        raise BadInput("`ray` uses every GPU, so it takes no `device`. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    loading_checks_it = ray is None and engine.is_file() and manifest_path(engine).is_file()  # so hash it only once
    manifest = parse_manifest(manifest_path(engine)) if loading_checks_it else read_manifest(engine)
    answers, wants_embedding = Answers(engine, manifest), bool(table) or normalize
    columns = choose_columns(
        manifest, answers, outputs, top_k=top_k, wants_embedding=wants_embedding, maps=maps, plot=plot
    )
    check_folders(columns.files, paths)
    check_row_size(columns, table)
    if normalize and "embedding" not in columns.names:
        raise BadInput("`normalize` applies to the model's embedding, which is not among these `outputs`.")
    job = PredictJob(
        engine=engine,
        manifest=manifest,
        columns=columns,
        normalize=normalize,
        backend=backend_named(backend),
        device=device,
        decode=decode,
        threshold=_threshold(manifest, answers, columns, threshold),
        size=_size(manifest, size),
        table=table,
    )
    origin = origin_of(job, column, table)
    beside = table or (columns.files[0].folder / ".predict" if columns.files else None)
    beside = None if scratch else beside
    with open_journal(beside, journal_settings(job, origin)) as journal, open_folders(columns.files) as folders:
        job = replace(job, folders=folders)
        whole_shards: list[str] = []
        with progress.task("Listing images"):
            journal.set_files(_titled(entry, scratch) for entry in _entries(job, paths, column, whole_shards))
        _check_names(journal, folders)
        if update and table and table.exists():
            earlier = open_table(table, columns, origin, same_model=released_hash(job))
            with progress.task(f"Reading {table}"), earlier as (recorded, rows):
                Update(table, journal, paths, whole_shards).take(rows, recorded, partial(_answers, job, ray))
        if columns.files:
            journal.forget(folders.hold)
        files, resumed = journal.progress()
        if resumed:
            progress.inform(f"Resuming: {resumed:,} of {files:,} files are done.")
        batch = manifest.batch
        if (manifest.plan or (job.backend and job.backend.builder)) and batch.opt < batch.max < files - resumed:
            progress.note(
                f"Running at batch {batch.opt}, which the plan is tuned for. "
                f"A large GPU is faster with one built with `opt_batch={batch.max}`."
            )
        with closing(_run(job, journal.unfinished(), files - resumed, ray)) as batches:
            failed, backends = _record(batches, journal, files, resumed, skip_bad=skip_bad, resumable=bool(beside))
        if table:
            _write(table, journal, columns, origin)
        return PredictReport(
            files=files,
            failed=failed,
            resumed=resumed,
            backends=backends,
            scoring=manifest.architecture.scoring,
            out=table,
            rows=None if table else [columns.plain(row, convert) for row in journal.rows()],
            seconds=time.perf_counter() - started,
        )


def _threshold(manifest: Manifest, answers: Answers, columns: Columns, asked: float | None) -> float | None:
    """Returns the library's default as a number, so that spelling it out makes the same table."""
    if columns.detector is None:
        if asked is not None:
            raise BadInput("`threshold` is for a detector's boxes, and these `outputs` have none. Leave it out.")
        return None
    answers.detect(asked, columns.detector)  # raises for a wrong one
    decoding = manifest.specs[columns.detector].decoding
    assert decoding is not None
    return float(decoding.threshold if asked is None else asked)


def _size(manifest: Manifest, asked: Any) -> tuple[int, ...] | None:
    size = parse_size(asked) if isinstance(asked, str) else asked
    if with_size(manifest.preprocessing, size) == manifest.preprocessing:
        return None
    return tuple(map(int, np.atleast_1d(size)))


def _check_names(journal: Journal, folders: Folders) -> None:
    if folders.ignore_case() and (twins := journal.twins_by_case()):
        raise BadInput(
            f"{twins[0]} and {twins[1]} differ only in case, and would share a file on a disk that ignores it.\n"
            "Rename one of them, or write to another disk."
        )


def _entries(job: PredictJob, paths: Sequence[StrPath], column: str | None, whole_shards: list[str]) -> Iterator[Entry]:
    """Yields every image, and adds each shard that has no damage to `whole_shards`."""
    replaced = [job.table] if job.table and job.table.exists() else []
    arrays = job.manifest.preprocessing.is_deep
    for path in list_files(paths, column, arrays):
        protect_inputs([path], replaced)
        is_whole = is_shard(path)
        for entry in entries_of(path, column, arrays):
            check_outside(job.columns.files, entry.path)
            is_whole = is_whole and entry.part != DAMAGE
            yield entry
        if is_whole:
            whole_shards.append(path)


def _titled(entry: Entry, scratch: Path | None) -> Entry:
    return entry._replace(name=Path(entry.path).stem) if scratch and Path(entry.path).parent == scratch else entry


def _answers(job: PredictJob, ray: str | None, files: list[File]) -> dict[int, Answer]:
    with closing(_run(job, files, len(files), ray)) as batches:
        return {position: answer for batch in batches for position, answer in batch.answers}


def _write(table: Path, journal: Journal, columns: Columns, origin: Origin) -> None:
    try:
        with progress.task(f"Writing {table}"):
            write_table(table, journal.rows(), columns, origin)
    except MachineLacks as error:
        if not isinstance(error.__cause__, OSError) or not journal.has_answers():
            raise
        raise MachineLacks(
            f"Cannot write {table}: {error.__cause__.strerror}.\n"
            f"The finished work is kept. Make room and run the same command again, or move {journal_path(table)}* to "
            f"another folder and point `out` at {table.name} in that folder."
        ) from error


def _run(job: PredictJob, files: Iterable[File], count: int, ray: str | None) -> Generator[AnsweredBatch, None, None]:
    if not count:
        return
    if job.columns.files:
        files = map(job.folders.named, files)
    if ray is None:
        with closing(Worker(job)) as worker:
            yield from worker.run(files)
    else:
        from vit_deploy.bulk.ray_job import run_on_ray

        with closing(run_on_ray(ray, job, files, count)) as batches:
            for backend, answers in batches:  # with the files of workers that cannot reach the folders
                yield AnsweredBatch(backend, [(position, job.folders.stored(each)) for position, each in answers])


def _record(
    batches: Iterable[AnsweredBatch], journal: Journal, files: int, resumed: int, *, skip_bad: bool, resumable: bool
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
