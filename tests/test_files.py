import errno
import os
import threading
from pathlib import Path
from unittest import mock

import pytest

from tests.artefacts import write_artefact
from tests.deploy.support import write_images
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.system import files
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


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_replaced_file_keeps_its_link_and_its_permissions(tmp_path, names):
    write_atomically(real := tmp_path / "store" / "v1", b"old")
    real.chmod(0o640)
    os.utime(real, (0, 0))
    (tmp_path / "a").symlink_to("store/v1")
    with staging(tmp_path / "a") as folder:
        publish(stage(folder, *names), tmp_path)
    assert (tmp_path / "a").is_symlink() and list(real.parent.iterdir()) == [real]
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new a", 0o640) and real.stat().st_mtime > 0


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
@pytest.mark.parametrize(("target", "message"), [("pipe", "regular"), ("link", "regular"), ("away/a", "missing")])
def test_a_link_that_leads_to_no_file_is_refused(tmp_path, target, message):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(BadInput, match=message):
        write_atomically(tmp_path / "link", b"x")
    assert (tmp_path / "pipe").is_fifo() and len(list(tmp_path.iterdir())) == 2


def test_sets_of_files_are_published_one_at_a_time(tmp_path, monkeypatch):
    def publish_own(text):
        with staging(tmp_path / "a") as folder:
            for name in "ab":
                (folder / name).write_text(text)
            publish([folder / "a", folder / "b"], tmp_path)

    replace, second = Path.replace, threading.Thread(target=publish_own, args=["second"])

    def overtaken(path, target):
        if path.name == "b" and second.ident is None:
            second.start()
            second.join(0.2)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", overtaken)
    publish_own("first")
    second.join()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "second", "b": "second"}


@pytest.mark.parametrize("plan_is_ours", [True, False])
def test_an_export_replaces_the_whole_set_or_nothing(tmp_path, plan_is_ours, monkeypatch):
    from vit_deploy.pipeline.export.publishing import publish_set

    def export():
        with staging(graph) as folder:
            publish_set([write_artefact(folder, seed=1), folder / "vit.onnx.json"], graph)

    graph = write_artefact(tmp_path, external_data=True)
    stage(tmp_path, "vit.plan", "vit.tokenizer.json", *(["vit.plan.json"] if plan_is_ours else []))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(MachineLacks):
        patch.setattr(files, "_keep_earlier", mock.Mock(side_effect=OSError(errno.EIO, "Input/output error")))
        export()
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    export()
    users = {"vit.tokenizer.json"} if plan_is_ours else {"vit.tokenizer.json", "vit.plan"}
    assert {path.name for path in tmp_path.iterdir()} == {"vit.onnx", "vit.onnx.json", *users}
