"""What training leaves around its weights: a Trainer's numbered checkpoints, and configs that may be theirs."""

import re
from pathlib import Path, PureWindowsPath

from vit_deploy import progress
from vit_deploy.reference.repository import Folder, read_config
from vit_deploy.reference.weights import ADAPTER_NAMES, MODEL_NAMES

_CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json")


def checkpoint_in(folder: Path) -> Path:
    """In a Trainer's output folder with no final model, its best checkpoint, or else its last. Otherwise `folder`."""
    if not folder.is_dir() or Folder(folder).find(*MODEL_NAMES, *ADAPTER_NAMES):
        return folder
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


def note_configs_beside(weights: Path, *, taken: bool, model_folder: Path | None) -> None:
    """A library reads them only with weights under its usual file name; beside any other, they may be another run's."""
    folder = weights if weights.is_dir() else weights.parent
    found = [name for name in _CONFIGS if (folder / name).is_file()]
    found = [name for name in found if name != "config.json" or is_model_config(folder / name)]
    if not found or (model_folder and model_folder.resolve() == folder.resolve()):
        return
    if taken:
        progress.note(
            f"Took {' and '.join(found)} from beside the weights, not from `model`. "
            "To use those of `model`, move the weights to a folder of their own."
        )
    else:
        progress.note(
            f"Used the configs of `model`, not {' and '.join(found)} beside {weights.name}. "
            f"If those are its own, pass `model='{folder}'`."
        )


def is_model_config(path: Path) -> bool:
    """A training script may keep its own settings under the same name."""
    return bool(read_config(path).keys() & {"model_type", "pretrained_cfg"})
