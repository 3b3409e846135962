import shutil

import pytest

from tests.artefacts import write_artefact
from tests.runtime.rigs import GPU_RIGS, SIMULATED, open_rig, simulator


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIT_DEPLOY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def _original(tmp_path_factory):
    return write_artefact(tmp_path_factory.mktemp("artefact"))


@pytest.fixture
def graph(_original, tmp_path):
    """vit.onnx, which runs up to 8 images at once."""
    return shutil.copytree(_original.parent, tmp_path / "model") / _original.name


@pytest.fixture(params=["cpu", "openvino", *GPU_RIGS])
def rig(request, graph):
    with open_rig(request.param, graph) as opened:
        yield opened


@pytest.fixture(params=GPU_RIGS)
def gpu_rig(request, graph):
    with open_rig(request.param, graph) as opened:
        yield opened


@pytest.fixture(params=SIMULATED)
def simulated_rig(request, graph):
    with open_rig(request.param, graph) as opened:
        yield opened


@pytest.fixture
def simulated_gpu():
    return simulator().simulated_gpu


@pytest.fixture
def no_gpu(simulated_gpu, monkeypatch, tmp_path):
    """Even on a machine that has one."""
    monkeypatch.setenv("PATH", str(tmp_path))
    with simulated_gpu(gpus=(), tensorrt=None, rtx="1.7.1.116") as device:
        yield device
