"""A server of several processes, which accept connections from one socket. Each has its own model.

uvicorn's and Granian's supervisors cannot give a worker its own GPU, and end the whole server if one replacement fails
to load. So this one starts the processes, and each runs uvicorn just as a lone server does.
"""

import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, wait
from types import SimpleNamespace
from typing import Any, NamedTuple

from prometheus_client.multiprocess import mark_process_dead

from vit_deploy import progress
from vit_deploy.errors import MachineLacks, VitDeployError
from vit_deploy.serving.metrics import Metrics, shared_registry, total_requests
from vit_deploy.serving.server import DRAIN_S, POLL_S, Settings, listening, until_stopped, url_of
from vit_deploy.serving.service import Loader, Service

RETRY_S = 5.0  # before a worker that could not load is tried again
_METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


class Ready(NamedTuple):
    """What a worker reports after each load."""

    device: str
    manifest: Any


def serve_with_workers(loaders: Sequence[Loader], settings: Settings) -> int:
    """Runs a worker for each loader until a signal says to stop, and returns the number of requests."""
    with _metrics_folder() as folder:
        workers = [_Worker(number, loader, settings) for number, loader in enumerate(loaders, 1)]
        with until_stopped(signal.SIG_DFL) as hangups:
            try:
                _supervise(workers, url_of(settings.bound), hangups)
            finally:
                settings.bound.close()
                _stop(workers)
        return total_requests(shared_registry(folder))


def _supervise(workers: list["_Worker"], url: str, hangups: list[int]) -> None:
    for worker in workers:
        worker.start()
    while not all(worker.ready for worker in workers):
        for worker in _with_news(workers):
            worker.read_message()
            if not worker.pipe:
                raise worker.error or MachineLacks(f"{worker.ending} before it was ready. Try fewer `workers`.")
    devices = ", ".join(dict.fromkeys(worker.ready.device for worker in workers if worker.ready))
    progress.inform(f"Ready at {url}, with {len(workers)} workers on {devices}.")
    while True:
        for worker in _with_news(workers):
            was_ready = worker.ready
            worker.read_message()
            if not worker.pipe:
                progress.note(f"{worker.ending}, and is being replaced. {worker.error or ''}".rstrip())
            elif worker.ready and not was_ready:
                # The files may have changed since the others loaded them, and all must give the same answers.
                for other in workers:
                    if other.ready and other.ready.manifest != worker.ready.manifest:
                        other.reload()
        if hangups:
            hangups.clear()
            for worker in workers:
                worker.reload()
        for worker in workers:
            if not worker.pipe and time.monotonic() > worker.restart_at:
                worker.start()


def _stop(workers: list["_Worker"]) -> None:
    for worker in workers:
        if worker.pipe:
            worker.process.terminate()
    deadline = time.monotonic() + DRAIN_S + 2
    while any(worker.pipe for worker in workers):
        for worker in _with_news(workers):
            worker.read_message()
        for worker in workers:
            if worker.pipe and time.monotonic() > deadline:
                worker.process.kill()


def _with_news(workers: list["_Worker"]) -> list["_Worker"]:
    readable = wait([worker.pipe for worker in workers if worker.pipe], POLL_S)
    return [worker for worker in workers if worker.pipe in readable]


@contextmanager
def _metrics_folder() -> Iterator[str]:
    """prometheus_client reads the variable as each worker imports it."""
    earlier = os.environ.get(_METRICS_FOLDER)
    with tempfile.TemporaryDirectory(prefix="vit-deploy-metrics-") as folder:
        os.environ[_METRICS_FOLDER] = folder
        try:
            yield folder
        finally:
            del os.environ[_METRICS_FOLDER]
            if earlier is not None:
                os.environ[_METRICS_FOLDER] = earlier


class _Worker:
    """The supervisor's view of one worker, through all the processes that take its place."""

    def __init__(self, number: int, loader: Loader, settings: Settings) -> None:
        self.pipe: Connection | None = None  # while it has a process
        self.ready: Ready | None = None
        self.error: VitDeployError | None = None  # why its process ends
        self.restart_at = 0.0
        self._number, self._arguments = number, (loader, settings)

    @property
    def ending(self) -> str:
        return f"Worker {self._number} (process {self.process.pid}) ended with status {self.process.exitcode}"

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")  # neither threads nor CUDA survive a fork
        ours, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(*self._arguments, theirs), daemon=True)
        with theirs:
            self.process.start()
        self.pipe, self.error = ours, None

    def reload(self) -> None:
        if self.pipe:
            with suppress(OSError):  # it has just died, and its replacement loads the files anyway
                self.pipe.send("reload")

    def read_message(self) -> None:
        assert self.pipe
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            mark_process_dead(self.process.pid)
            self.pipe.close()
            self.restart_at = 0.0 if self.ready else time.monotonic() + RETRY_S
            self.pipe = self.ready = None
            return
        if isinstance(message, Ready):
            self.ready = message
        elif isinstance(message, VitDeployError):
            self.error = message
        else:
            progress.logger.handle(message)


def _work(loader: Loader, settings: Settings, pipe: Connection) -> None:
    """A worker's process. It accepts connections only while its model answers."""
    sending = threading.Lock()

    def report(message: object) -> None:
        with sending:
            pipe.send(message)

    threading.Thread(target=_end_with_parent, daemon=True).start()
    queue: Any = SimpleNamespace(put_nowait=report)
    progress.logger.addHandler(QueueHandler(queue))
    progress.logger.setLevel(logging.INFO)
    progress.logger.propagate = False
    warnings.showwarning = lambda message, *_, **__: progress.note(f"Warning: {message}")
    try:
        # A terminal or systemd signals every process, and then the supervisor does too.
        with until_stopped(signal.SIG_IGN):
            _serve(loader, settings, pipe, report)
    except Exception as error:
        report(error if isinstance(error, VitDeployError) else VitDeployError(f"{type(error).__name__}: {error}"))
        os._exit(1)  # closing a backend that hangs would wait for ever
    os._exit(0)


def _serve(loader: Loader, settings: Settings, pipe: Connection, report: Callable[[object], None]) -> None:
    service = Service(loader, settings.max_queue, Metrics(os.environ[_METRICS_FOLDER]))

    def report_ready() -> None:
        model = service.loaded.model
        report(Ready(f"{model.backend} ({model.device_name})", model.manifest))

    service.load()
    with listening(service, settings) as http:
        report_ready()
        while http.is_alive():
            if pipe.poll(POLL_S) and pipe.recv() == "reload":
                service.reload()
                report_ready()
            if fault := service.watch():
                raise MachineLacks(f"Its backend {fault}.")
        raise MachineLacks("Its HTTP server has stopped by itself.")


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
