import errno
import os
from pathlib import Path

import pytest

from tests.artefacts import write_artefact
from tests.deploy.support import write_images
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.system.files import publish, staging, write_atomically


def stage(folder, *names):
    for name in names:
        (folder / name).write_text(f"new {name}")
    return [folder / name for name in names]


@pytest.mark.parametrize("failing", ["a", "b", "c"])
@pytest.mark.parametrize("hard_links", [True, False])
def test_a_failure_at_any_rename_brings_the_earlier_files_back(tmp_path, failing, hard_links, monkeypatch):
    for name in "ac":
        (tmp_path / name).write_text(f"old {name}")
    replace = Path.replace

    def full_disk(path, target):
        if path.name == failing and path.parent != tmp_path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    def unsupported(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "replace", full_disk)
    if not hard_links:
        monkeypatch.setattr(os, "link", unsupported)
    with pytest.raises(MachineLacks, match="No space"), staging(tmp_path / "a") as folder:
        publish(stage(folder, "a", "b", "c"), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old a", "c": "old c"}


def test_a_run_does_not_sweep_away_another_that_is_alive(tmp_path):
    with staging(tmp_path / "a") as first:
        staged = stage(first, "a")
        write_atomically(tmp_path / "a", b"second")
        publish(staged, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "new a"}


def test_a_folder_or_file_in_the_way_is_named(tmp_path):
    write_atomically(tmp_path / "deep" / "file", b"x")
    with pytest.raises(BadInput, match="it is a folder"):
        write_atomically(tmp_path / "deep", b"x")
    with pytest.raises(BadInput, match="Cannot write"):
        write_atomically(tmp_path / "deep" / "file" / "below", b"x")


def test_no_command_replaces_its_own_input(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = write_artefact(tmp_path, name="model", external_data=True)
    write_images(tmp_path / "photos", 32)
    Path("linked.plan").symlink_to("model.onnx.data")
    Path("vit.html").write_text("cat\ndog\n")
    assert cli("triton", "--engine", graph, "--out", "repository").exit_code == 0
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for command in (
        "export --model b16 --target cpu --weights model.onnx.data --out model",
        "tune --model b16 --target cpu --images photos --class-names vit.html --out vit",
        "build --onnx model.onnx --out linked.plan",
        "triton --engine repository/model/1/model.onnx/model.onnx --out repository",
    ):
        result = cli(*command.split())
        assert result.exit_code == 2 and "would replace the input" in result.stderr, command
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
