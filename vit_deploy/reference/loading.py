"""From what the user names, or what a manifest records, to a `Checkpoint`."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.spec import Architecture, names_code
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.reference.checkpoint import Checkpoint, limit_threads
from vit_deploy.reference.recognise import no_vit, recognise, require_one_answer_each, weight_hash
from vit_deploy.sources.opening import Request, open_source
from vit_deploy.sources.repository import NotFound
from vit_deploy.system.files import StrPath

_READS = {"cls": {"cls", "raw_cls"}, "mean": {"mean", "raw_mean"}}


def load_checkpoint(model: StrPath | nn.Module, **options: Any) -> Checkpoint:
    """The options are those of `Request`. Raises if the model cannot be run, or our pixels are not its own."""
    checkpoint = _load(Request(model=model, **options))
    assert checkpoint.source and checkpoint.source_check
    if checkpoint.source_check.mismatch:
        raise CheckFailed(
            f"Our reading of this model {checkpoint.source_check}. Nothing was exported.\n"
            "Say how images are prepared with `preprocessing`, and please report this with the model's configs."
        )
    if checkpoint.origin.head_input and not checkpoint.source.module.head:
        _require_head_input(checkpoint.model.arch, checkpoint.origin.head_input)
    if checkpoint.found and checkpoint.found.obstacle:
        progress.note(
            f"The model is traced whole, because {checkpoint.found.obstacle}. It gets every precision and check, but "
            "no token merging, 8-bit attention or exact rewrites."
        )
    return checkpoint


def reload_checkpoint(
    manifest: Manifest, *, model: StrPath | nn.Module | None = None, weights: StrPath | Mapping[str, Any] | None = None
) -> Checkpoint:
    """Returns the model that an artefact was exported from. `model` and `weights` say where it is, if it has moved."""
    recorded, arch = manifest.source, manifest.architecture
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
    request = Request(
        model=str(recorded.model) if model is None else model,
        weights=weights,
        size=manifest.preprocessing.size,
        head_input=recorded.head_input,
        preprocessing=asdict(manifest.preprocessing) if recorded.own_preprocessing else None,
        zero_shot=manifest.labels if recorded.templates and manifest.labels else None,
        templates=recorded.templates,
        projector=recorded.projector,
        outputs=manifest.outputs.names,
        recorded=recorded,
        exported_with=manifest.preprocessing,
        with_head=bool(arch.classes or manifest.outputs.module),
    )
    try:
        with progress.muted():  # the export has said all that there is to say
            checkpoint = _load(request)
    except NotFound as error:
        if model is not None:
            raise
        raise MachineLacks(f"The original model, {recorded.model}, is not to be had here.\n{cure}") from error
    return _as_exported(checkpoint, manifest)


def _load(request: Request) -> Checkpoint:
    limit_threads()
    source = open_source(request)
    if source.graph:
        require_one_answer_each(source)
        model, found, compared, digest = no_vit(source), None, ["outputs"], source.module_hash()
    else:
        with progress.task("Recognising the model's blocks"):
            found = recognise(source)
            if not found.has_ends or found.model.arch.traced_patches:
                require_one_answer_each(source)
        model, compared, digest = found.model, ["blocks"] * (not found.obstacle), weight_hash(source, found)
        compared += ["pooling", *["head"] * bool(source.labels)] if found.has_ends else ["outputs"]
        compared += ["zero-shot logits"] * bool(source.origin.templates)
    model.arch = replace(model.arch, scoring=source.scoring, classes=len(source.labels) or None)
    check, origin = source.check, replace(source.origin, weight_hash=digest)
    check = check if check.mismatch else replace(check, compared=(*check.compared, *compared))
    return Checkpoint(model, source.preprocessing, source.labels, origin, check, source.output_labels, source, found)


def _require_head_input(arch: Architecture, head_input: str) -> None:
    asked = [_READS.get(part, {arch.pool}) for part in head_input.split("+")]
    if len(asked) != len(arch.head_pools) or not all(map(set.__contains__, asked, arch.head_pools)):
        raise BadInput(
            f"This model's own class has its head read {' and '.join(arch.head_pools)}, not {head_input}.\n"
            "Leave `head_input` out: it is for a head of your own, in `weights`."
        )


def _as_exported(checkpoint: Checkpoint, manifest: Manifest) -> Checkpoint:
    assert checkpoint.source and checkpoint.source_check
    now, recorded, check = checkpoint.origin.weight_hash, manifest.source, checkpoint.source_check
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
    if check.mismatch and recorded.preprocessor_changes is None:
        reason = (
            f"it {check}. That is a fault unless a preset file changed its preprocessing, which the release that "
            "exported it did not record. Export it again to know"
        )
        check = replace(check, mismatch=None, not_checked=reason)
    return replace(checkpoint, labels=manifest.labels, source_check=check)
