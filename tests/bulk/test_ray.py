"""Real Ray clusters, on loopback. Ray runs only in child processes, since it reads its settings on import."""

import ipaddress
import json
import os
import secrets
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.artefacts import write_artefact
from tests.deploy.painter import painted, write_painter
from tests.deploy.support import read_jsonl, run, run_json
from vit_deploy.artefact.manifest import read_manifest
from vit_deploy.bulk import ray_job
from vit_deploy.bulk.predict import predict
from vit_deploy.bulk.ray_cluster import LOOPBACK_ONLY
from vit_deploy.bulk.ray_job import Pool, plan_pool
from vit_deploy.bulk.rows import Columns
from vit_deploy.bulk.worker import PredictJob, Worker
from vit_deploy.errors import MachineLacks

ROOT = Path(__file__).parents[2]

SERVE = """
import sys
from vit_deploy.bulk.ray_cluster import connected
with connected("local", gpus=False) as ray:
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def environment():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short, as Ray puts its sockets there
        yield {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "RAY_TMPDIR": folder
        }


@pytest.fixture(scope="module")
def on_cluster(environment, tmp_path_factory):
    """Runs `predict` on a cluster that was started in another folder, where relative paths lead nowhere."""
    shared = environment | LOOPBACK_ONLY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    shared["PYTHONPATH"] = str(ROOT)
    options = {"env": shared, "text": True, "stdout": subprocess.PIPE}
    elsewhere = tmp_path_factory.mktemp("cluster")
    with subprocess.Popen([sys.executable, "-c", SERVE], stdin=subprocess.PIPE, cwd=elsewhere, **options) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")

        def predict(folder, *arguments, touching=None):
            command = [sys.executable, "-m", "vit_deploy", "predict", "--ray", address, *arguments]
            if touching:
                command[2:] = "tests.bulk.interfering", "touch", json.dumps(touching | {"ray": address})
            return subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, timeout=600, **options)

        yield predict


def test_local_gives_the_same_rows_though_its_workers_are_killed_and_stays_on_loopback(engine, environment, tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(400):  # large enough to be still decoding when the first answers arrive
        Image.new("RGB", (1200, 900), (index % 256, index // 2, 90)).save(tmp_path / f"photos/{index}.jpg")
    (tmp_path / "photos/bad.jpg").touch()
    options = {"engine": str(engine), "images": [str(tmp_path / "photos")], "skip_bad": True, "ray": "local"}
    options["out"] = str(tmp_path / "ray.jsonl")
    command = [sys.executable, "-m", "tests.bulk.interfering", "kill-actors", json.dumps(options)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    run_json("predict", "--engine", engine, tmp_path / "photos", "--out", tmp_path / "one.jsonl", "--skip-bad")
    assert_same_rows(tmp_path / "ray.jsonl", tmp_path / "one.jsonl", 401)

    seen = json.loads(result.stdout.splitlines()[-1])  # Ray reports the deaths before it
    assert set() < set(seen["killed"]) < set(seen["actors"])
    assert seen["addresses"]
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in seen["addresses"])
    assert "gcs_server" in seen["programs"]
    assert "dashboard.py" not in seen["programs"]  # the process that asks clouds' metadata services


@pytest.mark.slow
def test_a_cluster_reads_what_it_sees_is_sent_the_rest_and_resumes(on_cluster, photos, tmp_path, monkeypatch):
    write_artefact(tmp_path, external_data=True)
    (photos / "0005.png").write_bytes(b"<html>")
    (photos / "0006a.png").symlink_to("nowhere")
    arguments = ["--engine", "vit.onnx", "photos", "shard.tar", "--out"]
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        shard.add(photos / "0001.png", "a.png")

    stopped = on_cluster(tmp_path, *arguments, "ray.jsonl")
    assert stopped.returncode == 2, stopped.stderr
    assert "Error: Cannot read photos/0005.png" in stopped.stderr
    assert "Traceback" not in stopped.stderr and "sent from this machine" not in stopped.stderr

    options = {"engine": "vit.onnx", "images": ["photos", "shard.tar"], "out": "ray.jsonl", "skip_bad": True}
    finished = on_cluster(tmp_path, touching=options)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["resumed"] >= 2
    assert f"does not see the same {photos / '0009.png'}" in finished.stderr
    monkeypatch.chdir(tmp_path)
    run_json("predict", *arguments, "one.jsonl", "--skip-bad")
    assert_same_rows(tmp_path / "ray.jsonl", tmp_path / "one.jsonl", 13)


@pytest.mark.slow
def test_a_cluster_gives_the_same_boxes_maps_and_pictures(on_cluster, tmp_path, monkeypatch):
    write_painter(tmp_path, "logits", "boxes", "mask")
    (tmp_path / "in").mkdir()
    for index in range(20):
        Image.fromarray(painted(20 + index, 40, green=12 * index)).save(tmp_path / f"in/{index}.png")
    options = ["--engine", "vit.onnx", "in", "--threshold", "0.7", "--size", "16", "--maps", "out", "--plot", "out"]

    def written():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    finished = on_cluster(tmp_path, *options, "--out", "ray.csv")
    assert finished.returncode == 0, finished.stderr
    files = written()
    monkeypatch.chdir(tmp_path)
    run_json("predict", *options, "--out", "one.csv")
    assert len(files) == 40 and written() == files and Path("ray.csv").read_text() == Path("one.csv").read_text()


def test_a_worker_that_cannot_reach_the_folders_sends_its_files(tmp_path, monkeypatch):
    def on_another_machine(where, job, files, count):
        folders = job.folders._replace(scratch=(tmp_path / "missing",))
        with closing(Worker(replace(job, folders=folders))) as worker:
            batches = list(worker.run(files))
        assert not (tmp_path / "out/a.png.npy").exists()
        yield from batches

    monkeypatch.setattr(ray_job, "run_on_ray", on_another_machine)
    Image.fromarray(pixels := painted(20, 40)).save(tmp_path / "a.png")
    (row,) = predict(write_painter(tmp_path, "depth"), tmp_path / "a.png", maps=tmp_path / "out", ray="local").rows
    np.testing.assert_array_equal(np.load(row["map"]), pixels[..., 0])


def test_a_dataset_that_is_left_early_has_no_thread_reading_on():
    stopped = threading.Event()
    reader = threading.Thread(target=lambda: stopped.wait() and time.sleep(0.2), daemon=True)

    def batches():
        reader.start()
        try:
            yield from range(2)
        finally:
            stopped.set()

    with pytest.raises(LookupError), ray_job._until_its_threads_end(_Once(batches)) as tables:
        raise LookupError(next(tables))
    assert not reader.is_alive()


class _Once:
    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return self._batches()


def assert_same_rows(table, other, count):
    rows, expected_rows = read_jsonl(table), read_jsonl(other)
    assert len(rows) == count
    for row, expected in zip(rows, expected_rows, strict=True):
        assert (row["path"], row["error"]) == (expected["path"], expected["error"])
        if not row["error"]:  # thread counts differ, and may change the last bit
            np.testing.assert_allclose(row["embedding"], expected["embedding"], atol=1e-5)
            assert row["predictions"] == [pytest.approx(guess, abs=1e-5) for guess in expected["predictions"]]


def test_an_address_where_nothing_listens(engine, photos):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        results = [
            run("predict", "--engine", engine, photos, "--ray", address)
            for address in (f"127.0.0.1:{port}", f"ray://127.0.0.1:{port}", "127.0.0.1")
        ]
    assert [result.exit_code for result in results] == [3, 2, 2]
    assert "No Ray cluster answers" in results[0].stderr


@pytest.mark.parametrize(
    ("nodes", "likes_gpu", "expected"),
    [
        ([{"CPU": 1}], True, Pool(1, 1, 0)),
        ([{"CPU": 2}], False, Pool(2, 1, 0)),
        ([{}, {"CPU": 16}, {"CPU": 10}], False, Pool(6, 4, 0)),
        ([{"CPU": 4}, {"CPU": 32, "GPU": 4}, {"CPU": 12, "GPU": 2}], True, Pool(6, 6, 1)),
        ([{"CPU": 8, "GPU": 1}], False, Pool(2, 4, 0)),
    ],
)
def test_one_actor_for_each_gpu_or_cpu_share(nodes, likes_gpu, expected):
    assert plan_pool(nodes, likes_gpu, needs_gpu=False) == expected


@pytest.mark.parametrize(("nodes", "needs_gpu", "message"), [([{"CPU": 8}], True, "no GPU"), ([{}], False, "no CPUs")])
def test_a_cluster_that_cannot_run_the_job_is_not_waited_on(nodes, needs_gpu, message):
    with pytest.raises(MachineLacks, match=message):
        plan_pool(nodes, needs_gpu, needs_gpu)


@pytest.mark.parametrize(("node", "backend"), [({"CPU": 2}, "cpu"), ({"CPU": 2, "GPU": 1}, None)])
def test_actors_that_were_given_no_gpu_are_told_to_use_none(node, backend, tmp_path, monkeypatch):
    """Ray leaves the GPUs visible to them, and `load` would take GPU 0."""
    graph, jobs = write_artefact(tmp_path, target="tensorrt"), []
    cluster = SimpleNamespace(nodes=lambda: [{"Resources": node, "Alive": True}])
    monkeypatch.setattr(ray_job, "connected", lambda where, gpus: nullcontext(cluster))
    monkeypatch.setattr(ray_job, "_quieten", lambda ray: None)
    monkeypatch.setattr(ray_job, "_run_dataset", lambda ray, chunks, job, *_: jobs.append(job) or ())
    job = PredictJob(engine=graph, manifest=read_manifest(graph), columns=Columns(1, ()))
    list(ray_job.run_on_ray("local", job, ["a file"], 1))
    assert [job.backend and job.backend.name for job in jobs] == [backend]
