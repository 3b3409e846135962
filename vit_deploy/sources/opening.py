"""From what the user names to a `Source`. Each fact is read or given; where it is neither, this stops and asks."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from vit_deploy import progress
from vit_deploy.artefact.spec import Origin, Preprocessing
from vit_deploy.sources import modules
from vit_deploy.sources.any_size import AnySize, keeping_attributes
from vit_deploy.sources.blame import blaming, quietly
from vit_deploy.sources.heads import find_head
from vit_deploy.sources.last_operation import Sample
from vit_deploy.sources.libraries.onnx import OnnxModule
from vit_deploy.sources.libraries.own import OwnModel
from vit_deploy.sources.opened import Opened, open_model
from vit_deploy.sources.outputs import describe_outputs, needs_whole_image, with_maps
from vit_deploy.sources.pixels import sample_pixels, with_model_channels
from vit_deploy.sources.request import Request, resolve
from vit_deploy.sources.sizes import ONE_SIZE
from vit_deploy.sources.source import LibraryModel, Run, Source, SourceModule
from vit_deploy.sources.transforms import choice
from vit_deploy.sources.transforms.held import HeldTransform
from vit_deploy.sources.transforms.recorded import as_recorded
from vit_deploy.sources.transforms.settings import check_size, size_range, typical_size
from vit_deploy.sources.weights.heads import FoundHead
from vit_deploy.sources.weights.saved import SavedModel
from vit_deploy.system.files import printable


@torch.no_grad()
def open_source(request: Request) -> Source:
    """A model that is given as an object is left unchanged."""
    request, saved = resolve(request)
    with progress.task("Loading the weights"):
        opened = open_model(request, saved)
    model, saved = opened.model, replace(saved, own_config=saved.own_config or opened.state.keeps_head)
    transform = _transform(opened, request)
    check_size(transform.preprocessing.size, model.patch_size, model.stored_size)
    inner, sample = _run_once(opened, transform.preprocessing, request)
    tower = model.text_tower(inner) if request.with_text else None
    inner, run = _for_any_size(model, inner, sample.run, transform.preprocessing)
    bare = SourceModule(inner, run, transform.preprocessing)
    head = find_head(opened.state, model, bare, sample, tower, saved, request)
    is_unit = request.exported.source.unit_embedding if request.exported else saved.unit_embedding
    module = SourceModule(
        inner, run, transform.preprocessing, head.layer, has_logits=head.has_logits, unit_embedding=is_unit
    )
    outputs, decoders = describe_outputs(model, sample, head, saved, request)
    if not request.exported and (output := needs_whole_image(outputs, model, request)):
        transform = choice.over_the_whole_image(transform, request.preprocessing, output)
    outputs = with_maps(outputs, transform.preprocessing)
    is_resized = model.stored_size not in (None, transform.preprocessing.size)
    library_model = (model.backbone if isinstance(model, OwnModel) else None) or model
    return Source(
        transform=transform,
        module=module,
        outputs=outputs,
        decoders=decoders,
        origin=replace(_origin(opened, saved, request, head, transform), unit_embedding=is_unit),
        library=model.library,
        class_token=model.class_token,
        graph=inner.path if isinstance(inner, OnnxModule) else None,
        takes_one_image=isinstance(inner, OnnxModule) and inner.takes_one_image,
        is_own=isinstance(model, OwnModel),
        borrowed=_is_part(model.module, opened.original),
        stored=(model.module, model.stored_size) if model.stored_size and is_resized else None,
        stored_size=library_model.stored_size,
        patch_size=library_model.patch_size,
        text_tower=tower.at_unit_length() if tower and is_unit else tower,
    )


def _transform(opened: Opened, request: Request) -> HeldTransform:
    model, given = opened.model, request.preprocessing
    library_model = model.backbone if isinstance(model, OwnModel) else model
    if request.exported:
        return as_recorded(request.exported, library_model, given)
    sizes = request.sizes and size_range(*request.sizes, patch=library_model.patch_size if library_model else None)
    size = typical_size(sizes) if sizes else request.size
    if isinstance(model, OwnModel) and not (library_model and model.extends_backbone):
        held = choice.for_own_module(model, library_model, given, size)
    else:
        assert library_model is not None
        held = choice.for_library_model(library_model, given, size, opened.state.args)
    return replace(held, preprocessing=replace(held.preprocessing.at(size), sizes=sizes)) if sizes and size else held


def _run_once(opened: Opened, preprocessing: Preprocessing, request: Request) -> tuple[nn.Module, Sample]:
    """Returns the module that is exported, at its size, and what it makes of one photograph."""
    model, original = opened.model, opened.original
    module = model.resized(preprocessing.size)
    pixel_values = with_model_channels(sample_pixels(preprocessing, 1), preprocessing)
    is_copy = original is not None and not _is_part(module, original)
    with (
        modules.forbid_calls(original) if original and is_copy else nullcontext(),
        modules.keeping_buffers(model.module) as changed,
        keeping_attributes(module) if preprocessing.sizes else nullcontext(),
        blaming(
            model.module, f"run on images of shape {list(pixel_values.shape)}", ONE_SIZE if preprocessing.sizes else ""
        ),
        quietly(),
    ):
        if isinstance(model, OwnModel):
            sample = model.sample(pixel_values, request)
        else:
            sample = Sample.of(module, model.run, pixel_values)
    if request.exported:
        sample = sample.named_as(request.exported.outputs.names)
    if changed and _is_part(model.module, original):  # it would go on changing them in the caller's model
        with blaming(module, "be copied"):
            module = copy.deepcopy(module)
    return module, sample


def _for_any_size(
    model: LibraryModel, inner: nn.Module, run: Run, preprocessing: Preprocessing
) -> tuple[nn.Module, Run]:
    """Each size is made from the stored positions, and not from those of the typical size."""
    if preprocessing.sizes is None:
        return inner, run
    return (inner, AnySize(run)) if isinstance(model, OwnModel) else (model.module, AnySize(run, model))


def _is_part(module: nn.Module, whole: nn.Module | None) -> bool:
    return whole is not None and any(part is module for part in whole.modules())


def _origin(
    opened: Opened,
    saved: SavedModel,
    request: Request,
    head: FoundHead,
    transform: HeldTransform,
) -> Origin:
    is_librarys = request.preprocessing in (None, choice.BACKBONE) and transform.differs_only_in_size
    return Origin(
        model=opened.name and printable(opened.name),
        family=opened.model.family,
        revision=saved.revision,
        weights_file=printable(str(saved.weights)) if isinstance(saved.weights, Path) else None,
        weights_in_memory=isinstance(saved.weights, Mapping),
        head_input=head.head_input,
        weights_key=saved.weights_key,
        preprocessor_changes=saved.preprocessor_changes,
        templates=head.templates,
        own_preprocessing=not is_librarys,
        own_class_names=request.class_names is not None,
        kinds=dict(request.kind),
        projector=request.projector,
        weight_hash=opened.own_hash,
    )
