from tests.deploy.conftest import engine, photos  # noqa: F401
