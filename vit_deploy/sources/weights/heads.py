"""A head that the user trained, as a layer after the library's output. Weights cannot say which output it reads."""

import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vit_deploy import progress
from vit_deploy.artefact.spec import HEAD_INPUTS
from vit_deploy.errors import BadInput
from vit_deploy.sources import imagenet
from vit_deploy.sources.class_names import Names
from vit_deploy.sources.source import LibraryModel, some
from vit_deploy.sources.weights.state_dicts import OTHER_CONFIG, State, Tensors

_FRESH_DEVIATION = 0.02  # of a new head, in transformers and timm
_MEANINGS = {
    "cls": "the class token",
    "cls+mean": "the class token and the mean of the patches",
    "unprojected": "the embedding before its projection",
    "embedding": "the embedding, not normalised",
}


class Head(nn.Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None, reads: str) -> None:
        super().__init__(weight.shape[1], len(weight), device="meta")
        self.load_state_dict(
            {"weight": weight, "bias": torch.zeros(len(weight)) if bias is None else bias}, assign=True
        )
        self.reads = reads

    def forward(self, outputs: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return super().forward(features(outputs, self.reads))


def features(outputs: dict[str, Tensor], reads: str) -> Tensor:
    """`cls` and `mean` are of the last tokens as the library returns them: CLIP's have not passed the final norm."""
    match reads:
        case "cls":
            return outputs["_prefix"][:, 0]
        case "mean":
            return outputs["tokens"].mean(1)
        case "cls+mean":
            return torch.cat([features(outputs, "cls"), features(outputs, "mean")], dim=1)
        case "pooler":
            return outputs.get("_pooler", outputs["embedding"])
        case "unprojected":
            return outputs.get("_unprojected", outputs["embedding"])
        case "unit embedding":
            return F.normalize(outputs["embedding"], dim=1)
    return outputs["embedding"]


def own_head(state: State, outputs: dict[str, Tensor], head_input: str | None, *, class_token: bool) -> Head | None:
    """Returns the one linear layer among the tensors that the library left, whatever it is called, if there is one."""
    left = state.tensors | state.beside
    weights = [key for key in left if key.endswith(".weight") and not re.search(r"(^|\.)pre_logits\.", key)]
    head = None
    if len(weights) == 1 and left[weights[0]].ndim == 2 and "embedding" in outputs and "logits" not in outputs:
        has_class_token = class_token and "_prefix" in outputs and outputs["_prefix"].shape[1] > 0
        reads = _what_it_reads(weights[0], left[weights[0]], outputs, head_input, has_class_token)
        if reads:
            head = Head(left.pop(weights[0]), left.pop(weights[0].removesuffix("weight") + "bias", None), reads)
    if unknown := [key for key in state.tensors if key in left]:
        cure = "A head in `weights` must be one linear layer. For any other, give `model` your module, as module:name."
        raise BadInput(
            f"The weights hold tensors that the model has no place for: {some(unknown)}.\nLeaving them out could "
            f"change the answers. {OTHER_CONFIG if re.search(r'(layers?|blocks).[0-9]|norm', unknown[0]) else cure}"
        )
    if left:
        why = " They are not one linear layer on its output, so there are no logits."
        headless = weights and not head and "logits" not in outputs
        progress.note(f"Left out tensors that are no part of the model: {some(left)}.{why if headless else ''}")
    return head


def _what_it_reads(key: str, weight: Tensor, outputs: Tensors, given: str | None, has_class_token: bool) -> str | None:
    if given and "cls" in given and not has_class_token:
        raise BadInput(f"This model has no class token for `head_input='{given}'`. Use mean or pooler.")
    if given == "mean" and "tokens" not in outputs:
        raise BadInput("This model has no patch tokens for `head_input='mean'`. Use pooler.")
    usual = ["embedding", "unprojected", *["cls+mean"] * has_class_token]
    choices = ["pooler", "unprojected"] if given == "pooler" else [given] if given else usual
    reads = next((each for each in choices if features(outputs, each).shape[1] == weight.shape[1]), None)
    if given and not reads:
        width = features(outputs, given).shape[1]
        fitting = "cls+mean" if weight.shape[1] == 2 * width else "cls, mean or pooler"
        raise BadInput(
            f"{key} takes {weight.shape[1]} values, and {given} gives {width}.\nUse `head_input='{fitting}'`."
        )
    if reads and not given and weight.any():
        is_class_token = has_class_token and features(outputs, reads).equal(features(outputs, "cls"))
        note_assumed(key, _MEANINGS["cls" if is_class_token else reads])
    return reads


def note_assumed(key: str, meaning: str) -> None:
    progress.note(
        f"Weights do not record what a head reads. Assuming that {key} reads {meaning}, with no activation between. "
        f"If not, pass `head_input`: {', '.join(HEAD_INPUTS)}. With `labels`, a wrong guess shows as lost accuracy."
    )


def is_trained(module: nn.Module, classes: int) -> bool:
    """Only a head of all zeros is untrained. One that merely looks fresh may have had a little training."""
    heads = [layer for layer in module.modules() if isinstance(layer, nn.Linear) and layer.out_features == classes]
    if not heads:
        return True
    weight, bias = heads[-1].weight, heads[-1].bias
    if not weight.any():
        progress.note("The checkpoint's head is untrained, so it is left out: there are no logits.")
        return False
    sampling_error = 0.01 + 4 / math.sqrt(2 * weight.numel())
    if (bias is None or not bias.any()) and abs(weight.std() / _FRESH_DEVIATION - 1) < sampling_error:
        progress.note(
            "The head looks as it would when newly made, with no bias and small random weights. It is kept. "
            "If it was never trained, its logits mean nothing: use `outputs='embedding'`."
        )
    return True


def name_classes(
    shapes: Mapping[str, Sequence[int]], given: Mapping[str, Names], model: LibraryModel, has_bare_weights: bool
) -> tuple[Names, dict[str, Names]]:
    """Returns the class names of `logits`, and those that were given for other outputs."""
    for output, names in given.items():
        if len(shapes.get(output, ())) != 1:
            heads = [name for name, shape in shapes.items() if len(shape) == 1 and name != "embedding"]
            cure = f"\nSay which output they are for, as in {heads[0]}=FILE." if heads else ""
            raise BadInput(f"Class names were given, but the model has no classification head called {output}.{cure}")
        if len(names) != shapes[output][0]:
            head = "The head" if output == "logits" else output
            raise BadInput(
                f"{head} has {shapes[output][0]} classes, but {len(names)} names were given: {some(map(repr, names))}."
            )
    others, classes = {name: names for name, names in given.items() if name != "logits"}, sum(shapes.get("logits", ()))
    if "logits" in given or not classes:
        return given.get("logits", ()), others
    if len(model.labels) == classes:
        if has_bare_weights:
            first = some(model.labels, 3)
            progress.note(
                f"Assuming that the head's classes are those of `model`: {first}. If not, pass `class_names`."
            )
        return model.labels, others
    if model.on_imagenet and (known := imagenet.classes(classes)):
        progress.note(
            f"Assuming that the {classes:,} classes are ImageNet's, as timm's tag says. If not, pass `class_names`."
        )
        return tuple(known.values()), others
    progress.note(f"The head's {classes} classes have no names, so they are numbered. Name them with `class_names`.")
    return tuple(map(str, range(classes))), others
