"""open_clip, from a config and a state dict, or from a loaded model. It is never left to fetch a tower by itself."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import open_clip
import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.artefact.text import Cleaning
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import quietly
from vit_deploy.sources.finding import changed
from vit_deploy.sources.libraries import timm, tokenizers
from vit_deploy.sources.repository import Config, Folder, NotFound
from vit_deploy.sources.source import LibraryModel, Size, TextModule, TextTower, sharing_weights
from vit_deploy.sources.transforms.settings import check_size, pair
from vit_deploy.sources.transforms.transform import Transform
from vit_deploy.sources.weights import adapters
from vit_deploy.sources.weights.files import MODEL_NAMES
from vit_deploy.sources.weights.saved import SavedModel, staged
from vit_deploy.sources.weights.state_dicts import State, fill, find_roots, first_layer

_NO_TEXT = {"width": 8, "heads": 1, "layers": 1, "vocab_size": 8, "context_length": 4}
_TEXT = r"^(text\w*\.|transformer\.|token_embedding\.|ln_final\.|text_projection|logit_|positional_embedding$)"
_BOOKKEEPING = r"^(attn_mask|input_resolution|context_length|vocab_size)$"
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode", "fill_color")
_CLEANING: dict[str, tuple[Cleaning, ...]] = {
    "lower": ("repair", "whitespace", "lower"),
    "whitespace": ("repair", "whitespace"),
    "canonicalize": ("repair", "underscores", "punctuation", "lower", "whitespace"),
    "whitespace_underscore": ("repair", "underscores", "whitespace"),
}


class OpenClip(LibraryModel):
    library, family = f"open_clip {open_clip.__version__}", "open_clip"

    def __init__(self, model: Any, tokenizer_name: str | None = None) -> None:
        super().__init__(model)
        self._visual, self._tokenizer_name = getattr(model, "visual", model), tokenizer_name
        self.stored_size = pair(self._visual.image_size)
        if hasattr(self._visual, "trunk"):
            inner = timm.Timm(self._visual.trunk)
            self.patch_size, self.class_token = inner.patch_size, inner.class_token
        elif hasattr(self._visual, "patch_size"):
            self.patch_size = self._visual.patch_size[0]

    @staticmethod
    def run(model: Any, pixel_values: Tensor) -> dict[str, Tensor]:
        visual, heard = getattr(model, "visual", model), list[Tensor]()
        trunk = getattr(visual, "trunk", None)
        if hasattr(visual, "ln_post"):
            last = visual.transformer if visual.final_ln_after_pool else visual.ln_post
        else:
            last = getattr(trunk, "norm", nn.Identity())
        with last.register_forward_hook(lambda _, __, tokens: heard.append(tokens)):
            result = visual(pixel_values)
        results = result.values() if isinstance(result, dict) else [result] if isinstance(result, Tensor) else result
        embedding = next(iter(results))
        if not heard or heard[0].ndim != 3 or getattr(visual, "attn_pool", None):
            return {"embedding": embedding}
        prefix = getattr(trunk, "num_prefix_tokens", 0) if trunk else 1
        outputs = {"embedding": embedding, "tokens": heard[0][:, prefix:], "_prefix": heard[0][:, :prefix]}
        if trunk:
            return outputs | {"_unprojected": trunk.forward_head(heard[0], pre_logits=True)}
        pooled = heard[0][:, 0] if visual.pool_type == "tok" else outputs["tokens"].mean(1)
        return outputs | {"_unprojected": visual.ln_post(pooled) if visual.final_ln_after_pool else pooled}

    def _settings(self) -> Config:
        if not hasattr(self._visual, "preprocess_cfg"):
            raise BadInput("This open_clip model records no preprocessing.\nUse create_model, or pass `preprocessing`.")
        return {key: value for key, value in self._visual.preprocess_cfg.items() if key in _PREPROCESSING}

    def transform(self, size: Size | None) -> Transform:
        sides = size or self.stored_size
        return self.library_transform(open_clip.image_transform(sides, is_train=False, **self._settings()))

    def resized(self, size: Size) -> nn.Module:
        if size == self.stored_size or not self.patch_size:
            return self.module
        model = sharing_weights(self.module)
        visual = getattr(model, "visual", model)
        if hasattr(visual, "trunk"):
            visual.trunk = timm.resized(visual.trunk, size)
        else:
            visual.grid_size = size[0] // self.patch_size, size[1] // self.patch_size
            state = {"visual.positional_embedding": visual.positional_embedding.data}
            open_clip.model.resize_pos_embed(state, SimpleNamespace(visual=visual))
            visual.positional_embedding = nn.Parameter(state["visual.positional_embedding"])
        visual.image_size = size
        return model

    def text_tower(self, model: Any) -> TextTower:
        if model is getattr(model, "visual", model):
            return super().text_tower(model)
        # A loaded model does not keep its tokenizer, and only open_clip's own can be told by its size.
        if self._tokenizer_name is None and model.vocab_size != open_clip.SimpleTokenizer().vocab_size:
            raise BadInput("A loaded model does not say which tokenizer is its own.\nPass its folder or its Hub id.")
        limit = model.context_length
        tokenize, longer = (
            open_clip.get_tokenizer(self._tokenizer_name or "", context_length=n) for n in (limit, limit + 1)
        )

        def is_too_long(texts: Sequence[str]) -> list[bool]:
            return (tokenize(list(texts)) != longer(list(texts))[:, :limit]).any(1).tolist()

        return TextTower(
            tokenize=lambda texts: tokenize(list(texts)),
            is_too_long=is_too_long,
            embed=lambda texts: model.encode_text(tokenize(list(texts))),
            module=TextModule(model, lambda model, ids: model.encode_text(ids)),
            portable_tokenizer=lambda: _portable(tokenize, limit),
            max_tokens=limit,
            logits=lambda texts, pixel_values: model.get_logits(pixel_values, tokenize(list(texts)))[0],
            scale=float(model.logit_scale.exp()),
            bias=None if model.logit_bias is None else float(model.logit_bias),
        )


def _portable(theirs: Any, limit: int) -> tokenizers.Portable:
    cleaning = next(
        steps for name, steps in _CLEANING.items() if open_clip.tokenizer.get_clean_fn(name) is theirs.clean_fn
    )
    if hasattr(theirs, "bpe_ranks"):
        ends = theirs.sot_token_id, theirs.eot_token_id
        return tokenizers.from_byte_pairs(
            theirs.encoder, [*theirs.bpe_ranks], theirs.pat.pattern, ends, limit
        ), cleaning
    tokenizer, further = tokenizers.from_transformers(theirs.tokenizer, limit, fixed_length=True)
    return tokenizer, (*cleaning, *further)


def open_loaded(model: Any, saved: SavedModel) -> OpenClip:
    return OpenClip(model)


def open_saved(saved: SavedModel) -> tuple[OpenClip, State]:
    name, place = str(saved.name), saved.repository
    config = saved.config if place else changed(_published_config(name), saved.config)
    settings = config["model_cfg"]
    if not saved.with_text:
        settings = {key: value for key, value in settings.items() if key != "multimodal_cfg"} | {"text_cfg": _NO_TEXT}
    elif settings.get("text_cfg", {}).get("hf_model_name"):
        raise BadInput("This model's text tower is another Hub model, which may bring code.\nPass the loaded model.")
    settings = changed(settings, {"vision_cfg": {"timm_model_pretrained": False}})
    preprocessing = (config.get("preprocess_cfg") or {}) | saved.preprocessor_changes
    with staged(open_clip_config={"model_cfg": settings, "preprocess_cfg": preprocessing}) as folder, quietly():
        model = open_clip.create_model(f"local-dir:{folder}", load_weights=False)
    tokenizer = ("local-dir:" if isinstance(place, Folder) else "hf-hub:") + name if place else name.partition(".")[0]
    return load(OpenClip(model, tokenizer), saved)


def load(opened: OpenClip, saved: SavedModel) -> tuple[OpenClip, State]:
    check_size(saved.size, opened.patch_size, opened.stored_size)
    visual = getattr(opened.module, "visual", opened.module)
    contents = saved.contents(names=MODEL_NAMES[4:] + MODEL_NAMES[:4])  # open_clip's own files first
    has_both = bool(find_roots(contents.tensors, f"visual.{first_layer(visual)}"))
    with_text = saved.with_text and has_both and visual is not opened.module
    skip = _BOOKKEEPING + (f"|{_TEXT}" if has_both and not with_text else "")
    anchor = f"visual.{first_layer(visual)}" if has_both else first_layer(visual)
    state, adapter = saved.read(contents, anchor, skip=skip)
    if not with_text:
        state.tensors = {key.removeprefix("visual."): value for key, value in state.tensors.items()}
    elif "logit_bias" in state.tensors and opened.module.logit_bias is None:
        progress.note("The weights hold a logit_bias that the config lacks. It is used, so scores are a sigmoid.")
        opened.module.logit_bias = nn.Parameter(torch.zeros_like(state.tensors["logit_bias"]))
    model = opened.module if with_text else visual
    tables = {f"visual.{name}" if with_text else name for name in ("trunk.pos_embed", "positional_embedding")}
    table = min(tables & state.tensors.keys(), default=None)
    if table and saved.size and state.tensors[table].shape != model.state_dict()[table].shape:
        opened.module = model
        model, opened.stored_size = opened.resized(saved.size), saved.size  # it was fine-tuned at that size
    fill(model, state.tensors)
    opened.module = adapters.merged(model, adapter, _TEXT)
    return opened, state


def _published_config(name: str) -> Config:
    """For MODEL.TAG, as in ViT-B-32.openai. The tag says what a state dict cannot, and is needed where tags differ."""
    model, _, tag = name.partition(".")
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
