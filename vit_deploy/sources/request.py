"""What the user asks to open, and the same with a preset's settings filled in and every option checked."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
from torch import nn

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.outputs import KINDS
from vit_deploy.artefact.spec import HEAD_INPUTS, names_code, names_graph
from vit_deploy.errors import BadInput
from vit_deploy.sources import finding
from vit_deploy.sources.class_names import ClassNames
from vit_deploy.sources.source import Size
from vit_deploy.sources.transforms.choice import parse_given, size_asked_for
from vit_deploy.sources.transforms.settings import pair
from vit_deploy.sources.transforms.transform import Transform
from vit_deploy.sources.weights.saved import SavedModel
from vit_deploy.system.files import StrPath

# Gives the user's labelled images and the index of each one's class, for a head with these class names.
Labelled = Callable[[Sequence[str]], tuple[Sequence[Path], Sequence[int]]]


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `export` that say what the model is."""

    model: StrPath | nn.Module
    weights: StrPath | Mapping[str, Any] | None = None
    weights_key: str | None = None
    class_names: ClassNames | None = None
    size: Size | None = None
    sizes: tuple[Size, Size] | None = None  # the ends of a range, in place of `size`
    head_input: str | None = None
    labelled: Labelled | None = None
    preprocessing: Any = None
    kind: Mapping[str, str] = field(default_factory=dict)
    zero_shot: StrPath | Sequence[str] | None = None
    templates: str | Sequence[str] | None = None
    projector: bool = False
    with_text: bool = False  # keeps the text tower, in `Source.text_tower`
    outputs: Sequence[str] = ()
    exported: Manifest | None = None  # of an artefact whose model is to be found again; its export settled the facts


def resolve(request: Request) -> tuple[Request, SavedModel]:
    """Returns the request with its `preprocessing` parsed and its size settled, and where the model's files are."""
    given = parse_given(request.preprocessing)
    if request.sizes and size_asked_for(None, given):
        raise BadInput("`size` gives a range, and `preprocessing` one size. Leave the second out.")
    request = replace(
        request,
        preprocessing=given,
        size=size_asked_for(request.size and pair(request.size), given),
        with_text=request.with_text or request.zero_shot is not None,
    )
    if request.exported and given is not None and not isinstance(given, Transform):
        raise BadInput("Here `preprocessing` takes only the transform itself. Settings are read from the manifest.")
    model = request.model
    if isinstance(model, nn.Module) or names_code(model) or names_graph(model):
        saved = SavedModel(weights=finding.existing_weights(request.weights))
    elif isinstance(model, str | os.PathLike):
        request, saved = _with_preset(request, model)
    else:
        hint = " Pass a state dict as weights, with the model that it fits." if isinstance(model, Mapping) else ""
        raise BadInput(f"The model must be a name, a path or a loaded model, not a {type(model).__name__}.{hint}")
    _check_choices(request)
    wanted = {name: getattr(request, name) for name in ("size", "head_input", "weights_key", "with_text", "projector")}
    return request, replace(saved, **wanted, is_settled=request.exported is not None)


def _with_preset(request: Request, model: StrPath) -> tuple[Request, SavedModel]:
    (preset, file), recorded = finding.as_preset(model), request.exported and request.exported.source
    if recorded and recorded.preprocessor_changes and not preset.preprocessor:
        preset = msgspec.structs.replace(preset, preprocessor=recorded.preprocessor_changes)
    weights = finding.existing_weights(preset.weights if request.weights is None else request.weights)
    revision = recorded.revision if recorded and recorded.model in (preset.source, str(file)) else None
    saved = replace(finding.find_saved(preset, weights, revision), preset_file=str(file) if preset.config else None)
    request = replace(
        request,
        class_names=preset.class_names if request.class_names is None else request.class_names,
        size=request.size or (None if request.sizes else preset.image_size),
        head_input=request.head_input or preset.head_input,
        weights_key=request.weights_key or preset.weights_key,
    )
    return request, saved


def _check_choices(request: Request) -> None:
    if request.head_input not in (None, *HEAD_INPUTS):
        raise BadInput(f"`head_input` cannot be {request.head_input!r}. Choose from {', '.join(HEAD_INPUTS)}.")
    if not isinstance(request.kind, Mapping):
        raise BadInput("`kind` takes an output's name and its kind, such as {'mask': 'segmentation'}.")
    for output, kind in request.kind.items():
        if not isinstance(kind, str) or kind not in KINDS:
            raise BadInput(f"The `kind` of {output} cannot be {kind!r}. Choose from {', '.join(KINDS)}.")
