"""Holds our scores, boxes, masks and depths to what the source's own code makes of the same tensors.

Both sides start from the artefact's outputs, so no allowance for the precision can hide a difference.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.errors import BadInput
from vit_deploy.images import ImageLike
from vit_deploy.images.batches import read_image
from vit_deploy.images.decode import name_of
from vit_deploy.runtime.answers.boxes import Detections
from vit_deploy.runtime.answers.choice import METHODS
from vit_deploy.runtime.answers.placement import Placement
from vit_deploy.runtime.model import Model
from vit_deploy.sources.blame import blaming
from vit_deploy.sources.decodings import decoded, is_same_answer
from vit_deploy.sources.source import Source

ANSWERS = {"detect": "boxes", "segment": "masks", "depth": "depths"}
_SCORE_ERROR = 1e-3


class Mismatch(Exception):
    """Says where the two sides part."""


def compare_scores(model: Model, spec: OutputSpec, file: ImageLike) -> None:
    values = torch.from_numpy(model.run(model.preprocess(file))[spec.name][0]).double()
    by_scoring: Mapping[str | None, Tensor] = {"softmax": values.softmax(0), "sigmoid": values.sigmoid(), "raw": values}
    try:
        (ranked,) = model.classify(file, top_k=len(values), output=spec.name)
    except BadInput as error:
        raise Mismatch(f"the kind of {spec.name}, which should be {spec.kind}") from error
    ours = sorted(ranked, key=lambda prediction: prediction.index)
    if not np.allclose([each.score for each in ours], by_scoring[spec.scoring], rtol=_SCORE_ERROR, atol=1e-9):
        raise Mismatch(f"the scores of {spec.name}, which should be {spec}")
    _compare_names(spec, dict(enumerate(each.label for each in ours)))


def compare_decoded(model: Model, source: Source, spec: OutputSpec, files: Sequence[ImageLike]) -> None:
    """The source's code lays its answer over the whole photograph, so a crop or padding is compared at its own size."""
    manifest, method = model.require_manifest(), METHODS[spec.kind]
    preprocessing, ours = manifest.preprocessing, manifest.specs[spec.name]
    if METHODS.get(ours.kind) != method:
        raise Mismatch(f"the kind of {spec.name}, which should be {spec.kind}")
    is_whole = not (preprocessing.crops or preprocessing.pad)
    for file, image in zip(files, model.calls.each(files), strict=True):
        if isinstance(image, BadInput):
            raise image
        size = read_image(file, preprocessing).size if is_whole else preprocessing.size  # not by the runtime's word
        tensors = {name: torch.from_numpy(values[None]) for name, values in image.outputs.items()}
        for threshold in (None, 0.0) if method == "detect" else (None,):
            if is_whole:
                answer = getattr(model.answers, method)(output=spec.name, **_given(threshold))(image)
            else:
                answer = decoded(image.outputs, ours, Placement.whole(*size), threshold)
            with blaming(source.name, f"make {ANSWERS[method]} of {spec.name}"):
                theirs = source.decoders[spec.name](tensors, size, threshold)
            if not is_same_answer(answer, theirs):
                raise Mismatch(f"the {ANSWERS[method]} of {name_of(file, None)}")
        if isinstance(answer, Detections):
            _compare_names(spec, dict(zip(answer.class_id.tolist(), answer.labels, strict=True)))
    _compare_names(spec, dict(enumerate(ours.labels)))


def _given(threshold: float | None) -> dict[str, Any]:
    return {} if threshold is None else {"threshold": threshold}


def _compare_names(spec: OutputSpec, ours: Mapping[int, str]) -> None:
    """Names may be edited in a manifest, but the source's own in another order would be given to the wrong classes."""
    places = {name: index for index, name in enumerate(spec.labels) if spec.labels.count(name) == 1}
    if moved := [name for index, name in ours.items() if places.get(name, index) != index]:
        raise Mismatch(f"the class names of {spec.name}: {moved[0]!r} should be class {places[moved[0]]}")
