"""What a job's rows hold, chosen by what the model's outputs mean and by what was asked for."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.bulk.rows import Columns, FileColumn
from vit_deploy.errors import BadInput
from vit_deploy.runtime.answers.choice import Answers
from vit_deploy.runtime.model import require_count
from vit_deploy.system.files import StrPath

_SUFFIXES = {"segmentation": ".png", "depth": ".npy"}


def choose_columns(
    manifest: Manifest,
    answers: Answers,
    asked: str | Sequence[str] | None,
    *,
    top_k: int,
    wants_embedding: bool,
    maps: StrPath | None,
    plot: StrPath | None,
) -> Columns:
    """Takes the outputs that are asked for, or else the answers and the embedding, or else all that there are."""
    require_count("`top_k`", top_k)
    specs, embedding = manifest.specs, _embedding_of(manifest)
    classes = specs["logits"].shape[0] if "logits" in specs and specs["logits"].scoring else 0
    detectors, mapped = answers.outputs_for("detect"), [name for name in specs if specs[name].kind in _SUFFIXES]
    has_files = maps is not None or plot is not None
    if asked is not None:
        names = {str(name).strip() for name in (asked.split(",") if isinstance(asked, str) else asked)}
        if not names or names - specs.keys():
            raise BadInput(f"`outputs` cannot be {asked!r}. Choose from {', '.join(specs)}.")
        classes = classes if "logits" in names else 0
        detectors = [name for name in detectors if name in names]
    elif classes or detectors or embedding or has_files:
        names = {embedding} if embedding and (wants_embedding or not (classes or detectors or has_files)) else set()
        read = [*detectors, *(mapped if has_files else ())]
        used = {embedding, "logits" if classes else None, *read, *(_paired(manifest, name) for name in read)}
        if (others := [name for name in specs if name not in used]) and (classes or read or names):
            progress.note(f"The model also gives {', '.join(others)}. `outputs` chooses which to keep.")
    else:
        names = set(specs)
    if len(detectors) > 1:
        raise BadInput(f"The model has several sets of boxes: {', '.join(detectors)}.\nName one in `outputs`.")
    if mapped and asked is None and not has_files:
        progress.note("For a mask or a depth map at each image's own size, add `maps`. To look at them, add `plot`.")
    columns = Columns(
        min(top_k, classes),
        tuple(output for output in manifest.output_tensors if output.name in names),
        embedding=embedding,
        detector=detectors[0] if detectors else None,
    )
    files = _map_files(manifest, mapped, maps) if maps is not None else []
    if plot is not None:
        files.append(_file_column("plot", "plot", plot, ".jpg", _drawn(columns, mapped, answers)))
    return replace(columns, files=tuple(files))


def _embedding_of(manifest: Manifest) -> str | None:
    """Formats 1 to 3 record no kinds, and their tables took an output of that name whatever its shape."""
    named = manifest.specs.get("embedding")
    spec = manifest.embedding or (named if named and not named.kind_is_known else None)
    return spec.name if spec else None


def _paired(manifest: Manifest, name: str) -> str | None:
    decoding = manifest.specs[name].decoding
    return decoding.paired if decoding else None


def _map_files(manifest: Manifest, mapped: list[str], folder: StrPath) -> list[FileColumn]:
    if not mapped:
        offered = "; ".join(f"{name} is {spec}" for name, spec in manifest.specs.items())
        raise BadInput(
            f"`maps` is for masks and depth maps, and this model gives none: {offered}.\n"
            "For pictures, use `plot`. If an output is a map, export it again with `kind`."
        )
    files = []
    for number, name in enumerate(mapped, 1):
        suffix = _SUFFIXES[manifest.specs[name].kind]
        column, suffix = (f"map_{name}", f".{number}{suffix}") if len(mapped) > 1 else ("map", suffix)
        files.append(_file_column(column, "maps", folder, suffix, (name,)))
    return files


def _drawn(columns: Columns, mapped: list[str], answers: Answers) -> tuple[str, ...]:
    drawn = [*([columns.detector] if columns.detector else ()), *mapped, *(["logits"] if columns.top_k else ())]
    if drawn:
        return tuple(drawn)
    if not (tokens := answers.outputs_for("patches")):
        raise BadInput(
            "`plot` draws boxes, masks, depth, classes or patch features, and these `outputs` have none of them.\n"
            "For patch features, export with `outputs='embedding,tokens'` and `size='224..896'`."
        )
    chosen = [output.name for output in columns.outputs if output.name in tokens] or tokens
    for name in chosen:
        answers.patches(name)  # raises if they are no grid over the photograph
    return tuple(chosen)


def _file_column(name: str, option: str, folder: StrPath, suffix: str, outputs: tuple[str, ...]) -> FileColumn:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise BadInput(f"`{option}` is the folder to write to, not {folder!r}.")
    return FileColumn(name, option, Path(folder), Path(os.path.realpath(folder)), suffix, outputs)
