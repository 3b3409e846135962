"""Models that come as Python objects: a library's loaded model, the user's own module, or `module:name`."""

import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import module_from_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import blaming, summary
from vit_deploy.sources.source import library_of
from vit_deploy.sources.weights.adapters import has_adapter

_WRAPPERS = ("DataParallel", "DistributedDataParallel", "OptimizedModule", "AveragedModel")


def imported(name: str, *, afresh: bool = False) -> Any:
    """Imports `module:name`, from the working folder first. Only an argument can ask for this, and never a file."""
    module, _, attribute = name.partition(":")
    with _in_working_folder():
        found = import_module(module.removesuffix(".py"))
        if afresh and found.__spec__ and (loader := found.__spec__.loader):
            loader.exec_module(found := module_from_spec(found.__spec__))
        return attrgetter(attribute)(found)


@contextmanager
def _in_working_folder() -> Iterator[None]:
    sys.path.insert(0, folder := str(Path.cwd()))
    try:
        yield
    finally:
        sys.path.remove(folder)


def made(name: str, *, find_untrained: bool) -> tuple[nn.Module, tuple[str, ...]]:
    """Returns the module that `module:name` gives, and the tensors that come out otherwise when it is made again.

    No training has set those. They are filled with NaN, in a copy, so that any output which reads them shows it.
    """
    first = _make(name, afresh=False)
    if not find_untrained:
        return first, ()
    second = _make(name, afresh=isinstance(imported(name), nn.Module))
    theirs = first.state_dict()
    tensors = {key: each for key, each in second.state_dict().items() if each.is_floating_point() and not each.is_meta}
    untrained = tuple(key for key, each in tensors.items() if key in theirs and not each.equal(theirs[key]))
    for key in untrained:
        tensors[key].fill_(torch.nan)
    return second if untrained else first, untrained


def _make(name: str, *, afresh: bool) -> nn.Module:
    try:
        found = imported(name, afresh=afresh)
        with _in_working_folder():
            module = found if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise BadInput(
            f"{name} gives no model: {summary(error)}.\nIt must name a torch.nn.Module, or a function of no arguments "
            "that returns one, in the working folder or in an installed package."
        ) from error
    if not isinstance(module, nn.Module):
        raise BadInput(f"{name} gives a {type(module).__name__}, not a torch.nn.Module.")
    return unwrapped(module)


def unwrapped(model: Any) -> nn.Module:
    while type(model).__name__ in _WRAPPERS:
        model = getattr(model, "_orig_mod", None) or model.module
    return model


def ready(module: nn.Module, *, to_change: bool) -> nn.Module:
    """Returns the module itself if it can run as it is, and otherwise a copy in FP32 on the CPU, in evaluation mode."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise BadInput(f"{type(module).__name__} has no values: it is on the meta device.\nLoad the whole model.")
    is_plain = all(each.is_cpu and (each.dtype == torch.float32 or not each.is_floating_point()) for each in tensors)
    is_training = any(layer.training for layer in module.modules())
    if is_plain and not (is_training or to_change or has_adapter(module)):
        return module
    if module.training:
        progress.note(f"{type(module).__name__} is in training mode, so a copy is exported in evaluation mode.")
    with blaming(module, "be copied"):
        copied = copy.deepcopy(module)
        copied.to("cpu", torch.float32)
        copied.eval()  # which returns None where a module's own `train` does
    return copied


@contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[list[str]]:
    """Puts back any buffer that running the module changes, and then lists their names in what it yielded."""
    before = {name: (buffer, buffer.clone()) for name, buffer in module.named_buffers()}
    changed: list[str] = []
    try:
        yield changed
    finally:
        for name, (buffer, values) in before.items():
            holder, _, attribute = name.rpartition(".")
            is_same = buffer.shape == values.shape and buffer.allclose(values, rtol=0, atol=0, equal_nan=True)
            if not is_same or module.get_buffer(name) is not buffer:
                setattr(module.get_submodule(holder), attribute, buffer.resize_as_(values).copy_(values))
                changed.append(name)


def forbid_calls(original: nn.Module) -> ExitStack:
    """While this is open, a copy whose patched forward or hook still runs the original's layers is refused."""

    def refuse(*_: object) -> None:
        raise BadInput(
            f"{type(original).__name__} had to be copied, and a function that was patched into it still runs the "
            "original.\nGive it ready to run: on the CPU, in FP32, in evaluation mode, and with its weights and size."
        )

    hooks = ExitStack()
    for layer in original.modules():
        hooks.enter_context(layer.register_forward_pre_hook(refuse))
    return hooks


def library_class(module: Any) -> type | None:
    """Returns the library's class of whole image models that this module's own class is, or extends."""
    for kind in type(module).__mro__:
        library, name = kind.__module__.partition(".")[0], kind.__name__
        if (
            (kind.__module__.startswith("transformers.models.") and _takes_images(module))
            or (kind.__module__.startswith("timm.models.") and hasattr(module, "get_classifier"))
            or (library == "open_clip" and (hasattr(module, "visual") or name in ("VisionTransformer", "TimmModel")))
            or (library == "torchvision" and name == "VisionTransformer")
        ):
            return kind
    return None


def _takes_images(module: Any) -> bool:
    has_tower = hasattr(getattr(module, "config", None), "vision_config")
    return hasattr(module, "base_model") and (has_tower or getattr(module, "main_input_name", "") == "pixel_values")


def is_own(module: Any) -> bool:
    """Returns False for a library's model with no head or one linear layer, whose outputs the library names."""
    if library_class(module) is not type(module):
        return True
    module = getattr(module, "timm_model", module)
    names = ("classifier",) if library_of(module) == "transformers" else ("heads", "head", "head_dist")
    heads = [head for name in names if isinstance(head := getattr(module, name, None), nn.Module)]
    heads = [each for head in heads for each in (head if isinstance(head, nn.ModuleList) else [head])]  # CrossViT's
    made_by_user = [head for head in heads if library_of(head) not in (library_of(module), "peft")]
    plain = (nn.Sequential, nn.Dropout, nn.Identity)
    layers = [[type(part) for part in head.modules() if type(part) not in plain] for head in made_by_user]
    return library_of(module) != "open_clip" and any(kinds not in ([], [nn.Linear], [nn.Conv2d]) for kinds in layers)


def backbone_of(module: nn.Module) -> nn.Module | None:
    """Returns the outermost library model in a module, as its library's class, if there is just one."""
    found: dict[str, nn.Module] = {}
    for name, part in module.named_modules():
        if not any(outer == "" or name.startswith(f"{outer}.") for outer in found) and library_class(part):
            found[name] = part
    if len(found) != 1:
        return None
    (part,) = found.values()
    backbone = copy.copy(part)
    backbone.__class__ = library_class(part)  # type: ignore[assignment]
    return backbone


def named(returned: Any, name: str = "") -> dict[str, Tensor]:
    """Returns each tensor under its keys, fields or places, joined by underscores. A bare one has the empty name."""
    if isinstance(returned, Tensor):
        if not returned.ndim:
            raise BadInput(f"The module's {name or 'output'} is one number.\nReturn a row for each image.")
        return {name: returned[:, None] if returned.ndim == 1 else returned}
    if isinstance(returned, Mapping):
        parts = dict(returned)
    elif dataclasses.is_dataclass(returned):
        parts = {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    elif isinstance(returned, tuple | list):
        parts = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    elif returned is None and name:
        return {}
    else:
        raise BadInput(f"The module's {name or 'output'} is a {type(returned).__name__}, not a tensor.")
    found: dict[str, Tensor] = {}
    for key, part in parts.items():
        joined = f"{name or 'output'}_{key}" if name or isinstance(key, int) else str(key)
        for inner, tensor in named(part, joined).items():
            is_nested = not isinstance(part, Tensor)
            while inner in found or (is_nested and inner in parts):  # a key that the module itself gives comes first
                inner += "_2"
            found[inner] = tensor
    return found
