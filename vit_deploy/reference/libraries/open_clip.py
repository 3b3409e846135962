"""open_clip, from a config and a state dict, or from a loaded model. It is never left to fetch a tower by itself."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from vit_deploy.artefact.spec import Architecture
from vit_deploy.errors import BadInput
from vit_deploy.reference.libraries.model import CannotOpen, LibraryModel, TextTower, Weights, installed, require_short
from vit_deploy.reference.repository import Config, Folder, NotFound, Repository
from vit_deploy.system.packages import require

_NO_TEXT = {"width": 8, "heads": 1, "layers": 1, "vocab_size": 8, "context_length": 4}
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")


def published_config(name: str) -> Config:
    """For MODEL.TAG, as in ViT-B-32.openai. The tag says what a state dict cannot, and is needed where tags differ."""
    open_clip, (model, _, tag) = require("open_clip", "sources"), name.partition(".")
    config, tags = open_clip.get_model_config(model), open_clip.list_pretrained_tags_by_model(model)
    if config is None:
        raise NotFound(f"There is no folder called {name}, and open_clip has no model {model}.")
    if tag and tag not in tags:
        raise BadInput(f"open_clip has no weights called {name}.\nThe tags of {model} are: {', '.join(tags)}.")
    ways: dict[str, Config] = {}
    for each in [tag] if tag else tags:
        published = open_clip.get_pretrained_cfg(model, each)
        ways[each] = {
            "model_cfg": config | {"quick_gelu": bool(config.get("quick_gelu") or published.get("quick_gelu"))},
            "preprocess_cfg": {key: published[key] for key in _PREPROCESSING if key in published},
        }
    first = next(iter(ways.values()), {"model_cfg": config})
    if any(way != first for way in ways.values()):
        quick = [each for each, way in ways.items() if way["model_cfg"]["quick_gelu"]]
        lacking = "GELU or QuickGELU" if 0 < len(quick) < len(ways) else "which preprocessing"
        raise BadInput(
            f"Weights do not say whether they were trained with {lacking}, and those of {model} differ.\n"
            f"Name the ones that yours started from, as in `model='{model}.{tags[0]}'`. "
            f"With QuickGELU: {', '.join(quick) or 'none'}. With GELU: {', '.join(t for t in ways if t not in quick)}."
        )
    return first


def open_saved(config: Config, name: str, repository: Repository | None, weights: Weights) -> LibraryModel:
    if weights.tensors is None:
        raise CannotOpen("open_clip does not open adapters")
    stored = weights.tensors

    def made(text: Config | None) -> Any:
        open_clip, settings = installed("open_clip"), dict(config["model_cfg"])
        custom = settings.pop("custom_text", False)
        settings["vision_cfg"] = settings["vision_cfg"] | {"timm_model_pretrained": False}
        if not settings["vision_cfg"].get("timm_model_name"):
            settings["vision_cfg"]["image_size"] = weights.arch.image_size
        model = (open_clip.CustomTextCLIP if custom else open_clip.CLIP)(**settings | {"text_cfg": text or _NO_TEXT})
        wanted = [key for key in model.state_dict() if text or key.startswith("visual.")]
        if missing := [key for key in wanted if key not in stored]:
            raise CannotOpen(f"the weights have no {missing[0]}")
        state = {key: stored[key]().float() for key in wanted}
        open_clip.model.resize_pos_embed(state, model)
        model.load_state_dict(state, strict=bool(text))
        open_clip.set_model_preprocess_cfg(model, config["preprocess_cfg"])
        return model

    def text_tower() -> TextTower:
        text = config["model_cfg"].get("text_cfg") or {}
        if text.get("hf_model_name"):
            raise CannotOpen("its text tower is another Hub model, which may bring code. Pass the loaded model")
        where = "" if repository is None else "local-dir:" if isinstance(repository, Folder) else "hf-hub:"
        return _text_tower(made(text), lambda: where + (name if repository else name.partition(".")[0]))

    return replace(open_loaded(made(None), replace(weights, tensors=None)), text_tower=text_tower)


def open_loaded(model: Any, weights: Weights) -> LibraryModel:
    open_clip, size = installed("open_clip"), weights.arch.image_size
    if tuple(getattr(model, "visual", model).image_size) != size:
        if weights.tensors is not None:
            raise CannotOpen("open_clip does not resize this loaded model as it does a checkpoint")
        model = _resized(copy.deepcopy(model).float(), weights.arch)
    visual = getattr(model, "visual", model)
    recipe = {key: value for key, value in getattr(visual, "preprocess_cfg", {}).items() if key in _PREPROCESSING}
    inner = getattr(visual, "trunk", None)
    return LibraryModel(
        name=f"open_clip {open_clip.__version__}",
        module=model,
        blocks=list(inner.blocks if inner else visual.transformer.resblocks),
        outputs=partial(_outputs, visual),
        preprocess=None if weights.own_preprocessing else open_clip.image_transform(size, is_train=False, **recipe),
        text_tower=partial(_text_tower, model, partial(_name_of, model)) if visual is not model else None,
        replaced=weights.tensors,
    )


def _resized(model: Any, arch: Architecture) -> Any:
    visual = getattr(model, "visual", model)
    if hasattr(visual, "trunk"):
        visual.trunk.set_input_size(arch.image_size)
    else:
        visual.grid_size, state = arch.grid, {"visual.positional_embedding": visual.positional_embedding.data}
        installed("open_clip").model.resize_pos_embed(state, SimpleNamespace(visual=visual))
        visual.positional_embedding.data = state["visual.positional_embedding"]
    return model


def _outputs(visual: Any, pixel_values: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    last = getattr(visual, "trunk", None) and visual.trunk.norm
    last = last or (visual.transformer if visual.final_ln_after_pool else visual.ln_post)
    with last.register_forward_hook(lambda _, __, tokens: found.update(tokens=tokens)):
        result = visual(pixel_values)
    return found | {"embedding": result if isinstance(result, Tensor) else next(iter(_values(result)))}


def _values(result: Any) -> Any:
    return result.values() if isinstance(result, dict) else result


def _name_of(model: Any) -> str:
    """A loaded model does not keep its tokenizer, and only open_clip's own can be told by its size."""
    open_clip = installed("open_clip")
    if getattr(model, "vocab_size", None) != open_clip.SimpleTokenizer().vocab_size:
        raise CannotOpen("a loaded model does not say which tokenizer is its own. Pass its folder or its Hub id")
    return ""


def _text_tower(model: Any, name: Callable[[], str]) -> TextTower:
    open_clip, limit = installed("open_clip"), model.context_length
    tokenizer, longer = (open_clip.get_tokenizer(name(), context_length=length) for length in (limit, limit + 1))

    def match(texts: Sequence[str], pixel_values: Tensor) -> dict[str, Tensor]:
        tokens = tokenizer(list(texts))
        was_cut = (tokens != longer(list(texts))[:, :limit]).any(1)
        require_short(texts, (limit + was_cut).tolist(), limit)
        found = {"texts": model.encode_text(tokens, normalize=True), "scale": model.logit_scale.exp()}
        found["logits"] = model.get_logits(pixel_values, tokens[:2])[0]
        return found | ({} if model.logit_bias is None else {"bias": model.logit_bias})

    return TextTower(match=match, module=model)
