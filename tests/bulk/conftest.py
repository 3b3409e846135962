import pytest

from tests.deploy.conftest import engine, photos  # noqa: F401
from vit_deploy.bulk import worker
from vit_deploy.runtime.backends.ort import CpuBackend


@pytest.fixture
def inferred(monkeypatch):
    """The size of every batch that reaches the model after its self-check."""
    sizes, real_load, real_run = [], worker.load, CpuBackend.run

    def load(*arguments, **options):
        before = len(sizes)
        model = real_load(*arguments, **options)
        del sizes[before:]
        return model

    monkeypatch.setattr(worker, "load", load)
    monkeypatch.setattr(CpuBackend, "run", lambda backend, batch: sizes.append(len(batch)) or real_run(backend, batch))
    return sizes
