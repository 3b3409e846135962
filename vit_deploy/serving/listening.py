"""uvicorn, on a thread of its own, so that it answers while the model loads."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn

from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.serving.connections import Connection
from vit_deploy.serving.door import Door
from vit_deploy.serving.routes import application
from vit_deploy.serving.service import Service

DRAIN_S = 25  # Kubernetes kills a process 30 seconds after it has asked it to stop


def bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        kind = MachineLacks if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES) else BadInput
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise kind(f"Cannot listen on {host} port {port}: {reason}.\nChoose another `host` or `port`.") from error
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return bound


@contextmanager
def listening(service: Service, bound: socket.socket, api_key: str | None) -> Iterator[threading.Thread]:
    """On leaving, no more requests are taken, and those that have begun are answered."""
    protocol: Any = partial(Connection, open=set())
    config = uvicorn.Config(
        Door(application(service), service, api_key),
        http=protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=DRAIN_S,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([bound],), name="vit-deploy-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()
