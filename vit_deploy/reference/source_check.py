"""Compares our reading of a checkpoint with its own library's, from image files to class names.

Every artefact is judged against our reference ViT, so a checkpoint that we misread would pass all later checks.
"""

import copy
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.artefact.manifest import SourceCheck
from vit_deploy.artefact.metrics import scores_of
from vit_deploy.artefact.spec import Outputs, Preprocessing
from vit_deploy.images import read_pixels
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.checkpoint import Checkpoint, normalise
from vit_deploy.reference.libraries.model import CannotOpen, LibraryModel, Opener, Weights

# In grey levels. A library's own resizers differ by a level in some pixels, and by a few where a filter overshoots.
_MEAN_PIXEL_ERROR, _LARGEST_PIXEL_ERROR = 0.25, 4
_TOLERANCE = 2e-5  # relative, for one step from the same input; the two forms of GELU differ by ten times this
_SHAPES = ((385, 256), (203, 251))  # wide and tall, with odd margins: a square hides a wrong crop


class _Parted(Exception):
    pass


def check_source(
    checkpoint: Checkpoint,
    opener: Opener,
    weights: Weights,
    recipe: Callable[[None], Preprocessing],
    *,
    compare_names: bool,
) -> SourceCheck:
    """`recipe(None)` is our preprocessing at the source's own size, for a library that has a recipe for no other."""
    with (
        progress.task("Comparing with the model's own library"),
        warnings.catch_warnings(),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
    ):
        warnings.simplefilter("ignore")
        try:
            library = opener(weights)
            library = _on_one_channel(library) if weights.grey else library
            preprocess = None if weights.own_preprocessing else library.preprocess
            files = image_files(checkpoint.preprocessing, preprocess, grey=weights.grey)
            their_pixels = [preprocess(Image.open(io.BytesIO(file))) for file in files] if preprocess else []
            pixel_values = torch.stack([prepared(file, checkpoint.preprocessing) for file in files])
            theirs, their_steps = _run_library(library, pixel_values)
            their_scores = library.scores(theirs["logits"][0]) if library.scores else None
        except Exception as error:  # a library that cannot open a checkpoint may raise anything
            reason = str(error) if isinstance(error, CannotOpen) else f"its library fails on it ({summary(error)})"
            return SourceCheck(not_checked=reason)
        compared: list[str] = []
        try:
            if their_pixels:
                same_size = their_pixels[0].shape[1:] == checkpoint.preprocessing.size
                _compare_pixels(files, their_pixels, checkpoint.preprocessing if same_size else recipe(None))
                compared.append("pixels")
            compared.extend(_compare_network(checkpoint, pixel_values, theirs, their_steps))
            if their_scores is not None:
                _compare_scores(checkpoint, theirs["logits"][:1], their_scores)
                compared.append("scores")
            if compare_names and "logits" in theirs and len(library.labels) == len(checkpoint.labels):
                _compare_names(checkpoint, library)
                compared.append("class names")
        except _Parted as parted:
            return SourceCheck(library=library.name, compared=tuple(compared), mismatch=str(parted))
    return SourceCheck(library=library.name, compared=tuple(compared))


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _on_one_channel(library: LibraryModel) -> LibraryModel:
    """For grey pictures, whose channels are all alike."""
    outputs, preprocess = library.outputs, library.preprocess
    widened = preprocess and (lambda picture: preprocess(picture.convert("L")).expand(3, -1, -1))
    return replace(library, outputs=lambda pixel_values: outputs(pixel_values[:, :1]), preprocess=widened)


def image_files(
    preprocessing: Preprocessing, theirs: Callable[[Image.Image], Tensor] | None = None, *, grey: bool = False
) -> list[bytes]:
    pictures = [
        Image.open(path).convert("L" if grey else "RGB").crop((0, 0, *shape))
        for path, shape in zip(PHOTOS, _SHAPES, strict=False)
    ]
    if theirs and len({theirs(picture).shape for picture in pictures}) > 1:  # it expects images of the model's shape
        pictures = [picture.resize(preprocessing.size[::-1]) for picture in pictures]
    files = [io.BytesIO() for _ in pictures]
    for picture, file in zip(pictures, files, strict=True):
        picture.save(file, "PNG", compress_level=0)
    return [file.getvalue() for file in files]


def prepared(file: bytes, preprocessing: Preprocessing) -> Tensor:
    return normalise(torch.from_numpy(read_pixels(file, preprocessing))[None], preprocessing)[0]


def _run_library(library: LibraryModel, pixel_values: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Its outputs, and the tokens as they enter the first block and leave each."""
    steps: list[Tensor] = []

    def entering(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        steps.extend(inputs[:1] if not steps else ())

    def leaving(_: nn.Module, __: object, output: Any) -> None:
        steps.append(output if isinstance(output, Tensor) else output[0])

    with ExitStack() as hooks:
        for block in dict.fromkeys(library.blocks):
            hooks.enter_context(block.register_forward_pre_hook(entering))
            hooks.enter_context(block.register_forward_hook(leaving))
        return library.run(pixel_values), steps


def _compare_pixels(files: list[bytes], theirs: list[Tensor], preprocessing: Preprocessing) -> None:
    for file, expected in zip(files, theirs, strict=True):
        actual = prepared(file, preprocessing)
        if actual.shape != expected.shape:
            raise _Parted(f"the pixels: ours are {list(actual.shape[1:])}, and its are {list(expected.shape[1:])}")
        levels = (actual - expected).abs() * 255 * torch.tensor(preprocessing.std).abs()[:, None, None]
        exact = (
            expected * torch.tensor(preprocessing.std)[:, None, None] + torch.tensor(preprocessing.mean)[:, None, None]
        )
        rounding = (exact * 255 - (exact * 255).round()).abs().mean()  # where the library resizes floats
        if not (levels.mean() <= _MEAN_PIXEL_ERROR + rounding and levels.max() <= _LARGEST_PIXEL_ERROR):
            raise _Parted(
                f"the pixels: they differ by {levels.mean():.1f} grey levels on average and {levels.max():.0f} at "
                "most, so the resizing, the crop, the mean or the deviation is another"
            )


def _compare_network(
    checkpoint: Checkpoint, pixel_values: Tensor, theirs: dict[str, Tensor], their_steps: list[Tensor]
) -> Iterator[str]:
    """Each of our blocks starts from the library's tokens, so rounding does not add up and the first fault is named."""
    model, arch = checkpoint.model, checkpoint.model.arch
    if len(their_steps) != arch.depth + 1:
        raise _Parted(f"the blocks: we have {arch.depth}, and it runs {len(their_steps) - 1}")
    steps = iter(enumerate(their_steps[1:]))

    def entering(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        _require_close("the patch embedding and positions", inputs[0], their_steps[0])
        return (their_steps[0],)

    def leaving(block: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        index, expected = next(steps)
        if not _is_close(output - inputs[0], expected - inputs[0]):
            # Huge residuals or scores round coarsely. FP64 shows by how much.
            exact = copy.deepcopy(block).double().forward(inputs[0].double())  # forward, to pass these hooks by
            rounding = 4 * float((output - exact).norm())
            _require_close(f"block {index}", output - inputs[0], expected - inputs[0], rounding)
        return expected

    names = ("tokens", "embedding", *(["logits"] if arch.classes else []))
    with ExitStack() as hooks:
        hooks.enter_context(model.blocks[0].register_forward_pre_hook(entering))
        for block in model.blocks:
            hooks.enter_context(block.register_forward_hook(leaving))
        ours = model(pixel_values, Outputs(names=names, judged=names, pool=arch.pool))
    yield "blocks"
    _require_close("the final norm", ours["tokens"], theirs["tokens"][:, arch.prefix_tokens :])
    if "embedding" in theirs:
        _require_close("pooling", ours["embedding"], theirs["embedding"])
        yield "pooling"
    if "logits" in theirs:
        assert model.head is not None
        # A few logits may nearly cancel, so the sizes of their terms bound the rounding.
        features = model.head_input(their_steps[-1])
        rounding = 1e-6 * float((features.abs() @ model.head.weight.abs().T).norm())
        _require_close("the head, or what it reads", ours["logits"], theirs["logits"], rounding)
        yield "head"


def _is_close(actual: Tensor, expected: Tensor, rounding: float = 0) -> bool:
    return bool((actual - expected).double().norm() <= _TOLERANCE * expected.double().norm() + rounding)


def _require_close(place: str, actual: Tensor, expected: Tensor, rounding: float = 0) -> None:
    if actual.shape != expected.shape:
        raise _Parted(f"{place}: we give {list(actual.shape[1:])} values, and it gives {list(expected.shape[1:])}")
    if not _is_close(actual, expected, rounding):
        raise _Parted(f"{place}, with a relative error of {(actual - expected).norm() / expected.norm():.2g}")


def _compare_scores(checkpoint: Checkpoint, logits: Tensor, theirs: list[float]) -> None:
    scoring = checkpoint.model.arch.scoring
    ours = np.sort(scores_of(logits.numpy(), scoring)[0])[::-1]
    if not np.allclose(ours, theirs, rtol=1e-4, atol=1e-5):
        raise _Parted(f"the scores: our best is {ours[0]:.4f} by {scoring}, and its best is {theirs[0]:.4f}")


def _compare_names(checkpoint: Checkpoint, library: LibraryModel) -> None:
    for index, (ours, theirs) in enumerate(zip(checkpoint.labels, library.labels, strict=True)):
        if ours != theirs and not theirs.startswith("LABEL_"):  # which transformers makes up where there are none
            raise _Parted(f"the class names: we call class {index} {ours!r}, and it says {theirs!r}")
