"""Runs a source at whatever size it is given, as its library would if that were the only size it had seen."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from vit_deploy.sources.source import LibraryModel, Run, Size, Source, SourceModule, sharing_weights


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


def plain_module_at(module: SourceModule, size: Size) -> SourceModule:
    """Returns a copy that runs at this size with nothing of ours around it, to be timed."""
    sized = module_at(module, size)
    if isinstance(sized.run, AnySize):
        sized.module, sized.run = sharing_weights(sized.module), sized.run.run
    return sized


def source_at(source: Source, size: Size) -> Source:
    """Returns a source with a range of sizes as one of this size alone."""
    transform = replace(source.transform, preprocessing=source.preprocessing.at(size))
    return replace(source, module=module_at(source.module, size), transform=transform)


@contextmanager
def keeping_attributes(module: nn.Module) -> Iterator[None]:
    """Undoes what a run leaves behind. After one small image, transformers' Swin would never shift a window again."""
    attributes = [vars(layer) for layer in module.modules()]
    # Hooks are among these. They must go along with the flag that says that they are installed.
    tables = [value for each in attributes for value in each.values() if isinstance(value, dict)]
    before = [(table, dict(table)) for table in (*attributes, *tables)]
    try:
        yield
    finally:
        for table, values in before:
            for name in table.keys() - values.keys():
                del table[name]
            table.update(values)
