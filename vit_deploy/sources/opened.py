"""Has the right library open a model and fill it with its weights. Nothing is run yet."""

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from vit_deploy.artefact.spec import names_code, names_graph
from vit_deploy.errors import BadInput
from vit_deploy.sources import modules
from vit_deploy.sources.blame import blaming, some
from vit_deploy.sources.libraries.onnx import OnnxModule
from vit_deploy.sources.libraries.own import OwnModel
from vit_deploy.sources.request import Request
from vit_deploy.sources.source import LibraryModel, hash_of, library_of
from vit_deploy.sources.weights import adapters, state_dicts
from vit_deploy.sources.weights.saved import SavedModel
from vit_deploy.sources.weights.state_dicts import State
from vit_deploy.system.packages import require


@dataclass(frozen=True)
class Opened:
    model: LibraryModel
    state: State  # the tensors that the library had no place for
    name: str | None = None  # finds the model again
    original: nn.Module | None = None  # the object that it came as, of which `model` may hold a copy
    own_hash: str = ""  # of a module of the user's own, before any adapter was merged


def open_model(request: Request, saved: SavedModel) -> Opened:
    """A model that is given as an object is left unchanged."""
    model = request.model
    if isinstance(model, nn.Module):
        return _open_object(modules.unwrapped(model), saved, request)
    if names_graph(model):
        graph = OnnxModule(Path(str(model)))
        return replace(_open_object(graph, saved, request), name=str(graph.path))
    if names_code(model):
        made, untrained = modules.made(str(model), find_untrained=saved.weights is None)
        opened = _open_object(made, saved, request)
        opened.model.unfilled += untrained
        return replace(opened, name=str(model))
    library = _library(saved.library)
    with blaming(saved.library, f"open {saved.name}", "Check its config, or load it yourself and pass the module."):
        found, state = library.open_saved(saved)
    found.module.eval()
    return Opened(found, state, saved.preset_file or saved.name)


def _library(name: str) -> ModuleType:
    require(name, "export")
    return import_module(f"vit_deploy.sources.libraries.{name}")


def _open_loaded(module: Any, saved: SavedModel) -> LibraryModel:
    name = "timm" if hasattr(module, "timm_model") else library_of(module)
    return _library(name).open_loaded(module, saved)


def _open_object(original: nn.Module, saved: SavedModel, request: Request) -> Opened:
    module: Any = modules.ready(original, to_change=saved.weights is not None)
    if modules.is_own(module.get_base_model() if library_of(module) == "peft" else module):
        return replace(_open_own(module, saved, request), original=original)
    model, state = _open_loaded(adapters.merge_in_place(module), saved), State({})
    if saved.weights is not None:
        with blaming(model.library, "load the weights"):
            model, state = import_module(type(model).__module__).load(model, saved)
    return Opened(model, state, original=original)


def _open_own(module: nn.Module, saved: SavedModel, request: Request) -> Opened:
    asked = {
        "head_input": request.head_input not in (None, "none"),
        "zero_shot": request.zero_shot is not None,
        "projector": request.projector,
        "text": request.with_text,
    }
    if option := next((option for option, is_asked in asked.items() if is_asked), None):
        raise BadInput(f"`{option}` is not for a module of your own, whose forward makes the outputs. Leave it out.")
    state = State({})
    if saved.weights is not None:
        state = saved.read_whole(max(module.state_dict(), key=len))
        state_dicts.fill(module, state.tensors)
        if state.tensors:
            kind = type(module).__name__
            raise BadInput(f"The weights hold tensors that {kind} has no place for: {some(state.tensors)}.")
    own_hash, module = hash_of(module), adapters.merge_in_place(module)
    backbone = modules.backbone_of(module)
    model = OwnModel(module, None if backbone is None else _open_loaded(backbone, SavedModel()))
    return Opened(model, state, own_hash=own_hash)
