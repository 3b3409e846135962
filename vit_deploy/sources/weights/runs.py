"""What training leaves around its weights: numbered checkpoints, timm's arguments, and configs that may be theirs."""

import re
from pathlib import Path, PureWindowsPath

import yaml

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.sources.repository import Config, Folder, read_config
from vit_deploy.sources.weights.files import ADAPTER_NAMES, MODEL_NAMES
from vit_deploy.system.files import read_text

_CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json", "open_clip_config.json")


def checkpoint_in(path: Path) -> Path:
    """Returns the folder or file in which a training run keeps its model. Any other path comes back as it is."""
    if not path.is_dir():
        return path
    folder = Folder(path)
    if modules := folder.find("modules.json"):
        return _sentence_transformer(modules)
    if folder.find(*MODEL_NAMES, *ADAPTER_NAMES):
        return path
    if folder.find("args.yaml") and (best := folder.find("model_best.pth.tar", "last.pth.tar")):
        progress.note(f"Took {best.name} from the timm run in {path}. To take another, give it as `weights`.")
        return best
    return _trainer_checkpoint(path)


def _trainer_checkpoint(folder: Path) -> Path:
    steps = {
        int(match[1]): path
        for path in folder.iterdir()
        if (match := re.fullmatch(r"checkpoint-([0-9]+)", path.name))
        and Folder(path).find(*MODEL_NAMES, *ADAPTER_NAMES)
    }
    if not steps:
        return folder
    last = steps[max(steps)]
    state = Folder(last).find("trainer_state.json")
    recorded = read_config(state).get("best_model_checkpoint") if state else None
    best = folder / PureWindowsPath(str(recorded)).name  # which splits on both kinds of slash
    chosen, which = (best, "best") if best in steps.values() else (last, "last")
    progress.note(f"Took {chosen.name}, the {which} checkpoint in {folder}. To take another, name its folder.")
    return chosen


def _sentence_transformer(path: Path) -> Path:
    modules = _read_yaml(path)  # JSON is YAML too
    if not isinstance(modules, list) or not modules or not all(isinstance(each, dict) for each in modules):
        raise BadInput(f"{path} must hold a list of sentence-transformers modules.")
    for kind in (str(module.get("type")).rpartition(".")[2] for module in modules[1:]):
        if kind != "Normalize":
            raise BadInput(
                f"{path} puts a {kind} module after the model, and leaving it out would change the embeddings.\n"
                "Give `model` a module that runs both, as module:name."
            )
    return path.parent / PureWindowsPath(str(modules[0].get("path", ""))).name


def normalises(path: Path) -> bool:
    """Whether it is a folder of sentence-transformers that brings its embeddings to unit length."""
    listed = Folder(path).find("modules.json") if path.is_dir() else None
    modules = _read_yaml(listed) if listed else []
    return isinstance(modules, list) and len(modules) > 1  # `checkpoint_in` refuses any other kind of module


def timm_arguments(weights: Path) -> Config:
    """Returns the options of the timm run that these weights are in, if they are in one."""
    path = Folder(weights.parent).find("args.yaml") if weights.is_file() else None
    args = _read_yaml(path) if path else None
    return args if isinstance(args, dict) else {}


def _read_yaml(path: Path) -> object:
    try:
        return yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise BadInput(f"{path} cannot be read: {' '.join(str(error).split())}") from error


def note_configs_beside(folder: Path, model_folder: Path | None) -> None:
    found = [name for name in _CONFIGS if (folder / name).is_file()]
    found = [name for name in found if name != "config.json" or is_model_config(folder / name)]
    if found and not (model_folder and model_folder.resolve() == folder.resolve()):
        progress.note(
            f"Took {' and '.join(found)} from beside the weights, not from `model`. "
            "To use those of `model`, move the weights to a folder of their own."
        )


def is_model_config(path: Path) -> bool:
    """A training script may keep its own settings under the same name."""
    return bool(read_config(path).keys() & {"model_type", "pretrained_cfg"})
