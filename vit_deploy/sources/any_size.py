"""Runs a source at whatever size it is given, as its library would if that were the only size it had seen."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from vit_deploy.sources.source import LibraryModel, Run, Size, Source, SourceModule


@dataclass(frozen=True)
class AnySize:
    """A `Run` for a range of sizes."""

    run: Run
    resizer: LibraryModel | None = None  # for a library that needs a module for each size, as timm does

    def __deepcopy__(self, memo: object) -> "AnySize":
        """Returns this one, as the module that it runs is an argument."""
        return self

    def __call__(self, module: nn.Module, pixel_values: Tensor) -> dict[str, Tensor]:
        if torch.compiler.is_exporting():
            return self.run(module, pixel_values)
        module = self.resized(module, (pixel_values.shape[2], pixel_values.shape[3]))
        with keeping_attributes(module):
            return self.run(module, pixel_values)

    def resized(self, module: nn.Module, size: Size) -> nn.Module:
        if self.resizer is None:
            return module
        resizer = copy.copy(self.resizer)
        resizer.module = module
        return resizer.resized(size)


def module_at(module: SourceModule, size: Size) -> SourceModule:
    """Returns the module whose own layers run at this size, so that they can be traced or hooked."""
    if not isinstance(module.run, AnySize):
        return module
    sized = module.around(module.run.resized(module.module, size))
    sized.run = AnySize(module.run.run)
    return sized


def source_at(source: Source, size: Size) -> Source:
    """Returns a source with a range of sizes as one of this size alone."""
    transform = replace(source.transform, preprocessing=source.preprocessing.at(size))
    return replace(source, module=module_at(source.module, size), transform=transform)


@contextmanager
def keeping_attributes(module: nn.Module) -> Iterator[None]:
    """Undoes what a run leaves behind. After one small image, transformers' Swin would never shift a window again."""
    before: list[tuple[dict[str, Any], dict[str, Any]]] = [(vars(each), dict(vars(each))) for each in module.modules()]
    try:
        yield
    finally:
        for attributes, values in before:
            for name in attributes.keys() - values.keys():
                del attributes[name]
            attributes.update(values)
