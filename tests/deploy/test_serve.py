"""The server, over real HTTP on loopback."""

import http.client
import io
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("uvicorn")

import httpx2
from prometheus_client.parser import text_string_to_metric_families

import vit_deploy
from tests.artefacts import expected_outputs, random_pixels, write_artefact
from tests.deploy.support import png
from tests.gate import BLACK, WHITE, Gate, wait_until
from tests.runtime.rigs import open_rig
from vit_deploy.artefact.manifest import read_manifest, write_manifest
from vit_deploy.pipeline.serve import without_paths
from vit_deploy.serving import connections, door, service
from vit_deploy.serving.listening import bind, listening

PIXELS = random_pixels(24)
EXPECTED = expected_outputs(PIXELS)


PNGS = [png(pixels) for pixels in PIXELS]


@contextmanager
def served(model, max_queue=32, key=None):
    state = service.Service(max_queue)
    if model:
        state.start(model, {})
    with bind("127.0.0.1", 0) as bound, listening(state, bound, key), ExitStack() as stack:
        address = bound.getsockname()
        client = stack.enter_context(
            httpx2.Client(base_url="http://{}:{}".format(*address), trust_env=False, timeout=60, verify=False)
        )

        def connect(sent=b""):
            connection = stack.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(sent)
            return connection

        yield SimpleNamespace(get=client.get, post=client.post, connect=connect, state=state, model=model)


@pytest.fixture
def gate(monkeypatch):
    (made := Gate(monkeypatch)).open.set()
    return made


@pytest.fixture
def model(engine, gate):
    with vit_deploy.load(engine, backend="cpu") as loaded:
        yield loaded


@pytest.fixture
def server(model, gate):
    with served(model) as running:
        yield running
        gate.open.set()


def head(length, route="/embed", more=""):
    return f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def reply(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read())


def is_dropped(connection):
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True  # one that stays open times out


def assert_embeds(vectors, indices):
    np.testing.assert_allclose(vectors, EXPECTED["embedding"][indices], atol=1e-5)


def test_the_routes(server):
    ((first, second),) = server.post("/classify?top_k=2", content=PNGS[0]).json()["predictions"]
    best = np.argsort(-EXPECTED["logits"][0])[:2].tolist()
    assert [first["index"], second["label"], set(first)] == [best[0], f"class {best[1]}", {"index", "label", "score"}]
    files = [("files", content) for content in PNGS[:20]]
    assert_embeds(server.post("/embed", files=files).json()["embeddings"], slice(20))
    binary = server.post("/embed?normalize=true", files=files[:2], headers={"Accept": "application/x-npy"})
    vectors = np.load(io.BytesIO(binary.content)) * np.linalg.norm(EXPECTED["embedding"][:2], axis=1, keepdims=True)
    assert_embeds(vectors, slice(2))
    assert_embeds(server.post("/embed", content=iter([PNGS[1][:99], PNGS[1][99:]])).json()["embeddings"], [1])
    server.get("/some/path/of/a/client")
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}
    assert samples["vit_deploy_requests_total", "/embed", "200"] == 3
    assert samples["vit_deploy_requests_total", "other", "404"] == 1
    assert samples["vit_deploy_batch_size_sum",] == 24


def test_bad_requests_are_told_why(server, photos):
    multipart = {"Content-Type": "multipart/form-data; boundary=b"}
    for route, options, status, detail in [
        ("/embed", {"content": str(photos / "0000.png")}, 400, "the request's body: it is not a JPEG"),
        ("/embed", {"content": b""}, 400, "it is empty"),
        ("/embed", {"files": [("files", PNGS[0]), ("files", ("猫.png", PNGS[0][:99]))]}, 400, "猫.png (at index 1)"),
        ("/embed", {"files": {"image": PNGS[0]}}, 400, "field 'files'"),
        ("/embed", {"files": {"files": (None, str(photos / "0000.png"))}}, 400, "field 'files'"),
        ("/embed", {"content": b"--a\r\n", "headers": multipart}, 400, "multipart"),
        ("/embed", {"files": [("files", PNGS[0])] * 33}, 413, "up to 32 images"),
        ("/embed", {"content": bytes(door.MAX_BODY + 1)}, 413, "32 MiB"),
        ("/embed", {"content": iter([bytes(1 << 20)] * 34)}, 413, "32 MiB"),
        ("/classify?top_k=0", {"content": PNGS[0]}, 422, "top_k"),
        ("/health", {}, 405, "Not Allowed"),
    ]:
        response = server.post(route, **options)
        assert (response.status_code, detail in response.json()["detail"]) == (status, True), response.text


@pytest.mark.parametrize("more", ["", "Expect: 100-continue\r\n"])
def test_a_large_body_is_refused_before_it_is_sent(server, more):
    assert reply(server.connect(head(10**12, more=more)))[0] == 413


def test_requests_share_batches_and_a_full_queue_refuses_at_once(model, gate):
    gate.open.clear()
    with served(model, max_queue=12) as server:
        waiting = []
        for index in range(12):
            waiting.append(server.connect(head(len(PNGS[index])) + PNGS[index]))
            wait_until(lambda index=index: gate.sizes and model.scheduler.queued_rows == index)
        assert reply(server.connect(head(1000)))[0] == 429  # its body has not been sent
        assert server.post("/embed", content=PNGS[0]).headers["Retry-After"] == "1"
        assert server.get("/health").status_code == 200
        waiting.pop().close()
        wait_until(lambda: server.state._queued == 11)
        gate.open.set()
        assert_embeds([reply(connection)[1]["embeddings"][0] for connection in waiting], slice(11))
    assert gate.sizes[:2] == [1, 8]


def test_bodies_share_one_budget(server, monkeypatch):
    monkeypatch.setattr(door, "MAX_BODIES", 10_000)
    stalled = server.connect(head(9_900) + bytes(9_800))
    wait_until(lambda: server.post("/embed", content=PNGS[0]).status_code == 429)
    assert server.post("/embed", content=iter([PNGS[0]])).status_code == 429
    stalled.close()
    wait_until(lambda: server.post("/embed", content=PNGS[0]).status_code == 200)


def test_clients_that_stall_are_dropped(server, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_S", 0.2)
    monkeypatch.setattr(door, "_DISCARD_S", 0.2)
    stalled = [server.connect(sent) for sent in (head(1000) + b"some", b"", b"POST /embed HT", head(10**12))]
    assert reply(stalled[0])[0] == 408
    assert all(map(is_dropped, stalled))


def test_endless_headers_and_surplus_connections_are_dropped(server, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_S", 600)
    endless = server.connect(b"GET /health HTTP/1.1\r\nX: ")
    with pytest.raises(ConnectionError):
        for _ in range(64):
            endless.sendall(b"x" * (1 << 20))
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)
    first, second = server.connect(), server.connect()
    assert is_dropped(second)
    first.sendall(head(0))
    assert reply(first)[0] == 400


def test_the_key(model):
    with served(model, key="sésame") as server:
        for header in (b"", b"Bearer", b"Bearer s", "Basic sésame".encode()):
            for ask, route in ((server.get, "/info"), (server.get, "/metrics"), (server.post, "/embed")):
                assert ask(route, headers={"Authorization": header}).status_code == 401
        assert server.get("/health").status_code == 200
        allowed = server.post("/embed", content=PNGS[0], headers={"Authorization": "bearer sésame".encode()})
        assert_embeds(allowed.json()["embeddings"], [0])


def test_it_is_not_ready_before_the_model_is(tmp_path):
    with served(None) as server, vit_deploy.load(write_artefact(tmp_path, classes=None)) as model:
        assert [server.get("/health").status_code, server.post("/embed", content=PNGS[0]).status_code] == [503, 503]
        server.state.start(model, {})
        assert server.get("/health").status_code == 200
        headless = server.post("/classify", content=PNGS[0])
        assert headless.status_code == 404 and str(tmp_path) not in headless.text


def test_the_servers_own_faults_are_5xx_and_show_no_path(server, monkeypatch, notes):
    replies = [server.post("/embed", content=png(pixels[0])) for pixels in (WHITE, BLACK)]
    server.model.close()  # which the library calls bad input
    replies.append(server.post("/embed", content=PNGS[0]))
    monkeypatch.setattr("fastapi.Request.stream", lambda request: open("/no/such/file"))  # noqa: SIM115, PTH123
    replies.append(server.post("/embed", content=PNGS[0]))
    assert [response.status_code for response in replies] == [500, 503, 500, 500]
    assert not any("/" in response.json()["detail"] for response in replies)
    assert "gate.py" in notes[1]


def test_a_dead_gpu_fails_the_health_check_until_it_is_back(engine, monkeypatch):
    monkeypatch.setattr(service, "_PROBE_WAIT_S", 60)
    with open_rig("simulated-cuda", engine) as rig, served(rig.load()) as server:
        rig.device.fail("cudaMemcpyAsync", times=10**9)
        assert [server.post("/embed", content=PNGS[0]).status_code, server.get("/health").status_code] == [503, 503]
        rig.device.fail("cudaMemcpyAsync", times=0)
        assert server.get("/health").status_code == 200
        monkeypatch.setattr(service, "FRESH_S", 0)
        rig.device.fail("cudaMemcpyAsync", times=10**9)
        assert server.get("/health").status_code == 503  # with no request to find out


def test_a_backend_that_hangs_fails_the_health_check(server, gate, monkeypatch):
    gate.open.clear()
    for name in ("FRESH_S", "_PROBE_WAIT_S"):
        monkeypatch.setattr(service, name, 0)
    assert server.get("/health").status_code == 200
    monkeypatch.setattr(service, "HUNG_S", 0)
    assert server.get("/health").json() == {"detail": "The backend does not answer."}


def test_info_keeps_what_is_not_a_local_path():
    found = {"model": "google/vit", "labels": ["/dev"], "path": "a/b.onnx", "any": ["C:\\a\\b"], "warning": "see /a"}
    assert without_paths(found) == found | {"path": "b.onnx", "any": ["b"], "warning": None}


def test_the_command_serves_and_drains_on_sigterm(tmp_path):
    graph = write_artefact(tmp_path)
    manifest = read_manifest(graph)
    write_manifest(graph, replace(manifest, source=replace(manifest.source, model=str(tmp_path / "mine"))))
    command = [
        sys.executable,
        "-m",
        "vit_deploy",
        "serve",
        "--engine",
        graph,
        "--port",
        "0",
        "--decode",
        "fast",
        "--json",
    ]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"VIT_DEPLOY_API_KEY": "k"}}
    with subprocess.Popen(command, text=True, **options) as process, ExitStack() as stack:
        stack.callback(process.kill)
        url = next(line for line in process.stderr if line.startswith("Ready")).split()[2].rstrip(",")
        assert url.startswith("http://127.0.0.1:")
        client = stack.enter_context(
            httpx2.Client(base_url=url, trust_env=False, headers={"Authorization": "Bearer k"})
        )
        info = client.get("/info")
        assert info.json()["manifest"]["source"]["model"] == "mine" and str(tmp_path) not in info.text
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda content: client.post("/embed", content=content).json()["embeddings"][0], PNGS)
            assert_embeds(list(answers), slice(24))

        address = client.base_url.host, client.base_url.port
        begun = stack.enter_context(socket.create_connection(address, timeout=60))
        begun.sendall(head(len(PNGS[0]), more="Authorization: Bearer k\r\nExpect: 100-continue\r\n"))
        assert b"100 Continue" in begun.recv(100)
        process.send_signal(signal.SIGTERM)

        def refuses():
            with socket.socket() as probe:
                return probe.connect_ex(address)

        wait_until(refuses)
        begun.sendall(PNGS[0])
        assert_embeds(reply(begun)[1]["embeddings"], [0])
        assert (process.wait(60), json.load(process.stdout)) == (0, {"url": url, "requests": 26})


def test_the_command_refuses_to_start(cli, engine, tmp_path, monkeypatch):
    with bind("127.0.0.1", 0) as taken:
        result = cli("serve", "--engine", engine, "--port", taken.getsockname()[1])
    assert result.exit_code == 3 and "Choose another --host or --port" in result.stderr
    wrong = write_artefact(tmp_path, seed=1)
    write_manifest(wrong, replace(read_manifest(wrong), self_check=read_manifest(engine).self_check))
    result = cli("serve", "--engine", wrong, "--port", 0)
    assert result.exit_code == 1 and "self-check failed" in result.stderr and "Ready" not in result.stderr
    monkeypatch.setenv("VIT_DEPLOY_API_KEY", "")
    assert "set but empty" in cli("serve", "--engine", engine, "--port", 0).stderr
