"""The images are split once, and those that judge take part in no choice."""

import shutil

import pytest

import vit_deploy
from tests.export.helpers import COMPILED, write_photos
from tests.export.test_quantize import fragile_layer, with_weights
from vit_deploy.accuracy.check import AccuracyCheck
from vit_deploy.accuracy.images import ImageSet, split_images
from vit_deploy.artefact.spec import Preprocessing
from vit_deploy.pipeline.export import prepare, proving

PREPROCESSING = Preprocessing(size=(32, 32), resize_to=(32, 32), mean=(0.5,) * 3, std=(0.5,) * 3)


def parts(split):
    return [set(images.paths) for images in (split.calibration, split.search, split.judge)]


def test_one_folder_is_split_in_thirds(photos):
    calibration, search, judge = parts(split_images(ImageSet.of(photos), None, PREPROCESSING))
    assert len(calibration) == len(search) == len(judge) == 16 and len(calibration | search | judge) == 48


def test_with_other_images_to_judge_two_thirds_calibrate(photos, other_photos):
    found = parts(split_images(ImageSet.of(photos), ImageSet.of(other_photos), PREPROCESSING))
    assert list(map(len, found)) == [32, 16, 24] and found[0] | found[1] == set(photos.iterdir())


@pytest.mark.parametrize("to_judge", [0, 20])
def test_a_copy_of_an_image_that_calibrates_or_searches_never_judges(photos, to_judge, tmp_path):
    mixed = write_photos(tmp_path / "mixed", 5, seed=7)
    for path in sorted(photos.iterdir())[:30]:
        shutil.copy(path, mixed / f"copy-{path.name}")
    calibration, search, judge = parts(
        split_images(ImageSet.of(photos), ImageSet.of(mixed), PREPROCESSING, 16, to_judge)
    )
    assert len(judge) == 5 + max(16, to_judge)
    assert not {path.read_bytes() for path in calibration | search} & {path.read_bytes() for path in judge}


class ReachedTheProof(Exception):
    pass


@pytest.mark.parametrize("command", ["export", "tune"])
@pytest.mark.slow(after=1)
def test_every_choice_is_made_with_the_judging_images_gone(command, photos, tmp_path, monkeypatch, brief_timing):
    """Float layers, FP16's ranges, the schedule and the winner: whatever read one of those files would fail."""
    source, folder = with_weights(tmp_path / "source", fragile_layer), shutil.copytree(photos, tmp_path / "photos")
    read, pixels = set(), AccuracyCheck.pixels

    def split_and_delete(*arguments):
        split = split_images(*arguments)
        for path in split.judge.paths:
            path.unlink()
        return split

    def stop(saved, *_):
        raise ReachedTheProof(saved)

    monkeypatch.setattr(prepare, "split_images", split_and_delete)
    monkeypatch.setattr(proving, "prove", stop)
    monkeypatch.setattr(AccuracyCheck, "pixels", lambda check, *rest: read.add(check.images) or pixels(check, *rest))
    options = {
        "export": {"precision": "int8", "calibration": folder, "target": COMPILED},
        "tune": {"images": folder, "target": "cpu"},
    }
    with pytest.raises(ReachedTheProof) as reached:
        getattr(vit_deploy, command)(**source.load_args, **options[command], out=tmp_path / "vit")
    (saved,) = reached.value.args
    assert len(list(folder.iterdir())) == 32 and saved.job.split.search in read
    assert command == "tune" or "blocks.1.mlp.fc2" in saved.manifest.quantization.kept_float
