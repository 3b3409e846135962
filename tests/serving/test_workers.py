"""A supervisor on a thread of the test's own process, with real workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest

pytest.importorskip("uvicorn")

import httpx2

from tests.artefacts import write_artefact
from tests.gate import wait_until
from tests.serving.loaders import load_unless_told
from tests.serving.support import PNGS, assert_embeds, samples
from vit_deploy.serving import supervisor
from vit_deploy.serving.server import Settings, bind, resolve, url_of
from vit_deploy.serving.signals import Signals


@pytest.fixture
def server(tmp_path, notes, monkeypatch):
    """It has a connection to each of its two workers, by process id. The file `tell` steers the second one."""

    def connect():
        return stack.enter_context(httpx2.Client(base_url=url_of(bound), trust_env=False, verify=False, timeout=60))

    def find_workers():
        found = {}
        while len(found) < 2:
            client = connect()
            found.setdefault(client.get("/info").json()["process"], client)
        return found

    def says(text, times=1):
        wait_until(lambda: sum(text in note for note in notes) >= times or running.done())
        assert not running.done(), running.exception()

    def assert_all_serve(seed):
        for client in find_workers().values():
            assert_embeds(client.post("/embed", content=PNGS[0]).json()["embeddings"], [0], seed)

    def count(*key):
        return samples(connect().get("/metrics").text).get(key)

    monkeypatch.setattr(supervisor, "RETRY_S", 600)
    graph, signals = write_artefact(tmp_path), Signals()
    loaders = [partial(load_unless_told, graph, tmp_path / name) for name in ("never", "tell")]
    with bind(resolve("127.0.0.1", 0)) as bound, ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        running = pool.submit(supervisor.serve_with_workers, loaders, Settings(bound, 8, None), signals)
        stack.callback(setattr, signals, "stop", True)
        says("Ready at")
        helpers = {each.__name__: each for each in (connect, find_workers, says, assert_all_serve, count)}
        yield SimpleNamespace(signals=signals, tell=tmp_path / "tell", **helpers)
    running.result()


def test_a_reload_succeeds_everywhere_or_nowhere(server, tmp_path):
    write_artefact(tmp_path, seed=1)
    server.tell.write_text("fail")
    server.signals.reload = True
    server.says("the earlier model is still served. There is no room")
    server.assert_all_serve(seed=0)

    server.tell.write_text(str(write_artefact(tmp_path / "other", seed=2)))
    server.signals.reload = True
    server.says("The files changed while the workers were loading them")
    server.says("Reloaded")
    server.assert_all_serve(seed=1)

    write_artefact(tmp_path, seed=3)
    server.tell.write_text("crash")
    server.signals.reload = True
    server.says("ended with status 9 while the model was loading")
    server.says("Reloaded", times=2)  # the replacement has found the new files, so the other worker follows
    server.assert_all_serve(seed=3)
    assert [server.count("vit_deploy_reloads_total", result) for result in ("ok", "failed")] == [2, 2]


def test_health_fails_while_no_worker_can_answer(server, tmp_path, monkeypatch):
    (killed, client), (frozen, _) = server.find_workers().items()
    client.post("/embed", content=PNGS[0])
    client.get("/metrics")  # which makes that worker report
    (tmp_path / "vit.onnx").unlink()
    os.kill(frozen, signal.SIGSTOP)
    os.kill(killed, signal.SIGKILL)
    monkeypatch.setattr(supervisor, "HUNG_S", 0.2)
    server.says("It was frozen")
    server.says("is being replaced. There is no file", times=2)
    assert server.connect().get("/health").status_code == 503
    assert server.connect().post("/embed", content=PNGS[0]).status_code == 503
    assert (server.count("vit_deploy_workers"), server.count("vit_deploy_requests_total", "/embed", "200")) == (0, 1)
