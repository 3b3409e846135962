"""From what the user names, or what a manifest records, to a `Checkpoint`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest, SourceCheck
from vit_deploy.artefact.spec import Architecture, names_code
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.reference.checkpoint import Checkpoint, limit_threads
from vit_deploy.reference.exportable import require_one_answer_each
from vit_deploy.reference.ranges import recognise_range, with_free_sides
from vit_deploy.reference.recognise import Recognised, no_vit, recognise, weight_hash
from vit_deploy.sources.opening import open_source
from vit_deploy.sources.repository import NotFound
from vit_deploy.sources.request import Request
from vit_deploy.sources.source import Source
from vit_deploy.sources.weights.state_dicts import AVERAGED
from vit_deploy.system.files import StrPath, with_home

_READS = {"cls": {"cls", "raw_cls"}, "mean": {"mean", "raw_mean"}}


def load_checkpoint(model: StrPath | nn.Module, **options: Any) -> Checkpoint:
    """The options are those of `Request`. Raises if the model cannot be run, or a fact about it is missing."""
    checkpoint = _load(Request(model=model, **options))
    assert checkpoint.source
    if checkpoint.origin.head_input not in (None, "none") and not checkpoint.source.module.head:
        _require_head_input(checkpoint.model.arch, str(checkpoint.origin.head_input))
    if checkpoint.found and checkpoint.found.obstacle:
        progress.note(
            f"The model is traced whole, because {checkpoint.found.obstacle}. It gets every precision and check, but "
            "no token merging, 8-bit attention or exact rewrites."
        )
    return checkpoint


def reload_checkpoint(
    manifest: Manifest,
    *,
    model: StrPath | nn.Module | None = None,
    weights: StrPath | Mapping[str, Any] | None = None,
    preprocessing: Any = None,
) -> Checkpoint:
    """Returns the model that an artefact was exported from. `model` and `weights` say where it is, if it has moved."""
    recorded = manifest.source
    recorded = replace(recorded, model=with_home(recorded.model), weights_file=with_home(recorded.weights_file))
    cure = "Say where it is with `model`, and `weights` if it had its own."
    if model is None and names_code(recorded.model):
        raise MachineLacks(
            f"This artefact was exported from {recorded.model}, and code is never run because a manifest names it.\n"
            f"If you trust it, pass `model='{recorded.model}'`."
        )
    if weights is None and recorded.weights_in_memory:
        raise MachineLacks("This artefact was exported from weights in memory.\nGive them with `weights`.")
    if weights is None and recorded.weights_file and Path(recorded.weights_file).exists():
        weights = recorded.weights_file
    elif weights is None and recorded.weights_file and model is None:
        raise MachineLacks(f"The original weights, {recorded.weights_file}, are not here.\nGive them with `weights`.")
    if model is None and recorded.model is None:
        raise MachineLacks(f"This artefact was exported from a model in memory.\n{cure}")
    request = _request_for(manifest, str(recorded.model) if model is None else model, weights, preprocessing)
    try:
        with progress.muted():  # the export has said all that there is to say
            checkpoint = _load(request)
    except NotFound as error:
        if model is not None:
            raise
        raise MachineLacks(f"The original model, {recorded.model}, is not to be had here.\n{cure}") from error
    return _as_exported(checkpoint, manifest)


def _request_for(manifest: Manifest, model: StrPath | nn.Module, weights: Any, preprocessing: Any) -> Request:
    """What the user gave the export is given again, and the rest is read again."""
    recorded, specs, has_kinds = manifest.source, manifest.specs.values(), manifest.format_version >= 4
    names = {
        spec.name: spec.labels for spec in specs if spec.labels and (spec.name != "logits" or recorded.own_class_names)
    }
    return Request(
        model=model,
        weights=weights,
        weights_key=recorded.weights_key if has_kinds else AVERAGED,
        class_names=names if names and not recorded.templates else None,
        size=manifest.preprocessing.size,
        head_input=recorded.head_input,
        preprocessing=preprocessing,
        kind=recorded.kinds if has_kinds else {spec.name: spec.kind for spec in specs if spec.scoring},
        zero_shot=manifest.labels if recorded.templates and manifest.labels else None,
        templates=recorded.templates,
        projector=recorded.projector,
        outputs=manifest.outputs.names,
        exported=manifest,
    )


def _load(request: Request) -> Checkpoint:
    limit_threads()
    source = open_source(request)
    logits = source.outputs.get("logits")
    head = logits if logits and logits.scoring else None
    if source.graph:
        require_one_answer_each(source, request.outputs)
        model, found, digest = no_vit(source), None, source.module_hash()
    else:
        with progress.task("Recognising the model's blocks"):
            found = recognise_range(source) if source.preprocessing.sizes else recognise(source)
            if not found.has_ends or found.model.arch.traced_patches:
                require_one_answer_each(source, request.outputs)
        model, digest = found.model, weight_hash(source, found)
    if source.preprocessing.sizes:
        source = with_free_sides(source, found)
    if head and head.scoring:
        model.arch = replace(model.arch, scoring=head.scoring, classes=head.classes)
    check = SourceCheck(library=source.library, compared=_compared(source, found))
    origin = replace(source.origin, weight_hash=digest)
    return Checkpoint(model, source.preprocessing, origin, check, source, found)


def _compared(source: Source, found: Recognised | None) -> tuple[str, ...]:
    parts = ["pixels"] if source.transform.reading else []
    if found and not found.obstacle:
        parts.append("blocks")
    if not (found and found.has_ends):
        parts.append("outputs")
    else:
        parts += ["pooling", "head"] if "logits" in source.outputs else ["pooling"]
    if source.origin.templates:
        parts.append("zero-shot logits")
    return tuple(parts)


def _require_head_input(arch: Architecture, head_input: str) -> None:
    asked = [_READS.get(part, {arch.pool}) for part in head_input.split("+")]
    if len(asked) != len(arch.head_pools) or not all(map(set.__contains__, asked, arch.head_pools)):
        raise BadInput(
            f"This model's own class has its head read {' and '.join(arch.head_pools)}, not {head_input}.\n"
            "Leave `head_input` out: it is for a head of your own, in `weights`."
        )


def _as_exported(checkpoint: Checkpoint, manifest: Manifest) -> Checkpoint:
    assert checkpoint.source
    now, recorded = checkpoint.origin.weight_hash, manifest.source
    # A later release may recognise more of a model than the one that exported it, and so hash other tensors.
    if recorded.weight_hash != now and recorded.weight_hash != checkpoint.source.module_hash():
        raise BadInput(
            f"These are not the weights that the artefact was exported from: their hash is {now[:12]}, "
            f"and the manifest has {recorded.weight_hash[:12]}.\nGive the original with `model` and `weights`."
        )
    for setting in ("heads", "activation", "norm_eps") if manifest.architecture.depth else ():  # no hash shows these
        is_now, was = getattr(checkpoint.model.arch, setting), getattr(manifest.architecture, setting)
        if is_now != was and checkpoint.model.arch.depth:
            raise BadInput(f"The model's config has changed since the export: {setting} is {is_now}, and was {was}.")
    if lacking := set(manifest.outputs.names) - {*checkpoint.source.shapes, *manifest.outputs.tapped.values()}:
        raise BadInput(f"The model has changed since the export, when it gave {', '.join(sorted(lacking))}.")
    return checkpoint
