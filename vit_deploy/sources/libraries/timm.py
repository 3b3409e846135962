"""timm: a saved config, a training run's folder, a loaded model, or one inside transformers' wrapper."""

import math
import re
import sys
from typing import Any

import timm
import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import quietly
from vit_deploy.sources.finding import changed
from vit_deploy.sources.repository import Config
from vit_deploy.sources.source import LibraryModel, Size, head_kind_of, sharing_weights
from vit_deploy.sources.transforms.settings import check_size, pair
from vit_deploy.sources.transforms.transform import Transform
from vit_deploy.sources.weights import adapters, original_layout
from vit_deploy.sources.weights.saved import NOTHING, SavedModel, staged
from vit_deploy.sources.weights.state_dicts import State, Tensors, fill, first_layer, misshapen

_FOR_PRETRAINING = r"^(decoder_|local_cls_norm\.)"
_RUN_SETTINGS = ("mean", "std", "crop_pct", "crop_mode", "interpolation")


class Timm(LibraryModel):
    library, family = f"timm {timm.__version__}", "timm"

    def __init__(self, model: Any, wrapper_config: Any = None) -> None:
        super().__init__(model)
        self.data = dict(getattr(wrapper_config or model, "pretrained_cfg", None) or {})
        embed = getattr(model, "patch_embed", None)
        self.stored_size = pair(embed.img_size) if getattr(embed, "img_size", None) else None  # type: ignore[union-attr]
        if isinstance(getattr(model, "blocks", None), nn.Sequential | nn.ModuleList) and hasattr(model, "pos_embed"):
            patch = None if hasattr(embed, "backbone") else getattr(embed, "patch_size", None)
            self.patch_size = pair(patch)[0] if patch else None
        convolution = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
        self.channels = convolution.in_channels if convolution else 3
        self.class_token = getattr(model, "cls_token", None) is not None
        self.labels = _labels(self.data, model.num_classes)
        self.on_imagenet = bool(re.search(r"in(1|12|21|22)k", str(self.data.get("tag"))))
        if wrapper_config:
            self.describe_head(wrapper_config.to_dict())

    def describe_head(self, config: Config) -> None:
        """Takes the class names and the kind of scores from the config of transformers' wrapper."""
        names = _labels({"label_names": config.get("id2label") or config.get("label_names")}, self.module.num_classes)
        self.labels = self.labels or (() if all(name.startswith("LABEL_") for name in names) else names)
        self.head_kind = head_kind_of(config.get("problem_type"))

    @staticmethod
    def run(model: Any, pixel_values: Tensor) -> dict[str, Tensor]:
        # The logits come from calling the model, so that a patched forward and hooks count. Its features are overheard.
        heard, patched, forward_features = [], vars(model).get("forward_features"), model.forward_features
        model.forward_features = lambda *args, **kwargs: heard.append(forward_features(*args, **kwargs)) or heard[-1]  # type: ignore[func-returns-value]
        try:
            result = model(pixel_values)
        finally:
            del model.forward_features
            vars(model).update({"forward_features": patched} if patched else {})
        features = heard[0] if heard else forward_features(pixel_values)
        has_head = any(isinstance(layer, nn.Linear | nn.Conv2d) for layer in _classifier(model).modules())
        embedding = model.forward_head(features, pre_logits=True) if has_head else result
        if embedding.ndim != 2:  # with no pooling, the embedding is made the way that such a model is trained
            prefix = getattr(model, "num_prefix_tokens", 0)
            has_class_token = getattr(model, "cls_token", None) is not None
            embedding = embedding[:, 0] if has_class_token else embedding[:, prefix:].flatten(1, -2).mean(1)
        outputs = ({"logits": result} if has_head else {}) | {"embedding": embedding}
        if isinstance(features, Tensor) and features.ndim == 3:
            prefix = getattr(model, "num_prefix_tokens", 0)
            outputs |= {"tokens": features[:, prefix:], "_prefix": features[:, :prefix]}
        return outputs

    def _data_config(self, size: Size | None) -> Config:
        if not self.data:
            raise BadInput(
                "This timm model has no pretrained_cfg to give its preprocessing.\n"
                "Make it with create_model, or pass `preprocessing` with its size, mean and std."
            )
        data = timm.data.resolve_data_config(pretrained_cfg=self.data)
        fixed = self.stored_size if self.data.get("fixed_input_size", True) else None
        return data | {"input_size": (data["input_size"][0], *(size or fixed or data["input_size"][1:]))}

    def transform(self, size: Size | None) -> Transform:
        return self.library_transform(timm.data.create_transform(**self._data_config(size)))

    def resized(self, size: Size) -> nn.Module:
        return self.module if self.stored_size in (None, size) else resized(self.module, size)


def resized(model: Any, size: Size) -> nn.Module:
    if not hasattr(model, "set_input_size"):
        return model
    copy = sharing_weights(model)
    copy.set_input_size(size)
    grids = [getattr(getattr(each, "patch_embed", None), "grid_size", None) for each in (copy, model)]
    table = getattr(model, "pos_embed", None)
    if table is not None and table.ndim == 3 and table.shape == copy.pos_embed.shape and grids[0] != grids[1]:
        # set_input_size goes by the number of patches, and would take a table of 14 by 14 for one of 7 by 28.
        prefix = table.shape[1] - math.prod(grids[1])  # type: ignore[arg-type]
        copy.pos_embed = nn.Parameter(timm.layers.resample_abs_pos_embed(table, *grids, prefix))
    if "flexivit" in getattr(model, "pretrained_cfg", {}).get("architecture", ""):  # as timm does when it loads one
        table = timm.layers.resample_abs_pos_embed(model.pos_embed, *grids, 0, "bilinear", antialias=False)
        copy.pos_embed = nn.Parameter(table)
    return copy


def open_loaded(model: Any, saved: SavedModel) -> Timm:
    return Timm(model.timm_model, model.config) if hasattr(model, "timm_model") else Timm(model)


def open_saved(saved: SavedModel) -> tuple[Timm, State]:
    config = saved.config if saved.repository else changed(_config_of_run(saved.args), saved.config)
    # timm saves its pooling in the config, but does not read it back.
    pooling = {
        key: config[key] for key in ("global_pool",) if key in config and key not in (config.get("model_args") or {})
    }
    with staged(config=config) as folder, quietly():
        model = timm.create_model(f"local-dir:{folder}", **pooling)
    opened = Timm(model)
    opened.describe_head(config)
    return load(opened, saved)


def load(opened: Timm, saved: SavedModel) -> tuple[Timm, State]:
    """Fills the model, which may get another head or another size than it was made with."""
    model = opened.module
    check_size(saved.size, opened.patch_size, opened.stored_size)
    state, adapter = saved.read(saved.contents(), first_layer(model), skip=_FOR_PRETRAINING)
    trained_at = _size_in(state.args)
    size = saved.size or trained_at
    opened.promises_head = model.num_classes > 0
    _fit_head(model, state.tensors, saved)
    original_layout.drop_periods(state.tensors)
    if not _positions_fit(model, state.tensors):
        if not size or not _positions_fit(model := resized(model, size), state.tensors):
            raise misshapen("pos_embed", state.tensors["pos_embed"].shape, model.pos_embed.shape)
        opened.stored_size = size
    state.tensors = _under_timms_names(state.tensors, model)
    fill(model, state.tensors)
    opened.module = adapters.merged(model, adapter, NOTHING)
    recorded = {key: value for key in _RUN_SETTINGS if (value := state.args.pop(key, None))}
    if trained_at and opened.data:
        recorded["input_size"] = (opened.channels, *trained_at)
        opened.data["fixed_input_size"] = False
    if recorded:
        settings = ", ".join(f"{key} = {value}" for key, value in recorded.items())
        progress.note(f"Took the preprocessing that the training run's args record: {settings}.")
    opened.data |= recorded | saved.preprocessor_changes
    return opened, state


def _size_in(args: Config) -> Size | None:
    """timm's script has input_size with the channels first, and other scripts have it as one number."""
    size = args.get("input_size") or args.get("img_size")
    return pair(size if isinstance(size, int) else size[-2:]) if size else None


def _fit_head(model: Any, tensors: Tensors, saved: SavedModel) -> None:
    """Gives the model a head of the size that the weights have, or none if theirs is not timm's."""
    name = next((name for name, layer in model.named_modules() if layer is _classifier(model)), "head")
    weight = tensors.get(f"{name}.weight")
    if weight is None:
        if not any(key.startswith(f"{name}.") for key in tensors.keys() & model.state_dict().keys()):
            model.reset_classifier(0)
    elif saved.head_input not in (None, "none") and saved.has_bare_weights:
        model.reset_classifier(0)
    else:
        if len(weight) != model.num_classes:
            model.reset_classifier(len(weight))
        if f"{name}.bias" in model.state_dict():
            tensors.setdefault(f"{name}.bias", torch.zeros(len(weight)))


def _config_of_run(args: Config) -> Config:
    """Returns the config that timm would save for the model that its training script made from these arguments."""
    name = str(args.get("model"))
    if not timm.is_model(name) or (published := timm.get_pretrained_cfg(name)) is None:
        raise BadInput(f"The run's args.yaml names the model {name}, which timm lacks.\nGive the run as `weights`.")
    data = published.to_dict() | ({} if args.get("pretrained") else {"tag": None})
    size = args.get("input_size") or (args.get("img_size") and [args.get("in_chans") or 3, *pair(args["img_size"])])
    arguments = {"global_pool": args.get("gp"), "in_chans": size and size[0], **(args.get("model_kwargs") or {})}
    return {
        "architecture": name.partition(".")[0],
        "num_classes": args.get("num_classes") or data["num_classes"],
        "model_args": {key: value for key, value in arguments.items() if value is not None},
        "pretrained_cfg": data | ({"input_size": size} if size else {}) | {"tag": None},
    }


def _classifier(model: Any) -> nn.Module:
    """A distilled model has two, of which the first will do."""
    return found[0] if isinstance(found := model.get_classifier(), tuple) else found or nn.Identity()


def _positions_fit(model: Any, tensors: Tensors) -> bool:
    """timm would resize them without a word. An original release may store one more, for the class token."""
    stored, own = tensors.get("pos_embed"), getattr(model, "pos_embed", None)
    return not isinstance(own, Tensor) or stored is None or own.ndim != 3 or stored.shape[1] - own.shape[1] in (0, 1)


def _under_timms_names(tensors: Tensors, model: Any) -> Tensors:
    """timm converts the original releases of DINOv2, DINOv3 and others itself, but not their training checkpoints."""
    own = model.state_dict().keys()
    if own <= tensors.keys():
        return {key: value for key, value in tensors.items() if key != "mask_token" or key in own}
    tensors = {re.sub(r"^blocks\.\d+\.(\d+\.)", r"blocks.\1", key): value for key, value in tensors.items()}
    if any(".ls1." in key for key in own):
        tensors = {re.sub(r"\.gamma_([12])$", r".ls\1.gamma", key): value for key, value in tensors.items()}
        tensors.setdefault("mask_token", torch.zeros(0))  # by which timm knows DINOv2's
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", lambda state, _: state)
    with quietly():
        return convert(dict(tensors), model) | {key: value for key, value in tensors.items() if "pre_logits" in key}


def _labels(data: Config, classes: int) -> tuple[str, ...]:
    names = data.get("label_names") or []
    if isinstance(names, dict):  # it may have gaps
        names = [names.get(index, names.get(str(index), index)) for index in range(max(len(names), classes))]
    return tuple(str((data.get("label_descriptions") or {}).get(name, name)) for name in names)
