"""Whatever a public function is given, it raises one of our errors and never Python's own."""

import inspect

import numpy as np
import pytest

import vit_deploy
from tests.artefacts import write_artefact
from vit_deploy.photos import PHOTOS

WRONG = [object(), [object()], {"a": object()}, 1j, b"\0", np.zeros((2, 2), object), print]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return write_artefact(tmp_path_factory.mktemp("arguments"))


def escapes(function, right):
    """Returns each call, with one argument wrong, that raises something else or nothing."""
    found = []
    parameters = inspect.signature(function).parameters.values()
    for name in [each.name for each in parameters if each.kind != each.VAR_KEYWORD]:
        for wrong in WRONG:
            try:
                result = function(**right | {name: wrong})
                if inspect.isgenerator(result):
                    list(result)
            except vit_deploy.VitDeployError:
                continue
            except Exception as error:
                found.append(f"{name}={wrong!r:.20}: {error!r:.80}")
    return found


@pytest.mark.parametrize("name", ["export", "tune", "build", "verify", "bench", "predict", "load", "plot"])
def test_functions(name, graph, tmp_path, monkeypatch, brief_timing):
    monkeypatch.chdir(tmp_path)
    right = {
        "export": {"model": "missing", "target": "cpu"},
        "tune": {"model": "missing", "target": "cpu", "images": [*PHOTOS] * 6},
        "build": {"onnx": "missing.onnx"},
        "verify": {"engine": graph},
        "bench": {"engine": graph, "batch": 1},
        "predict": {"engine": graph, "images": PHOTOS[0]},
        "load": {"path": graph},
        "plot": {"image": PHOTOS[0], "answer": np.zeros((4, 4, 8), np.float32)},
    }
    assert escapes(getattr(vit_deploy, name), right[name]) == []
    with pytest.raises(vit_deploy.BadInput, match="no option called"):
        getattr(vit_deploy, name)(**right[name], colour="red")


@pytest.mark.parametrize("name", ["classify", "embed", "preprocess", "stream", "run"])
def test_methods(name, graph):
    with vit_deploy.load(graph) as model:
        right = {"batch": model.preprocess(PHOTOS[0])} if name == "run" else {"images": PHOTOS[0]}
        assert escapes(getattr(model, name), right) == []
