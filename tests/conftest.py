import functools
import gc
import logging
import logging.handlers
import os
from collections import Counter

import pytest
from click.testing import CliRunner

from vit_deploy.cli import main
from vit_deploy.cli.flags import with_flags

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that CI has no time for")


def pytest_collection_modifyitems(config, items):
    cases = Counter()
    for item in items:
        cases[test := item.nodeid.partition("[")[0]] += 1
        mark = item.get_closest_marker("slow")
        if mark and cases[test] > mark.kwargs.get("after", 0) and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIT_DEPLOY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def one_backend():
    """Which backend wins on a tiny model is luck, and timing them would slow every export."""
    from vit_deploy.pipeline.export import gain, steps

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "backends_to_time", lambda target: [target])
        patch.setattr(gain, "_time_against_float", lambda proved: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Exports and the simulated device collect garbage often, and would walk every library's objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's tiny model, built once. Tests that change it or its files build their own."""
    from tests.reference.tiny import FAMILIES

    return functools.cache(lambda family: FAMILIES[family](tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def loaded(tiny):
    """A family's checkpoint, opened once. Tests must not change it."""
    from vit_deploy.reference.loading import load_checkpoint

    return functools.cache(lambda family: load_checkpoint(**tiny(family).load_args))


@pytest.fixture
def log_records():
    """What reaches the root logger."""
    handler = logging.handlers.BufferingHandler(capacity=10**6)
    logging.getLogger().addHandler(handler)
    yield handler.buffer
    logging.getLogger().removeHandler(handler)


@pytest.fixture
def notes():
    """What the library logs, as the command line would spell it."""

    class Recorder(logging.Handler):
        def emit(self, record):
            heard.append(with_flags(record.getMessage()))

    heard, logger, recorder = [], logging.getLogger("vit_deploy"), Recorder()
    logger.setLevel(logging.INFO)
    logger.addHandler(recorder)
    yield heard
    logger.removeHandler(recorder)


@pytest.fixture(scope="session")
def cli():
    return lambda *arguments: CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.fixture
def brief_timing(monkeypatch):
    """Each turn is one run, on a machine that seems to be idle."""
    from vit_deploy.measure import timing

    for name in ("SECONDS", "_WARM_UP_S", "_SETTLE_S", "_TURN_S", "_TIME_LIMIT_S"):
        monkeypatch.setattr(timing, name, 0)
    monkeypatch.setattr(timing, "seconds_kept_waiting", lambda: 0)
