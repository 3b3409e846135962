"""Settles which head a source has, and what it reads: from its library's class, the user's word, or their labels."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.images import stream_batches
from vit_deploy.sources.blame import quietly
from vit_deploy.sources.class_names import read_class_names
from vit_deploy.sources.last_operation import Sample
from vit_deploy.sources.libraries.own import OwnModel
from vit_deploy.sources.outputs import name_classes
from vit_deploy.sources.pixels import normalise, with_model_channels
from vit_deploy.sources.request import Request
from vit_deploy.sources.source import LibraryModel, SourceModule, TextTower
from vit_deploy.sources.weights import heads
from vit_deploy.sources.weights.heads import FoundHead, Head, StoredHead, features
from vit_deploy.sources.weights.saved import SavedModel
from vit_deploy.sources.weights.state_dicts import State
from vit_deploy.sources.zero_shot import templates_for, zero_shot_head

_MEANINGS = {
    "cls": "the class token",
    "mean": "the mean of the patch tokens",
    "cls+mean": "the class token and then the mean of the patch tokens",
    "pooler": "the model's own pooled output",
}
_MOST_IMAGES = 256  # that choose between those
_SIGNIFICANCE = 0.05
_LIBRARYS, _CHANCE = "its library's class", "always the commonest class"


def find_head(
    state: State,
    model: LibraryModel,
    module: SourceModule,
    sample: Sample,
    tower: TextTower | None,
    saved: SavedModel,
    request: Request,
) -> FoundHead:
    encoded, given = sample.outputs, request.head_input
    has_room = "embedding" in encoded and "logits" not in encoded and not isinstance(model, OwnModel)
    stored = heads.stored_head(state) if has_room and given != "none" else None
    if stored and request.exported and not given and not _as_first_assumed(stored, encoded, model):
        stored = None
    heads.require_all_used(state, stored, may_leave_out=given == "none" or request.exported is not None)
    if isinstance(model, OwnModel):
        return FoundHead(head_input=given)
    if request.zero_shot is not None and tower:
        if stored or "logits" in encoded:
            raise BadInput("This checkpoint has a head of its own, so `zero_shot` cannot give it one.")
        return _zero_shot(tower, sample, request)
    if given == "none":
        return FoundHead(has_logits=False, head_input=given)
    if stored:
        return _users_head(stored, model, module, encoded, saved, request)
    if "logits" in encoded and encoded["logits"].ndim == 2:
        return _librarys_head(model, module, encoded, saved, request)
    if "logits" not in encoded and model.promises_head and not request.projector:
        raise BadInput(
            "The weights leave parameters unfilled: the head's.\nThe config of `model` promises a head. "
            "Save the weights with theirs, or pass `head_input='none'` to export the model without one."
        )
    if given:
        raise BadInput("`head_input` says what a head reads, and these weights hold no linear head. Leave it out.")
    return FoundHead()


def _zero_shot(tower: TextTower, sample: Sample, request: Request) -> FoundHead:
    assert request.zero_shot is not None
    labels = read_class_names(request.zero_shot)
    templates = templates_for(labels, request.templates)
    return FoundHead(
        layer=zero_shot_head(tower, labels, templates, sample.pixel_values, sample.outputs["embedding"]),
        head_input=request.head_input,
        kind="classes" if tower.bias is None else "multi-label",
        labels=labels,
        templates=templates,
    )


def _users_head(
    stored: StoredHead,
    model: LibraryModel,
    module: SourceModule,
    encoded: dict[str, Tensor],
    saved: SavedModel,
    request: Request,
) -> FoundHead:
    given = request.head_input
    if given and given not in dict(_inputs(encoded, model)):
        lacking = "class token" if "cls" in given else "patch tokens"
        raise BadInput(f"This model has no {lacking} for `head_input='{given}'`. Use mean or pooler.")
    choices = _choices(stored, encoded, model)
    if given and given not in choices:
        takes, gives = stored.weight.shape[1], features(encoded, given).shape[1]
        raise BadInput(f"{stored.key} takes {takes} values, and {given} gives {gives}.\n{_options(choices)}")
    if given:
        layer = choices[given]
    elif stored.key in model.class_token_heads and "cls" in choices:
        layer = choices["cls"]
    elif request.exported or not stored.weight.any():
        layer = _as_first_assumed(stored, encoded, model) or next(iter(choices.values()))
    else:
        given = _chosen_by_labels(stored, _distinct(choices, encoded), model, module, saved, request)
        layer = choices[given]
    return FoundHead(layer=layer, has_logits=_is_trained(layer, request), head_input=given)


def _librarys_head(
    model: LibraryModel, module: SourceModule, encoded: dict[str, Tensor], saved: SavedModel, request: Request
) -> FoundHead:
    """A user's own class may have the same names for its layers as the library's, and only labels can show that."""
    layer = heads.last_linear(module, encoded["logits"].shape[1])
    if layer is None:
        return FoundHead(head_input=request.head_input)
    has_logits = _is_trained(layer, request)
    if has_logits and request.labelled and saved.has_bare_weights and not request.head_input and "tokens" in encoded:
        choices = _distinct(_choices(StoredHead("", layer.weight, layer.bias), encoded, model), encoded)
        rivals = {
            name: each for name, each in choices.items() if not each(encoded).allclose(encoded["logits"], 1e-4, 1e-5)
        }
        right = _right_answers({_LIBRARYS: None, **rivals}, layer.out_features, model, module, saved, request)
        if better := [name for name in rivals if _is_clearly_better(right[name], right[_LIBRARYS])]:
            best = max(better, key=lambda name: int(right[name].sum()))
            raise BadInput(
                f"The head has the names of its library's class, but on your labelled images it does better on another "
                f"input: {_accuracies(right)}.\nPass `head_input='{best}'`."
            )
    return FoundHead(has_logits=has_logits, head_input=request.head_input)


def _is_trained(layer: nn.Linear, request: Request) -> bool:
    if exported := request.exported:
        return bool(exported.architecture.classes or exported.outputs.module) and bool(layer.weight.any())
    if not layer.weight.any():
        progress.note("The checkpoint's head is all zeros, so it is left out: there are no logits.")
        return False
    is_wanted = not request.outputs or "logits" in request.outputs
    if is_wanted and "logits" not in request.kind and heads.looks_new(layer):
        raise BadInput(
            "The head was never trained: its weights are still the small random ones of a new layer.\n"
            "Give `weights` the trained ones, or pass `head_input='none'` to export the model without it. "
            "If you know that it is trained, say what it gives, as in `kind='logits=classes'`."
        )
    return True


def _choices(stored: StoredHead, encoded: dict[str, Tensor], model: LibraryModel) -> dict[str, Head]:
    """Returns the head on each input that the model has and that is as wide as it needs, by `head_input`."""
    found: dict[str, Head] = {}
    for name, reads in _inputs(encoded, model):
        if features(encoded, reads).shape[1] == stored.weight.shape[1]:
            found.setdefault(name, Head(stored.weight, stored.bias, reads))
    if not found and stored.key:
        raise BadInput(
            f"{stored.key} takes {stored.weight.shape[1]} values, and no output of the model has as many.\n"
            "Give `model` your module, as module:name, or pass `head_input='none'` to export the model without it."
        )
    return found


def _inputs(encoded: dict[str, Tensor], model: LibraryModel) -> list[tuple[str, str]]:
    """Returns each `head_input` that the model has, with what `features` calls it."""
    names = ["mean"] if "tokens" in encoded else []
    if names and model.class_token and encoded["_prefix"].shape[1] > 0:
        names = ["cls", "mean", "cls+mean"]
    return [*((name, name) for name in names), ("pooler", "pooler"), ("pooler", "unprojected")]


def _distinct(choices: Mapping[str, Head], encoded: dict[str, Tensor]) -> dict[str, Head]:
    """Leaves out an input that equals an earlier one, or that comes from a pooler whose weights are missing."""
    kept: dict[str, Head] = {}
    for name, head in choices.items():
        if head(encoded).isfinite().all() and not any(head(encoded).equal(other(encoded)) for other in kept.values()):
            kept[name] = head
    return kept


def _as_first_assumed(stored: StoredHead, encoded: dict[str, Tensor], model: LibraryModel) -> Head | None:
    """Where an artefact of formats 1 to 3 records no `head_input`, its head reads the first of these that fits."""
    usual = ["embedding", "unprojected"]
    if "cls" in dict(_inputs(encoded, model)):
        usual.append("cls+mean")
    reads = next((each for each in usual if features(encoded, each).shape[1] == stored.weight.shape[1]), None)
    return Head(stored.weight, stored.bias, reads) if reads else None


def _chosen_by_labels(
    stored: StoredHead,
    choices: Mapping[str, Head],
    model: LibraryModel,
    module: SourceModule,
    saved: SavedModel,
    request: Request,
) -> str:
    question = f"Weights do not record what a head reads, and {stored.key} is not a head of the model's own library."
    if request.labelled is None:
        raise BadInput(f"{question}\n{_options(choices)} Or give `labels`, and your labelled images will choose.")
    right = _right_answers(choices, len(stored.weight), model, module, saved, request)
    for name in choices:
        if all(_is_clearly_better(right[name], right[other]) for other in right if other != name):
            progress.note(f"Your labelled images show that the head reads {_MEANINGS[name]}: {_accuracies(right)}.")
            return name
    raise BadInput(f"{question} Your labelled images leave it open: {_accuracies(right)}.\n{_options(choices)}")


def _right_answers(
    choices: Mapping[str, Head | None],
    classes: int,
    model: LibraryModel,
    module: SourceModule,
    saved: SavedModel,
    request: Request,
) -> dict[str, Tensor]:
    """Returns which of the labelled images each head gets right. None stands for the model's own logits."""
    assert request.labelled is not None
    paths, indices = request.labelled(name_classes("logits", classes, model, saved, request))
    step, preprocessing = math.ceil(len(paths) / _MOST_IMAGES), module.preprocessing
    truth, answers = torch.tensor(indices[::step]), {name: list[Tensor]() for name in choices}
    with progress.task("Finding what the head reads", len(truth)) as advance:
        for pixels in stream_batches(paths[::step], preprocessing, 1 if preprocessing.sizes else 4):
            pixel_values = with_model_channels(normalise(torch.from_numpy(pixels), preprocessing), preprocessing)
            with quietly():
                encoded = module.run(module.module, pixel_values)
            for name, head in choices.items():
                answers[name].append((head(encoded) if head else encoded["logits"]).argmax(1))
            advance(len(pixels))
    return {name: torch.cat(parts) == truth for name, parts in answers.items()} | {
        _CHANCE: truth == truth.mode().values
    }


def _is_clearly_better(right: Tensor, rival: Tensor) -> bool:
    """A one-sided sign test on the images that only one of the two gets right."""
    wins, losses = int((right & ~rival).sum()), int((rival & ~right).sum())
    return sum(math.comb(wins + losses, count) for count in range(losses + 1)) / 2 ** (wins + losses) < _SIGNIFICANCE


def _accuracies(right: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{name} is right on {int(each.sum())} of {len(each)}" for name, each in right.items())


def _options(choices: Mapping[str, Head]) -> str:
    listed = "".join(f"`head_input='{name}'` for {_MEANINGS[name]}, " for name in choices)
    return f"Pass {listed}or `head_input='none'` to export the model without it."
