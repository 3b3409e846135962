"""Where a model comes from: a preset, a folder, the Hub or torchvision. Only configs are read here."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path

from vit_deploy import progress
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.reference import families, lora, preprocessing, runs, weights
from vit_deploy.reference.description import Description
from vit_deploy.reference.families import open_clip, timm, timm_names, torchvision
from vit_deploy.reference.libraries import open_clip as in_open_clip
from vit_deploy.reference.libraries import timm as in_timm
from vit_deploy.reference.libraries import torchvision as in_torchvision
from vit_deploy.reference.libraries import transformers as in_transformers
from vit_deploy.reference.libraries.model import Opener
from vit_deploy.reference.presets import Preset, built_in_presets, read_preset
from vit_deploy.reference.repository import Config, Folder, Hub, NotFound, Repository, read_config
from vit_deploy.system.files import StrPath

Size = tuple[int, int]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OPEN_CLIP_NAME = re.compile(r"(ViT|EVA0[12]|PE-Core)-[\w-]+(\.\w+)?")
_WITH_A_TOWER = ("llava", "vipllava", "paligemma")  # language models
_PROCESSOR_NAME = "preprocessor_config.json"


@dataclass(frozen=True, kw_only=True)
class Origin:
    name: str | None  # finds the model again
    revision: str | None = None
    description: Description
    preprocessing: Callable[[Size | None], Preprocessing]  # at the source's own size, or at another
    stored: Callable[[], weights.Stored]
    library: Opener
    has_odd_file: Callable[[], bool] = bool  # the weights are under a name that their library would not look for
    own_config: bool = False  # the config was saved with the user's weights
    repository: Repository | None = None  # what was named
    adapter: Repository | None = None  # when what was named is an adapter, and `stored` reads its base model


def as_preset(model: StrPath) -> tuple[Preset, Path | None]:
    """A preset for whatever `model` names, and the user's file if it is one."""
    name, built_in = os.fspath(model), built_in_presets()
    if name in built_in and (isinstance(model, str) or not Path(name).exists()):
        return read_preset(built_in[name]), None
    if not name.lower().endswith(".toml"):
        return Preset(source=str(Path(name).absolute()) if name in built_in else name), None
    if not Path(name).expanduser().exists():
        raise NotFound(f"There is no preset file {name}.")
    return read_preset(Path(name).expanduser()), Path(name).expanduser().resolve()


def from_preset(preset: Preset, revision: str | None, own: Repository | None) -> Origin:
    """`own` is the folder of the user's weights: the configs that were saved with them come first."""
    name = preset.source
    if name in (built_in := built_in_presets()):
        name = read_preset(built_in[name]).source
    if (
        torchvision.is_model(name)
        and not weights.is_weights_file(Path(name))
        and not Path(name, "config.json").exists()
    ):
        return _from_torchvision(name, preset)

    if _OPEN_CLIP_NAME.fullmatch(name) and not Path(name).exists():
        return _from_open_clip(name, in_open_clip.published_config(name), preset, None)

    named = open_repository(name, revision or preset.revision)
    base, config = _find_model(named)
    if "model_cfg" in config:
        return _from_open_clip(named.name, config, preset, named)
    config, part = _image_tower(config)
    family = families.describe(_changed(config, preset.config)).family
    places = [place for place in (own, named if named is not base else None) if place is not None]
    saved = next(filter(None, map(_saved_config, places)), None)
    config = _changed(saved or config, preset.config)
    description = families.describe(config)
    if description.family != family:
        raise BadInput(f"The weights are of a {description.family} model, but {base.name} is a {family} model.")

    def folder() -> Path:
        found = base.find("config.json")
        assert found is not None
        return found.parent

    library: Opener
    if family == "timm":
        recipe = partial(preprocessing.from_timm, timm.pretrained_cfg(config) | preset.preprocessor)
        library = partial(in_timm.open_saved, config, folder, preset.preprocessor)
    else:
        processor = cache(partial(find_processor, [*places, base]))
        recipe = partial(from_processor, processor, base.name, description, preset.preprocessor)
        library = partial(in_transformers.open_saved, config, base, folder, lambda: processor()[0], preset.preprocessor)
    return Origin(
        name=named.name,
        revision=named.revision,
        description=description,
        preprocessing=recipe,
        stored=partial(weights.read_repository, base, part=part),
        library=library,
        has_odd_file=lambda: not base.find(*weights.MODEL_NAMES),
        own_config=saved is not None,
        repository=named,
        adapter=named if named is not base else None,
    )


def _image_tower(config: Config) -> tuple[Config, str]:
    """Of a vision-language model, its tower's config and what the tower's tensors are called; else what was given."""
    if tower := config.get("mm_vision_tower"):
        raise BadInput(f"This LLaVA folder names its vision tower and does not describe it.\nUse `model='{tower}'`.")
    if config.get("model_type") not in _WITH_A_TOWER or not isinstance(config.get("vision_config"), dict):
        return config, ""
    layer, last = config.get("vision_feature_layer"), ""
    if isinstance(layer, int) and layer:  # which counts the embedding as 0
        last = f", with `token_block={layer - (layer > 0)}`"
    progress.note(f"Took the vision tower alone. For what the language model reads, use `outputs='tokens'`{last}.")
    return {"model_type": "clip_vision_model"} | config["vision_config"], "vision_tower."


def _from_open_clip(name: str, config: Config, preset: Preset, repository: Repository | None) -> Origin:
    config = _changed(config, preset.config)
    config |= {"preprocess_cfg": (config.get("preprocess_cfg") or {}) | preset.preprocessor}
    description = families.describe(config)

    def stored() -> weights.Stored:
        if repository is None:
            raise BadInput(f"{name} names an open_clip architecture.\nGive its state dict with `weights`.")
        return weights.read_repository(repository, open_clip.WEIGHT_NAMES)

    def recipe(size: Size | None) -> Preprocessing:
        return preprocessing.from_open_clip(config["preprocess_cfg"], size or description.architecture.image_size)

    return Origin(
        name=name,
        revision=repository.revision if repository else None,
        description=description,
        preprocessing=recipe,
        stored=stored,
        library=partial(in_open_clip.open_saved, config, name, repository),
        has_odd_file=lambda: True,  # we hand it the tensors
        repository=repository,
    )


def _find_model(named: Repository) -> tuple[Repository, Config]:
    """The repository with the model's weights, which for an adapter is another one, and its config."""
    base, found = named, named.find("config.json", lora.CONFIG_NAME, open_clip.CONFIG_NAME)
    if (adapter := _if_known(named, lora.CONFIG_NAME)) and not named.find(*weights.MODEL_NAMES):
        found = adapter  # some trainers save the model's config beside the adapter
    if found and found.name == lora.CONFIG_NAME:
        base = _base_of(found)
        found = base.find("config.json")
    if found is None:
        raise NotFound(
            f"Found no config.json in {base.name}, and weights alone do not say how a model computes.\n"
            "Check the name, or give `model` the model that was fine-tuned and `weights` your own file."
        )
    return base, read_config(found)


def _if_known(place: Repository, name: str) -> Path | None:
    with suppress(MachineLacks, NotFound):  # offline, the Hub cannot say that a model has none
        return place.find(name)
    return None


def holds_model_and_adapter(place: Repository) -> bool:
    return bool(
        _if_known(place, lora.CONFIG_NAME) and place.find(*weights.ADAPTER_NAMES) and place.find(*weights.MODEL_NAMES)
    )


def _saved_config(place: Repository) -> Config | None:
    """The config beside a user's weights, unless it is their training script's own."""
    path = place.find("config.json") if isinstance(place, Folder) else None
    return read_config(path) if path and runs.is_model_config(path) else None


def open_repository(name: str, revision: str | None = None) -> Repository:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Folder(runs.checkpoint_in(path))
    if path.is_file():
        cure = "Give `model` the model that it was trained from, and this file as `weights`."
        raise BadInput(f"{name} is a file, not a model.\n{cure if weights.is_weights_file(path) else _choices()}")
    if is_hub_id(name):
        return Hub(name, revision)
    hint = ""
    if timm_names.arguments_of(name.partition(".")[0]):
        hint = f" For timm's, write timm/{name}{'' if '.' in name else '.TAG'}."
    elif close := get_close_matches(name.lower(), [*built_in_presets(), *torchvision.MODELS], n=1):
        hint = f" Did you mean {close[0]}?"
    raise NotFound(f"There is no preset or folder called '{name}'.{hint}\n{_choices()}")


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def _choices() -> str:
    return (
        f"Use a preset ({', '.join(built_in_presets())}), a .toml preset file, a folder, "
        f"a Hugging Face id (owner/name), an open_clip name, module:name, "
        f"or a torchvision name ({', '.join(torchvision.MODELS)})."
    )


def _base_of(adapter_config: Path) -> Repository:
    adapter = lora.read_adapter(adapter_config)
    base = adapter.base_model_name_or_path or ""
    if not base or not (is_hub_id(base) or Path(base).is_dir()):
        raise NotFound(
            f"{adapter_config} does not lead to its base model ('{base}').\n"
            "Give `model` the base model, and `weights` the adapter's folder."
        )
    return open_repository(base, adapter.revision)


def _changed(config: Config, changes: Config) -> Config:
    nested = {
        key: _changed(config[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(config.get(key), dict) and key != "id2label"
    }
    return config | changes | nested


def find_processor(places: list[Repository]) -> tuple[Path | None, Config]:
    """The first place's folder and config. As in transformers, one nested in processor_config.json wins."""
    for place in places:
        plain = place.find(_PROCESSOR_NAME)
        nested = _if_known(place, "processor_config.json") if plain else place.find("processor_config.json")
        if nested and isinstance(config := read_config(nested).get("image_processor"), dict):
            return nested.parent, config
        if plain:
            return plain.parent, read_config(plain)
    return None, {}


def from_processor(
    find: Callable[[], tuple[Path | None, Config]],
    name: str,
    description: Description,
    changes: Config,
    size: Size | None,
) -> Preprocessing:
    config = find()[1]
    if not config and not changes:
        raise BadInput(
            f"{name} has no {_PROCESSOR_NAME}, and preprocessing is never guessed.\n"
            "Save the image processor there, pass `preprocessing`, or give `model` the model that was fine-tuned and "
            "`weights` this folder."
        )
    recipe = preprocessing.from_transformers(config | changes, description.family, description.architecture.image_size)
    return preprocessing.at_size(recipe, size)


def _from_torchvision(name: str, preset: Preset) -> Origin:
    full_name = torchvision.full_name(name)

    def recipe(size: Size | None) -> Preprocessing:
        if name != full_name and not preset.preprocessor:
            progress.note(f"A torchvision state dict records no preprocessing; using that of {full_name}.")
        transform = torchvision.transform(full_name) | preset.preprocessor
        return preprocessing.at_size(preprocessing.from_torchvision(transform), size)

    def no_weights() -> weights.Stored:
        raise BadInput(f"{name} names a torchvision architecture.\nGive its state dict with `weights`.")

    description = torchvision.describe(full_name, preset.config)
    library = partial(in_torchvision.open_saved, full_name, preset.config, preset.preprocessor)
    return Origin(name=full_name, description=description, preprocessing=recipe, stored=no_weights, library=library)
