"""The server's routes, over real HTTP on loopback."""

import io
import socket
from dataclasses import replace

import numpy as np
import onnx
import pytest

pytest.importorskip("uvicorn")

from uvicorn.protocols.http.h11_impl import H11Protocol

from tests.artefacts import expected_outputs, make_graph
from tests.gate import wait_until
from tests.serving.in_process import served
from tests.serving.support import PIXELS, PNGS, assert_embeds, head, reply, samples
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.pipeline import serve as pipeline
from vit_deploy.runtime.loading import open_model
from vit_deploy.serving import admission, connections, routes

EXPECTED = expected_outputs(PIXELS)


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


def test_a_reply_of_classify_has_a_size_limit(server, monkeypatch):
    monkeypatch.setattr(routes, "MAX_PREDICTIONS", 40)
    replies = [server.post("/classify?top_k=999", files=[("files", PNGS[0])] * count) for count in (2, 3)]
    assert [each.status_code for each in replies] == [200, 413] and "lower top_k" in replies[1].text


def test_a_reply_takes_its_memory_before_it_is_computed(server, gate, monkeypatch):
    for name, size in {"_SMALL_REPLY": 100, "MAX_BODY": 1_000, "MAX_HELD": 3_000}.items():
        monkeypatch.setattr(admission, name, size)
    gate.open.clear()
    first = server.connect(head(len(PNGS[0]), "/run") + PNGS[0])
    wait_until(lambda: server.state.queued)
    refused = server.post("/run", content=PNGS[0])
    gate.open.set()
    assert refused.status_code == 429 and "memory" in refused.text
    assert reply(first)[0] == server.post("/run", content=PNGS[0]).status_code == 200


def test_replies_that_wait_for_their_readers_share_the_budget_of_bodies(server, monkeypatch):
    for name, size in {"MAX_BODY": 1 << 20, "MAX_HELD": 10 << 20}.items():
        monkeypatch.setattr(admission, name, size)
    server.state.loaded.info["large"] = "x" * (24 << 20)  # more than the system's buffers take
    slow = server.connect(b"GET /info HTTP/1.1\r\nHost: x\r\n\r\n")
    assert slow.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
    assert server.get("/info").status_code == 429
    assert_embeds(server.post("/embed", content=PNGS[0]).json()["embeddings"], [0])
    slow.close()
    wait_until(lambda: server.get("/info").status_code == 200)


def test_the_openapi_document_is_valid_and_describes_the_replies(server):
    import jsonschema
    from openapi_spec_validator import validate

    validate(document := server.get("/openapi.json").json())
    answers = {"/classify", "/embed", "/run", "/v1/embeddings", "/embeddings", "/models"}
    others = {"/detect", "/segment", "/depth", "/v1/models", "/health", "/info", "/metrics", "/openapi.json"}
    assert set(document["paths"]) == answers | others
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
        ("/embed?normalise=true", {"content": PNGS[0]}, 422, "'normalise'. This route takes size, normalize"),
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


def test_the_key(model):
    with served(model, key="sésame") as server:
        for header in (b"", b"Bearer", b"Bearer s", "Basic sésame".encode()):
            for ask, route in ((server.get, "/info"), (server.get, "/metrics"), (server.post, "/embed")):
                assert ask(route, headers={"Authorization": header}).status_code == 401
        assert server.get("/health").status_code == 200
        allowed = server.post("/embed", content=PNGS[0], headers={"Authorization": "bearer sésame".encode()})
        assert_embeds(allowed.json()["embeddings"], [0])


def test_info_keeps_what_is_not_a_local_path():
    found = {"model": "google/vit", "labels": ["/dev"], "path": "a/b.onnx", "any": ["C:\\a\\b"], "warning": "see /a"}
    assert pipeline.without_paths({"command": "vit-deploy export --model /home/me/model"}) == {"command": None}
    assert pipeline.without_paths(found) == found | {"path": "b.onnx", "any": ["b"], "warning": None}
