"""The comparison that runs from image files to answers: the source on one side, and a loaded artefact on the other.

The two share nothing that could hide a fault. The source has its own transform, module, scoring and class names.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from vit_deploy import progress
from vit_deploy.accuracy.comparison import TAIL_FACTOR
from vit_deploy.accuracy.decoded import ANSWERS, Mismatch, compare_decoded, compare_scores
from vit_deploy.accuracy.images import ImageSet
from vit_deploy.accuracy.kinds import comparisons_for
from vit_deploy.artefact.manifest import SourceCheck
from vit_deploy.artefact.metrics import cosines
from vit_deploy.artefact.spec import Outputs
from vit_deploy.errors import BadInput
from vit_deploy.graph.storage import Arrays
from vit_deploy.images import ImageLike
from vit_deploy.images.decode import Named, name_of
from vit_deploy.photos import BUILT_IN, PHOTOS
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.runtime.answers.choice import METHODS
from vit_deploy.runtime.model import Model
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.source import Source
from vit_deploy.sources.transforms.transform import levels_of

# Width and height. A square would hide a wrong crop, and an even margin a wrong rounding.
_CUTS = {"wide": (301, 140), "tall": (123, 256), "tiny": (13, 9), "odd": (203, 251)}
_MOST_RUN = 4  # of the user's images go through both models here; the parity check runs all of them
_IF_ROUNDED = 0.99  # the least cosine that is asked for where a transform rounds its pixels otherwise than we do


@torch.no_grad()
def compare_from_files(model: Model, checkpoint: Checkpoint, images: ImageSet) -> SourceCheck:
    """Returns the checkpoint's own record of what was compared, with this comparison added or its `mismatch` set."""
    source, check, manifest = checkpoint.source, checkpoint.source_check, model.require_manifest()
    assert source and check
    users = () if images.name == BUILT_IN else images.paths
    takes_photographs = source.preprocessing.channels in (1, 3)
    cuts: list[ImageLike] = [*_cuts()] if takes_photographs else [*PHOTOS[:1]]
    awkward = list(_awkward_files()) if takes_photographs else []
    sample = list(users[:: max(len(users) // _MOST_RUN, 1)][:_MOST_RUN])
    is_lossy = manifest.quantization is not None or any(manifest.merge_schedule)
    is_promised = not is_lossy or bool(users)  # a lossy export meets its budget on images like the user's
    files: list[ImageLike] = [*cuts, *awkward, *users]
    try:
        for file in progress.track(files, "Comparing the pixels with the source's"):
            _compare_pixels(model, source, file)
        with progress.task("Comparing the answers with the source's"):
            _compare_tensors(model, checkpoint, sample if is_lossy and sample else [*cuts, *sample], is_promised)
            heads = [name for name in manifest.outputs.names if name in source.outputs and source.outputs[name].scoring]
            for name in heads:
                compare_scores(model, source.outputs[name], cuts[0])
            decoded = [name for name in source.decoders if name in manifest.outputs.decodings]
            for name in decoded:
                compare_decoded(model, source, source.outputs[name], [*cuts[:2], *awkward[:1]])
    except Mismatch as mismatch:
        return replace(check, compared=(), mismatch=str(mismatch))
    compared = (*check.compared, "scores", "class names") if heads else check.compared
    compared += tuple(dict.fromkeys(ANSWERS[METHODS[source.outputs[name].kind]] for name in decoded))
    return replace(check, compared=compared, images=len(files))


@torch.no_grad()
def cost_of_changes(source: Source, outputs: Outputs, images: ImageSet) -> str | None:
    """Says how far the source's own answers move when its transform gives way to the export's preprocessing."""
    if not source.transform.is_changed or source.transform.own is None:
        return None
    files = images.paths[:: max(len(images.paths) // len(PHOTOS), 1)][: len(PHOTOS)]
    found: dict[str, list[float]] = {}
    same_top = []
    for file in progress.track(files, "Measuring what the change of preprocessing costs"):
        after = _answers(source, source.transform.expected(file))
        try:
            before = _answers(source, source.transform.original(file))
        except BadInput as error:
            return f"the cost cannot be measured, as {str(error).splitlines()[0]}"
        for name in outputs.names:
            if name in before and before[name].shape == after[name].shape:
                found.setdefault(name, []).extend(cosines(after[name], before[name]))
        if "logits" in found and source.outputs["logits"].scoring:
            same_top.append(before["logits"].argmax() == after["logits"].argmax())
    if not found:
        return "the cost cannot be measured, as the outputs change their shape"
    parts = [f"{name} keeps a cosine of {np.mean(values):.4f}" for name, values in found.items()]
    if same_top:
        parts.append(f"the top class stays for {sum(same_top)}")
    return f"on {len(files)} images, {', '.join(parts)}"


def _cuts() -> Iterator[Named]:
    for photo, (name, size) in zip(PHOTOS, _CUTS.items(), strict=False):
        with Image.open(photo) as image:
            cut = image.convert("RGB").resize(size) if name == "tiny" else image.convert("RGB").crop((0, 0, *size))
        yield _file(cut, f"a {name} cut of {photo.name}")


def _awkward_files() -> Iterator[Named]:
    with Image.open(PHOTOS[1]) as image:
        cut = image.convert("RGB").crop((30, 20, 190, 131))
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    yield _file(cut, "a photograph that EXIF turns", exif=turned)
    yield _file(cut.convert("L"), "a grey photograph")
    cut.putalpha(Image.linear_gradient("L").resize(cut.size))
    yield _file(cut, "a half-transparent photograph")


def _file(image: Image.Image, name: str, **options: object) -> Named:
    image.save(file := io.BytesIO(), "PNG", compress_level=0, **options)
    return Named(file.getvalue(), name)


def _compare_pixels(model: Model, source: Source, file: ImageLike) -> None:
    (pixels,) = model.preprocess(file)
    if pixels.dtype != np.uint8:  # the graph takes them normalised, and still in RGB
        pixels = levels_of(torch.from_numpy(pixels), replace(source.preprocessing, order="rgb"))
    if difference := source.transform.mismatch(file, pixels):
        raise Mismatch(f"the pixels of {name_of(file, None)}, which differ {difference}")
    ours, theirs = model.require_manifest().preprocessing, source.preprocessing
    if not np.allclose([ours.mean, ours.std], [theirs.mean, theirs.std], rtol=1e-5, atol=1e-6):
        raise Mismatch(f"the normalisation: ours has mean {ours.mean} and std {ours.std}")


def _compare_tensors(model: Model, checkpoint: Checkpoint, files: Sequence[ImageLike], is_promised: bool) -> None:
    """A few images cannot show a mean, so they are held to what the budget allows its worst images."""
    source, manifest = checkpoint.source, model.require_manifest()
    assert source is not None
    least = 1 - TAIL_FACTOR * (1 - manifest.min_cosine)
    if source.transform.reading and not source.transform.reading.exact:
        least = min(least, _IF_ROUNDED)
    comparisons = {name: each for name, each in comparisons_for(manifest.specs).items() if not each.few_classes}
    for file in files:
        actual, transformed = model.run(model.preprocess(file)), source.transform.expected(file)
        expected = checkpoint.answers(transformed, manifest.outputs)
        for comparison in comparisons.values():
            comparison.add_outputs(actual, {name: values.numpy() for name, values in expected.items()})
    for name, comparison in comparisons.items():
        is_held = is_promised and name in manifest.outputs.judged
        if misses := comparison.misses(least) if is_held else comparison.defects():
            raise Mismatch(f"the outputs: {misses[0]}")


def _answers(source: Source, transformed: Tensor) -> Arrays:
    """The source's own size may be that of its stored positions, for which it has another module."""
    is_stored = source.stored is not None and transformed.shape[2:] == source.stored[1]
    module = source.module.around(source.stored[0]) if source.stored and is_stored else source.module
    with blaming(source.name, f"run on images of shape {list(transformed.shape)}"), quietly():
        return {name: value.numpy() for name, value in module.as_the_source_does(transformed).items()}
