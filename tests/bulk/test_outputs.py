"""Any output of a model reaches a table."""

import csv
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vit_deploy
from tests.artefacts import expected_outputs, random_pixels, write_artefact
from tests.bulk.test_shards import PNGS, assert_rows, write_tar
from tests.deploy.support import assert_right, read_jsonl, run, run_json
from vit_deploy.artefact.manifest import Checksum, read_manifest, write_manifest
from vit_deploy.artefact.spec import TensorSpec
from vit_deploy.bulk import tables
from vit_deploy.bulk.rows import Answer, Columns, Row
from vit_deploy.errors import BadInput
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime import selfcheck
from vit_deploy.runtime.loading import open_model

PIXELS = random_pixels(11)
HEADS = {"depth": PIXELS[..., 0] / 1, "error": PIXELS.mean(axis=(1, 2)), "age": PIXELS.mean(axis=(1, 2, 3))}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """A model with no logits and no embedding, which gives a map, a vector and a number."""
    path = write_artefact(tmp_path_factory.mktemp("heads"), classes=None)
    manifest = read_manifest(path)
    graph = """<ir_version: 10, opset_import: ["" : 17]>
        heads (uint8[n, 16, 16, 3] pixels) => (float[n, 16, 16] depth, float[n, 3] error, float[n] age)
        <int64 red = {0}> {
            values = Cast <to = 1> (pixels)
            depth = Gather <axis = 3> (values, red)
            error = ReduceMean <axes = [1, 2], keepdims = 0> (values)
            age = ReduceMean <axes = [1, 2, 3], keepdims = 0> (values)
        }"""
    onnx.save(onnx.parser.parse_model(graph), path)
    manifest = replace(
        manifest,
        checksum=Checksum.of(path),
        output_tensors=tuple(TensorSpec(name, "float32", values.shape[1:]) for name, values in HEADS.items()),
        outputs=replace(manifest.outputs, names=tuple(HEADS), judged=tuple(HEADS)),
        self_check=None,
    )
    with open_model(path, manifest, backend="cpu", threads=1) as model:
        write_manifest(path, replace(manifest, self_check=selfcheck.record(model.run(model.preprocess(PHOTOS)), 0.02)))
    return path


def read(path):
    if path.suffix == ".csv":
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        return [{k: v if k in ("path", "error") else json.loads(v or "null") for k, v in row.items()} for row in rows]
    return read_jsonl(path) if path.suffix == ".jsonl" else pq.read_table(path).to_pylist()


def rename_all(folder):
    for path in list(folder.iterdir()):
        path.rename(path.with_stem(f"{path.stem}a"))


class TestOutputs:
    @pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
    def test_a_model_without_logits_or_embedding_gives_all_it_has(self, heads, photos, tmp_path, format):
        (photos / "0000.png").write_bytes(b"")
        run_json("predict", "--engine", heads, photos, "--skip-bad", "--out", out := tmp_path / f"out.{format}")
        bad, *rows = read(out)
        assert "it is empty" in bad["error"] and bad["depth"] is bad["age"] is bad["embedding"] is None
        for column, name in ("depth", "depth"), ("output_error", "error"), ("age", "age"):
            np.testing.assert_allclose([row[column] for row in rows], HEADS[name][1:], rtol=1e-5)

    def test_only_those_named_are_kept(self, heads, engine, photos):
        assert list(vit_deploy.predict(heads, photos, outputs=["age"]).rows[0])[3:] == ["embedding", "age"]
        assert "depth: [" in (shown := run("predict", "--engine", heads, photos).stdout) and "(16 x 16 values)" in shown
        rows = run_json("predict", "--engine", engine, photos, "--outputs", "logits")["rows"]
        np.testing.assert_allclose([row["logits"] for row in rows], expected_outputs(PIXELS)["logits"], atol=1e-4)
        assert_right(rows[0], embedding=False)
        assert rows[0]["embedding"] is None
        assert vit_deploy.predict(engine, photos, outputs="embedding").rows[0]["predictions"] is None

    def test_normalize(self, engine, photos):
        expected = expected_outputs(PIXELS)["embedding"]
        rows = vit_deploy.predict(engine, photos, normalize=True).rows
        unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
        np.testing.assert_allclose([row["embedding"] for row in rows], unit, atol=1e-5)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"outputs": "age,logits"}, "Choose from depth, error, age"),
            ({"outputs": []}, "Choose from"),
            ({"normalize": True}, "applies to the model's embedding"),
            ({"update": True, "out": "rows.csv"}, r"ends in \.parquet"),
            ({"out": "rows.csv"}, "would hold 260 values"),
        ],
    )
    def test_what_cannot_be_had_is_refused_at_once(self, heads, photos, options, message, monkeypatch, inferred):
        monkeypatch.chdir(photos)
        monkeypatch.setattr(tables, "_MAX_VALUES_AS_TEXT", 259 if "hold" in message else 260)
        with pytest.raises(BadInput, match=message):
            vit_deploy.predict(heads, photos, **options)
        assert not inferred and not list(photos.glob("rows*"))


def test_the_command_makes_no_lists_of_maps_that_it_only_summarises(heads, photos, monkeypatch):
    monkeypatch.setattr("vit_deploy.bulk.rows.nine_digits", None)
    shown = run("predict", "--engine", heads, photos).stdout
    assert "depth: [{:g}, {:g}, {:g}, {:g}, ...]".format(*HEADS["depth"][0, 0]) in shown
    assert f"age: {HEADS['age'][0]:.4g}" in shown


class TestUpdate:
    @pytest.fixture
    def update(self, engine, photos, monkeypatch, inferred):
        monkeypatch.chdir(photos.parent)

        def update(images="photos", engine=engine, **options):
            inferred.clear()
            vit_deploy.predict(engine, images, out="index.parquet", **{"update": True, "skip_bad": True} | options)
            return pq.read_table("index.parquet").to_pylist()

        return update

    def test_only_new_changed_and_failed_files_are_run(self, update, photos, inferred, notes):
        (photos / "0001.png").write_bytes(b"")
        first = update(update=False)
        assert update() == first and not inferred
        for name in ("0001.png", "0002.png", "0002a.png"):
            Image.new("RGB", (16, 16), (len(name), 99, int(name[3]))).save(photos / name)
        (photos / "0003.png").unlink()
        rows = update()
        assert sum(inferred) == 3 and any("their images are gone: 1" in note for note in notes)
        assert [Path(row["path"]).name for row in rows] == sorted(path.name for path in photos.iterdir())
        assert rows[4:] == first[4:]
        for row in rows:
            assert_right(row)

    def test_maps_and_logits_come_back_unchanged(self, update, heads, photos, inferred, tmp_path):
        (photos / "0004.png").write_bytes(b"")
        first = update(engine=heads)
        assert update(engine=heads) == first and not inferred
        graph = write_artefact(tmp_path / "classifier")
        first = update(engine=graph, outputs="logits", update=False)
        assert update(engine=graph, outputs="logits") == first and not inferred

    def test_predictions_with_no_other_output_come_back(self, tmp_path):
        rows = [Row("a", "1", Answer("bad")), Row("b", "2", Answer(None, [(3, "cat", 0.5)]))]
        tables.write_table(tmp_path / "a.parquet", rows, Columns(1, ()), {"model": "0"})
        with tables.open_table(tmp_path / "a.parquet", Columns(1, ()), {"model": "0"}) as (_, read):
            assert list(read) == rows

    def test_a_cell_that_names_a_file_of_the_same_size_and_age_is_run(self, update):
        for number in range(2):
            Path(f"{number}.png").write_bytes(PNGS[number].ljust(2000))
            os.utime(f"{number}.png", (1, 1))
            pq.write_table(pa.table({"image": [f"{number}.png"]}), "a.parquet")
            assert_rows(update("a.parquet"), [number])

    def test_a_shards_members_of_one_name_keep_their_own_rows(self, update, inferred):
        shards = [write_tar(name, [("a.png", PNGS[0]), ("a.png", PNGS[1])]) for name in ("a.tar", "b.tar")]
        update(shards)
        os.utime(write_tar("b.tar", [("a.png", PNGS[2])]), (1, 1))
        assert_rows(update(shards), range(3))
        assert sum(inferred) == 1

    @pytest.mark.parametrize(
        "message",
        ["another model", "another `normalize`", "None of these", "does not record", "changed", "Cannot read"],
    )
    def test_rows_are_never_mixed_or_all_dropped(self, update, photos, tmp_path, message):
        update()
        table, index = pq.read_table("index.parquet"), Path("index.parquet")
        options = {
            "another model": lambda: {"engine": write_artefact(tmp_path / "other", seed=1)},
            "another `normalize`": lambda: {"normalize": True},
            "None of these": lambda: rename_all(photos),
            "does not record": lambda: pq.write_table(table.replace_schema_metadata(), index),
            "changed": lambda: pq.write_table(table.append_column("mine", table["path"]), index),
            "Cannot read": lambda: os.truncate(index, 100),
        }[message]()
        before = index.read_bytes()
        with pytest.raises(BadInput, match=message):
            update(**options or {})
        assert index.read_bytes() == before and not Path("index.parquet.progress").exists()
