"""The outputs of a module whose own forward makes them: their names, and an embedding to judge a small head by."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.artefact.metrics import FEW_CLASSES
from vit_deploy.errors import BadInput
from vit_deploy.sources.modules import backbone_of, named
from vit_deploy.sources.source import LibraryModel, Run, Size, Transform, name_of


@dataclass(frozen=True)
class OwnOutputs:
    """Calls a module and names what it returns. It holds no layer, so a copy of the module can be given to it."""

    names: tuple[str, ...]
    backbone_run: Run | None = None  # adds the embedding of the library's model inside the module
    features_of: str | None = None  # or else, what this linear layer reads

    def __call__(self, module: nn.Module, pixel_values: Tensor) -> dict[str, Tensor]:
        backbone, heard = backbone_of(module) if self.backbone_run else None, list[Tensor]()
        with ExitStack() as hooks:
            if backbone or self.features_of:
                layer = _first_convolution(backbone) if backbone else module.get_submodule(str(self.features_of))
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0])))
            values = named(module(pixel_values)).values()
        outputs = {
            name: each if each.is_floating_point() else each.int()
            for name, each in zip(self.names, values, strict=True)
        }
        if self.backbone_run:  # the graph keeps only one of the two runs
            return outputs | {"embedding": self.backbone_run(backbone, heard[0])["embedding"]}
        return outputs | ({"embedding": heard[0]} if heard else {})


class OwnModel(LibraryModel):
    """A module of the user's own. Its preprocessing is that of the library's model inside it, if there is one."""

    family = "module"

    def __init__(self, module: nn.Module, backbone: LibraryModel | None) -> None:
        super().__init__(module)
        self._backbone, self.library = backbone, f"{name_of(module)} itself"
        if backbone:
            self.library, self.family = f"{backbone.library} and {self.library}", backbone.family
            self.class_token, self.channels = backbone.class_token, backbone.channels

    def preprocessing(self, size: Size | None) -> Any:
        if self._backbone is None:
            raise BadInput(
                f"{name_of(self.module)} does not say how images are prepared for it, and that is never guessed.\n"
                'Pass `preprocessing` with its size, mean and std, such as {"size": 224, "mean": 0.5, "std": 0.5}.'
            )
        found = self._backbone.preprocessing(size)
        self.channels, self.pads = self._backbone.channels, self._backbone.pads
        return found

    def transform(self, size: Size) -> Transform:
        assert self._backbone is not None
        return self._backbone.transform(size)

    def name_outputs(self, pixel_values: Tensor, asked: Sequence[str], *, has_class_names: bool) -> bool:
        """Runs the module to settle how it is called from now on. Returns whether it gives one bare tensor."""
        linears: list[tuple[str, Tensor, Tensor]] = []

        def record(path: str, _: object, inputs: tuple[Tensor], rows: Tensor) -> None:
            if rows.ndim == 2:
                linears.append((path, inputs[0], rows.clone()))

        with ExitStack() as hooks:
            for path, layer in self.module.named_modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(partial(record, path)))
            outputs = named(self.module(pixel_values))
        if not outputs:
            raise BadInput("The module returns no tensor.")
        scores = outputs.get("logits", next(iter(outputs.values())))
        is_linear = any(scores.shape == rows.shape and scores.equal(rows) for _, _, rows in linears)
        if not is_linear and bool(((scores >= 0) & (scores <= 1)).all()):
            self.scoring = "raw"  # they are probabilities already
        names = _free_names(outputs)
        if unnamed := list(outputs) == [""]:
            is_row = scores.ndim == 2 and scores.is_floating_point()
            names = ["output" if not is_row else "logits" if is_linear or has_class_names else "embedding"]
            if not asked:
                progress.note(f"The module returns one tensor, which is exported as {names[0]}. `outputs` renames it.")
            elif asked[0] in (("logits", "embedding", "output") if is_row else ("output", "tokens")):
                names = [asked[0]]
        run = OwnOutputs(tuple(names))
        sizes = [
            math.prod(each.shape[1:])
            for name, each in zip(names, outputs.values(), strict=True)
            if not asked or name in asked
        ]
        if "embedding" not in names and sizes and max(sizes) < FEW_CLASSES:  # a cosine says little about so few values
            run = self._with_embedding(run, pixel_values, [path for path, x, _ in linears if x.shape[1] >= FEW_CLASSES])
        self.run = run  # type: ignore[method-assign]
        return unnamed

    def _with_embedding(self, run: OwnOutputs, pixel_values: Tensor, linears: list[str]) -> OwnOutputs:
        if self._backbone is not None:
            try:
                with torch.no_grad():
                    (with_backbone := replace(run, backbone_run=self._backbone.run))(self.module, pixel_values)
                return with_backbone
            except Exception:  # a subclass may lack layers that its library's forward needs
                progress.note(
                    f"{self._backbone.library} cannot run the backbone alone, so the embedding is what the head reads."
                )
        return replace(run, features_of=linears[-1] if linears else None)


def _free_names(outputs: dict[str, Tensor]) -> list[str]:
    """Returns the names, changed where the runtime has another use for them."""
    names = []
    for name, value in outputs.items():
        is_row = value.ndim == 2 and value.is_floating_point()
        if name in ("pixels", "pixel_values") or (name in ("logits", "embedding") and not is_row):
            progress.note(f"The model's {name} is exported as {name}_map: the runtime has another use for that name.")
            name += "_map"
        names.append(name)
    return names


def _first_convolution(module: nn.Module) -> nn.Module:
    return next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
