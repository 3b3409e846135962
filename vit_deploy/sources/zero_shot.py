"""A head made of the labels, by the checkpoint's own text tower as its own library runs it."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional as F

from vit_deploy import progress
from vit_deploy.artefact.text import checked_templates, prompts
from vit_deploy.errors import BadInput, CheckFailed
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.source import TextTower
from vit_deploy.sources.weights.heads import Head

MAX_TEXTS = 200_000
_TEXTS_AT_ONCE = 128
_TOLERANCE = 1e-4  # in the cosine of an image and a text


def templates_for(labels: Sequence[str], templates: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = checked_templates(templates)
    if len(labels) * len(listed) > MAX_TEXTS:
        raise BadInput(f"{len(labels):,} labels in {len(listed)} templates are over the limit of {MAX_TEXTS:,} texts.")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        progress.note(f"The label {repeated[0]!r} is listed more than once, and its copies will score alike.")
    return listed


def zero_shot_head(
    tower: TextTower, labels: Sequence[str], templates: Sequence[str], pixel_values: Tensor, embedding: Tensor
) -> Head:
    """A label's row is the mean over the templates, at unit length. `embedding` is that of `pixel_values`."""
    if len(labels) == 1 and tower.bias is None:
        raise BadInput("This model scores labels only against each other, so `zero_shot` needs two or more.")
    texts, parts = prompts(labels, templates), []
    with blaming("The text tower", "run"):
        with quietly():
            long = next(compress(texts, tower.is_too_long(texts)), None)
        if long:  # cut short, two labels might become one
            raise BadInput(f"The text tower reads {tower.max_tokens} tokens, and this is longer: {long[:80]!r}.")
        for start in progress.track(range(0, len(texts), _TEXTS_AT_ONCE), "Reading the labels"):
            with quietly():
                parts.append(tower.embed(texts[start : start + _TEXTS_AT_ONCE]))
        with quietly():
            theirs = tower.logits(texts[:2], pixel_values)
    rows, bias = F.normalize(torch.cat(parts)), tower.bias or 0.0
    error = float((F.normalize(embedding) @ rows[:2].T * tower.scale + bias - theirs).abs().max())
    if not error <= _TOLERANCE * tower.scale:
        raise CheckFailed(f"Our zero-shot logits differ from those of the model's own library by {error:.2g}.")
    rows = F.normalize(rows.unflatten(0, (len(labels), -1)).mean(1))
    return Head(rows * tower.scale, torch.full([len(labels)], bias), "unit embedding")
