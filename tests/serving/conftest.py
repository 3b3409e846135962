import pytest

import vit_deploy
from tests.deploy.conftest import engine, photos  # noqa: F401
from tests.gate import Gate


@pytest.fixture
def gate(monkeypatch):
    (made := Gate(monkeypatch)).open.set()
    return made


@pytest.fixture
def model(engine, gate):  # noqa: F811
    with vit_deploy.load(engine, backend="cpu") as loaded:
        yield loaded


@pytest.fixture
def server(model, gate):
    from tests.serving.in_process import served  # only now, as it needs uvicorn

    with served(model) as running:
        yield running
        gate.open.set()
