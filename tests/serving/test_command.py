"""`vit-deploy serve` in processes of its own: signals, limits and workers."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

pytest.importorskip("uvicorn")

import httpx2

from tests.artefacts import expected_outputs, write_artefact
from tests.gate import wait_until
from tests.serving.support import PIXELS, PNGS, assert_embeds, head, reply, samples
from vit_deploy.artefact.manifest import read_manifest, write_manifest
from vit_deploy.photos import PHOTOS
from vit_deploy.serving.server import bind, resolve

KEY = "Authorization: Bearer k\r\n"


@contextmanager
def serving(graph, *options, open_files=None):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, {open_files}); " if open_files else ""
    command = [sys.executable, "-c", f"{limit}from vit_deploy.cli import main; main()", "serve", "--engine", graph]
    log, environment = graph.with_name("log"), os.environ | {"VIT_DEPLOY_API_KEY": "k"}
    graph.with_name("tmp").mkdir()
    environment["TMPDIR"] = str(graph.with_name("tmp"))
    with ExitStack() as stack:
        streams = {"stdout": subprocess.PIPE, "stderr": stack.enter_context(log.open("w"))}
        process = subprocess.Popen([*command, "--port", "0", "--json", *options], env=environment, **streams)
        stack.enter_context(process)
        stack.callback(process.kill)

        def says(text, times=1):
            wait_until(lambda: log.read_text().count(text) >= times or process.poll() is not None)
            assert log.read_text().count(text) >= times, log.read_text()

        def connect():
            return stack.enter_context(socket.create_connection(address, timeout=60))

        says("Ready at")
        shutil.rmtree(environment["TMPDIR"])  # as the system's own tidying does
        url = log.read_text().split("Ready at ")[1].split(",")[0]
        client = httpx2.Client(base_url=url, trust_env=False, verify=False, headers={"Authorization": "Bearer k"})
        address = stack.enter_context(client).base_url.host, client.base_url.port
        yield SimpleNamespace(process=process, url=url, address=address, client=client, says=says, connect=connect)
        assert "Traceback" not in log.read_text()


def embedded(server):
    """On a new connection, which any worker may take."""
    with server.connect() as connection:
        connection.sendall(head(len(PNGS[0]), more=KEY) + PNGS[0])
        return reply(connection)[1]["embeddings"]


def write_wrong_artefact(folder):
    """Its checksums are right, and its answers are not those of its self-check."""
    self_check = read_manifest(write_artefact(folder)).self_check
    graph = write_artefact(folder, seed=9)
    write_manifest(graph, replace(read_manifest(graph), self_check=self_check))
    return graph


def assert_drains(server, seed):
    begun = server.connect()
    begun.sendall(head(len(PNGS[0]), more=f"{KEY}Expect: 100-continue\r\n"))
    assert b"100 Continue" in begun.recv(100)
    server.process.send_signal(signal.SIGTERM)

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(server.address)

    wait_until(refuses)
    begun.sendall(PNGS[0])
    assert_embeds(reply(begun)[1]["embeddings"], [0], seed)
    assert server.process.wait(60) == 0
    return json.load(server.process.stdout)


def test_one_process_serves_reloads_and_drains(tmp_path):
    graph = write_artefact(tmp_path)
    manifest = read_manifest(graph)
    write_manifest(graph, replace(manifest, source=replace(manifest.source, model=str(tmp_path / "mine"))))
    with serving(graph, "--decode", "fast", open_files=(64, 400)) as server:
        info = server.client.get("/info")
        assert info.json()["manifest"]["source"]["model"] == "mine" and str(tmp_path) not in info.text
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda file: server.client.post("/embed", content=file).json()["embeddings"][0], PNGS)
            assert_embeds(list(answers), slice(24))

        idle = [server.connect() for _ in range(500)]  # over the soft limit, and then over the hard one
        assert_embeds(embedded(server), [0])
        server.says("Over 272 connections are open")
        idle[-200].sendall(head(0, more=KEY))
        assert reply(idle[-200])[0] == 400

        write_wrong_artefact(tmp_path)
        server.process.send_signal(signal.SIGHUP)
        server.says("the earlier model is still served. The self-check failed")
        assert_embeds(embedded(server), [0])
        write_artefact(tmp_path, seed=1)
        server.process.send_signal(signal.SIGHUP)
        server.says("Reloaded")
        assert assert_drains(server, seed=1) == {"url": server.url, "requests": 29}


def test_workers_reload_are_replaced_and_count_together(tmp_path):
    def count(*key):
        return samples(server.client.get("/metrics").text).get(key)

    def keep_asking():
        """On one connection, which no reload may close."""
        connection, answers = server.connect(), []
        while not reloaded.is_set():
            connection.sendall(head(len(PNGS[0]), more=KEY) + PNGS[0])
            answers += reply(connection)[1]["embeddings"]
            reloaded.wait(0.005)
        return answers

    with serving(write_artefact(tmp_path), "--workers", "2") as server, ThreadPoolExecutor(4) as pool:
        reloaded = threading.Event()
        clients = [pool.submit(keep_asking) for _ in range(4)]
        try:
            write_wrong_artefact(tmp_path)
            server.process.send_signal(signal.SIGHUP)
            server.says("the earlier model is still served")
            write_artefact(tmp_path, seed=1)
            server.process.send_signal(signal.SIGHUP)
            server.says("Reloaded")
        finally:
            reloaded.set()
        answers = np.array([answer for client in clients for answer in client.result()])
        old, new = (expected_outputs(PIXELS[:1], seed=seed)["embedding"] for seed in (0, 1))
        assert np.minimum(abs(answers - old).max(1), abs(answers - new).max(1)).max() < 1e-5
        wait_until(lambda: count("vit_deploy_requests_total", "/embed", "200") == len(answers))
        assert (count("vit_deploy_workers"), count("vit_deploy_reloads_total", "failed")) == (2, 1)

        write_artefact(tmp_path, seed=2)  # with no SIGHUP, so only the replacement finds it at first
        children = psutil.Process(server.process.pid).children()
        next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
        server.says("ended with status -9, and is being replaced")
        server.says("Reloaded", times=2)
        for _ in range(8):
            assert_embeds(embedded(server), [0], seed=2)
        assert assert_drains(server, seed=2)["requests"] > len(answers) + 9


@contextmanager
def logging_to(log, graph, prelude=""):
    """Yields the process, and a function that gives its status for /health, or None before it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def health():
        with suppress(httpx2.ConnectError):
            return client.get("/health").status_code

    code = f"{prelude}\nfrom vit_deploy.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", "--engine", graph, "--port", str(port)]
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False) as client:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield SimpleNamespace(process=process, client=client, health=health)
        finally:
            process.kill()
            process.wait()


def test_a_closed_log_stops_nothing(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as log, logging_to(log, write_artefact(tmp_path)) as server:  # noqa: PTH123
        wait_until(lambda: server.health() == 200 or server.process.poll() is not None)
        write_artefact(tmp_path, seed=1)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: 'reloads_total{result="ok"} 1' in server.client.get("/metrics").text)
        assert_embeds(server.client.post("/embed", content=PNGS[0]).json()["embeddings"], [0], seed=1)
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_sigterm_ends_a_start_that_hangs_with_a_log_that_nobody_reads(engine):
    hanging = """
import time
from vit_deploy import progress
from vit_deploy.pipeline import serve

def load(*arguments, **options):
    progress.note("x" * 100_000)  # more than a pipe holds
    while True:
        try:
            time.sleep(1)
        except BaseException:  # as a library's callback may swallow what a signal's handler raises
            pass

serve.load = load
"""
    with logging_to(subprocess.PIPE, engine, hanging) as server, server.process.stdout, server.process.stderr:
        wait_until(lambda: server.health() == 503)
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_beyond_loopback_it_needs_a_key_or_to_be_told(cli, engine, monkeypatch):
    def outcome(*options):
        result = cli("serve", *options, "--engine", engine)
        if "would have listened" in result.stderr:
            return "listens"
        assert result.exit_code == 2 and "VIT_DEPLOY_API_KEY" in result.stderr and "--no-api-key" in result.stderr
        return "refuses"

    def create_server(*arguments, **options):
        raise OSError("would have listened")

    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.delenv("VIT_DEPLOY_API_KEY", raising=False)
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    in_the_image = json.loads(re.search("^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])[2:]
    assert {outcome("--host", host) for host in ("127.0.0.1", "127.0.0.2", "localhost", "::1")} == {"listens"}
    assert {outcome("--host", host) for host in ("0.0.0.0", "0", "::", "192.0.2.1")} == {"refuses"}
    assert [outcome(*in_the_image), outcome(*in_the_image, "--no-api-key")] == ["refuses", "listens"]
    monkeypatch.setenv("VIT_DEPLOY_API_KEY", "k")
    assert outcome(*in_the_image) == "listens"


@pytest.mark.parametrize("workers", [1, 2])
def test_a_wrong_artefact_is_never_served(cli, tmp_path, workers):
    result = cli("serve", "--engine", write_wrong_artefact(tmp_path), "--port", 0, "--workers", workers)
    assert result.exit_code == 1 and "self-check failed" in result.stderr and "http://" not in result.stderr


def test_the_command_refuses_to_start(cli, engine, monkeypatch):
    with bind(resolve("127.0.0.1", 0)) as taken:
        result = cli("serve", "--engine", engine, "--port", taken.getsockname()[1])
    assert result.exit_code == 3 and "Choose another --host or --port" in result.stderr
    result = cli("serve", "--engine", engine.with_suffix(".plan"), "--port", 0)
    assert result.exit_code == 2 and f"{engine} is beside it" in result.stderr and "http://" not in result.stderr
    assert "Raise --workers" in cli("serve", "--engine", engine, "--device", "0,1", "--workers", 1).stderr
    assert "Invalid value for '--device'" in cli("serve", "--engine", engine, "--device", "0,").stderr
    monkeypatch.setenv("VIT_DEPLOY_API_KEY", "k")
    assert "Leave out one of them" in cli("serve", "--engine", engine, "--port", 0, "--no-api-key").stderr
    monkeypatch.setenv("VIT_DEPLOY_API_KEY", "")
    assert "set but empty" in cli("serve", "--engine", engine, "--port", 0).stderr


@pytest.mark.parametrize("command", ["serve", "predict", "verify", "bench", "triton", "inspect"])
def test_a_second_engine_is_refused(cli, command):
    result = cli(command, "--engine", "a.onnx", "--json", "--engine=b.onnx", "--json")
    assert result.exit_code == 2 and "--engine is given more than once" in json.loads(result.stdout)["error"]


def test_a_later_value_overrides_any_other_option_aloud(cli, engine):
    result = cli("predict", "--engine", engine, PHOTOS[0], "--top-k", 3, "--top-k", 1, "--json")
    assert len(json.loads(result.stdout)["rows"][0]["predictions"]) == 1
    assert "--top-k is given more than once" in result.stderr
