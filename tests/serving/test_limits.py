"""What the server does about too many, too large and too slow requests."""

from contextlib import suppress

import pytest

pytest.importorskip("uvicorn")


from tests.gate import wait_until
from tests.serving.in_process import served
from tests.serving.support import PNGS, assert_embeds, head, reply
from vit_deploy.serving import admission, connections


def is_dropped(connection):
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True  # one that stays open times out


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
    monkeypatch.setattr(admission, "MAX_HELD", 10_000)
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


def test_a_connection_that_is_in_use_outlives_the_timeout(server, gate, monkeypatch):
    monkeypatch.setattr(connections, "TIMEOUT_S", 0.5)
    gate.open.clear()
    busy = server.connect(head(len(PNGS[0])) + PNGS[0])
    wait_until(lambda: gate.sizes)
    assert is_dropped(server.connect())
    gate.open.set()
    assert reply(busy)[0] == 200 and is_dropped(busy)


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
