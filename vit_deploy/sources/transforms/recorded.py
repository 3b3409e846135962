"""The transform that an artefact is held to when its model is opened again."""

from dataclasses import replace

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.errors import BadInput
from vit_deploy.sources.source import LibraryModel
from vit_deploy.sources.transforms.choice import Given
from vit_deploy.sources.transforms.held import HeldTransform
from vit_deploy.sources.transforms.reading import Reading, read_transform
from vit_deploy.sources.transforms.transform import Transform, Unreadable


def as_recorded(manifest: Manifest, model: LibraryModel | None, given: Given) -> HeldTransform:
    """Where the user's own preprocessing was exported, the manifest stands for it, unless the transform is `given`."""
    exported, size = manifest.preprocessing, manifest.preprocessing.size
    if isinstance(given, Transform):
        reading = read_transform(given)
        ranged = replace(reading.preprocessing.at(size), sizes=exported.sizes)
        return HeldTransform(ranged if exported.sizes else reading.at_size(size), given, reading)
    if manifest.format_version < 4:
        return _before_format_4(manifest, model)
    if manifest.source.own_preprocessing or model is None:
        return HeldTransform(exported)
    own = model.transform(size)
    reading = read_transform(own)
    return HeldTransform(reading.preprocessing if exported.sizes else reading.at_size(size), own, reading)


def _before_format_4(manifest: Manifest, model: LibraryModel | None) -> HeldTransform:
    """These formats lay transparency on white, never pad, and leave the model's channels to its library."""
    exported, is_own = manifest.preprocessing, manifest.source.own_preprocessing
    if model is None:
        return HeldTransform(exported)
    own: Transform | None = None
    reading: Reading | None = None
    try:
        own = model.transform(exported.size)
        reading = read_transform(own)
    except BadInput as error:
        if not is_own and not isinstance(error, Unreadable):
            raise
    order = reading.preprocessing.order if reading else "rgb"
    if is_own or reading is None or reading.varies or reading.preprocessing.sizes or reading.preprocessing.pad:
        return HeldTransform(replace(exported, order=order, channels=model.channels))
    return HeldTransform(
        replace(reading.at_size(exported.size), background=exported.background, grey=False), own, reading
    )
