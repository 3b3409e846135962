"""Says what each of a source's outputs is: its kind, its class names, and what it covers."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from vit_deploy import progress
from vit_deploy.artefact.outputs import KINDS, Covers, Kind, OutputSpec
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.errors import BadInput
from vit_deploy.sources import imagenet
from vit_deploy.sources.blame import name_of, some
from vit_deploy.sources.class_names import Names, read_names_by_output
from vit_deploy.sources.decodings import DECODED_KINDS, declared_decoding, librarys_decoding
from vit_deploy.sources.last_operation import Sample
from vit_deploy.sources.libraries.own import OwnModel
from vit_deploy.sources.request import Request
from vit_deploy.sources.source import HEAD_ONLY, Decoder, LibraryModel
from vit_deploy.sources.weights import state_dicts
from vit_deploy.sources.weights.heads import FoundHead
from vit_deploy.sources.weights.saved import SavedModel

_MODELS_OWN = "model"  # as `class_names`
_INNER_STATE = re.compile(r"hidden_state|^intermediate_|^enc_|reference_points")  # in transformers' names


def describe_outputs(
    model: LibraryModel, sample: Sample, head: FoundHead, saved: SavedModel, request: Request
) -> tuple[dict[str, OutputSpec], dict[str, Decoder]]:
    """Also returns the source's own code for each output that gives boxes, a mask or depths."""
    values = ({"logits": head.layer(sample.outputs)} if head.layer else {}) | sample.outputs
    left_out = HEAD_ONLY if head.has_logits else (*HEAD_ONLY, "logits")
    values = {name: value for name, value in values.items() if name not in left_out}
    _require_finite(values, model)
    given = _given_names(request)
    if unknown := [name for name in request.kind if name not in values]:
        raise BadInput(f"`kind` names {unknown[0]}, and the model's outputs are {some(values)}.")
    specs = {}
    for name, value in values.items():
        kind = head.kind if name == "logits" and head.kind else _kind(name, value, model, sample, request)
        specs[name] = OutputSpec(
            name=name, shape=tuple(value.shape[1:]), kind=kind, is_integer=not value.is_floating_point()
        )
        _require_fitting_kind(specs[name])
    specs, decoders = _with_decodings(specs, model, sample, request)
    for name, spec in specs.items():
        if name not in given:
            labels = (
                head.labels
                if name == "logits" and head.labels
                else _own_names(spec, specs, model, sample, saved, request)
            )
            specs[name] = replace(spec, labels=labels)
    return specs | {name: _with_names(specs, name, names) for name, names in given.items()}, decoders


def default_outputs(outputs: Collection[str], *, is_own: bool) -> list[str]:
    """A library's model gives its tokens and its inner states only when they are asked for."""
    if is_own:
        return list(outputs)
    if "embedding" in outputs:
        return [name for name in outputs if name in ("logits", "embedding")]
    return [name for name in outputs if not _INNER_STATE.search(name)] or list(outputs)


def needs_whole_image(outputs: Mapping[str, OutputSpec], model: LibraryModel, request: Request) -> str | None:
    """Returns an exported output that describes places in the image. A projector's must stay its language model's."""
    wanted = request.outputs or default_outputs(outputs, is_own=isinstance(model, OwnModel))
    placed = [name for name, spec in outputs.items() if len(spec.shape) > 1 and request.kind.get(name) != "raw"]
    return None if request.projector else next((name for name in placed if name in wanted), None)


def with_maps(outputs: Mapping[str, OutputSpec], preprocessing: Preprocessing) -> dict[str, OutputSpec]:
    covers: Covers = "crop" if preprocessing.crops else "padded" if preprocessing.pad else "image"

    def is_map(spec: OutputSpec) -> bool:
        return spec.kind in ("segmentation", "depth") or (spec.kind == "tokens" and len(spec.shape) == 3)

    return {name: replace(spec, covers=covers) if is_map(spec) else spec for name, spec in outputs.items()}


def name_classes(output: str, count: int, model: LibraryModel | None, saved: SavedModel, request: Request) -> Names:
    """`model` is the library's model whose config describes this head, if there is one. Numbers are never wrong."""
    if output in (given := _given_names(request)):
        return given[output]
    known = model.labels if model and len(model.labels) == count else ()
    if model and model.on_imagenet and not known:
        known = tuple(imagenet.classes(count).values())
    if _wants_the_models_names(request):
        if not known:
            raise BadInput(f"The model has no names for {count:,} classes.\nGive `class_names` a file of them.")
        return known
    is_wanted = not request.outputs or output in request.outputs
    are_placeholders = all(name.startswith("LABEL_") for name in known)
    if saved.has_bare_weights and is_wanted and not are_placeholders and not request.exported:
        raise BadInput(
            f"The weights do not name their {count:,} classes. `model` has as many ({some(known, 3)}), but a fine-tune "
            f"may have others.\nGive `class_names` a file of them, or `class_names='{_MODELS_OWN}'` to use those."
        )
    if not known:
        progress.note(f"The head's {count} classes have no names, so they are numbered. Name them with `class_names`.")
    return known or tuple(map(str, range(count)))


def _wants_the_models_names(request: Request) -> bool:
    names = request.class_names
    return isinstance(names, str | Path) and Path(names).name == _MODELS_OWN and not Path(names).is_file()


def _given_names(request: Request) -> dict[str, Names]:
    return {} if _wants_the_models_names(request) else read_names_by_output(request.class_names)


def _with_decodings(
    specs: Mapping[str, OutputSpec], model: LibraryModel, sample: Sample, request: Request
) -> tuple[dict[str, OutputSpec], dict[str, Decoder]]:
    found, decoders = dict(specs), {}
    for name, spec in specs.items():
        if spec.kind not in DECODED_KINDS:
            continue
        if name in request.kind:
            found[name], decoders[name] = declared_decoding(spec, specs, sample.outputs, sample.made_by.get(name))
        elif librarys := librarys_decoding(model, spec, specs):
            found[name], decoders[name] = librarys
        else:
            progress.note(
                f"No rule of ours gives the library's answers from {name}, so it is exported as plain numbers."
            )
            found[name] = replace(spec, kind="raw")
    return found, decoders


def _describing(name: str, model: LibraryModel, sample: Sample) -> LibraryModel | None:
    """Returns the library's model whose config describes this output, if there is one."""
    return model.describing(name, sample) if isinstance(model, OwnModel) else model


def _own_names(
    spec: OutputSpec,
    specs: Mapping[str, OutputSpec],
    model: LibraryModel,
    sample: Sample,
    saved: SavedModel,
    request: Request,
) -> Names:
    count = spec.classes
    if spec.kind == "segmentation" and spec.decoding and spec.decoding.paired:
        count = specs[spec.decoding.paired].shape[1] - 1
    if not count or not (spec.name == "logits" or spec.decoding):
        return ()
    return name_classes(spec.name, count, _describing(spec.name, model, sample), saved, request)


def _kind(name: str, value: Tensor, model: LibraryModel, sample: Sample, request: Request) -> Kind:
    if name in request.kind:
        return request.kind[name]  # type: ignore[return-value]
    is_row, made_by = value.ndim == 2 and value.is_floating_point(), sample.made_by.get(name)
    said = (_describing(name, model, sample) or model).kind_of(name, value.shape[1:])
    if is_row and made_by == "probabilities" and said != "embedding":
        return "scores"
    is_described = not isinstance(model, OwnModel) or made_by is not None  # a user's code may follow a library's head
    if not is_row or (said != "raw" and (is_described or not KINDS[said].scoring)):
        return said
    is_called_a_head = name == "logits" or name in _given_names(request)
    if made_by == "linear" and (value.shape[1] > 1 or name == "logits"):
        return "classes"
    if made_by == "product" and is_called_a_head:
        return "classes"
    if is_called_a_head and (not request.outputs or name in request.outputs):
        raise BadInput(
            f"The last operation that makes {name} does not show whether it holds logits or finished scores.\n"
            f"Pass `kind='{name}=classes'` for a softmax, `kind='{name}=multi-label'` for a sigmoid, "
            f"or `kind='{name}=scores'` to keep the values as they are."
        )
    return "raw"


def _require_fitting_kind(spec: OutputSpec) -> None:
    row = KINDS[spec.kind]
    has_channels = spec.kind == "depth" and len(spec.shape) == 3 and spec.shape[0] != 1
    may_be_integer = spec.kind in ("segmentation", "raw")
    if (row.axes and len(spec.shape) not in row.axes) or has_channels or (spec.is_integer and not may_be_integer):
        values = "integers" if spec.is_integer else "floats"
        raise BadInput(
            f"{spec.name} holds {values} of shape {list(spec.shape)} for each image, which cannot be {row.meaning}.\n"
            "Give it another `kind`."
        )


def _with_names(specs: Mapping[str, OutputSpec], output: str, names: Names) -> OutputSpec:
    spec = specs.get(output)
    if spec is None or KINDS[spec.kind].class_axis is None:
        heads = [name for name, each in specs.items() if each.classes]
        cure = f"Say which output they are for, as in {heads[0]}=FILE." if heads else "Declare one with `kind`."
        raise BadInput(f"Class names were given, but the model has no classification head called {output}.\n{cure}")
    if not spec.takes_labels(len(names)):
        head = "The head" if output == "logits" else output
        raise BadInput(
            f"{head} has {spec.classes} classes, but {len(names)} names were given: {some(map(repr, names))}."
        )
    return replace(spec, labels=names)


def _require_finite(values: Mapping[str, Tensor], model: LibraryModel) -> None:
    name = next((name for name, value in values.items() if not value.isfinite().all()), None)
    if name and model.unfilled and isinstance(model, OwnModel):
        raise BadInput(
            f"{name_of(model.module)} has tensors that were never trained, as they come out differently each time that "
            f"it is made: {some(model.unfilled)}.\nGive `weights` the trained ones, or load them where it is made."
        )
    if name and model.unfilled:
        raise state_dicts.unfilled(model.unfilled)
    if name:
        raise BadInput(f"{name_of(model.module)} returns NaN or infinity in {name}, even in FP32. Check its weights.")
