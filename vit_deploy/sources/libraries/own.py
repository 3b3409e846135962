"""The outputs of a module whose own forward makes them: their names, and an embedding to judge a small head by."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vit_deploy import progress
from vit_deploy.artefact.outputs import FEW_CLASSES, Kind
from vit_deploy.errors import BadInput
from vit_deploy.sources.blame import name_of, quietly
from vit_deploy.sources.last_operation import MadeBy, Sample
from vit_deploy.sources.libraries.onnx import OnnxModule
from vit_deploy.sources.modules import backbone_of, library_class, named
from vit_deploy.sources.request import Request
from vit_deploy.sources.source import HEAD_ONLY, LibraryModel, Run

_TAKEN = ("pixels", "pixel_values", *HEAD_ONLY)  # by the graph's input, and by what a library gives to a head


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
        outputs = {name: _narrowed(name, each) for name, each in zip(self.names, values, strict=True)}
        if self.backbone_run:  # the graph keeps only one of the two runs
            return outputs | {"embedding": self.backbone_run(backbone, heard[0])["embedding"]}
        return outputs | ({"embedding": heard[0]} if heard else {})


class OwnModel(LibraryModel):
    """A module of the user's own, and the library's model inside it if there is one."""

    family = "module"

    def __init__(self, module: nn.Module, backbone: LibraryModel | None) -> None:
        super().__init__(module)
        self.backbone, self.library = backbone, f"{name_of(module)} itself"
        # A subclass, or a library's model with another head, is still described by its library's files.
        self.extends_backbone = library_class(module) is not None
        if backbone:
            self.library, self.family = f"{backbone.library} and {self.library}", backbone.family
            self.class_token = backbone.class_token

    def kind_of(self, name: str, shape: Sequence[int]) -> Kind:
        if self.backbone and self.extends_backbone and (name != "logits" or len(shape) > 1):
            return self.backbone.kind_of(name, shape)
        if name == "embedding" and len(shape) == 1:
            return "embedding"
        return "tokens" if name == "tokens" and len(shape) == 2 else "raw"

    def post_processor(self, name: str) -> Callable[..., Any] | None:
        return self.backbone.post_processor(name) if self.backbone and self.extends_backbone else None

    def describing(self, name: str, sample: Sample) -> LibraryModel | None:
        """Returns the backbone if this output is its logits, so that its config names the classes."""
        if self.backbone is None or not self.backbone.labels:
            return None
        if self.extends_backbone:
            return self.backbone if name in ("logits", "masks_queries_logits") else None
        if sample.outputs[name].shape[1:] != (len(self.backbone.labels),):
            return None
        with suppress(Exception), quietly():  # a backbone that cannot run alone did not make this output
            if self.backbone.run(self.backbone.module, sample.pixel_values)["logits"].equal(sample.outputs[name]):
                return self.backbone
        return None

    def sample(self, pixel_values: Tensor, request: Request) -> Sample:
        """Runs the module to settle how it is called, and what its outputs are named."""
        wide_linears: list[str] = []

        def record(path: str, _: object, inputs: tuple[Tensor], rows: Tensor) -> None:
            if rows.ndim == 2 and inputs[0].shape[1] >= FEW_CLASSES:
                wide_linears.append(path)

        with ExitStack() as hooks:
            for path, layer in self.module.named_modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(partial(record, path)))
            first = Sample.of(self.module, lambda module, images: named(module(images)), pixel_values)
        if not first.outputs:
            raise BadInput("The module returns no tensor.")
        made_by = self.module.made_by if isinstance(self.module, OnnxModule) else list(first.made_by.values())
        names = [f"{name.lstrip('_')}_map" if name in _TAKEN else name for name in first.outputs]
        if names == [""]:
            names = [_name_for_bare(first.outputs[""], made_by[0], request)]
        run, asked = OwnOutputs(tuple(names)), request.outputs or names
        sizes = [each[0].numel() for name, each in zip(names, first.outputs.values(), strict=True) if name in asked]
        if "embedding" not in names and sizes and max(sizes) < FEW_CLASSES:  # a cosine says little about so few values
            run = self._with_embedding(run, pixel_values, wide_linears)
        outputs = run(self.module, pixel_values.clone())
        return Sample(run, pixel_values, outputs, dict(zip(names, made_by, strict=True)))

    def _with_embedding(self, run: OwnOutputs, pixel_values: Tensor, linears: list[str]) -> OwnOutputs:
        if self.backbone is not None:
            try:
                (with_backbone := replace(run, backbone_run=self.backbone.run))(self.module, pixel_values.clone())
                return with_backbone
            except Exception:  # a subclass may lack layers that its library's forward needs
                progress.note(
                    f"{self.backbone.library} cannot run the backbone alone, so the embedding is what the head reads."
                )
        return replace(run, features_of=linears[-1] if linears else None)


def _name_for_bare(value: Tensor, made_by: MadeBy | None, request: Request) -> str:
    """`classify` reads `logits` and `embed` reads `embedding`, so one tensor with no name gets the one that fits."""
    is_row = value.ndim == 2 and value.is_floating_point()
    is_head = is_row and (made_by in ("linear", "probabilities") or request.class_names is not None)
    if request.outputs and request.outputs[0] not in _TAKEN and (request.exported or len(request.outputs) == 1):
        name = request.outputs[0]
    elif len(request.kind) == 1:
        (name,) = request.kind
    else:
        name = "logits" if is_head else "embedding" if is_row else "output"
        if request.outputs[1:]:  # the embedding that judges a small head may be asked for with it
            name = next((each for each in request.outputs if each != "embedding"), name)
        progress.note(f"The module returns one tensor, which is exported as {name}. `outputs` renames it.")
    is_one_number = is_row and value.shape[1] == 1 and made_by != "probabilities"
    if name == "logits" and is_one_number and name not in request.kind:
        raise BadInput(
            "The module returns one number for each image, which may be a logit or a measurement.\n"
            "Pass `kind='logits=multi-label'` to score it by a sigmoid, or `kind='logits=scores'` to keep it as it is."
        )
    return name


def _narrowed(name: str, value: Tensor) -> Tensor:
    """Integers become int32, since not every backend computes in 64 bits."""
    if value.is_floating_point():
        return value
    narrow = value.int()
    if not torch.compiler.is_exporting() and not narrow.long().equal(value.long()):
        raise BadInput(
            f"The module's {name} holds {int(value.abs().max()):,}, and an export's integers have 32 bits.\n"
            "Return it in smaller parts, or return what it is computed from."
        )
    return narrow


def _first_convolution(module: nn.Module) -> nn.Module:
    return next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
