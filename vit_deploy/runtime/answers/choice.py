"""Which output a method reads, and the function that makes an image's answer of it. Errors name the right method."""

import shlex
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.outputs import Kind, OutputSpec
from vit_deploy.artefact.spec import FREE, Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.answers import boxes, maps, patches
from vit_deploy.runtime.answers.placement import Placement
from vit_deploy.runtime.backend import Arrays
from vit_deploy.system.arguments import require_type

# The method of `Model` that answers from each kind of output. The other kinds have only `run`.
METHODS: dict[Kind, str] = {
    "classes": "classify",
    "multi-label": "classify",
    "scores": "classify",
    "embedding": "embed",
    "tokens": "patches",
    "segmentation": "segment",
    "depth": "depth",
    "detr": "detect",
    "detr-sigmoid": "detect",
}
_GIVES = {"detect": "boxes", "segment": "mask", "depth": "depth map", "patches": "patch tokens"}
_DECLARED_AS = {"detect": "detr", "segment": "segmentation", "depth": "depth"}


class ImageOutputs(NamedTuple):
    """One image's outputs, without the batch axis. They may be views of a whole batch's."""

    outputs: Arrays
    size: Size  # the upright photograph's own height and width
    input_size: Size  # those that the model saw

    def placement(self, preprocessing: Preprocessing) -> Placement:
        return Placement.whole(*self.size) if preprocessing.sizes else Placement.of(*self.size, preprocessing)


class Answers:
    """Each method checks a call's arguments before any image is read. What it returns may run on any thread."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._path, self._manifest, self._preprocessing = path, manifest, manifest.preprocessing

    def detect(
        self, threshold: float | None = None, output: str | None = None
    ) -> Callable[[ImageOutputs], boxes.Detections]:
        spec = self.spec("detect", output)
        is_number = isinstance(threshold, Real) and not isinstance(threshold, bool)
        if threshold is not None and not (is_number and 0 <= threshold <= 1):
            raise BadInput(f"The threshold is the score that a box must pass, from 0 to 1; not {threshold!r}.")
        return lambda image: boxes.detections(image.outputs, spec, image.placement(self._preprocessing), threshold)

    def segment(self, output: str | None = None) -> Callable[[ImageOutputs], maps.Segmentation]:
        spec = self.spec("segment", output)
        return lambda image: maps.segmentation(image.outputs, spec, image.placement(self._preprocessing))

    def depth(self, output: str | None = None) -> Callable[[ImageOutputs], NDArray[np.float32]]:
        spec = self.spec("depth", output)
        return lambda image: maps.depth(image.outputs, spec, image.placement(self._preprocessing))

    def patches(self, output: str | None = None) -> Callable[[ImageOutputs], NDArray[np.float32]]:
        spec, preprocessing, arch = self.spec("patches", output), self._preprocessing, self._manifest.architecture
        if any(self._manifest.merge_schedule):
            raise BadInput(f"{self._path} merges its tokens, so they are no grid.\nExport it without `merge_tokens`.")
        if preprocessing.crops and not preprocessing.sizes:
            raise BadInput(
                f"{self._path} crops each image, so its patches cover only a part of the photograph.\n"
                "Export it with a range of sizes, as in `size='224..896'`, or take the crop's tokens from run."
            )
        if len(spec.shape) == 2 and FREE not in spec.shape and not preprocessing.sizes:
            patches.grid_of(spec.name, spec.shape[0], preprocessing.size, arch)
        return lambda image: patches.patches(
            image.outputs, spec, image.placement(preprocessing), image.input_size, arch
        )

    def spec(self, method: str, output: str | None) -> OutputSpec:
        """Returns the output that detect, segment, depth or patches reads."""
        require_type("output", output, str | None)
        specs, fitting = self._manifest.specs, self.outputs_for(method)
        if output is None and len(fitting) > 1:
            raise BadInput(
                f"{self._path} has several outputs for {method}: {', '.join(fitting)}.\n"
                f"Choose one, as in output={fitting[-1]!r}."
            )
        if fitting and (output is None or output in fitting):
            return specs[output or fitting[0]]
        if fitting and isinstance(output, str) and output in specs:
            raise BadInput(f"{output!r} is {specs[output]}. For {method}, pass output={fitting[0]!r}.")
        if fitting:
            raise self._lacks(str(output), f"Pass output={fitting[0]!r}.")
        if method == "patches":
            model = shlex.quote(self._manifest.source.model or "MODEL")
            cure = f"For patches, run: vit-deploy export --model {model} --outputs tokens --size 224..896"
        elif any(spec.kind == "raw" for spec in specs.values()):
            cure = f"If an output holds that, export it again with `kind='NAME={_DECLARED_AS[method]}'`."
        else:
            cure = ""
        raise BadInput(f"{self._path} gives no {_GIVES[method]}. Use {self._its_methods()}.\n{cure}".strip())

    def outputs_for(self, method: str) -> list[str]:
        return [name for name, spec in self._manifest.specs.items() if METHODS.get(spec.kind) == method]

    def head(self, name: str) -> OutputSpec:
        """Returns the output that classify ranks."""
        manifest, heads = self._manifest, self.outputs_for("classify")
        if (spec := manifest.specs.get(name)) and spec.scoring:
            return spec
        if spec and len(spec.shape) == 1 and not spec.is_integer:
            raise BadInput(
                f"{name!r} is {spec}, and has no scoring.\nUse run, or export it with `kind='{name}=classes'`, "
                "multi-label or scores."
            )
        if spec:
            method = METHODS.get(spec.kind, "run or stream")
            raise BadInput(f"{name!r} is {spec}, which is no list of classes. Use {method}.")
        if heads or name != "logits":
            cure = f"Pass output={heads[0]!r}." if heads else "None of them is a classifier."
        elif manifest.text:
            cure = "Pass the labels to choose from, as in classify(images, labels=['cat', 'dog'])."
        elif not manifest.architecture.classes:
            cure = f"Its checkpoint has no classifier; use {self._its_methods()}."
        else:
            cure = "Export it with `outputs='logits'`."
        raise self._lacks(name, cure)

    @cached_property
    def embedding(self) -> Callable[[Arrays], NDArray[Any]]:
        """Takes the embedding from a batch's outputs. Calls that share this object are finished together."""
        if spec := self._manifest.embedding:
            return itemgetter(spec.name)
        cure = "Export it with `outputs='embedding'`, or declare one with `kind`."
        raise self._lacks("embedding", f"{cure} As it is, use {self._its_methods()}.")

    def _its_methods(self) -> str:
        kinds = [spec.kind for spec in self._manifest.specs.values()]
        return " or ".join(dict.fromkeys(METHODS[kind] for kind in kinds if kind in METHODS)) or "run or stream"

    def _lacks(self, name: str, cure: str) -> BadInput:
        return BadInput(f"{self._path} has no {name!r} output, only {', '.join(self._manifest.specs)}. {cure}")
