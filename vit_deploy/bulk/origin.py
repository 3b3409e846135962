"""All that decides a row besides its image. Tables and journals record it, so that unlike rows are never mixed."""

import hashlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec

from vit_deploy.artefact.manifest import Manifest, manifest_path
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.bulk.tables import Origin, seen_from
from vit_deploy.bulk.worker import PredictJob
from vit_deploy.system.files import read_text, sha256_of

_FIRST_PREPROCESSING = ("size", "resize_to", "keep_aspect", "crop_rounding", "interpolation", "mean", "std")


def origin_of(job: PredictJob, column: str | None, table: Path | None) -> Origin:
    """A graph and the plans built from it count as one model. A key that is left out counts as empty."""
    manifest, columns = job.manifest, job.columns
    origin = {
        "model": _model_hash(manifest, _settings_of(manifest.preprocessing)),
        "scoring": manifest.architecture.scoring if columns.top_k else "",
        "top_k": str(columns.top_k),
        "outputs": ",".join(columns.names),
        "normalize": str(job.normalize).lower(),
        "decode": job.decode,
        "column": column or "",
    }
    if job.threshold is not None:
        origin["threshold"] = repr(job.threshold)
    if job.size:
        origin["size"] = "x".join(map(str, job.size))
    read = {columns.detector, *(name for file in columns.files for name in file.outputs)}
    if columns.embedding != "embedding" and "embedding" in columns.names:
        read.add(columns.embedding)
    if specs := [spec for name, spec in manifest.specs.items() if name in read]:  # no checksum of a graph covers them
        meanings = [(spec.name, spec.kind, spec.labels, spec.decoding) for spec in specs]
        origin["decoding"] = hashlib.sha256(msgspec.json.encode(meanings)).hexdigest()
    return origin | {file.option: seen_from(table, file.real) if table else "" for file in columns.files}


def journal_settings(job: PredictJob, origin: Origin) -> dict[str, str]:
    """Returns the origin as journals have always held it: by the manifest's hash, and with defaults left empty."""
    usual = {"outputs": ("", "embedding"), "normalize": ("false",), "decode": ("exact",), "column": ()}
    options = {f"`{name}`": "" if origin[name] in defaults else origin[name] for name, defaults in usual.items()}
    options |= {f"`{name}`": origin.get(name, "") for name in ("threshold", "size")}
    # The folders may change, since a file that is not found in them is made again.
    options |= {f"`{name}`": "yes" if name in origin else "" for name in ("maps", "plot")}
    return {"model": sha256_of(manifest_path(job.engine)), "--top-k": origin["top_k"], **options}


def released_hash(job: PredictJob) -> str:
    """Older tables hashed just the settings that the manifest spells out, and it may leave out a default."""
    written = msgspec.json.decode(read_text(manifest_path(job.engine)))
    return _model_hash(job.manifest, written["preprocessing"])


def _model_hash(manifest: Manifest, preprocessing: dict[str, Any]) -> str:
    return hashlib.sha256(msgspec.json.encode([manifest.graph_hash, preprocessing, manifest.labels])).hexdigest()


def _settings_of(preprocessing: Preprocessing) -> dict[str, Any]:
    """A setting that later releases added counts only away from its default, so that a model keeps its hash."""
    settings = {name: getattr(preprocessing, name) for name in _FIRST_PREPROCESSING}
    for field in fields(preprocessing):
        if (value := getattr(preprocessing, field.name)) != field.default:
            settings[field.name] = value
    return settings
