"""Labels and texts over HTTP, and what other servers' clients send."""

import base64
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("uvicorn")

from uvicorn.protocols.http.h11_impl import H11Protocol

import vit_deploy
from tests.serving.in_process import served
from tests.serving.support import PNGS, head, reply
from vit_deploy.serving import connections

PICTURE = base64.b64encode(PNGS[0]).decode()
URI = f"data:image/png;base64,{PICTURE}"
LABELS = [f"golden retriever {index}" for index in range(1000)]


@pytest.fixture(scope="module")
def search():
    graph = Path(__file__).parents[1] / "formats/3/search.onnx"
    with vit_deploy.load(graph, backend="cpu") as model, served(model) as running:
        running.model = model
        yield running


def embedded(search, given, route="/v1/embeddings", **more):
    response = search.post(route, json={"input": given, **more})
    assert response.status_code == 200, response.text
    return np.array([each["embedding"] for each in response.json()["data"]])


def test_an_encoded_image_is_never_embedded_as_a_text(search):
    image = search.model.embed(PNGS[0], True)
    for given in (URI, f" DATA:;base64,{PICTURE}\n", PICTURE):
        np.testing.assert_allclose(embedded(search, given, truncate=True), image, atol=1e-6)
    for body in ({"input": {"text": URI}}, {"input": URI, "modality": "text"}, {"input": "data:image/svg+xml,<svg/>"}):
        assert search.post("/v1/embeddings", json=body | {"truncate": True}).status_code == 400
    prose = "data: a cat, a dog"
    np.testing.assert_allclose(embedded(search, prose), search.model.embed_text(prose, True), atol=1e-6)


def test_what_llamaindexs_jina_client_sends(search):
    expected = np.concatenate([search.model.embed(PNGS[0], True)] * 2 + [search.model.embed_text("a cat", True)])
    given = [{"bytes": PICTURE}, {"url": URI}, "a cat"]
    floats = embedded(search, given, model="jina-clip-v2", encoding_type="float", late_chunking=False)
    np.testing.assert_allclose(floats, expected, atol=1e-6)
    for encoding, offset in (("ubinary", 0), ("binary", 128)):
        packed = embedded(search, given, encoding_type=encoding) + offset
        np.testing.assert_array_equal(np.unpackbits(packed.astype(np.uint8), axis=1), expected > 0)
    for body, detail in (
        ({"input": [{"url": "http://127.0.0.1:9/cat.png"}]}, "never fetches"),
        ({"input": [{"bytes": PICTURE, "image": PICTURE}]}, "either a text or an image"),
        ({"input": "a cat", "encoding_type": "float", "encoding_format": "base64"}, "differ"),
    ):
        assert detail in search.post("/v1/embeddings", json=body).json()["detail"]


def test_what_infinitys_client_sends(search):
    vectors = embedded(search, [URI], "/embeddings", model="default/not-specified", dimensions=0, modality="image")
    np.testing.assert_allclose(vectors, search.model.embed(PNGS[0], True), atol=1e-6)
    assert search.get("/models").json() == {"data": [{"id": "search", "stats": {"queue_absolute": 0}}]}


@pytest.mark.parametrize("item", ['"ab"', "{}", "[]"])
def test_too_many_items_are_refused_before_they_become_objects(search, item):
    body = f'{{"input": [{",".join([item] * 500_000)}]}}'.encode()
    request = head(len(body), "/v1/embeddings") + body
    tracemalloc.start()
    try:
        status, answer = reply(search.connect(request))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert status == 413 and "up to 32 texts and images" in answer["detail"]
    assert peak < 4 * len(body)


def test_the_count_of_items_is_exact_whatever_commas_they_hold(search):
    statuses = [search.post("/v1/embeddings", json={"input": ["a, b"] * count}).status_code for count in (32, 33)]
    assert statuses == [200, 413]
    assert len(embedded(search, "a," * 40, truncate=True)) == 1
    spaced = json.dumps({"input": [None] * 33}, indent=2)
    assert search.post("/v1/embeddings", content=spaced).status_code == 413


def test_a_thousand_labels_go_in_a_form(search):
    (expected,) = search.model.classify(PNGS[0], labels=LABELS, template="a {}")
    for labels in (LABELS, ",".join(LABELS)):
        response = search.post("/classify", files={"files": PNGS[0]}, data={"labels": labels, "template": "a {}"})
        assert response.json()["predictions"] == [[pytest.approx(vars(each)) for each in expected]]
    for route, fields, status, detail in (
        ("/classify", {"labels": "a," * 1000 + "a"}, 413, "up to 1,000 labels"),
        ("/classify", {"labels": "cat\ndog\n"}, 422, "line break"),
        ("/classify", {"labels": ["a" * 200, "b"], "template": "{}" * 200}, 413, "10,000 characters"),
        ("/classify?labels=a,b", {"labels": "c,d"}, 422, "both in the address and in the form"),
        ("/classify", {"top_k": "1"}, 400, "'top_k' is not a file"),
    ):
        response = search.post(route, files={"files": PNGS[0]}, data=fields)
        assert (response.status_code, detail in response.json()["detail"]) == (status, True), response.text


@pytest.mark.parametrize("protocol", [connections.HttpProtocol, H11Protocol], ids=["usual", "on Python 3.10"])
def test_an_address_that_is_too_long_is_told_about_the_form(search, monkeypatch, protocol, log_records):
    monkeypatch.setattr(connections, "HttpProtocol", protocol)
    long_request = head(4 << 20, "/classify?labels=" + "golden%20retriever," * 30_000) + bytes(4 << 20)
    bad_chunk = b"POST /embed HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nnot a size\r\n"
    for request in (long_request, bad_chunk):
        status, answer = reply(search.connect(request))
        assert status == 400 and "-F labels=" in answer["detail"]
    assert search.get("/health").status_code == 200 and not log_records
