"""Draws the image on which an export is furthest from its source, with both answers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from vit_deploy.accuracy.check import Run
from vit_deploy.accuracy.kinds import comparisons_for
from vit_deploy.artefact.metrics import Parity
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.images.batches import read_image
from vit_deploy.pictures.plot import Drawable, side_by_side
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.runtime.answers.choice import METHODS, ImageOutputs
from vit_deploy.runtime.answers.classes import top_predictions
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.model import Model
from vit_deploy.system.files import printable

_CLASSES_SHOWN = 5


def draw_worst(
    model: Model, run: Run, checkpoint: Checkpoint, paths: Sequence[Path], parity: Parity
) -> tuple[Path, Image.Image] | None:
    """Returns None where no output can be drawn. `run` is the way of running the model that `parity` measured."""
    manifest, source = model.require_manifest(), checkpoint.source
    specs = [manifest.specs[name] for name in parity.outputs]
    drawable = [spec for spec in specs if spec.decoding or spec.scoring]
    if source is None or not drawable:
        return None
    spec = min(drawable, key=lambda each: parity.outputs[each.name].worst_cosine)
    comparison = comparisons_for(manifest.specs)[spec.name]

    def both(path: Path) -> tuple[Arrays, Arrays]:
        expected = checkpoint.answers(source.transform.expected(path), manifest.outputs)
        actual = run(model.preprocess(path))
        finite = {name: np.nan_to_num(values, posinf=0, neginf=0) for name, values in actual.items()}
        return finite, {name: values.detach().numpy() for name, values in expected.items()}

    named = (path for path in paths if printable(path.name) == parity.outputs[spec.name].worst_image)
    path = max(named, key=lambda each: comparison.errors_in(*both(each))[0])  # several folders may have that name
    ours, theirs = (_answer(model, spec, outputs, path) for outputs in both(path))
    return path, side_by_side(path, {"The original": theirs, "The export": ours})


def _answer(model: Model, spec: OutputSpec, outputs: Arrays, path: Path) -> Drawable:
    if spec.scoring:
        return top_predictions(outputs[spec.name], spec, _CLASSES_SHOWN)[0]
    pixels, size = read_image(path, model.require_manifest().preprocessing)
    row = {name: values[0] for name, values in outputs.items()}
    return getattr(model.answers, METHODS[spec.kind])(output=spec.name)(ImageOutputs(row, size, pixels.shape[:2]))
