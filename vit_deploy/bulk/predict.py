"""Prediction for files and folders: in this process or on Ray, to a table or to the caller."""

import hashlib
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest, manifest_path, parse_manifest, read_manifest
from vit_deploy.artefact.outputs import Scoring
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.bulk.journal import Journal, journal_path, open_journal
from vit_deploy.bulk.rows import Answer, Columns, Entry, File
from vit_deploy.bulk.shards import DAMAGE, entries_of, is_shard, list_files
from vit_deploy.bulk.tables import Origin, check_destination, check_row_size, is_parquet, open_table, write_table
from vit_deploy.bulk.update import Update
from vit_deploy.bulk.worker import AnsweredBatch, PredictJob, Worker
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.runtime.loading import backend_named
from vit_deploy.runtime.model import require_count
from vit_deploy.runtime.preprocessor import require_decoder
from vit_deploy.system.files import StrPath, protect_inputs, read_text, sha256_of

_FIRST_PREPROCESSING = ("size", "resize_to", "keep_aspect", "crop_rounding", "interpolation", "mean", "std")


@dataclass(frozen=True, kw_only=True)
class PredictReport:
    files: int
    failed: int  # rows that hold an error
    resumed: int  # files that an earlier run had finished, those that `update` reused included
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
    outputs: str | Sequence[str] | None = None,
    normalize: bool = False,
    update: bool = False,
) -> PredictReport:
    """Classify or embed files, folders and shards, into `rows` or into `out`: a .parquet, .jsonl or .csv file.

    `column` names the images' column in Parquet files, and `outputs` the model's outputs to keep.
    `normalize` gives embeddings unit length. `update` reuses the rows of `out` for files that have not changed,
    and keeps those of images that are not named.
    Finished work is kept beside `out`, and the same call carries on after any interruption.
    """
    return predict_as(None, **locals())


def predict_as(
    convert: Callable[[np.ndarray], Any] | None,
    engine: StrPath,
    images: StrPath | Iterable[StrPath],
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
) -> PredictReport:
    """Does what `predict` does. With `convert`, the report's rows hold only what that makes of each array."""
    started = time.perf_counter()
    engine, table = Path(engine), None if out is None else Path(out)
    paths = [images] if isinstance(images, str | os.PathLike) else list(images)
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
    columns = _columns(manifest, outputs, top_k, wants_embedding=bool(table) or normalize)
    check_row_size(columns, table)
    if normalize and "embedding" not in columns.names:
        raise BadInput("`normalize` applies to the output named embedding, which is not among these `outputs`.")
    job = PredictJob(
        engine=engine,
        manifest=manifest,
        columns=columns,
        normalize=normalize,
        backend=backend_named(backend),
        device=device,
        decode=decode,
    )
    origin = _origin(job, column)
    with open_journal(table, _journal_settings(job, origin)) as journal:
        whole_shards: list[str] = []
        with progress.task("Listing images"):
            journal.set_files(_entries(paths, column, table, whole_shards))
        if update and table and table.exists():
            earlier = open_table(table, columns, origin, same_model=_released_hash(job))
            with progress.task(f"Reading {table}"), earlier as (recorded, rows):
                Update(table, journal, paths, whole_shards).take(rows, recorded, partial(_answers, job, ray))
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
            failed, backends = _record(batches, journal, files, resumed, skip_bad=skip_bad, resumable=bool(table))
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


def _columns(manifest: Manifest, asked: str | Sequence[str] | None, top_k: int, *, wants_embedding: bool) -> Columns:
    """Chooses the outputs: those asked for, or else the predictions and the embedding, or else all that there are."""
    require_count("`top_k`", top_k)
    offered = {output.name: output for output in manifest.output_tensors}
    logits = manifest.specs.get("logits")
    classes = logits.shape[0] if logits and logits.scoring else 0
    if asked is not None:
        names = {str(name).strip() for name in (asked.split(",") if isinstance(asked, str) else asked)}
        if not names or names - offered.keys():
            raise BadInput(f"`outputs` cannot be {asked!r}. Choose from {', '.join(offered)}.")
        classes = classes if "logits" in names else 0
    elif classes or "embedding" in offered:
        names = {"embedding"} if wants_embedding or not classes else set()
        if others := [name for name in offered if name != "embedding" and not (classes and name == "logits")]:
            progress.note(f"The model also gives {', '.join(others)}. `outputs` chooses which to keep.")
    else:
        names = set(offered)
    return Columns(min(top_k, classes), tuple(output for name, output in offered.items() if name in names))


def _origin(job: PredictJob, column: str | None) -> Origin:
    """Returns all that decides a row besides its image. A graph and the plans built from it count as one model."""
    manifest = job.manifest
    return {
        "model": _model_hash(manifest, _settings_of(manifest.preprocessing)),
        "scoring": manifest.architecture.scoring if job.columns.top_k else "",
        "top_k": str(job.columns.top_k),
        "outputs": ",".join(job.columns.names),
        "normalize": str(job.normalize).lower(),
        "decode": job.decode,
        "column": column or "",
    }


def _model_hash(manifest: Manifest, preprocessing: dict[str, Any]) -> str:
    return hashlib.sha256(msgspec.json.encode([manifest.graph_hash, preprocessing, manifest.labels])).hexdigest()


def _released_hash(job: PredictJob) -> str:
    """Older tables hashed just the settings that the manifest spells out, and it may leave out a default."""
    written = msgspec.json.decode(read_text(manifest_path(job.engine)))
    return _model_hash(job.manifest, written["preprocessing"])


def _settings_of(preprocessing: Preprocessing) -> dict[str, Any]:
    """A setting that later releases added counts only away from its default, so that a model keeps its hash."""
    settings = {name: getattr(preprocessing, name) for name in _FIRST_PREPROCESSING}
    for field in fields(preprocessing):
        if (value := getattr(preprocessing, field.name)) != field.default:
            settings[field.name] = value
    return settings


def _journal_settings(job: PredictJob, origin: Origin) -> dict[str, str]:
    """Returns the origin as journals have always held it: by the manifest's hash, and with defaults left empty."""
    usual = {"outputs": ("", "embedding"), "normalize": ("false",), "decode": ("exact",), "column": ()}
    options = {f"`{name}`": "" if origin[name] in defaults else origin[name] for name, defaults in usual.items()}
    return {"model": sha256_of(manifest_path(job.engine)), "--top-k": origin["top_k"], **options}


def _entries(
    paths: Sequence[StrPath], column: str | None, table: Path | None, whole_shards: list[str]
) -> Iterator[Entry]:
    """Yields every image, and adds each shard that has no damage to `whole_shards`."""
    replaced = [table] if table and table.exists() else []
    for path in list_files(paths, column):
        protect_inputs([path], replaced)
        is_whole = is_shard(path)
        for entry in entries_of(path, column):
            is_whole = is_whole and entry.part != DAMAGE
            yield entry
        if is_whole:
            whole_shards.append(path)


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
    if ray is None:
        with closing(Worker(job)) as worker:
            yield from worker.run(files)
    else:
        from vit_deploy.bulk.ray_job import run_on_ray

        yield from run_on_ray(ray, job, files, count)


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
