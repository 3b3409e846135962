"""Artefacts that a release wrote open, whole, in every later one. Never regenerate the files in formats/."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest

import vit_deploy
from vit_deploy.artefact.manifest import FORMAT_VERSION, parse_manifest
from vit_deploy.errors import BadInput
from vit_deploy.photos import PHOTOS

FORMATS = Path(__file__).with_name("formats")


def holds(read, written):
    if isinstance(written, dict):
        return all(key in read and holds(read[key], value) for key, value in written.items())
    if isinstance(written, list):
        return len(read) == len(written) and all(map(holds, read, written))
    return read == written


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_released_format_opens_whole_and_passes_its_self_check(version):
    folder = FORMATS / str(version)
    for path in (folder / "vit.onnx.json", folder / "vit.plan.json"):  # the plan itself is TensorRT's format, not ours
        read = json.loads(msgspec.json.encode(parse_manifest(path)))
        assert holds(read, json.loads(path.read_text(encoding="utf-8")))
    with vit_deploy.load(folder / "vit.onnx", backend="cpu", check=True) as model:
        assert len(model.classify(PHOTOS[0])[0]) == 5


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_released_quantized_graphs_pass_their_self_check(precision):
    with vit_deploy.load(FORMATS / f"1/{precision}.onnx", backend="cpu", check=True) as model:
        assert model.manifest.precision == precision


def test_a_released_text_tower_passes_its_self_check():
    with vit_deploy.load(FORMATS / "3/search.onnx", backend="cpu", check=True) as model:
        assert model.embed_text("a cat").shape == model.embed(PHOTOS[0]).shape


def test_a_released_range_of_sizes_gives_its_masks():
    with vit_deploy.load(FORMATS / "4/masks.onnx", backend="cpu", check=True) as model:
        (mask,) = model.segment(PHOTOS[0])
    assert mask.class_id.shape == (256, 385) and mask.labels == ("road", "sky", "tree")


def test_the_built_in_photographs_never_change():
    digest = hashlib.sha256(b"".join(photo.read_bytes() for photo in PHOTOS)).hexdigest()
    assert digest == "19dc97e49af5fd337bdae1839bea94017acbf91a6293c611b7d2027bf7d33e53"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "Upgrade"),
        (lambda text: text.replace('"gelu"', '"a_later_one"'), "(?s)does not know.*Upgrade"),
        (lambda text: text.replace('"labels": [', '"labels": ["background",'), "6 labels for 5 classes"),
        (lambda text: text.replace('"opt": ', '"opt": 9'), "batch sizes"),
        (lambda text: re.sub(r'"size": \[\s*32', '"size": [16', text), "input's size"),
        (lambda text: text.replace('"patch_size": 8', '"patch_size": "8"'), "architecture.patch_size"),
        (
            lambda text: text.replace('"external_data": {}', '"external_data": {"../x": {"size": 1, "sha256": ""}}'),
            "outside",
        ),
    ],
)
def test_a_damaged_manifest_is_refused(damage, message, tmp_path):
    manifest = shutil.copytree(FORMATS / "1", tmp_path / "copy") / "vit.onnx.json"
    manifest.write_text(damage(manifest.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(BadInput, match=message):
        vit_deploy.load(manifest.with_suffix(""))
