import csv
import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from tests.artefacts import expected_outputs, random_pixels, write_artefact
from tests.deploy.support import assert_right, read_jsonl, run, run_json, write_images
from vit_deploy.bulk import tables
from vit_deploy.bulk.journal import open_journal
from vit_deploy.bulk.rows import nine_digits
from vit_deploy.runtime.backends.ort import CpuBackend

ROOT = Path(__file__).parents[2]


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        for cells in csv.DictReader(file):
            ranks = [rank for rank in range(1, 21) if cells.get(f"index_{rank}")]
            guesses = [
                {"index": int(cells[f"index_{n}"]), "label": cells[f"label_{n}"], "score": float(cells[f"score_{n}"])}
                for n in ranks
            ]
            yield {
                "path": cells["path"],
                "error": cells["error"] or None,
                "predictions": guesses or None,
                "embedding": json.loads(cells["embedding"] or "null"),
            }


READERS = {
    "jsonl": read_jsonl,
    "csv": lambda path: list(read_csv(path)),
    "parquet": lambda path: pq.read_table(path).to_pylist(),
}
every_format = pytest.mark.parametrize("format", READERS)


@pytest.fixture
def stopped(engine, photos, tmp_path):
    """The arguments of a job that a bad file has stopped after seven good ones."""
    (photos / "0005.png").write_bytes(b"<html>")
    arguments = ["predict", "--engine", engine, photos, "--out", tmp_path / "out.jsonl"]
    result = run(*arguments)
    assert result.exit_code == 2
    assert f"Cannot read {photos / '0005.png'}" in result.stderr
    assert "--skip-bad" in result.stderr
    assert not (tmp_path / "out.jsonl").exists()
    return arguments


class TestOnScreen:
    def test_json(self, engine, photos):
        report = run_json("predict", "--engine", engine, photos / "0003.png", photos / "0001.png", "--top-k", 2)
        assert [Path(row["path"]).name for row in report["rows"]] == ["0003.png", "0001.png"]
        assert report["backends"][0].startswith("cpu on ")
        for row in report["rows"]:
            assert_right(row, top_k=2, embedding=False)

    def test_table(self, engine, photos):
        result = run("predict", "--engine", engine, photos / "0000.png", "--top-k", 99)
        lines = result.stdout.splitlines()
        assert len(lines) == 1 + 20
        assert lines[1].rstrip().endswith(f"class {expected_outputs(random_pixels(11))['logits'][0].argmax()}")

    def test_a_model_with_no_head_gives_embeddings(self, photos, tmp_path):
        engine = write_artefact(tmp_path, classes=None)
        rows = run_json("predict", "--engine", engine, photos)["rows"]
        assert {row["predictions"] for row in rows} == {None}
        expected = expected_outputs(random_pixels(11))["embedding"]
        np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-4)
        assert "(24 values)" in run("predict", "--engine", engine, photos).stdout

    def test_a_model_with_float_input(self, photos, tmp_path):
        engine = write_artefact(tmp_path, float_input=True)
        assert_right(run_json("predict", "--engine", engine, photos)["rows"][0], embedding=False)


class TestTables:
    @every_format
    def test_one_right_row_for_each_file(self, format, engine, photos, tmp_path):
        for name in ("0002", "0004", "0005", "0006", "0007"):  # a part of one batch, and all of another
            (photos / f"{name}.png").write_bytes((photos / "0000.png").read_bytes()[:200])
        out = tmp_path / "new" / f"out.{format.upper()}"
        report = run_json("predict", "--engine", engine, photos, "--out", out, "--skip-bad")
        rows = READERS[format](out)
        assert (report["files"], report["failed"]) == (11, 5)
        assert [row["path"] for row in rows] == sorted(map(str, photos.iterdir()))
        for index, row in enumerate(rows):
            if index in (2, 4, 5, 6, 7):
                assert "truncated" in row["error"]
                assert row["predictions"] is row["embedding"] is None
            else:
                assert_right(row)
        assert list(out.parent.iterdir()) == [out]

    @every_format
    def test_odd_names_and_labels_stay_text(self, format, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        engine = write_artefact(tmp_path, classes=1, labels=['=HYPERLINK("x"),\ny'])
        names = ["=1+1.png", 'a,"b"\n猫.png', os.fsdecode(b"caf\xe9.png")]
        for name in names:
            Image.new("RGB", (3, 3)).save(name)
        Path(os.fsdecode(b"d\xff.png")).touch()
        run_json("predict", "--engine", engine, ".", "--out", f"out.{format}", "--skip-bad")
        rows = READERS[format](tmp_path / f"out.{format}")
        first, quote = ("./=1+1.png", "'") if format == "csv" else ("=1+1.png", "")
        assert [row["path"] for row in rows] == [first, names[1], r"caf\xe9.png", r"d\xff.png"]
        assert rows[0]["predictions"][0]["label"] == quote + '=HYPERLINK("x"),\ny'
        assert rows[3]["error"] == r"Cannot read d\xff.png: it is empty."

    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(arrays(np.float32, 16, elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))
    def test_text_gives_back_the_same_float32(self, values):
        text = json.dumps(nine_digits(values))
        np.testing.assert_array_equal(np.array(json.loads(text), np.float32), values)

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (["--out", "out.txt"], ".parquet, .jsonl or .csv"),
            (["--out", "photos/0000.png/out.csv"], "Cannot write"),
            (["missing", "--out", "out.csv"], "no file or folder missing"),
            (["--ray", "local", "--device", "1"], "no --device"),
        ],
    )
    def test_bad_arguments_leave_nothing(self, arguments, message, engine, photos, monkeypatch):
        monkeypatch.chdir(photos.parent)
        result = run("predict", "--engine", engine, photos, *arguments)
        assert result.exit_code == 2
        assert message in result.stderr
        assert list(photos.parent.iterdir()) == [photos]

    def test_parquet_without_pyarrow_fails_before_any_work(self, engine, photos, tmp_path, monkeypatch, inferred):
        monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
        result = run("predict", "--engine", engine, photos, "--out", tmp_path / "out.parquet")
        assert (result.exit_code, inferred) == (3, [])
        assert "vit-deploy[parquet]" in result.stderr

    def test_an_image_that_overflows_the_model_is_named_and_never_skipped(self, engine, photos, monkeypatch):
        Image.new("RGB", (16, 16), "white").save(photos / "0006.png")
        real = CpuBackend.run

        def overflow_on_white(backend, batch):
            outputs = real(backend, batch)
            outputs["logits"][batch.min(axis=(1, 2, 3)) == 255] = np.inf
            return outputs

        monkeypatch.setattr(CpuBackend, "run", overflow_on_white)
        result = run("predict", "--engine", engine, photos, "--skip-bad")
        assert result.exit_code == 1
        assert "0006.png: " in result.stderr

    def test_a_damaged_artefact_is_refused(self, photos, tmp_path):
        engine = write_artefact(tmp_path)
        engine.write_bytes(engine.read_bytes()[:-1])
        assert "does not match its manifest" in run("predict", "--engine", engine, photos).stderr


class TestResuming:
    @every_format
    def test_killed_half_way_each_file_is_done_exactly_once(self, format, engine, tmp_path, inferred):
        write_images(tmp_path / "photos", 600)
        out = tmp_path / "results" / f"out.{format}"
        options = json.dumps({"engine": str(engine), "images": [str(tmp_path / "photos")], "out": str(out)})
        killed = subprocess.run([sys.executable, "-m", "tests.bulk.interfering", "die", options], cwd=ROOT)
        assert killed.returncode == -signal.SIGKILL
        assert not out.exists()
        report = run_json("predict", "--engine", engine, tmp_path / "photos", "--out", out)
        assert (report["resumed"], sum(inferred)) == (300, 300)
        rows = READERS[format](out)
        assert [Path(row["path"]).name for row in rows] == [f"{index:04}.png" for index in range(600)]
        expected = expected_outputs(random_pixels(600))["embedding"]
        np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-4)
        assert list(out.parent.iterdir()) == [out]

    def test_a_full_disk_at_the_last_write_keeps_the_work(self, engine, photos, tmp_path, monkeypatch, inferred):
        def full(*arguments):
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setitem(tables._WRITERS, ".csv", full)
            result = run("predict", "--engine", engine, photos, "--out", tmp_path / "out.csv")
        assert result.exit_code == 3
        assert "work is kept" in result.stderr and "out.csv.progress* to another folder" in result.stderr
        (tmp_path / "roomy").mkdir()
        (tmp_path / "out.csv.progress").rename(tmp_path / "roomy/out.csv.progress")
        assert run_json("predict", "--engine", engine, photos, "--out", tmp_path / "roomy/out.csv")["resumed"] == 11
        assert sum(inferred) == 11

    def test_adding_skip_bad_carries_on(self, stopped, inferred):
        report = run_json(*stopped, "--skip-bad")
        assert (report["resumed"], report["failed"], sum(inferred)) == (7, 1, 3)

    def test_files_mended_changed_added_and_removed_meanwhile(self, stopped, photos, tmp_path):
        for name in ("0005.png", "0001.png", "0000a.png"):
            Image.new("RGB", (16, 16), (len(name), 99, int(name[3]))).save(photos / name)
        (photos / "0002.png").unlink()
        assert run_json(*stopped)["resumed"] == 5
        rows = read_jsonl(tmp_path / "out.jsonl")
        assert [row["path"] for row in rows] == sorted(map(str, photos.iterdir()))
        for row in rows:
            assert_right(row)

    def test_the_same_files_named_from_another_folder(self, stopped, engine, photos, monkeypatch):
        monkeypatch.chdir(photos.parent)
        assert run_json("predict", "--engine", engine, "photos", "--out", "out.jsonl", "--skip-bad")["resumed"] == 7

    @pytest.mark.parametrize(
        "difference",
        [
            "another model",
            "another --top-k",
            "another --decode",
            "another --normalize",
            "another --outputs",
            "other files",
        ],
    )
    def test_another_jobs_leftovers_are_refused_and_kept(self, difference, stopped, photos, tmp_path):
        write_images(tmp_path / "others", 2)
        arguments = {
            "another model": [*stopped[:2], write_artefact(tmp_path, seed=1), *stopped[3:]],
            "another --top-k": [*stopped, "--top-k", 2],
            "another --decode": [*stopped, "--decode", "fast"],
            "another --normalize": [*stopped, "--normalize"],
            "another --outputs": [*stopped, "--outputs", "logits"],
            "other files": [tmp_path / "others" if argument == photos else argument for argument in stopped],
        }[difference]
        result = run(*arguments, "--skip-bad")
        assert result.exit_code == 2
        assert difference in result.stderr
        assert run_json(*stopped, "--skip-bad")["resumed"] == 7

    def test_a_second_run_on_the_same_table_is_refused(self, engine, photos, tmp_path):
        with open_journal(tmp_path / "out.csv", {}):
            command = [sys.executable, "-m", "vit_deploy", "predict", "--engine", engine, photos, "--out", "out.csv"]
            result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert (tmp_path / "out.csv.progress").exists()
        assert result.returncode == 2
        assert "Another run is using" in result.stderr

    def test_a_damaged_journal_is_named_and_kept(self, stopped, tmp_path):
        (tmp_path / "out.jsonl.progress").write_bytes(b"not a database" * 100)
        result = run(*stopped)
        assert result.exit_code == 2
        assert "out.jsonl.progress is damaged" in result.stderr
        assert (tmp_path / "out.jsonl.progress").exists()
