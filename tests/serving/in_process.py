"""A server that runs in the test's own process, on loopback."""

import socket
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

pytest.importorskip("uvicorn")

import httpx2

from vit_deploy.serving import service
from vit_deploy.serving.metrics import Metrics
from vit_deploy.serving.server import Settings, bind, listening, resolve


@contextmanager
def served(*models, max_queue=32, key=None, loaded=True, drain_s=60):
    """Each load takes the next of the models."""
    state = service.Service(iter([(model, {}) for model in models]).__next__, max_queue, Metrics())
    if loaded:
        state.load()
    with ExitStack() as stack, bind(resolve("127.0.0.1", 0)) as bound, ExitStack() as running:
        running.enter_context(listening(state, Settings(bound, max_queue, key), drain_s))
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
