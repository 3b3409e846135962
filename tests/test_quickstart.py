"""Which builds are installed for which driver. `.ci/check-extras` resolves them."""

import re
from importlib import metadata
from types import SimpleNamespace

import pytest

import quickstart
from vit_deploy.system import driver
from vit_deploy.system.packages import install_command


@pytest.fixture
def set_up(monkeypatch):
    """Returns what pip was asked for."""

    def run(cuda, *, machine="x86_64", system_tensorrt=False, failing="nothing"):
        asked = []

        def subprocess_run(command, **_):
            if "pip" in command:
                asked.append(" ".join(command[command.index("-e") + 1 :]))
            return SimpleNamespace(returncode=int(failing in " ".join(map(str, command))))

        monkeypatch.setattr(quickstart.subprocess, "run", subprocess_run)
        monkeypatch.setattr(quickstart.venv, "create", lambda *_, **__: None)
        monkeypatch.setattr(quickstart.platform, "system", lambda: "Linux")
        monkeypatch.setattr(quickstart.platform, "machine", lambda: machine)
        monkeypatch.setattr(quickstart, "driver_cuda", lambda: cuda)
        monkeypatch.setattr(quickstart, "has_system_tensorrt", lambda: system_tensorrt)
        monkeypatch.setattr(quickstart, "find_spec", lambda name: None)
        quickstart.set_up(for_tests=False)
        return asked

    return run


@pytest.mark.parametrize(
    ("cuda", "machine", "expected"),
    [
        (None, {}, [".[export,cpu,rtx,openvino]"]),
        (11, {}, [".[export,cpu,rtx,openvino]"]),
        (
            12,
            {},
            [".[export-cu12,cuda-cu12,rtx-cu12]", ".[export-cu12,cuda-cu12,rtx-cu12,tensorrt-cu12]"],
        ),
        (13, {}, [".[export,cuda,rtx]", ".[export,cuda,rtx,tensorrt]"]),
        (
            12,
            {"machine": "aarch64", "system_tensorrt": True},
            [".[export-cu12,cpu] cuda-bindings==12.* cuda-core<1.3"],
        ),
        (13, {"system_tensorrt": True}, [".[export,cpu] cuda-bindings==13.* cuda-core<1.3"]),
    ],
)
def test_the_driver_chooses_the_builds(set_up, cuda, machine, expected, capsys):
    assert set_up(cuda, **machine) == expected
    assert ("release 535" in capsys.readouterr().out) == (cuda == 11)
    offered = metadata.metadata("vit-deploy").get_all("Provides-Extra")
    assert set(re.search(r"\[(.*)\]", expected[-1])[1].split(",")) <= set(offered)


def test_a_mirror_without_tensorrt_is_survived_aloud_and_other_failures_are_not(set_up, capsys):
    set_up(13, failing="tensorrt]")
    assert "TensorRT did not install" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        set_up(13, failing="export")


@pytest.mark.parametrize(("cuda", "extras"), [(12, "gpu-cu12,ray"), (13, "gpu,ray"), (None, "gpu,ray")])
def test_cures_name_the_builds_for_the_driver(cuda, extras, monkeypatch):
    monkeypatch.setattr(driver, "driver_cuda", lambda: cuda)
    assert f"vit-deploy[{extras}]" in install_command("gpu", "ray")
