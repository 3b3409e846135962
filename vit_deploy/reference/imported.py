"""`module:name`: the one way in which a user's code is ever run. Only an argument can ask for it, never a file."""

import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

from torch import nn

from vit_deploy.errors import BadInput
from vit_deploy.reference.description import Layout
from vit_deploy.reference.heads import FOR_TRAINING
from vit_deploy.reference.source_check import summary
from vit_deploy.reference.unwrap import choose_model, some, without_wrappers
from vit_deploy.reference.weights import Stored


def imported(name: str) -> nn.Module:
    """The working folder is searched first, as by `python -m`."""
    module, _, attribute = name.partition(":")
    sys.path.insert(0, folder := str(Path.cwd()))
    try:
        found = attrgetter(attribute)(import_module(module.removesuffix(".py")))
        made = found if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise BadInput(
            f"{name} gives no model: {summary(error)}.\nIt must name a torch.nn.Module, or a function of no arguments "
            "that returns one, in the working folder or in an installed package."
        ) from error
    finally:
        sys.path.remove(folder)
    if not isinstance(made, nn.Module):
        raise BadInput(f"{name} gives a {type(made).__name__}, not a torch.nn.Module.")
    return made


def load_weights(module: nn.Module, stored: Stored) -> None:
    """Strictly, from under whatever prefix a trainer gave them."""
    needed = {without_wrappers(key): key for key in module.state_dict()}
    layout = Layout(library=f"the class {type(module).__name__}", anchor=max(needed, key=len))
    found = choose_model(stored, layout).inside
    if missing := [key for key in needed if key not in found]:
        raise BadInput(f"The weights leave parameters of {type(module).__name__} unfilled: {some(missing)}.")
    if extra := [key for key in found if key not in needed and key != "n_averaged" and not FOR_TRAINING.search(key)]:
        raise BadInput(f"The weights hold tensors that {type(module).__name__} has no place for: {some(extra)}.")
    try:
        module.load_state_dict({key: found[plain]() for plain, key in needed.items()})
    except RuntimeError as error:
        raise BadInput(f"The weights do not fit {type(module).__name__}: {summary(error)}.") from error
