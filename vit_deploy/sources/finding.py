"""From what the user names to a saved model: a preset, a folder, a Hub id or a library's name. No weights are read."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from vit_deploy.errors import BadInput
from vit_deploy.sources.presets import Preset, built_in_presets, read_preset
from vit_deploy.sources.repository import Config, Folder, Hub, NotFound, Repository, is_hub_id, read_config
from vit_deploy.sources.weights import adapters, runs
from vit_deploy.sources.weights.files import ADAPTER_NAMES, MODEL_NAMES, is_weights_file
from vit_deploy.sources.weights.saved import OwnWeights, SavedModel
from vit_deploy.system.files import StrPath

_ARCHITECTURES = {
    "torchvision": re.compile(r"vit_[blh]_(14|16|32)(\.\w+)?"),
    "open_clip": re.compile(r"(ViT|EVA0[12]|PE-Core)-[\w-]+(\.\w+)?"),
}
_CONFIG_NAMES = ("config.json", adapters.CONFIG_NAME, "open_clip_config.json")


def as_preset(model: StrPath) -> tuple[Preset, Path | None]:
    """Returns a preset for whatever `model` names, and the user's file if it is one."""
    name, built_in = os.fspath(model), built_in_presets()
    if name in built_in and (isinstance(model, str) or not Path(name).exists()):
        return read_preset(built_in[name]), None
    if not name.lower().endswith(".toml"):
        return Preset(source=str(Path(name).absolute()) if name in built_in else name), None
    if not Path(name).expanduser().exists():
        raise NotFound(f"There is no preset file {name}.")
    return read_preset(Path(name).expanduser()), Path(name).expanduser().resolve()


def existing_weights(weights: StrPath | Mapping[str, Any] | None) -> OwnWeights:
    if weights is None or isinstance(weights, Mapping):
        return weights
    if not isinstance(weights, str | os.PathLike):
        raise BadInput(f"The weights must be a path or a state dict, not a {type(weights).__name__}.")
    path = Path(weights).expanduser()
    if not path.exists():
        raise BadInput(f"There is no weights file or folder {path}.")
    # Links stay: a file in the Hub's cache is one, beside its configs.
    return runs.checkpoint_in(Path(os.path.normpath(path.absolute())))


def find_saved(preset: Preset, weights: OwnWeights, revision: str | None) -> SavedModel:
    """Configs that were saved with the user's weights come before the named model's own."""
    name = (
        read_preset(built_in_presets()[preset.source]).source if preset.source in built_in_presets() else preset.source
    )
    saved = SavedModel(name=name, weights=weights, config=preset.config, preprocessor_changes=preset.preprocessor)
    saved = replace(saved, args=runs.timm_arguments(weights) if isinstance(weights, Path) else {})
    path = Path(name).expanduser()
    for library, pattern in _ARCHITECTURES.items():
        if pattern.fullmatch(name) and not is_weights_file(path) and not Folder(path).find(*_CONFIG_NAMES):
            return replace(saved, library=library)
    if name and Folder(path).find("args.yaml") and not Folder(path).find(*_CONFIG_NAMES):
        saved = replace(saved, name=Folder(path).name, library="timm", args=runs.timm_arguments(path / "args.yaml"))
        return replace(saved, weights=weights or runs.checkpoint_in(path.absolute()), own_config=True)

    named = open_repository(name, revision or preset.revision)
    base, config = _find_model(named)
    own = Folder(weights if weights.is_dir() else weights.parent) if isinstance(weights, Path) else None
    if own:
        runs.note_configs_beside(own.path, getattr(named, "path", None))
    places = [place for place in (own, named if named is not base else None) if place is not None]
    theirs = next(filter(None, (_config_beside_weights(place, config) for place in places)), None)
    if theirs and _family(theirs) != _family(config):
        raise BadInput(f"The weights are of a {_family(theirs)} model, but {base.name} is a {_family(config)} model.")
    return replace(
        saved,
        name=named.name,
        revision=named.revision,
        library=_family(config) if _family(config) in ("timm", "open_clip") else "transformers",
        config=changed(theirs or config, preset.config),
        repository=base,
        adapter=named if named is not base else None,
        places=(*places, base),
        own_config=theirs is not None and not _is_beside_other_weights(weights),
        unit_embedding=runs.normalises(path),
    )


def changed(config: Config, changes: Config) -> Config:
    nested = {
        key: changed(config[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(config.get(key), dict) and key != "id2label"
    }
    return config | changes | nested


def open_repository(name: str, revision: str | None = None) -> Repository:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Folder(found if (found := runs.checkpoint_in(path)).is_dir() else path)
    if is_hub_id(name):
        return Hub(name, revision)
    choices = (
        f"Use a preset ({', '.join(built_in_presets())}), a .toml preset file, a folder, a Hugging Face id "
        "(owner/name), module:name, or a name of open_clip's or torchvision's, such as ViT-B-32 or vit_b_16."
    )
    if path.is_file():
        cure = "Give `model` the model that it was trained from, and this file as `weights`."
        raise BadInput(f"{name} is a file, not a model.\n{cure if is_weights_file(path) else choices}")
    hint = ""
    if re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+){2,}(\.\w+)?", name):
        hint = f" For timm's, write timm/{name}{'' if '.' in name else '.TAG'}."
    elif close := get_close_matches(name.lower(), [*built_in_presets()], n=1):
        hint = f" Did you mean {close[0]}?"
    raise NotFound(f"There is no preset or folder called '{name}'.{hint}\n{choices}")


def _family(config: Config) -> str:
    if "model_cfg" in config or "architecture" in config:
        return "open_clip" if "model_cfg" in config else "timm"
    if not isinstance(config.get("model_type"), str):
        raise BadInput("The model's config names neither a model_type (transformers) nor an architecture (timm).")
    return config["model_type"].removesuffix("_vision_model").removesuffix("_vit")


def _find_model(named: Repository) -> tuple[Repository, Config]:
    """Returns the repository with the model's weights, which for an adapter is another one, and its config."""
    base, found = named, named.find(*_CONFIG_NAMES)
    if (adapter := adapters.config_in(named)) and not named.find(*MODEL_NAMES[:4]):
        settings = read_config(adapter)  # some trainers save the model's config beside the adapter
        name = str(settings.get("base_model_name_or_path") or "")
        if not name or not (is_hub_id(name) or Path(name).is_dir()):
            raise NotFound(
                f"{adapter} does not lead to its base model ('{name}').\n"
                "Give `model` the base model, and `weights` the adapter's folder."
            )
        base = open_repository(name, settings.get("revision"))
        found = base.find("config.json")
    if found is None:
        raise NotFound(
            f"Found no config.json in {base.name}, and weights alone do not say how a model computes.\n"
            "Check the name, or give `model` the model that was fine-tuned and `weights` your own file."
        )
    return base, read_config(found)


def _config_beside_weights(place: Repository, like: Config) -> Config | None:
    is_open_clip = _family(like) == "open_clip"
    path = place.find("open_clip_config.json" if is_open_clip else "config.json") if isinstance(place, Folder) else None
    return read_config(path) if path and (is_open_clip or runs.is_model_config(path)) else None


def _is_beside_other_weights(weights: OwnWeights) -> bool:
    """A config was saved for the file that has its library's usual name, so its classes may not be another file's."""
    if not isinstance(weights, Path) or weights.is_dir() or weights.name in MODEL_NAMES + ADAPTER_NAMES:
        return False
    return Folder(weights.parent).find(*MODEL_NAMES) is not None
