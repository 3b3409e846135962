"""From what the user names to a `Checkpoint`: a library's model, or a module of their own around one."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vit_deploy import progress
from vit_deploy.artefact.manifest import Manifest, SourceCheck
from vit_deploy.artefact.spec import names_code
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.reference import own_module
from vit_deploy.reference.backbones import bare_backbone, find_backbone, has_own_layers
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.reference.class_names import read_class_names
from vit_deploy.reference.imported import imported, load_weights
from vit_deploy.reference.library_loading import (
    GivenWeights,
    existing_weights,
    load_from_library,
    reload_from_library,
    require_same_weights,
)
from vit_deploy.reference.loaded import unwrapped
from vit_deploy.reference.repository import Folder
from vit_deploy.reference.source_check import image_files, prepared
from vit_deploy.reference.weights import in_memory, read_file, read_repository
from vit_deploy.system.files import StrPath, printable


def load_checkpoint(model: StrPath | nn.Module, **options: Any) -> Checkpoint:
    """The options are those of `load_from_library`."""
    name = str(model) if names_code(model) else None
    model = imported(name) if name else model
    if isinstance(model, nn.Module) and has_own_layers(model):
        checkpoint = _load_own(model, **options)
    else:
        checkpoint = load_from_library(model, **options)
    return replace(checkpoint, source=replace(checkpoint.source, model=name)) if name else checkpoint


def reload_checkpoint(
    manifest: Manifest, *, model: StrPath | nn.Module | None = None, weights: GivenWeights = None, check: bool = True
) -> Checkpoint:
    """The model that an artefact was exported from. `model` and `weights` say where it is, if it has moved.

    With `check`, its `source_check` says whether its own library agrees with the manifest's reading of it.
    """
    recorded = manifest.source
    if model is None and names_code(recorded.model):
        raise MachineLacks(
            f"This artefact was exported from {recorded.model}, and code is never run because a manifest names it.\n"
            f"If you trust it, pass `model='{recorded.model}'`."
        )
    if weights is None and recorded.weights_in_memory:
        raise MachineLacks("This artefact was exported from weights in memory.\nGive them with `weights`.")
    if weights is None and recorded.weights_file:
        if Path(recorded.weights_file).exists():
            weights = recorded.weights_file
        elif model is None:
            raise MachineLacks(
                f"The original weights, {recorded.weights_file}, are not here.\nGive them with `weights`."
            )
    model = imported(str(model)) if names_code(model) else model
    if model is None or not manifest.outputs.module:
        return reload_from_library(manifest, model=model, weights=weights, check=check)
    if not isinstance(model, nn.Module) or not has_own_layers(model):
        raise BadInput("This artefact was exported from a module of your own.\nGive that as `model`, or module:name.")
    checkpoint = _load_own(model, weights=weights, preprocessing=asdict(manifest.preprocessing), quiet=True)
    require_same_weights(checkpoint.source, recorded)
    assert checkpoint.own is not None
    if len(checkpoint.own.shapes) != len(manifest.outputs.module.names):
        raise BadInput(f"The module has changed since the export, when it gave {', '.join(manifest.outputs.names)}.")
    return replace(checkpoint, labels=manifest.labels)


def _load_own(
    module: nn.Module,
    *,
    weights: GivenWeights = None,
    class_names: StrPath | Sequence[str] | None = None,
    size: tuple[int, int] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **for_library_models: Any,
) -> Checkpoint:
    if given := [option for option, value in for_library_models.items() if value]:
        raise BadInput(f"`{given[0]}` is not for a module of your own, whose forward makes the outputs. Leave it out.")
    names = None if class_names is None else read_class_names(class_names)
    module, own = own_module.private_copy(unwrapped(module)), existing_weights(weights)
    if isinstance(own, Path):
        load_weights(module, read_file(own) if own.is_file() else read_repository(Folder(own)))
    elif own is not None:
        load_weights(module, in_memory(own))
    path = find_backbone(module)
    checkpoint = load_from_library(bare_backbone(module, path), size=size, preprocessing=preprocessing)
    recipe = checkpoint.preprocessing
    with progress.task("Finding what the module reads"):
        pixel_values = torch.stack([prepared(file, recipe) for file in image_files(recipe, grey=checkpoint.grey)])
        cut = own_module.cut(module, path, checkpoint.model, pixel_values, grey=checkpoint.grey)
    if names and cut.unnamed:
        cut = replace(cut, reads=replace(cut.reads, names=("logits",)))
    checkpoint.model.arch = replace(checkpoint.model.arch, scoring="raw" if cut.gives_scores else "softmax")
    checked = checkpoint.source_check or SourceCheck()
    return replace(
        checkpoint,
        own=cut,
        labels=() if quiet else _labels(cut, names),
        source=replace(
            checkpoint.source,
            weights_file=printable(str(own)) if isinstance(own, Path) else None,
            weights_in_memory=isinstance(own, Mapping),
            weight_hash=own_module.weight_hash(module),
        ),
        source_check=SourceCheck(
            library=" and ".join(filter(None, (checked.library, f"{type(module).__name__} itself"))),
            compared=(*checked.compared, "outputs"),
        ),
    )


def _labels(own: own_module.OwnModule, given: tuple[str, ...] | None) -> tuple[str, ...]:
    shape = own.shapes[0] if own.unnamed else dict(zip(own.reads.names, own.shapes, strict=True)).get("logits", ())
    classes = shape[0] if len(shape) == 1 else 0
    if given is not None and len(given) != classes:
        found = f"its logits have {classes} classes" if classes else "it returns no row of logits"
        raise BadInput(f"{len(given)} `class_names` were given for the module, and {found}.")
    if given is None and "logits" in own.reads.names:
        progress.note(f"The module's {classes} classes have no names, so they are numbered. See `class_names`.")
    return given or tuple(map(str, range(classes)))
