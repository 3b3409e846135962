"""From a library's model, named or loaded, to a `Checkpoint`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest, SourceCheck
from vit_deploy.artefact.spec import HEAD_INPUTS, Source
from vit_deploy.errors import BadInput, CheckFailed, MachineLacks
from vit_deploy.reference import heads, origins, runs
from vit_deploy.reference.assemble import assemble, check_size
from vit_deploy.reference.checkpoint import Checkpoint, limit_threads
from vit_deploy.reference.class_names import read_class_names
from vit_deploy.reference.description import pair, settings
from vit_deploy.reference.families import makers
from vit_deploy.reference.libraries.model import Weights
from vit_deploy.reference.loaded import from_loaded
from vit_deploy.reference.origins import Origin, Size
from vit_deploy.reference.preprocessing import Given
from vit_deploy.reference.reading import OwnWeights, folder_of, read
from vit_deploy.reference.repository import Config, Folder, NotFound
from vit_deploy.reference.source_check import check_source
from vit_deploy.reference.unwrap import some
from vit_deploy.reference.vit import ViT
from vit_deploy.reference.weights import has_usual_name
from vit_deploy.reference.zero_shot import checked_templates, with_labels
from vit_deploy.sources import imagenet
from vit_deploy.system.files import StrPath, printable

GivenWeights = StrPath | Mapping[str, Any] | None


@dataclass(frozen=True)
class _Request:
    origin: Origin
    weights: OwnWeights
    class_names: StrPath | Sequence[str] | None = None
    size: Size | None = None
    head_input: str | None = None
    preprocessor_changes: Config = field(default_factory=dict)
    own_preprocessing: bool = False

    @property
    def has_bare_weights(self) -> bool:
        """The user's own, with no config saved beside them."""
        return self.weights is not None and not self.origin.own_config


def load_from_library(
    model: StrPath | torch.nn.Module,
    *,
    weights: GivenWeights = None,
    class_names: StrPath | Sequence[str] | None = None,
    size: Size | None = None,
    head_input: str | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    zero_shot: StrPath | Sequence[str] | None = None,
    templates: str | Sequence[str] | None = None,
) -> Checkpoint:
    """`model` is a preset, a preset file, a folder, a Hub id, a library's name for an architecture, or a library's
    loaded model, which is left unchanged. Raises if that library runs it differently.
    """
    labels = None if zero_shot is None else read_class_names(zero_shot)
    templates = checked_templates(templates, labels) if labels else ()
    given = None if preprocessing is None else settings(dict(preprocessing), Given, "`preprocessing`")
    request = _resolve(model, weights)
    request = replace(request, head_input=request.head_input if head_input is None else head_input)
    if request.head_input not in (None, *HEAD_INPUTS):
        raise BadInput(f"`head_input` cannot be {request.head_input!r}. Choose from {', '.join(HEAD_INPUTS)}.")
    class_names = request.class_names if class_names is None else class_names
    names = None if class_names is None else read_class_names(class_names)
    if given and given.size and size is not None and pair(size) != pair(given.size):
        raise BadInput("`size` and the size in `preprocessing` differ. Give one of them.")
    size = pair(given.size) if given and given.size else request.size if size is None else pair(size)
    if size is not None:
        check_size(request.origin.description.architecture, size)
    usual = partial(request.origin.preprocessing, size)
    recipe, request = given.over(usual) if given else usual(), replace(request, own_preprocessing=given is not None)
    if request.origin.description.grey and len(set(zip(recipe.mean, recipe.std, strict=True))) > 1:
        raise BadInput(
            f"The model takes one channel, and its preprocessing has three: mean {recipe.mean}, std {recipe.std}.\n"
            "Pass `preprocessing` with the one mean and std that it was trained with."
        )
    vit, source, for_library = _load(request, recipe.size)
    checkpoint = Checkpoint(
        vit, recipe, _labels(vit.arch.classes or 0, names, request), source, grey=request.origin.description.grey
    )
    checked = _checked(checkpoint, request, for_library, compare_names=names is None)
    if checked.mismatch:
        cure = (
            "A layer, hook or setting that was changed after loading cannot be exported. Undo that change."
            if isinstance(model, torch.nn.Module)
            else "A setting of its configs is read differently here. Please report it, with those files."
        )
        raise CheckFailed(f"Our reading of this model {checked}. Nothing was exported.\n{cure}")
    if checked.not_checked:
        progress.note(f"The model was {checked}.")
    if labels:
        checkpoint = with_labels(checkpoint, request.origin.library, for_library, labels, templates)
        checked = replace(checked, compared=(*checked.compared, "zero-shot logits"))
    return replace(checkpoint, source_check=checked)


def reload_from_library(
    manifest: Manifest,
    *,
    model: StrPath | torch.nn.Module | None = None,
    weights: GivenWeights = None,
    check: bool = True,
) -> Checkpoint:
    """The model that an artefact was exported from. `model` and `weights` say where it is, if it has moved.

    With `check`, its `source_check` says whether its own library agrees with the manifest's reading of it.
    """
    recorded = manifest.source
    cure = "Say where it is with `model`, and `weights` if it had its own."
    if model is not None:
        request = _resolve(model, weights, recorded)
    elif recorded.model is None:
        raise MachineLacks(f"This artefact was exported from a model in memory.\n{cure}")
    else:
        try:
            request = _resolve(recorded.model, weights, recorded)
        except NotFound as error:
            raise MachineLacks(f"The original model, {recorded.model}, is not to be had here.\n{cure}") from error

    request = replace(request, head_input=recorded.head_input, own_preprocessing=recorded.own_preprocessing)
    find_head = bool(manifest.architecture.classes) and not recorded.templates
    vit, source, for_library = _load(request, manifest.preprocessing.size, find_head=find_head)
    require_same_weights(source, recorded)
    for setting in ("heads", "activation", "norm_eps", "rotary"):  # the hash cannot show these
        now, then = getattr(vit.arch, setting), getattr(manifest.architecture, setting)
        if now != then:
            raise BadInput(f"The model's config has changed since the export: {setting} is {now}, and was {then}.")
    vit.arch = replace(vit.arch, scoring=manifest.architecture.scoring)
    checkpoint = Checkpoint(vit, manifest.preprocessing, manifest.labels, source)
    if check:
        names = bool(manifest.source_check and "class names" in manifest.source_check.compared)
        checked = _checked(checkpoint, request, for_library, compare_names=names)
        if checked.mismatch and "pixels" not in checked.compared and recorded.preprocessor_changes is None:
            checked = SourceCheck(
                not_checked=f"it {checked}. That is a fault unless a preset file changed its preprocessing, which the "
                "release that exported it did not record. Export it again to know"
            )
        checkpoint = replace(checkpoint, source_check=checked)
    if recorded.templates:
        return with_labels(checkpoint, request.origin.library, for_library, manifest.labels, recorded.templates)
    return checkpoint


def require_same_weights(source: Source, recorded: Source) -> None:
    if source.weight_hash != recorded.weight_hash:
        raise BadInput(
            f"These are not the weights that the artefact was exported from: their hash is {source.weight_hash[:12]}, "
            f"and the manifest has {recorded.weight_hash[:12]}.\nGive the original with `model` and `weights`."
        )


def _resolve(model: StrPath | torch.nn.Module, weights: GivenWeights, recorded: Source | None = None) -> _Request:
    if isinstance(model, torch.nn.Module):
        return _Request(from_loaded(model), existing_weights(weights))
    if not isinstance(model, str | os.PathLike):
        hint = " Pass a state dict as weights, with the model that it fits." * isinstance(model, Mapping)
        raise BadInput(f"The model must be a name, a path or a loaded model, not a {type(model).__name__}.{hint}")
    preset, preset_file = origins.as_preset(model)
    if recorded and recorded.preprocessor_changes and not preset.preprocessor:
        preset = msgspec.structs.replace(preset, preprocessor=recorded.preprocessor_changes)
    own = existing_weights(preset.weights if weights is None else weights)
    with_configs = folder_of(own) if isinstance(own, Path) and (own.is_dir() or has_usual_name(own)) else None
    is_recorded = recorded is not None and recorded.model in (preset.source, str(preset_file))
    origin = origins.from_preset(preset, recorded.revision if recorded and is_recorded else None, with_configs)
    if isinstance(own, Path):
        named = origin.repository.path if isinstance(origin.repository, Folder) else None
        runs.note_configs_beside(own, taken=with_configs is not None, model_folder=named)
    if preset.config:  # only the file can make this model again
        origin = replace(origin, name=str(preset_file))
    return _Request(origin, own, preset.class_names, preset.image_size, preset.head_input, preset.preprocessor)


def existing_weights(weights: GivenWeights) -> OwnWeights:
    if weights is None or isinstance(weights, Mapping):
        return weights
    if not isinstance(weights, str | os.PathLike):
        raise BadInput(f"The weights must be a path or a state dict, not a {type(weights).__name__}.")
    path = Path(weights).expanduser()
    if not path.exists():
        raise BadInput(f"There is no weights file or folder {path}.")
    # Links stay: a file in the Hub's cache is one, beside its configs.
    return runs.checkpoint_in(Path(os.path.normpath(path.absolute())))


def _load(request: _Request, size: Size, *, find_head: bool = True) -> tuple[ViT, Source, Weights | str]:
    """The last is what the model's library is to open, or why none can."""
    limit_threads()
    origin, head_input = request.origin, request.head_input
    usual = heads.with_pooler(origin.description, head_input)
    check_size(usual.architecture, size)
    with progress.task("Loading the weights"):
        reading = read(origin, usual, request.weights, head_input, find_head=find_head)
        is_loaded = origin.name is None and request.weights is None  # then its head runs, whatever it is called
        defined = usual.defines_head and (is_loaded or not (request.has_bare_weights or reading.own_head))
        projected = "projection.weight" in reading.tensors.values
        description = heads.settle_head(usual, reading.tensors, head_input, defined=defined, own=reading.own_head)
        vit, weight_hash, stored_size = assemble(makers.settle(description, reading.tensors), reading.tensors, size)
    source = Source(
        model=origin.name and printable(origin.name),
        family=description.family,
        revision=origin.revision,
        weights_file=printable(str(request.weights)) if isinstance(request.weights, Path) else None,
        weights_in_memory=isinstance(request.weights, Mapping),
        head_input=head_input,
        preprocessor_changes=request.preprocessor_changes,
        own_preprocessing=request.own_preprocessing,
        weight_hash=weight_hash,
    )
    as_the_library_has_it = description.architecture == usual.architecture and not (reading.own_head or projected)
    for_library = Weights(
        arch=vit.arch,
        stored_size=stored_size,
        tensors=None if is_loaded else reading.unwrapped,
        adapter=reading.adapter,
        library_head=defined or as_the_library_has_it,
        own_preprocessing=request.own_preprocessing,
        grey=description.grey,
    )
    return vit, source, reading.no_library or for_library


def _checked(checkpoint: Checkpoint, request: _Request, weights: Weights | str, *, compare_names: bool) -> SourceCheck:
    if isinstance(weights, str):
        return SourceCheck(not_checked=weights)
    origin = request.origin
    return check_source(checkpoint, origin.library, weights, origin.preprocessing, compare_names=compare_names)


def _labels(classes: int, given: tuple[str, ...] | None, request: _Request) -> tuple[str, ...]:
    if given is not None:
        if not classes:
            raise BadInput("Class names were given, but the model has no classification head.")
        if len(given) != classes:
            raise BadInput(
                f"The head has {classes} classes, but {len(given)} names were given: {some(map(repr, given))}."
            )
        return given
    description = request.origin.description
    if classes and len(description.labels) == classes:
        if request.has_bare_weights:
            progress.note(
                f"Assuming that the head's classes are those of `model`: {some(description.labels, 3)}. "
                "If not, pass `class_names`."
            )
        return description.labels
    if description.imagenet and (known := imagenet.classes(classes)):
        progress.note(
            f"Assuming that the head's {classes:,} classes are ImageNet's, as timm's tag says. "
            "If not, pass `class_names`."
        )
        return tuple(known.values())
    if classes:
        with_timm = " For ImageNet's names, install timm." * (description.imagenet and not find_spec("timm"))
        progress.note(
            f"The head's {classes} classes have no names, so they are numbered. "
            f"Name them with `class_names`.{with_timm}"
        )
    return tuple(map(str, range(classes)))
