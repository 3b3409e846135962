"""The socket, uvicorn, and a server of one process.

uvicorn runs on one thread and the model loads on another, so the main thread is always free to obey a signal.
"""

import atexit
import errno
import gc
import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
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
from vit_deploy.serving.signals import Signals
from vit_deploy.system.threads import ThreadPool

DRAIN_S = 25  # Kubernetes kills a process 30 seconds after it has asked it to stop
POLL_S = 0.1
_CLOSE_S = 0.5


class Settings(NamedTuple):
    bound: socket.socket
    max_queue: int
    api_key: str | None


class Address(NamedTuple):
    family: socket.AddressFamily
    location: tuple[Any, ...]  # as `socket.bind` takes it

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.location[0]).is_loopback


def serve_alone(loader: Loader, settings: Settings, signals: Signals) -> int:
    """Serves in this process until a signal says to stop, and returns the number of requests."""
    spare_the_collector()
    service, loading = Service(loader, settings.max_queue, Metrics()), ThreadPool(1, "vit-deploy-load")
    url = url_of(settings.bound)

    def start() -> None:
        service.load()
        progress.inform(f"Ready at {url}, on {service.loaded.device}.")

    try:
        with listening(service, settings, DRAIN_S) as http:
            job = loading.submit(start)
            while not signals.stop:
                if not http.is_alive():
                    raise MachineLacks("The HTTP server has stopped by itself.")
                if job.done():
                    job.result()
                    if signals.reload:
                        signals.reload = False
                        job = loading.submit(service.reload)
                time.sleep(POLL_S)
    finally:
        closing = loading.submit(service.close)
        loading.shutdown(wait=False)
    try:
        closing.result(_CLOSE_S)
    except futures.TimeoutError:
        # A load or a batch that hangs cannot be interrupted, and Python's own exit would wait for it.
        atexit.register(os._exit, 0)
    return total_requests(service.metrics.families())


def spare_the_collector() -> None:
    """Busy servers often start a full garbage collection, which need not walk through every imported module.

    It is called before the first load, so that no model is kept for ever.
    """
    gc.freeze()


def resolve(host: str, port: int) -> Address:
    with _naming_the_address(host, port):
        family, *_, location = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return Address(family, location)


def bind(address: Address) -> socket.socket:
    with _naming_the_address(*address.location[:2]):
        bound = socket.create_server(address.location, family=address.family, backlog=2048)
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return bound


@contextmanager
def _naming_the_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        kind = MachineLacks if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES) else BadInput
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise kind(f"Cannot listen on {host} port {port}: {reason}.\nChoose another `host` or `port`.") from error


def url_of(bound: socket.socket) -> str:
    address, port = bound.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@contextmanager
def listening(service: Service, settings: Settings, drain_s: int) -> Iterator[threading.Thread]:
    """Answers requests on the thread that it yields.

    On leaving, it closes the socket, and gives the requests that have begun `drain_s` seconds to finish.
    """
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
        timeout_graceful_shutdown=drain_s,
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
