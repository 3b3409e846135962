import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.artefacts import write_artefact
from tests.deploy.support import run
from vit_deploy.artefact.manifest import read_manifest, write_manifest
from vit_deploy.photos import PHOTOS


def predict(*arguments, environment, **options):
    command = [sys.executable, "-m", "vit_deploy", "predict", "--engine", *arguments]
    return subprocess.run(command, env=os.environ | environment, stderr=subprocess.PIPE, check=False, **options)


def test_a_regression_value_is_no_percentage(tmp_path):
    graph = write_artefact(tmp_path, classes=1, labels=["age"])
    manifest = read_manifest(graph)
    write_manifest(graph, replace(manifest, architecture=replace(manifest.architecture, scoring="raw")))
    printed = run("predict", "--engine", graph, PHOTOS[0]).stdout
    assert "age" in printed and "%" not in printed


def test_names_cannot_drive_the_terminal(tmp_path):
    graph = write_artefact(tmp_path, classes=1, labels=["\x1b]0;title\x07\u202e"])
    good, bad = shutil.copy(PHOTOS[0], tmp_path / "\x1b[31mred\r.png"), tmp_path / "\x9b2Jbad.png"
    bad.touch()
    for image, shown in ((good, r"\x1b[31mred\r.png"), (bad, r"\x9b2Jbad.png")):
        printed = run("predict", "--engine", graph, image).output
        assert shown in printed and not set("\x1b\x07\x9b\r\u202e") & set(printed)


def test_a_console_that_lacks_a_character(engine, tmp_path):
    image = shutil.copy(PHOTOS[0], tmp_path / "猫é.png")
    done = predict(engine, image, environment={"PYTHONIOENCODING": "cp1252"}, stdout=subprocess.PIPE)
    assert done.returncode == 0 and b"\\u732b\xe9.png" in done.stdout


@pytest.mark.parametrize("unbuffered", ["1", ""])
def test_output_that_is_cut_short_is_an_error(engine, unbuffered, tmp_path):
    resource = pytest.importorskip("resource")
    with (tmp_path / "out.json").open("w") as out:
        done = predict(
            *(engine, *PHOTOS, "--json"),
            environment={"PYTHONUNBUFFERED": unbuffered},
            stdout=out,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)),
        )
    assert done.returncode == 3 and done.stderr.endswith(b"Cannot write the whole output: File too large.\n")
