"""The server, over real HTTP on loopback."""

import io
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

pytest.importorskip("uvicorn")

import httpx2
from uvicorn.protocols.http.h11_impl import H11Protocol

import vit_deploy
from tests.artefacts import expected_outputs, make_graph, write_artefact
from tests.deploy.support import png
from tests.gate import BLACK, WHITE, Gate, wait_until
from tests.runtime.rigs import open_rig, simulator
from tests.serving.support import PIXELS, PNGS, assert_embeds, head, reply, samples
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.pipeline import serve as pipeline
from vit_deploy.runtime.loading import open_model
from vit_deploy.serving import admission, connections, routes, service
from vit_deploy.serving.metrics import Metrics
from vit_deploy.serving.server import Settings, bind, listening

EXPECTED = expected_outputs(PIXELS)


@contextmanager
def served(*models, max_queue=32, key=None, loaded=True):
    """Each load takes the next of the models."""
    state = service.Service(iter([(model, {}) for model in models]).__next__, max_queue, Metrics())
    if loaded:
        state.load()
    with ExitStack() as stack, bind("127.0.0.1", 0) as bound, ExitStack() as running:
        running.enter_context(listening(state, Settings(bound, max_queue, key)))
        running.callback(lambda: server.stopping or stack.close())
        address = bound.getsockname()
        client = stack.enter_context(
            httpx2.Client(base_url="http://{}:{}".format(*address), trust_env=False, timeout=60, verify=False)
        )

        def connect(sent=b""):
            connection = stack.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(sent)
            return connection

        def stop():
            server.stopping = True
            running.close()

        server = SimpleNamespace(
            get=client.get, post=client.post, connect=connect, state=state, stop=stop, stopping=False
        )
        yield server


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


def is_dropped(connection):
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True  # one that stays open times out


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
    counted = samples(server.get("/metrics").text)
    assert counted["vit_deploy_requests_total", "/embed", "200"] == 3
    assert counted["vit_deploy_requests_total", "other", "404"] == 1
    assert counted["vit_deploy_batch_size_sum",] == 24


def test_files_count_under_any_field_name(server):
    files = [("image", PNGS[0]), ("files", PNGS[1]), ("files[]", PNGS[2]), ("image", PNGS[3])]
    assert_embeds(server.post("/embed", files=files).json()["embeddings"], slice(4))


def test_a_form_that_is_cut_anywhere_is_refused(server):
    part = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'
    form, headers = (
        part + PNGS[0] + b"\r\n" + part + PNGS[1] + b"\r\n--b--",
        {"Content-Type": "multipart/form-data; boundary=b"},
    )
    second = len(part + PNGS[0])
    for length in (0, 9, *range(second, second + len(part) + 4, 5), *range(len(form) - 8, len(form))):
        assert "cut short" in server.post("/embed", content=form[:length], headers=headers).json()["detail"]
    assert_embeds(server.post("/embed", content=form, headers=headers).json()["embeddings"], slice(2))


@pytest.mark.parametrize("protocol", [connections.HttpProtocol, H11Protocol], ids=["usual", "on Python 3.10"])
def test_a_client_may_offer_http_2_as_javas_does(server, monkeypatch, protocol):
    monkeypatch.setattr(connections, "HttpProtocol", protocol)
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
    connection = server.connect()
    for index in range(2):
        connection.sendall(head(len(PNGS[index]), more=offer) + PNGS[index])
        assert_embeds(reply(connection)[1]["embeddings"], [index])


@pytest.fixture
def dense(engine, tmp_path):
    """A model with a map of floats, a map of classes and a head of its own, and neither logits nor an embedding."""
    graph = make_graph()
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1, 4, 6]), "map"))
    graph.graph.node.extend(
        [
            onnx.helper.make_node("Reshape", ["embedding", "map"], ["depth"]),
            onnx.helper.make_node("ArgMax", ["depth"], ["file"], axis=2, keepdims=1),
            onnx.helper.make_node("Identity", ["logits"], ["species"]),
        ]
    )
    outputs = (
        TensorSpec("depth", "float32", (4, 6)),
        TensorSpec("file", "int64", (4, 1)),
        TensorSpec("species", "float32", (20,)),
    )
    del graph.graph.output[:]
    graph.graph.output.extend(onnx.helper.make_empty_tensor_value_info(output.name) for output in outputs)
    onnx.save(graph, tmp_path / "dense.onnx")
    names = {"species": tuple(f"species {index}" for index in range(20))}
    manifest = replace(read_manifest(engine), output_tensors=outputs, labels=(), output_labels=names)
    with open_model(tmp_path / "dense.onnx", manifest, backend="cpu") as model, served(model) as running:
        yield running


def test_every_output_can_be_reached(dense, monkeypatch):
    monkeypatch.setattr(admission, "_REPLY_PIECE", 100)
    files, depth = [("files", content) for content in PNGS[:11]], EXPECTED["embedding"][:11].reshape(-1, 4, 6)
    outputs = dense.post("/run", files=files).json()["outputs"]
    np.testing.assert_allclose(outputs["depth"], depth, atol=1e-5)
    assert list(outputs) == ["depth", "file", "species"] and outputs["file"] == depth.argmax(2)[..., None].tolist()
    binary = dense.post("/run?outputs=file,depth", files=files, headers={"Accept": "application/x-npz"})
    arrays = np.load(io.BytesIO(binary.content))
    assert [(name, arrays[name].dtype.name) for name in arrays] == [("file", "int64"), ("depth", "float32")]
    np.testing.assert_array_equal(arrays["depth"], np.float32(outputs["depth"]))
    ((best,),) = dense.post("/classify?output=species&top_k=1", content=PNGS[0]).json()["predictions"]
    assert best["label"] == f"species {EXPECTED['logits'][0].argmax()}"
    for route, status in {
        "/classify": 404,
        "/embed": 404,
        "/run?outputs=depth,": 404,
        "/classify?output=depth": 422,
    }.items():
        refused = dense.post(route, content=PNGS[0])
        assert (refused.status_code, "/run" in refused.json()["detail"]) == (status, True)


def test_a_reply_has_a_size_limit(dense, monkeypatch):
    monkeypatch.setattr(routes, "MAX_JSON_VALUES", 24)
    monkeypatch.setattr(routes, "MAX_NPZ_VALUES", 48)
    statuses = [
        dense.post("/run?outputs=depth", files=[("files", PNGS[0])] * count, headers={"Accept": kind}).status_code
        for kind in ("application/json", "application/x-npz")
        for count in (1, 2, 3)
    ]
    assert statuses == [200, 413, 413, 200, 200, 413]


def test_the_openapi_document_is_valid_and_describes_the_replies(server):
    import jsonschema
    from openapi_spec_validator import validate

    validate(document := server.get("/openapi.json").json())
    answers = {"/classify", "/embed", "/run", "/v1/embeddings"}
    assert set(document["paths"]) == answers | {"/v1/models", "/health", "/info", "/metrics", "/openapi.json"}
    for route in ("/classify", "/embed", "/run"):
        operation = document["paths"][route]["post"]
        defaults = {each["name"]: each["schema"]["default"] for each in operation["parameters"]}
        for status, content in (("200", PNGS[0]), ("default", b"")):
            schema = operation["responses"][status]["content"]["application/json"]["schema"]
            answer = server.post(route, params=defaults, content=content).json()
            jsonschema.validate(answer, schema | {"components": document["components"]})


def test_bad_requests_are_told_why(server, photos):
    multipart = {"Content-Type": "multipart/form-data; boundary=b"}
    for route, options, status, detail in [
        ("/embed", {"content": str(photos / "0000.png")}, 400, "the request's body: it is not a JPEG"),
        ("/embed", {"content": b""}, 400, "it is empty"),
        ("/embed", {"files": [("files", PNGS[0]), ("files", ("猫.png", PNGS[0][:99]))]}, 400, "猫.png (at index 1)"),
        ("/embed", {"files": {"files": PNGS[0]}, "data": {"normalize": "true"}}, 400, "'normalize' is not a file"),
        ("/embed", {"json": {"image": "cat.jpg"}}, 400, "JSON, which this route does not take. Send an image's bytes"),
        ("/embed", {"content": b"--b--", "headers": multipart}, 400, "form"),
        ("/embed", {"content": b"", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ("/embed?normalise=true", {"content": PNGS[0]}, 422, "'normalise'. This route takes normalize"),
        ("/embed?normalize", {"content": PNGS[0]}, 422, "true or false"),
        ("/classify?top_k=1&top_k=2", {"content": PNGS[0]}, 422, "twice"),
        ("/embed", {"files": {"files": (None, str(photos / "0000.png"))}}, 400, "'files' is not a file"),
        ("/embed", {"content": b"--a\r\n", "headers": multipart}, 400, "multipart"),
        ("/embed", {"files": [("files", PNGS[0])] * 33}, 413, "up to 32 images"),
        ("/embed", {"content": bytes(admission.MAX_BODY + 1)}, 413, "32 MiB"),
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
        wait_until(lambda: server.state.queued == 11)
        gate.open.set()
        assert_embeds([reply(connection)[1]["embeddings"][0] for connection in waiting], slice(11))
    assert gate.sizes[:2] == [1, 8]


def test_bodies_share_one_budget(server, monkeypatch):
    monkeypatch.setattr(admission, "MAX_BODIES", 10_000)
    stalled = server.connect(head(9_900) + bytes(9_800))
    wait_until(lambda: server.post("/embed", content=PNGS[0]).status_code == 429)
    assert server.post("/embed", content=iter([PNGS[0]])).status_code == 429
    stalled.close()
    wait_until(lambda: server.post("/embed", content=PNGS[0]).status_code == 200)


def test_clients_that_stall_are_dropped(server, monkeypatch):
    monkeypatch.setattr(connections, "TIMEOUT_S", 0.2)
    monkeypatch.setattr(admission, "_DISCARD_S", 0.2)
    stalled = [server.connect(sent) for sent in (head(1000) + b"some", b"", b"POST /embed HT", head(10**12))]
    assert reply(stalled[0])[0] == 408
    assert all(map(is_dropped, stalled))


def test_endless_headers_are_dropped(server):
    endless = server.connect(b"GET /health HTTP/1.1\r\nX: ")
    with pytest.raises(ConnectionError):
        for _ in range(64):
            endless.sendall(b"x" * (1 << 20))


def test_beyond_the_limit_idle_connections_make_room_and_that_is_logged(model, gate, monkeypatch, notes):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(connections, "TIMEOUT_S", 600)
    gate.open.clear()
    with served(model) as server:
        busy = server.connect(head(len(PNGS[0])) + PNGS[0])
        wait_until(lambda: gate.sizes)
        idle = [server.connect() for _ in range(3)]
        assert server.get("/health").status_code == 200 and all(map(is_dropped, idle))
        gate.open.set()
        assert_embeds(reply(busy)[1]["embeddings"], [0])
    assert len(notes) == 1 and "Over 2 connections" in notes[0]


def test_a_request_that_outlasts_the_drain_gets_json_and_no_traceback(model, gate, monkeypatch, log_records):
    monkeypatch.setattr("vit_deploy.serving.server.DRAIN_S", 0.05)
    gate.open.clear()
    with served(model) as server:
        uploading, running = server.connect(head(1000) + b"some"), server.connect(head(len(PNGS[0])) + PNGS[0])
        wait_until(lambda: gate.sizes)
        server.stop()
        gate.open.set()
        for status, body in map(reply, (uploading, running)):
            assert status == 503 and "stopped before it could answer" in body["detail"]
    assert not any(record.exc_info for record in log_records)


def test_a_reload_lets_the_earlier_model_finish_its_requests(model, gate, tmp_path):
    with vit_deploy.load(write_artefact(tmp_path, seed=1), backend="cpu") as newer, served(model, newer) as server:
        gate.open.clear()
        gate.sizes.clear()
        running, uploading = server.connect(head(len(PNGS[0])) + PNGS[0]), server.connect(head(len(PNGS[1])))
        wait_until(lambda: gate.sizes)
        (reloading := threading.Thread(target=server.state.reload)).start()
        wait_until(lambda: server.state.loaded.model is newer)
        uploading.sendall(PNGS[1])
        gate.open.set()
        assert_embeds(reply(running)[1]["embeddings"], [0])
        assert_embeds(reply(uploading)[1]["embeddings"], [1], seed=1)
        reloading.join()
        assert "closed" in model.scheduler.guard.refusal


def test_the_key(model):
    with served(model, key="sésame") as server:
        for header in (b"", b"Bearer", b"Bearer s", "Basic sésame".encode()):
            for ask, route in ((server.get, "/info"), (server.get, "/metrics"), (server.post, "/embed")):
                assert ask(route, headers={"Authorization": header}).status_code == 401
        assert server.get("/health").status_code == 200
        allowed = server.post("/embed", content=PNGS[0], headers={"Authorization": "bearer sésame".encode()})
        assert_embeds(allowed.json()["embeddings"], [0])


def test_it_is_not_ready_before_the_model_is(tmp_path):
    with vit_deploy.load(write_artefact(tmp_path, classes=None)) as model, served(model, loaded=False) as server:
        assert [server.get("/health").status_code, server.post("/embed", content=PNGS[0]).status_code] == [503, 503]
        server.state.load()
        assert server.get("/health").status_code == 200
        headless = server.post("/classify", content=PNGS[0])
        assert headless.status_code == 404 and str(tmp_path) not in headless.text


def test_the_servers_own_faults_are_5xx_and_show_no_path(server, monkeypatch, notes):
    replies = [server.post("/embed", content=png(pixels[0])) for pixels in (WHITE, BLACK)]
    server.state.loaded.model.close()  # which the library calls bad input
    replies.append(server.post("/embed", content=PNGS[0]))
    monkeypatch.setattr("starlette.requests.Request.stream", lambda request: open("/no/such/file"))  # noqa: SIM115, PTH123
    replies.append(server.post("/embed", content=PNGS[0]))
    assert [response.status_code for response in replies] == [500, 503, 500, 500]
    assert not any("/" in response.json()["detail"] for response in replies)
    assert "gate.py" in notes[1]
    wait_until(lambda: "/no/such/file" in notes[-1])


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
    assert pipeline.without_paths(found) == found | {"path": "b.onnx", "any": ["b"], "warning": None}


def test_a_worker_learns_that_its_backend_has_failed_without_a_health_check(engine):
    with open_rig("simulated-cuda", engine) as rig, served(rig.load()) as server:
        assert server.state.watch() is None
        rig.device.fail("cudaMemcpyAsync", times=10**9)
        assert server.post("/embed", content=PNGS[0]).status_code == 503
        wait_until(lambda: server.state.watch() == "is failing")
        rig.device.fail("cudaMemcpyAsync", times=0)
        wait_until(lambda: server.state.watch() is None)


def test_each_worker_touches_its_own_gpu_and_no_other(cli, tmp_path, monkeypatch):
    def serve_with_workers(loaders, settings):
        for loader in loaders:
            device.trace = []
            model, info = loader()
            model.close()
            used.append(({call[1][0] for call in device.trace if call[0] == "cudaSetDevice"}, info["gpu"]))
        return 0

    monkeypatch.setattr("vit_deploy.serving.workers.serve_with_workers", serve_with_workers)
    with simulator().simulated_gpu(gpus=(("First", "8.9"), ("Second", "8.9"))) as device:
        used, plan = [], vit_deploy.build(write_artefact(tmp_path)).plan
        result = cli("serve", "--engine", plan, "--port", 0, "--device", "1,0", "--workers", 3)
    assert used == [({1}, "Second"), ({0}, "First"), ({1}, "Second")], result.stderr
