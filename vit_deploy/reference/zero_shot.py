"""A head made of the labels, by the checkpoint's own text tower as its own library runs it."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from vit_deploy import progress
from vit_deploy.artefact.spec import Outputs
from vit_deploy.errors import BadInput, CheckFailed, VitDeployError
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.reference.libraries.model import CannotOpen, Opener, Weights
from vit_deploy.reference.source_check import image_files, prepared, summary

USUAL_TEMPLATE = "a photo of a {}."
MAX_TEXTS = 200_000
_TEXTS_AT_ONCE = 128
_TOLERANCE = 1e-4  # in the cosine of an image and a text


def checked_templates(templates: str | Sequence[str] | None, labels: Sequence[str]) -> tuple[str, ...]:
    listed = (templates,) if isinstance(templates, str) else tuple(templates or (USUAL_TEMPLATE,))
    for template in listed:
        if not isinstance(template, str) or "{}" not in template:
            raise BadInput(f"The `template` {template!r} has no {{}} to put the label in, as in {USUAL_TEMPLATE!r}.")
    if len(labels) * len(listed) > MAX_TEXTS:
        raise BadInput(f"{len(labels):,} labels in {len(listed)} templates are over the limit of {MAX_TEXTS:,} texts.")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        progress.note(f"The label {repeated[0]!r} is listed more than once, and its copies will score alike.")
    return listed


def with_labels(
    checkpoint: Checkpoint, opener: Opener, weights: Weights | str, labels: Sequence[str], templates: Sequence[str]
) -> Checkpoint:
    """Takes the model over. A label's row is the mean over the templates, at unit length."""
    model, arch = checkpoint.model, checkpoint.model.arch
    pixels = prepared(image_files(checkpoint.preprocessing)[0], checkpoint.preprocessing)[None]
    texts = [template.replace("{}", label) for label in labels for template in templates]
    try:
        with torch.no_grad(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            if isinstance(weights, str):
                raise CannotOpen(weights)
            library = opener(weights)
            if library.text_tower is None or arch.classes:
                raise CannotOpen("this checkpoint has no text tower, as whole CLIP, SigLIP and open_clip models have")
            tower, parts = library.text_tower(), []
            for start in progress.track(range(0, len(texts), _TEXTS_AT_ONCE), "Reading the labels"):
                match = partial(tower.match, texts[start : start + _TEXTS_AT_ONCE])
                parts.append(replace(library, module=tower.module, outputs=match).run(pixels))
    except (VitDeployError, MemoryError):
        raise
    except Exception as error:  # a library may raise anything
        reason = error if isinstance(error, CannotOpen) else f"its library fails on the text ({summary(error)})"
        raise BadInput(f"`zero_shot` cannot be had: {reason}.") from error

    first = parts[0]
    scale, bias = float(first["scale"]), float(first.get("bias", 0))
    if len(labels) == 1 and "bias" not in first:
        raise BadInput("This model scores labels only against each other, so `zero_shot` needs two or more.")
    image = model(pixels, Outputs(names=("embedding",), judged=(), pool=arch.pool))["embedding"]
    ours = F.normalize(image) @ first["texts"][: first["logits"].shape[1]].T * scale + bias
    if not (error_size := float((ours - first["logits"]).abs().max())) <= _TOLERANCE * scale:
        raise CheckFailed(f"Our zero-shot logits differ from those of {library.name} by {error_size:.2g}.")

    rows = torch.cat([part["texts"] for part in parts]).unflatten(0, (len(labels), -1)).mean(1)
    model.head = nn.Linear(rows.shape[1], len(labels), device="meta")
    state = {"weight": F.normalize(rows) * scale, "bias": torch.full([len(labels)], bias)}
    model.head.load_state_dict(state, assign=True)
    model.requires_grad_(False).arch = replace(
        arch,
        classes=len(labels),
        head_pools=(arch.pool,),
        zero_shot=True,
        scoring="sigmoid" if "bias" in first else "softmax",
    )
    return replace(checkpoint, labels=tuple(labels), source=replace(checkpoint.source, templates=tuple(templates)))
