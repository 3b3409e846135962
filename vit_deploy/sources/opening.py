"""From what the user names to a `Source`: its library opens it, and it is run once to see what it gives."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.artefact.manifest import SourceCheck
from vit_deploy.artefact.spec import HEAD_INPUTS, Origin, Preprocessing, is_map, names_code, names_graph
from vit_deploy.errors import BadInput
from vit_deploy.sources import finding, modules
from vit_deploy.sources.class_names import ClassNames, read_class_names, read_names_by_output
from vit_deploy.sources.libraries.onnx import OnnxModule
from vit_deploy.sources.libraries.own import OwnModel
from vit_deploy.sources.pixels import pixel_mismatch, sample_pixels
from vit_deploy.sources.source import (
    LibraryModel,
    Size,
    Source,
    SourceModule,
    blaming,
    hash_of,
    library_of,
    quietly,
    some,
)
from vit_deploy.sources.transforms.settings import Given, check_size, pair
from vit_deploy.sources.weights import adapters, heads, state_dicts
from vit_deploy.sources.weights.saved import SavedModel
from vit_deploy.sources.weights.state_dicts import State
from vit_deploy.sources.zero_shot import templates_for, zero_shot_head
from vit_deploy.system.files import StrPath, printable
from vit_deploy.system.packages import require


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `export` that say what the model is."""

    model: StrPath | nn.Module
    weights: StrPath | Mapping[str, Any] | None = None
    class_names: ClassNames | None = None
    size: Size | None = None
    head_input: str | None = None
    preprocessing: Mapping[str, Any] | None = None
    zero_shot: StrPath | Sequence[str] | None = None
    templates: str | Sequence[str] | None = None
    projector: bool = False
    with_text: bool = False  # keeps the text tower, in `Source.text_tower`
    outputs: Sequence[str] = ()
    # For finding an artefact's model again:
    recorded: Origin | None = None
    exported_with: Preprocessing | None = None
    with_head: bool = True


@torch.no_grad()
def open_source(request: Request) -> Source:
    """A model that is given as an object is left unchanged."""
    labels = None if request.zero_shot is None else read_class_names(request.zero_shot)
    templates = templates_for(labels, request.templates) if labels else ()
    given = None if request.preprocessing is None else Given.of(request.preprocessing)
    if given and given.size and request.size and pair(request.size) != pair(given.size):
        raise BadInput("`size` and the size in `preprocessing` differ. Give one of them.")
    size = given.size if given and given.size else request.size
    request = replace(request, size=pair(size) if size else None, with_text=request.with_text or bool(labels))
    model, name = _as_object(request.model)
    original = modules.unwrapped(model) if isinstance(model, nn.Module) else None
    request, saved = _resolve(request, is_object=original is not None)
    names = read_names_by_output(request.class_names)
    with progress.task("Loading the weights"):
        opened, state, own_hash = _open_object(original, saved, request) if original else _open_saved(saved)
    unused = [f"{key} = {state.args[key]}" for key in ("mean", "std", "crop_pct") if state.args.get(key)]
    if unused and not given:
        progress.note(f"The checkpoint's args record {some(unused)}. To use them, pass them as `preprocessing`.")

    usual = partial(opened.preprocessing, saved.size)
    preprocessing = given.over(usual) if given else usual()
    preprocessing = request.exported_with or preprocessing
    check_size(preprocessing.size, opened.patch_size, opened.stored_size)
    if opened.channels == "grey" and len(set(zip(preprocessing.mean, preprocessing.std, strict=True))) > 1:
        raise BadInput(
            f"The model takes one channel, and its preprocessing has three: mean {preprocessing.mean}, std "
            f"{preprocessing.std}.\nPass `preprocessing` with the one mean and std that it was trained with."
        )
    module = SourceModule(opened.resized(preprocessing.size), opened.run, opened.channels)
    pixel_values, unnamed = sample_pixels(preprocessing, 1), False
    is_borrowed = original is not None and any(part is opened.module for part in original.modules())
    is_copy = original is not None and not any(part is module.module for part in original.modules())
    with (
        modules.forbid_calls(original) if original and is_copy else nullcontext(),
        blaming(opened.module, f"run on images of shape {list(pixel_values.shape)}"),
        quietly(),
    ):
        if isinstance(opened, OwnModel):
            unnamed = opened.name_outputs(module.prepared(pixel_values), request.outputs, has_class_names=bool(names))
            module.run = opened.run
        encoded = module.encode(pixel_values)
    tower = opened.text_tower(module.module) if request.with_text else None
    module.head = _head(opened, state, encoded, saved, request)
    if labels and tower:
        if module.head or "logits" in encoded:
            raise BadInput("This checkpoint has a head of its own, so `zero_shot` cannot give it one.")
        module.head = zero_shot_head(tower, labels, templates, pixel_values, encoded["embedding"])
    outputs = _final_outputs(module, opened, encoded, request)

    shapes = {name: tuple(value.shape[1:]) for name, value in outputs.items()}
    check = SourceCheck(library=opened.library)
    cropping, preprocessing = preprocessing, request.exported_with or _for_maps(preprocessing, shapes, given)
    own_preprocessing = given is not None or preprocessing != cropping
    if not own_preprocessing:
        mismatch = pixel_mismatch(opened, preprocessing)
        check = replace(check, mismatch=mismatch, compared=() if mismatch else ("pixels",))
    labels, output_labels = (
        (labels, {}) if labels else heads.name_classes(shapes, names, opened, saved.has_bare_weights)
    )
    origin = Origin(
        model=(name := name or saved.preset_file or saved.name) and printable(name),
        family=opened.family,
        revision=saved.revision,
        weights_file=printable(str(saved.weights)) if isinstance(saved.weights, Path) else None,
        weights_in_memory=isinstance(saved.weights, Mapping),
        head_input=saved.head_input,
        preprocessor_changes=saved.preprocessor_changes,
        templates=templates,
        own_preprocessing=own_preprocessing,
        projector=request.projector,
        weight_hash=own_hash,
    )
    return Source(
        module=module,
        preprocessing=preprocessing,
        shapes=shapes,
        labels=labels,
        output_labels=output_labels,
        scoring=("softmax" if tower.bias is None else "sigmoid") if templates and tower else opened.scoring,
        origin=origin,
        check=check,
        class_token=opened.class_token,
        graph=model.path if isinstance(model, OnnxModule) else None,
        is_own=isinstance(opened, OwnModel),
        unnamed=unnamed,
        borrowed=is_borrowed,
        stored=(opened.module, opened.stored_size) if opened.stored_size not in (None, preprocessing.size) else None,
        text_tower=tower,
    )


def _as_object(model: StrPath | nn.Module) -> tuple[StrPath | nn.Module, str | None]:
    """Opens `module:name` or an ONNX file, and also returns what finds it again. Anything else stays as it is."""
    if names_code(model):
        return modules.imported(str(model)), str(model)
    if names_graph(model):
        opened = OnnxModule(Path(str(model)))
        return opened, str(opened.path)
    return model, None


def _resolve(request: Request, *, is_object: bool) -> tuple[Request, SavedModel]:
    """Returns the request with a preset's settings filled in, and where the model's files are."""
    model, recorded = request.model, request.recorded
    if is_object:
        saved = SavedModel(weights=finding.existing_weights(request.weights))
    elif isinstance(model, str | os.PathLike):
        preset, file = finding.as_preset(model)
        if recorded and recorded.preprocessor_changes and not preset.preprocessor:
            preset = msgspec.structs.replace(preset, preprocessor=recorded.preprocessor_changes)
        weights = finding.existing_weights(preset.weights if request.weights is None else request.weights)
        is_recorded = recorded is not None and recorded.model in (preset.source, str(file))
        saved = finding.find_saved(preset, weights, recorded.revision if recorded and is_recorded else None)
        saved = replace(saved, preset_file=str(file) if preset.config else None)
        request = replace(
            request,
            class_names=preset.class_names if request.class_names is None else request.class_names,
            size=request.size or preset.image_size,
            head_input=request.head_input or preset.head_input,
        )
    else:
        hint = " Pass a state dict as weights, with the model that it fits." * isinstance(model, Mapping)
        raise BadInput(f"The model must be a name, a path or a loaded model, not a {type(model).__name__}.{hint}")
    if request.head_input not in (None, *HEAD_INPUTS):
        raise BadInput(f"`head_input` cannot be {request.head_input!r}. Choose from {', '.join(HEAD_INPUTS)}.")
    wanted = {name: getattr(request, name) for name in ("size", "head_input", "with_text", "projector")}
    return request, replace(saved, **wanted)


def _library(name: str) -> ModuleType:
    require(name, "export")
    return import_module(f"vit_deploy.sources.libraries.{name}")


def _open_saved(saved: SavedModel) -> tuple[LibraryModel, State, str]:
    library = _library(saved.library)
    with blaming(saved.library, f"open {saved.name}", "Check its config, or load it yourself and pass the module."):
        opened, state = library.open_saved(saved)
    opened.module.eval()
    return opened, state, ""


def _open_object(original: nn.Module, saved: SavedModel, request: Request) -> tuple[LibraryModel, State, str]:
    """The last is the hash of a module of the user's own, which is taken before any adapter is merged."""
    module: Any = modules.ready(original, to_change=saved.weights is not None)
    inner = module.get_base_model() if library_of(module) == "peft" else module
    if not modules.is_own(inner):
        opened = _open_loaded(adapters.merge_in_place(module), saved)
        if saved.weights is None:
            return opened, State({}), ""
        with blaming(opened.library, "load the weights"):
            opened, state = import_module(type(opened).__module__).load(opened, saved)
        return opened, state, ""
    for option in ("head_input", "zero_shot", "projector", "with_text"):
        if getattr(request, option):
            flag = option.removeprefix("with_")
            raise BadInput(f"`{flag}` is not for a module of your own, whose forward makes the outputs. Leave it out.")
    state = State({})
    if saved.weights is not None:
        state = saved.read_whole(max(module.state_dict(), key=len))
        state_dicts.fill(module, state.tensors)
        if state.tensors:
            raise BadInput(
                f"The weights hold tensors that {type(module).__name__} has no place for: {some(state.tensors)}."
            )
    own_hash, module = hash_of(module), adapters.merge_in_place(module)
    backbone = modules.backbone_of(module)
    inside = None if backbone is None else _open_loaded(backbone, SavedModel())
    return OwnModel(module, inside), State({}, args=state.args), own_hash


def _open_loaded(module: Any, saved: SavedModel) -> LibraryModel:
    name = "timm" if hasattr(module, "timm_model") else library_of(module)
    return _library(name).open_loaded(module, *([saved] if name == "transformers" else []))


def _head(opened: LibraryModel, state: State, encoded: dict[str, Tensor], saved: SavedModel, request: Request) -> Any:
    head = heads.own_head(state, encoded, saved.head_input, class_token=opened.class_token)
    if head is None and "logits" not in encoded and not request.projector:
        if opened.promises_head:
            raise BadInput(
                "The weights leave parameters unfilled: the head's.\nThe config of `model` promises a head. "
                "Save the weights with theirs, or name a model that has none."
            )
        if saved.head_input:
            raise BadInput("`head_input` says what a head reads, and these weights hold no linear head. Leave it out.")
    return head


def _final_outputs(
    module: SourceModule, opened: LibraryModel, encoded: dict[str, Tensor], request: Request
) -> dict[str, Tensor]:
    logits = module.head(encoded) if module.head else encoded.get("logits")
    if logits is not None and logits.ndim == 2 and not isinstance(opened, OwnModel) and not request.zero_shot:
        module.has_logits = request.with_head and heads.is_trained(module, logits.shape[1])
    outputs = module.finished(encoded)
    for name, value in outputs.items():
        if not value.isfinite().all() and opened.unfilled:
            raise state_dicts.unfilled(opened.unfilled)
        if not value.isfinite().all():
            raise BadInput(
                f"{type(opened.module).__name__} returns NaN or infinity in {name}, even in FP32. Check its weights."
            )
    return outputs


def _for_maps(preprocessing: Preprocessing, shapes: Mapping[str, Sequence[int]], given: Given | None) -> Preprocessing:
    """A backbone's crop suits a classifier. Where every output is a map, each should cover the whole image."""
    maps = [name for name, shape in shapes.items() if is_map(name, shape, preprocessing.size)]
    if not preprocessing.crops or (given and (given.resize_to or given.keep_aspect is not None)):
        return preprocessing
    (height, width), (rows, columns) = preprocessing.resize_to, preprocessing.size
    if len(maps) == len(shapes):
        progress.note(
            f"The outputs are maps, so the whole image is stretched to {rows}x{columns}, with no centre crop."
        )
        return replace(preprocessing, resize_to=preprocessing.size, keep_aspect=False)
    if maps or (given and given.size):
        progress.note(
            f"Images are resized to cover {height}x{width}, and the model sees only their centre crop of "
            f'{rows}x{columns}. For the whole image, add {{"resize_to": [{rows}, {columns}], "keep_aspect": false}} '
            "to `preprocessing`."
        )
    return preprocessing
