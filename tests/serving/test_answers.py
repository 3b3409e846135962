"""Boxes, masks, depth and sizes, over real HTTP on loopback."""

import io
import threading

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("uvicorn")

import asyncio
from dataclasses import replace

import vit_deploy
from tests.deploy.painter import COLOURS, painted, write_painter
from tests.deploy.support import png
from tests.gate import wait_until
from tests.serving.in_process import served
from tests.serving.support import PNGS, head, samples
from vit_deploy.errors import BadInput
from vit_deploy.pictures.encoding import mask_png, npy
from vit_deploy.pipeline import serve as pipeline
from vit_deploy.runtime.answers import boxes, maps
from vit_deploy.serving import admission, answers, routes

WIDE, TALL = painted(20, 44), painted(40, 16, 9, 9)
BOTH = [("files", png(WIDE)), ("files", png(TALL))]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return write_painter(tmp_path_factory.mktemp("painter"), "logits", "boxes", "mask", "depth", "features")


@pytest.fixture(scope="module")
def painter(graph):
    with vit_deploy.load(graph) as model, served(model) as running:
        yield running


def test_boxes_come_as_the_pipeline_gives_them(painter):
    import jsonschema

    found = painter.post("/detect", content=png(WIDE)).json()
    box = {"xmin": 5, "ymin": 5, "xmax": 27, "ymax": 15}
    assert len(found) == 2 and found[0] == {"score": pytest.approx(0.978, abs=1e-3), "label": "red", "box": box}
    nested = painter.post("/detect?threshold=0.9", files=BOTH).json()
    assert nested == [found[:1], []]
    assert len(painter.post("/detect?threshold=0", content=png(WIDE)).json()) == 3
    document = painter.get("/openapi.json").json()
    schema = document["paths"]["/detect"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    for reply in found, nested:
        jsonschema.validate(reply, schema | {"components": document["components"]})
    assert samples(painter.get("/metrics").text)["vit_deploy_requests_total", "/detect", "200"] >= 3


def test_maps_are_at_the_photographs_size(painter):
    mask = painter.post("/segment?size=10", content=png(WIDE))
    assert mask.headers["content-type"] == "image/png"
    np.testing.assert_array_equal(Image.open(io.BytesIO(mask.content)), WIDE.argmax(2))
    depth = np.load(io.BytesIO(painter.post("/depth", files=BOTH[:1]).content))
    np.testing.assert_array_equal(depth, WIDE[..., 0].astype(np.float32), strict=True)
    assert painter.get("/health").status_code == 200


def test_a_png_holds_every_class_or_is_refused(graph):
    with vit_deploy.load(graph) as model:
        few = model.manifest.specs["mask"]
    mask = maps.Segmentation(np.array([[-1, 255, 300]], np.int32), ())
    assert np.asarray(Image.open(io.BytesIO(mask_png(mask, replace(few, shape=(301, 4, 4)))))).tolist() == [
        [65535, 255, 300]
    ]
    with pytest.raises(BadInput, match="outside 0 to 255"):
        mask_png(mask, few)


def test_raw_outputs_and_embeddings_of_mixed_sizes(painter):
    rows = painter.post("/run?outputs=depth", files=BOTH * 5).json()["outputs"]["depth"]
    assert rows == [WIDE[..., 0].tolist(), TALL[..., 0].tolist()] * 5
    binary = {"files": BOTH, "headers": {"Accept": "application/x-npz"}}
    assert painter.post("/run", **binary).status_code == 422
    assert np.load(io.BytesIO(painter.post("/run?size=8x12", **binary).content))["mask"].shape == (2, 3, 8, 12)
    vectors = painter.post("/embed", files=BOTH).json()["embeddings"]
    np.testing.assert_allclose(vectors, [WIDE.mean((0, 1)), TALL.mean((0, 1))])


@pytest.mark.parametrize(
    ("address", "status", "detail"),
    [
        ("/detect?threshold=50", 422, "from 0 to 1"),
        ("/detect?threshold=nan", 422, "from 0 to 1"),
        ("/detect?size=big", 422, "HEIGHTxWIDTH"),
        ("/embed?size=128", 422, "8x8 to 64x64"),
        ("/depth?size=64", 400, "the request's body: it is 44 wide"),
        ("/segment?output=depth", 404, "set output to mask"),
        ("/classify", 422, "Use /embed or /detect or /segment or /depth"),
    ],
)
def test_a_wrong_request_is_told_why(painter, address, status, detail):
    refused = painter.post(address, content=png(WIDE))
    assert refused.status_code == status and detail in refused.json()["detail"]


def test_a_classifier_names_its_own_routes(server):
    for route in "/detect", "/segment", "/depth":
        refused = server.post(route, content=PNGS[0])
        assert refused.status_code == 404 and "Use /classify or /embed" in refused.text
    assert server.post("/classify?size=32", content=PNGS[0]).status_code == 422


def test_replies_are_counted_at_the_photographs_size(painter, monkeypatch):
    large = png(painted(600, 600))
    assert painter.post("/segment", files=BOTH).status_code == 413
    monkeypatch.setattr(routes, "MAX_JSON_VALUES", 1000)
    assert painter.post("/run?outputs=depth", files=BOTH).status_code == 413
    with monkeypatch.context() as patch:
        patch.setattr(maps, "depth", None)  # a refused map is never made
        patch.setattr(answers, "MAX_MAP_PIXELS", 359_999)
        assert painter.post("/depth", content=large).status_code == 413
        patch.setattr(answers, "MAX_MAP_PIXELS", 360_000)
        patch.setattr(admission, "MAX_BODY", len(large))
        patch.setattr(admission, "MAX_HELD", 1_000_000)
        with painter.connect(
            head(len(large)) + large[:-1]
        ):  # with an upload under way, a mask fits and a depth does not
            wait_until(lambda: painter.post("/depth", content=large).status_code == 429)
            assert painter.post("/segment", content=large).status_code == 200


def test_answers_are_decoded_off_the_engines_thread_and_the_loop(painter, monkeypatch):
    seen = []

    def watched(function):
        def call(*arguments):
            with pytest.raises(RuntimeError):
                asyncio.get_running_loop()
            seen.append(threading.current_thread().name)
            return function(*arguments)

        return call

    for module, name in (boxes, "detections"), (maps, "segmentation"), (maps, "depth"):
        monkeypatch.setattr(module, name, watched(getattr(module, name)))
    for route in "/detect", "/segment", "/depth":
        assert painter.post(route, content=png(WIDE)).status_code == 200
    assert len(seen) == 3 and not any("batch" in name for name in seen)


def test_the_description_has_the_routes_and_the_class_names(graph):
    model, info = pipeline._load(graph)
    model.close()
    assert info["routes"] == ["/embed", "/detect", "/segment", "/depth", "/run"]
    assert info["manifest"]["output_labels"]["mask"] == COLOURS


@pytest.mark.parametrize("count", [1, 6])
def test_deep_images_come_as_arrays_and_tiffs(count, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    bands = np.random.default_rng(0).integers(0, 4096, (20, 30, count), np.uint16)
    tifffile.imwrite(tiff := io.BytesIO(), bands.squeeze(), photometric="minisblack", planarconfig="contig")
    with vit_deploy.load(write_painter(tmp_path, "depth", bands=count)) as model, served(model) as server:
        for content in npy(bands), tiff.getvalue():
            depth = np.load(io.BytesIO(server.post("/depth", content=content).content))
            np.testing.assert_allclose(depth, bands[..., 0] / 4095, atol=1e-5)
        assert server.post("/depth", content=npy(np.array([{}]))).status_code == 400
