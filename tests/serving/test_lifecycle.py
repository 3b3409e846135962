"""The server as it starts, reloads, fails and stops."""

import threading

import pytest

pytest.importorskip("uvicorn")


import vit_deploy
from tests.artefacts import write_artefact
from tests.deploy.support import png
from tests.gate import BLACK, WHITE, wait_until
from tests.runtime.rigs import open_rig, simulator
from tests.serving.in_process import served
from tests.serving.support import PNGS, assert_embeds, head, reply
from vit_deploy.serving import service


def test_a_request_that_outlasts_the_drain_gets_json_and_no_traceback(model, gate, log_records):
    gate.open.clear()
    with served(model, drain_s=0.05) as server:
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


def test_a_worker_changes_model_at_the_moment_of_the_choice(model, tmp_path):
    """It may hear from the supervisor much later than the other workers do."""
    with vit_deploy.load(write_artefact(tmp_path, seed=1), backend="cpu") as newer, served(model, newer) as server:
        server.state.standby = service.Standby(server.state.prepare(), (chosen := threading.Event()).is_set)
        assert_embeds(server.post("/embed", content=PNGS[0]).json()["embeddings"], [0])
        chosen.set()
        assert_embeds(server.post("/embed", content=PNGS[0]).json()["embeddings"], [0], seed=1)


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


def test_a_worker_learns_that_its_backend_has_failed_without_a_health_check(engine):
    with open_rig("simulated-cuda", engine) as rig, served(rig.load()) as server:
        assert server.state.watch() is None
        rig.device.fail("cudaMemcpyAsync", times=10**9)
        assert server.post("/embed", content=PNGS[0]).status_code == 503
        wait_until(lambda: server.state.watch() == "is failing")
        rig.device.fail("cudaMemcpyAsync", times=0)
        wait_until(lambda: server.state.watch() is None)


def test_each_worker_touches_its_own_gpu_and_no_other(cli, tmp_path, monkeypatch):
    def serve_with_workers(loaders, settings, signals):
        for loader in loaders:
            device.trace = []
            model, info = loader()
            model.close()
            used.append(({call[1][0] for call in device.trace if call[0] == "cudaSetDevice"}, info["gpu"]))
        return 0

    monkeypatch.setattr("vit_deploy.serving.supervisor.serve_with_workers", serve_with_workers)
    with simulator().simulated_gpu(gpus=(("First", "8.9"), ("Second", "8.9"))) as device:
        used, plan = [], vit_deploy.build(write_artefact(tmp_path)).plan
        result = cli("serve", "--engine", plan, "--port", 0, "--device", "1,0", "--workers", 3)
    assert used == [({1}, "Second"), ({0}, "First"), ({1}, "Second")], result.stderr
