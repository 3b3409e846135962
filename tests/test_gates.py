"""A week of retraining, on hand-built artefacts: the gates on accuracy, and the comparison with a baseline."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vit_deploy
from tests.artefacts import write_artefact
from tests.export.helpers import write_photos
from vit_deploy.accuracy import top1
from vit_deploy.errors import BadInput

NAMES = ("cat", "dog", "fox", "owl")


@pytest.fixture(autouse=True)
def without_torch(monkeypatch, request):
    if "with_torch" not in request.fixturenames:
        monkeypatch.setitem(sys.modules, "torch", None)


@pytest.fixture
def with_torch():
    """For the tests that make its datasets."""


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """Last week's artefact is right on every image but the first three, which are filed under the next class."""
    folder = tmp_path_factory.mktemp("week")
    write_artefact(folder / "old", classes=4, labels=NAMES)
    write_artefact(folder / "sound", classes=4, labels=NAMES)
    write_artefact(folder / "ruined", classes=4, labels=NAMES[1:] + NAMES[:1])
    write_artefact(folder / "other", classes=4, labels=NAMES, seed=1)
    with vit_deploy.load(folder / "old") as model:
        for index, photo in enumerate(sorted(write_photos(folder / "photos", 40).iterdir())):
            name = NAMES[(model.classify(photo)[0][0].index + (index < 3)) % 4]
            (folder / "validation" / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, folder / "validation" / name)
    return folder


def test_labels_alone_give_the_accuracy(week, cli):
    result = cli("verify", "--engine", week / "old", "--labels", week / "validation")
    assert result.exit_code == 0 and "92.5% (80.1% to 97.4%)" in result.stdout
    assert result.stdout.endswith("passed, without the original.\n")
    assert cli("verify", "--engine", week / "old").stdout.endswith("self-check only.\n")
    assert cli("verify", "--engine", week / "old", "--labels", week / "validation", "--max-top1-drop", 1).exit_code == 3


def test_a_ruined_head_fails_both_gates_and_a_sound_one_passes(week, cli):
    gates = "--labels", week / "validation", "--min-top1", 90, "--baseline", week / "old", "--max-top1-drop", 1
    assert cli("verify", "--engine", week / "sound", *gates).exit_code == 0
    failed = cli("verify", "--engine", week / "ruined", *gates, "--json")
    report = json.loads(failed.stdout)
    assert failed.exit_code == 1 and report["failures"] == [
        "top-1 accuracy is 7.50%, under the floor of 90%",
        "top-1 accuracy is 85.00 points under the baseline's, and 1 are allowed",
    ]
    assert len(report["baseline"]["changed"]) == 40 and report["baseline"]["top1_gain"]["high"] < -0.5
    assert report["baseline"]["rebuild_index"] is False


def test_another_backbone_needs_another_index(week):
    result = vit_deploy.verify(week / "other", images=week / "photos", baseline=week / "old")
    assert result and result.baseline.rebuild_index and "must be built again" in repr(result)


def test_classes_are_matched_by_name_and_not_by_index(week, tmp_path):
    write_artefact(tmp_path, classes=4, labels=("cat", "dog", "fox", "bat"))
    result = vit_deploy.verify(tmp_path, labels=week / "validation", baseline=week / "old")
    assert result.baseline.top1.value == 37 / 40
    assert {(each.baseline, each.artefact) for each in result.baseline.changed} == {("owl", "bat")}
    photos = sorted((week / "photos").iterdir())
    with pytest.raises(BadInput, match="number their classes differently"):
        vit_deploy.verify(week / "ruined", images=photos, labels=[0] * 40, baseline=week / "old")
    write_artefact(tmp_path, classes=4, labels="abcd")
    with pytest.raises(BadInput, match="shares no class name"):
        vit_deploy.verify(tmp_path, baseline=week / "old")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_top1": 0.9}, "a percentage"),
        ({"min_top1": 90}, "needs `labels`"),
        ({"labels": [0, 1]}, "Add `images`"),
        ({"images": []}, "holds no images"),
        ({"images": np.zeros((8, 8, 3), np.uint8)}, "this is one"),
        ({"images": [np.zeros((8, 8, 3), np.uint8)], "labels": [0, 1]}, "2 `labels` for 1"),
        ({"images": [np.zeros((8, 8, 3), np.uint8)], "labels": [-1]}, "from 0 to 3"),
        ({"images": [np.zeros((8, 8, 3), np.uint8)], "labels": ["wolf"]}, "'wolf' names no single class"),
        ({"images": {"train": [], "test": []}}, "one of its splits"),
    ],
)
def test_a_gate_that_could_not_fail_is_refused(week, options, message):
    with pytest.raises(BadInput, match=message):
        vit_deploy.verify(week / "old", **options)


def test_an_artefact_is_not_its_own_baseline(week):
    with pytest.raises(BadInput, match="itself"):
        vit_deploy.verify(week / "old", baseline=week / "old" / "vit.onnx")


def test_images_and_labels_may_come_from_python(week, with_torch):
    import datasets
    import torch
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    folder = ImageFolder(week / "validation", transforms.RandomResizedCrop(8))
    paths, names = [path for path, _ in folder.samples], [folder.classes[index] for index in folder.targets]
    images = [Image.open(path) for path in paths]
    features = datasets.Features(picture=datasets.Image(), animal=datasets.ClassLabel(names=NAMES[::-1]))
    dataset = datasets.Dataset.from_dict({"picture": [image.copy() for image in images], "animal": names}, features)
    for options in (
        {"labels": folder},
        {"images": torch.utils.data.Subset(folder, range(39, -1, -1))},
        {"labels": dataset},
        {"images": dataset.with_format("torch")},
        {"images": paths, "labels": names},
        {"images": map(np.asarray, images), "labels": torch.tensor([NAMES.index(name) for name in names])},
        {"labels": list(zip(images, names, strict=True))},
    ):
        assert vit_deploy.verify(week / "old", min_top1=90, **options).top1.value == 37 / 40
    changed = vit_deploy.verify(week / "ruined", labels=dataset, baseline=week / "old").baseline.changed
    assert changed[7].image == "image 7"
    with pytest.raises(BadInput, match="with no transform"):
        vit_deploy.verify(week / "old", images=[torch.zeros(3, 8, 8)])


def test_predict_and_bench_take_images_in_memory(week, tmp_path, brief_timing):
    paths = sorted((week / "photos").iterdir())[:3]
    images = [Image.open(paths[0]), np.asarray(Image.open(paths[1])), paths[2]]
    report, from_files = (
        vit_deploy.predict(week / "old", images, plot=tmp_path),
        vit_deploy.predict(week / "old", paths),
    )
    assert [row["path"] for row in report.rows] == ["image 0", "image 1", str(paths[2])]
    assert [row["predictions"] for row in report.rows] == [row["predictions"] for row in from_files.rows]
    assert "image 1" in repr(report) and len(list(tmp_path.glob("image ?.*"))) == 2
    assert "From file to answer" in repr(vit_deploy.bench(week / "old", images=images, batch=1))


@pytest.mark.slow
def test_a_manifest_does_not_name_the_home_folder(tiny, with_torch, tmp_path, monkeypatch):
    home = tmp_path / "ada lovelace"
    monkeypatch.setenv("HOME", str(home))
    model = shutil.copytree(tiny("vit").load_args["model"], home / "my runs")
    options = {"weights": model / "model.safetensors", "images": write_photos(home / "photos", 2)}
    result = vit_deploy.export(model, home / "out" / "vit", target="cpu", max_batch=1, **options)
    assert not any(b"lovelace" in file.read_bytes() for file in result.onnx.parent.iterdir())
    assert vit_deploy.verify(result.onnx).verdict == "passed"
    assert repr(result).startswith("Parity with the original on cpu") and "Preprocessing" in repr(result)


def test_the_intervals_hold_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    old = rng.random((1000, 150)) < 0.9
    new = np.where(rng.random(old.shape) < 0.1, rng.random(old.shape) < 0.7, old)  # 2 points worse
    accuracies, gains = [top1.accuracy(row) for row in old], list(map(top1.gain, new, old))
    assert 0.93 < np.mean([each.low <= 0.9 <= each.high for each in accuracies]) < 0.99
    assert 0.93 < np.mean([each.low <= -0.02 <= each.high for each in gains]) < 0.99


def test_a_folder_or_a_link_stands_for_its_export(week, tmp_path, cli):
    (current := tmp_path / "current.onnx").symlink_to(week / "other" / "vit.onnx")
    for named in (current, tmp_path, week / "other"):
        with vit_deploy.load(named) as model:
            assert model.path.samefile(week / "other" / "vit.onnx")
        assert cli("inspect", "--engine", named).exit_code == 0
    for name in ("first", "second"):
        write_artefact(tmp_path, name=name)
    with pytest.raises(BadInput, match="several exports: first, second"):
        vit_deploy.load(tmp_path)
    with pytest.raises(BadInput, match="holds no export"):
        vit_deploy.load(week / "photos")


def test_masks_are_compared_with_a_baseline_by_class_name(tmp_path):
    released = Path(__file__).with_name("formats") / "4"
    for name in ("masks.onnx", "masks.onnx.json"):
        shutil.copy(released / name, tmp_path)
    (same,) = vit_deploy.verify(tmp_path, baseline=released / "masks.onnx").baseline.outputs
    assert same.agreement == 1 and not same.differences
    fields = json.loads((tmp_path / "masks.onnx.json").read_text())
    fields["output_labels"]["mask"] = ["sky", "tree", "road"]
    (tmp_path / "masks.onnx.json").write_text(json.dumps(fields))
    (shifted,) = vit_deploy.verify(tmp_path, baseline=released / "masks.onnx").baseline.outputs
    assert shifted.agreement == 0 and "of the class" in shifted.differences[0]
