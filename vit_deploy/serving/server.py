"""The socket, uvicorn, the signals, and a server of one process.

uvicorn runs on a thread of its own, so that it answers while the main thread loads or reloads the model.
"""

import errno
import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import uvicorn

from vit_deploy import progress
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.serving.admission import AdmissionMiddleware
from vit_deploy.serving.connections import Connection, Connections, connection_limit
from vit_deploy.serving.metrics import Metrics, total_requests
from vit_deploy.serving.routes import application
from vit_deploy.serving.service import Loader, Service

DRAIN_S = 25  # Kubernetes kills a process 30 seconds after it has asked it to stop
POLL_S = 0.1


class Settings(NamedTuple):
    bound: socket.socket
    max_queue: int
    api_key: str | None


class _Stop(BaseException):
    pass


def serve_alone(loader: Loader, settings: Settings) -> int:
    """Serves in this process until a signal says to stop, and returns the number of requests."""
    service = Service(loader, settings.max_queue, Metrics())
    with closing(service), until_stopped(signal.SIG_DFL) as hangups, listening(service, settings) as http:
        model = service.load()
        progress.inform(f"Ready at {url_of(settings.bound)}, on {model.backend} ({model.device_name}).")
        while http.is_alive():
            time.sleep(POLL_S)
            if hangups:
                hangups.clear()
                service.reload()
        raise MachineLacks("The HTTP server has stopped by itself.")
    return total_requests(service.metrics.registry)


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


def url_of(bound: socket.socket) -> str:
    address, port = bound.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@contextmanager
def listening(service: Service, settings: Settings) -> Iterator[threading.Thread]:
    """Answers requests on the thread that it yields. On leaving, it takes no more, and finishes those that began."""
    protocol: Any = partial(Connection, connections=Connections(connection_limit()))
    config = uvicorn.Config(
        AdmissionMiddleware(application(service), service.metrics, settings.api_key),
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
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # a bad form is the client's to hear of
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([settings.bound],), name="vit-deploy-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def until_stopped(second_signal: signal.Handlers) -> Iterator[list[int]]:
    """Ends its block on SIGTERM or SIGINT, and adds each SIGHUP to the list that it yields."""
    hangups: list[int] = []

    def stop(*_: object) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, second_signal)
        raise _Stop

    handlers: dict[int, Any] = {signal.SIGTERM: stop, signal.SIGINT: stop}
    if hasattr(signal, "SIGHUP"):
        handlers[signal.SIGHUP] = lambda number, _: hangups.append(number)
    with ExitStack() as restoring, suppress(_Stop):
        for number, handler in handlers.items():
            restoring.callback(signal.signal, number, signal.signal(number, handler))
        yield hangups
