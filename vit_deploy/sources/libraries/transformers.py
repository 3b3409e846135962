"""transformers, from a folder or a loaded model. No code or kernel that a config names is fetched or run."""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping

from vit_deploy import progress
from vit_deploy.artefact.outputs import Kind
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import quietly
from vit_deploy.sources.libraries.processors import open_processor
from vit_deploy.sources.libraries.transformers_outputs import (
    encoder_of,
    is_encoder,
    kind_of,
    outputs_of,
    projected_tokens,
)
from vit_deploy.sources.libraries.transformers_text import text_tower
from vit_deploy.sources.repository import Config, Folder, Hub, Repository, is_hub_id
from vit_deploy.sources.source import LibraryModel, Size, TextTower, head_kind_of, resize_positions, sharing_weights
from vit_deploy.sources.transforms.reading import read_transform
from vit_deploy.sources.transforms.settings import check_size, pair
from vit_deploy.sources.transforms.transform import Transform
from vit_deploy.sources.weights import adapters, original_layout, state_dicts
from vit_deploy.sources.weights.saved import NOTHING, SavedModel
from vit_deploy.sources.weights.state_dicts import State, Tensors, find_roots

_TEXT = r"(^|\.)(text_(model|encoder|decoder)|language_model|lm_head)\."
_FOR_PRETRAINING = r"^decoder\.|position_ids$"
_UNREAD = re.compile(r"(^|\.)(pooler\.|mask_token$|logit_(scale|bias)$|text_projection\.|num_batches_tracked$)")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_MOST_BLOCKS = 256


class Transformers(LibraryModel):
    library = f"transformers {transformers.__version__}"

    def __init__(self, model: Any, saved: SavedModel) -> None:
        super().__init__(model)
        self._saved, config = saved, encoder_of(model).config
        config = getattr(config, "backbone_config", None) or config
        self.family = re.sub(r"_vision(_model)?$|(?<=dinov3)_vit$", "", config.model_type)
        self.stored_size = pair(config.image_size) if getattr(config, "image_size", None) else None
        if getattr(config, "patch_size", None) and not hasattr(config, "depths"):
            self.patch_size = max(pair(config.patch_size))
        self.channels = getattr(config, "num_channels", 3)
        self.head_kind = head_kind_of(getattr(model.config, "problem_type", None))
        names = model.config.id2label or {}
        if sorted(names) != list(range(len(names))):
            raise BadInput(f"id2label in the model's config must number its {len(names)} classes from 0, with no gaps.")
        self.labels = tuple(str(names[index]) for index in range(len(names)))
        self.run = projected_tokens if saved.projector else outputs_of  # type: ignore[method-assign, assignment]

    @cached_property
    def places(self) -> tuple[Repository, ...]:
        """Where its image processor and tokenizer are looked for."""
        if self._saved.places:
            return self._saved.places
        name = str(self.module.config.name_or_path or getattr(self.module, "name_or_path", ""))
        if not name or not (is_hub_id(name) or Path(name).is_dir()):
            raise BadInput(
                "This model does not say where its image processor is, and preprocessing is never guessed.\n"
                "Set model.config.name_or_path to a Hugging Face id or a folder that has preprocessor_config.json, "
                "or pass `preprocessing`."
            )
        return (
            Hub(name, getattr(self.module.config, "_commit_hash", None)) if is_hub_id(name) else Folder(Path(name)),
        )

    @cached_property
    def processor(self) -> Any:
        return open_processor(self.places, self._saved.preprocessor_changes, self.module.config.model_type)

    def transform(self, size: Size | None) -> Transform:
        return self.library_transform(self.processor)

    def kind_of(self, name: str, shape: Sequence[int]) -> Kind:
        return kind_of(self.module, name, shape) or super().kind_of(name, shape)

    def post_processor(self, name: str) -> Callable[..., Any] | None:
        with suppress(BadInput):  # it was saved without one, and settings stand for its transform
            return getattr(self.processor, name, None)
        return None

    def resized(self, size: Size) -> nn.Module:
        """Most models resize their own positions as they run. The few that cannot get a resized table."""
        embeddings = getattr(encoder_of(self.module), "embeddings", None)
        is_fixed = hasattr(embeddings, "position_ids") and not hasattr(embeddings, "interpolate_pos_encoding")
        if size == self.stored_size or not (is_fixed and self.stored_size and self.patch_size):
            return self.module
        model = sharing_weights(self.module)
        embeddings = encoder_of(model).embeddings
        table = resize_positions(embeddings.position_embedding.weight[None], self.stored_size, size, self.patch_size)
        embeddings.position_embedding = nn.Embedding.from_pretrained(table[0])
        embeddings.position_ids = torch.arange(table.shape[1])[None]
        return model

    def text_tower(self, model: Any) -> TextTower:
        if not hasattr(model, "logit_scale") or any(key.startswith(("text_", "logit_")) for key in self.unfilled):
            return super().text_tower(model)
        place = next((place for place in self.places if place.find(*_TOKENIZER_FILES)), None)
        if place is None:
            raise BadInput(f"{self.places[-1].name} has no tokenizer, which the text tower needs.")
        with quietly():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                place.name, revision=place.revision, trust_remote_code=False
            )
        return text_tower(model, tokenizer, self.stored_size)


def open_loaded(model: Any, saved: SavedModel) -> Transformers:
    return Transformers(model, saved)


def open_saved(saved: SavedModel) -> tuple[Transformers, State]:
    config = _parse(saved.config, with_text=saved.with_text)
    named = next(filter(None, (getattr(transformers, name, None) for name in config.architectures or ())), None)
    with torch.device("meta"), quietly():
        skeleton = (named or _plain_class(config))(copy.deepcopy(config))
    _require_fixed_grid(skeleton, saved.projector)
    opened = Transformers(skeleton, saved)
    check_size(saved.size, opened.patch_size, opened.stored_size)
    return _filled(opened, config, saved, is_librarys=named is not None)


def load(opened: Transformers, saved: SavedModel) -> tuple[Transformers, State]:
    """Fills a loaded model. Under the names that it has in memory it keeps its hooks; under older ones it is remade."""
    state, adapter = saved.read(saved.contents(), *_anchor(opened.module))
    own = opened.module.state_dict()
    if adapter or any(key not in state.tensors or state.tensors[key].shape != own[key].shape for key in own):
        return _filled(opened, opened.module.config, replace(saved, with_text=True), is_librarys=True)
    state_dicts.fill(opened.module, state.tensors)
    return opened, state


def _filled(skeleton: Transformers, config: Any, saved: SavedModel, *, is_librarys: bool) -> tuple[Transformers, State]:
    skip = NOTHING
    if is_encoder(skeleton.module):
        skip += f"|{_FOR_PRETRAINING}"
    if not saved.with_text:
        skip += f"|{_TEXT}"
    state, adapter = _read(skeleton.module, saved, skip)
    kind = _class_for(skeleton.module, config, state.tensors, saved, is_librarys)
    own_head = {} if "Classification" in kind.__name__ else _pop_head(state.tensors, kind)
    model, report = _from_pretrained(kind, config, state.tensors)
    if any("pos" in key for key, *_ in report["mismatched_keys"]) and (size := _size_asked_for(skeleton, saved)):
        getattr(config, "vision_config", config).image_size = size[0] if size[0] == size[1] else size
        model, report = _from_pretrained(kind, config, state.tensors)  # perhaps it was fine-tuned at that size
    for key, found, needed in sorted(report["mismatched_keys"]):
        raise state_dicts.misshapen(key, found, needed)
    for key in report["missing_keys"]:
        if (tensor := model.state_dict()[key]).is_floating_point():
            tensor.fill_(0 if key.endswith("classifier.bias") else torch.nan)  # a layer may be made without a bias

    left = {key: state.tensors[key] for key in state.tensors if any(map(key.endswith, report["unexpected_keys"]))}
    renamed = [key for key in report["unexpected_keys"] if not any(name.endswith(key) for name in left)]
    left |= dict.fromkeys(renamed, torch.empty(0))
    _attach_extras(model, left)
    left = {key: value for key, value in left.items() if not _UNREAD.search(key) and value.is_floating_point()}
    if is_librarys and saved.weights is None:  # it is as the library saved it, and so as the library runs it
        state.beside, left = state.beside | left, {}
    state.tensors = left | own_head
    renamings = [each for each in get_model_conversion_mapping(model) if not hasattr(each, "operations")]
    adapter = adapter and adapter.renamed(
        lambda key: reduce(lambda k, each: each.rename_source_key(k)[0], renamings, key)
    )
    opened = Transformers(adapters.merged(model, adapter, skip), replace(saved, places=saved.places or skeleton.places))
    opened.unfilled = tuple(sorted(key for key in report["missing_keys"] if not key.endswith("classifier.bias")))
    opened.promises_head = "Classification" in type(skeleton.module).__name__ and bool(skeleton.labels)
    opened.labels = skeleton.labels if is_librarys or saved.config.get("id2label") else ()
    return opened, state


def _size_asked_for(model: Transformers, saved: SavedModel) -> Size | None:
    with suppress(BadInput), progress.muted():
        return saved.size or read_transform(model.transform(None)).preprocessing.size
    return None


def _parse(config: Config, *, with_text: bool) -> Any:
    if tower := config.get("mm_vision_tower"):
        raise BadInput(f"This LLaVA folder names its vision tower and does not describe it.\nUse `model='{tower}'`.")
    for key in ("auto_map", "quantization_config"):
        if config.get(key) or (config.get("vision_config") or {}).get(key):
            what = "code of its own" if key == "auto_map" else "quantized weights"
            raise BadInput(f"A model with {what} ({key} in its config) is not opened.\nLoad it, and pass the module.")
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        raise BadInput(
            f"transformers {transformers.__version__} has no model type '{config['model_type']}'.\nUpgrade it."
        )
    if (depth := (config.get("vision_config") or config).get("num_hidden_layers")) and int(depth) > _MOST_BLOCKS:
        raise BadInput(f"The model's config has {depth:,} blocks; the limit is {_MOST_BLOCKS}.")
    settings = {key: value for key, value in copy.deepcopy(config).items() if "implementation" not in key}
    with quietly():
        parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(settings | {"return_dict": True})
    if not with_text and (text := getattr(parsed, "text_config", None)):  # a text model that takes no memory
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    return parsed


def _plain_class(config: Any) -> Any:
    kind = transformers.MODEL_MAPPING[type(config)]
    return kind[0] if isinstance(kind, tuple) else kind


def _require_fixed_grid(model: Any, projector: bool) -> None:
    encoder = encoder_of(model)
    parameters = inspect.signature(encoder.forward).parameters
    if needed := parameters.keys() & {"grid_thw", "spatial_shapes", "image_sizes"}:
        raise BadInput(
            f"{type(encoder).__name__} has no fixed grid: its number of patches varies with each image "
            f"({min(needed)}), and an export has one size.\nUse a model with a fixed resolution."
        )
    if "pixel_values" not in parameters:
        raise BadInput(f"{type(encoder).__name__} takes no pixel_values, so it is not an image model.")
    if hasattr(model.base_model, "get_image_features") and not hasattr(model, "logit_scale") and not projector:
        progress.note("Took the vision tower alone. For the tokens that the language model reads, use `projector`.")


def _anchor(model: Any) -> tuple[str, list[str]]:
    """Returns the first layer's name inside the encoder, and the names that the encoder may be saved under."""
    encoder = encoder_of(model)
    path = next(name for name, part in model.named_modules() if part is encoder)
    last = path.rpartition(".")[2]
    trunks = [f"{path}.vision_model", path, f"{last}.vision_model", last, "vision_model", model.base_model_prefix]
    return state_dicts.first_layer(encoder).removeprefix("vision_model."), [f"{trunk}." for trunk in trunks if trunk]


def _read(model: Any, saved: SavedModel, skip: str) -> tuple[State, adapters.Adapter | None]:
    (anchor, trunks), contents = _anchor(model), saved.contents(skip)
    if model.config.model_type.startswith("dinov") and find_roots(contents.tensors, original_layout.FIRST_LAYER):
        state, adapter = saved.read(contents, original_layout.FIRST_LAYER, skip=original_layout.FOR_PRETRAINING)
        state.tensors = original_layout.for_transformers(state.tensors, model.config.model_type)
        return state, adapter
    state, adapter = saved.read(contents, anchor, trunks, skip)
    if anchor in state.tensors and hasattr(model.config, "vision_config"):  # the image tower alone
        state.tensors = {
            key if key.startswith("classifier.") else trunks[1] + key: value for key, value in state.tensors.items()
        }
    return state, adapter


def _class_for(named: Any, config: Any, tensors: Tensors, saved: SavedModel, is_librarys: bool) -> Any:
    """The weights decide whether there is a classifier, and for how many classes."""
    is_classifier = "Classification" in type(named).__name__
    key = next((key for key in ("classifier.weight", "cls_classifier.weight") if key in tensors), None)
    has_pooler = any(re.search(r"(^|\.)pooler\.dense", name) for name in tensors)
    is_defined = is_classifier and is_librarys and not saved.has_bare_weights
    # transformers' classifiers have no pooler, and hold their backbone under a name. Any other is a user's own class.
    is_flat = _anchor(named)[0] in tensors
    is_users = saved.has_bare_weights and (has_pooler or (is_flat and not saved.is_settled))
    if not is_encoder(named) or (is_defined and not key):
        return type(named)
    kinds = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), ())
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    if key and kinds and (is_defined or not (is_users or saved.head_input not in (None, "none"))):
        kind: Any = type(named) if is_defined else kinds[-1 if key.startswith("cls_") else 0]
        config.num_labels = len(tensors[key])
        with torch.device("meta"), quietly():
            needed = kind(copy.deepcopy(config)).get_parameter(key).shape
        if is_defined or needed == tensors[key].shape:
            return kind
    has_other_head = is_classifier or re.search("ForPreTraining|ForMasked", type(named).__name__)
    return _plain_class(config) if has_other_head else type(named)


def _pop_head(tensors: Tensors, kind: Any) -> Tensors:
    return {
        key: tensors.pop(key) for key in list(tensors) if key.startswith("classifier.") and "For" not in kind.__name__
    }


def _from_pretrained(kind: Any, config: Any, tensors: Tensors) -> tuple[Any, Any]:
    with quietly():
        options = {"ignore_mismatched_sizes": True, "output_loading_info": True, "local_files_only": True}
        return kind.from_pretrained(None, config=config, state_dict=dict(tensors), dtype=torch.float32, **options)


def _attach_extras(model: Any, left: Tensors) -> None:
    """Gives the model what its weights hold and its config lacks."""
    if "visual_projection.weight" in left and not hasattr(model, "classifier"):
        weight = left.pop("visual_projection.weight")
        model.visual_projection = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        model.visual_projection.weight = nn.Parameter(weight)
    left.pop("visual_projection.weight", None)
    if "logit_bias" in left and hasattr(model, "logit_scale"):
        progress.note("The weights hold a logit_bias that the config lacks. Zero-shot scores use it, as a sigmoid.")
        model.logit_bias = nn.Parameter(left.pop("logit_bias"))
