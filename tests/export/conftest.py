import shutil
import tempfile

import pytest

from tests.export.helpers import export, write_photos


@pytest.fixture(autouse=True)
def private_temporary_folder(tmp_path_factory, monkeypatch):
    """A failed export leaves a picture there."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("tmp")))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 48)


@pytest.fixture(scope="session")
def other_photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("other"), 24, seed=1)


@pytest.fixture(scope="session")
def fp16(tiny, tmp_path_factory):
    """The result of an ordinary export. Tests must not change its files."""
    return export(tiny("vit"), tmp_path_factory.mktemp("fp16"), precision="fp16")


@pytest.fixture
def earlier(fp16, tmp_path):
    """A folder that holds a copy of that export."""
    return shutil.copytree(fp16.onnx.parent, tmp_path / "earlier")
