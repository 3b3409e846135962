"""Finds the library's backbone inside a module of the user's own."""

import copy
import re
from typing import Any

from torch import nn

from vit_deploy.errors import BadInput
from vit_deploy.reference import families
from vit_deploy.reference.families import timm_loaded
from vit_deploy.reference.loaded import library_of, unwrapped

_HEADS = ("head", "head_dist", "heads", "classifier")
_TIMMS_PARTS = re.compile(r"patch_(embed|drop)|(pos|head)_drop|rope|norm(_pre)?|fc_norm|blocks|attn_pool|head(_dist)?")
_BLOCKS = re.compile(r"(.*\.)?(blocks|resblocks|layers?)")


def has_own_layers(module: nn.Module) -> bool:
    """False for a library's model as it comes, which needs no tracing, and for one that holds no backbone."""
    model = unwrapped(module)
    if library_of(model) == "peft":
        model = model.get_base_model()
    model = getattr(model, "timm_model", model) if library_of(model) == "transformers" else model
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    as_it_comes = _backbone_class(model) is type(model) or library_of(model) == "open_clip"
    as_it_comes |= library_of(model) == "transformers" and model_type in families.declared("MODEL_TYPES")
    heads = [head for name in _HEADS if isinstance(head := getattr(model, name, None), nn.Module)]
    pools = library_of(model) == "transformers" and not hasattr(model, "classifier")  # SigLIP's `head` does
    plain = pools or all(map(_is_one_linear_layer, heads))
    return bool(_backbones(model)) and not (as_it_comes and plain)


def find_backbone(module: nn.Module) -> str:
    found = _backbones(module)
    if len(found) > 1:
        raise BadInput(
            f"{type(module).__name__} holds several backbones: {', '.join(found)}.\n"
            "Export a module that holds only the one that makes its answers."
        )
    return found[0]


def bare_backbone(module: nn.Module, path: str) -> nn.Module:
    """As its library would have made it, with no head. It shares the module's tensors, unless it has an adapter."""
    adapted = any(library_of(layer) == "peft" for layer in module.modules())
    shared = () if adapted else (*module.parameters(), *module.buffers())
    module = copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
    backbone: Any = module.get_submodule(path)
    for layer in list(module.modules()):
        if library_of(layer) == "peft" and type(layer).__name__.startswith("PeftModel"):
            layer.get_submodule("base_model").merge_and_unload()  # type: ignore[operator]
    backbone.__class__ = _backbone_class(backbone)
    if library_of(backbone) == "transformers":  # a tower's own config does not say where it came from
        holders = (module.get_submodule(".".join(path.split(".")[:count])) for count in range(path.count(".") + 2))
        names = [getattr(getattr(holder, "config", None), "name_or_path", "") for holder in holders]
        backbone.config.name_or_path = next(filter(None, reversed(names)), "")
        return backbone
    for name, _ in list(backbone.named_children()):
        if name in _HEADS:
            setattr(backbone, name, nn.Identity())
        elif library_of(backbone) == "timm" and not _TIMMS_PARTS.fullmatch(name):
            delattr(backbone, name)
    return backbone


def blocks_of(backbone: nn.Module) -> list[nn.Module]:
    return next(list(part.children()) for name, part in backbone.named_modules() if _BLOCKS.fullmatch(name))


def _backbones(module: nn.Module) -> list[str]:
    """The outermost ones."""
    found: list[str] = []
    for name, part in module.named_modules():
        if not any(outer == "" or name.startswith(f"{outer}.") for outer in found) and _backbone_class(part):
            found.append(name)
    return found


def _backbone_class(module: Any) -> type | None:
    """The library's class, which the module's own may extend."""
    for kind in type(module).__mro__:
        library = kind.__module__.partition(".")[0]
        if library == "transformers" and kind.__module__.startswith("transformers.models."):
            model_type = getattr(getattr(module, "config", None), "model_type", None)
            return kind if model_type in families.declared("MODEL_TYPES") and hasattr(module, "embeddings") else None
        if library in ("timm", "open_clip", "torchvision") and kind.__name__ in (*timm_loaded.CLASSES, "TimmModel"):
            return kind
    return None


def _is_one_linear_layer(head: nn.Module) -> bool:
    layers = [type(layer) for layer in head.modules() if library_of(layer) != "peft"]
    others = [kind for kind in layers if kind not in (nn.Sequential, nn.ModuleDict, nn.Dropout, nn.Identity)]
    return set(others) <= {nn.Linear} and (len(others) <= 1 or library_of(head) == "peft")
