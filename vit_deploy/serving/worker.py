"""One process of a server of several, and the messages that it exchanges with the supervisor."""

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_uint64
from enum import Enum, auto
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, NamedTuple

from prometheus_client import Metric

from vit_deploy import progress
from vit_deploy.errors import VitDeployError
from vit_deploy.serving.metrics import Metrics
from vit_deploy.serving.server import DRAIN_S, POLL_S, Settings, listening, spare_the_collector
from vit_deploy.serving.service import Loader, Service, Standby
from vit_deploy.serving.signals import Signals, noting_signals

HEARTBEAT_S = 1.0


class Order(Enum):
    """What the supervisor sends, besides the text of the metrics."""

    LOAD = auto()  # the files as they now are, without serving them
    SETTLE = auto()  # keep what was loaded if it is the chosen model, and otherwise free it


class Offer(NamedTuple):
    """A model that a worker has loaded and checked. If loading fails, the worker sends the error instead."""

    identity: int
    path: str
    device: str


class Heartbeat(NamedTuple):
    families: list[Metric]
    wants_totals: bool


class Leaving(NamedTuple):
    """The worker accepts no more connections."""

    reason: str


def work(loader: Loader, settings: Settings, chosen: c_uint64, pipe: Connection) -> None:
    """Runs a worker's process. `chosen` is the identity of the model to serve, in memory that all the workers share."""
    # A terminal or systemd signals every process, and then the supervisor does too.
    with noting_signals(second_stop=signal.SIG_IGN) as signals:
        spare_the_collector()
        status = _Worker(loader, settings, chosen, pipe).run(signals)
        os._exit(status)  # Python's own exit would wait for a load, or for a backend that hangs


class _Worker:
    """One thread reads the pipe and another loads, so that the main thread is always free to obey a signal."""

    def __init__(self, loader: Loader, settings: Settings, chosen: c_uint64, pipe: Connection) -> None:
        self._settings, self._chosen, self._pipe = settings, chosen, pipe
        self._service = Service(loader, settings.max_queue, Metrics(self._fetch_totals))
        self._orders: SimpleQueue[Order] = SimpleQueue()
        self._totals: SimpleQueue[bytes] = SimpleQueue()
        self._sending, self._fetching = threading.RLock(), threading.Lock()
        self._admitted = threading.Event()
        self._next_heartbeat = 0.0

    def run(self, signals: Signals) -> int:
        """Accepts connections only while its model is the chosen one, and answers. Returns the exit status."""
        self._forward_log()
        helpers = [_started(self._read_pipe), _started(self._obey_orders)]
        while not self._admitted.wait(POLL_S):
            if signals.stop or not _all_alive(helpers):
                return 1
            self._beat_if_due()
        with listening(self._service, self._settings, DRAIN_S) as http:
            while not (fault := self._fault([*helpers, http])) and not signals.stop:
                self._beat_if_due()
                time.sleep(POLL_S)
            self._send(Leaving(fault or ""))
        self._beat()
        return 1 if fault else 0

    def _fault(self, threads: list[threading.Thread]) -> str | None:
        if not _all_alive(threads):
            return "One of its threads has stopped by itself."
        fault = self._service.watch()
        return fault and f"Its backend {fault}."

    def _read_pipe(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._pipe.recv()
                if isinstance(message, Order):
                    self._orders.put(message)
                else:
                    self._totals.put(message)
        os._exit(1)  # the supervisor has gone

    def _obey_orders(self) -> None:
        while True:
            if self._orders.get() is Order.LOAD:
                self._send(self._load())
            else:  # which only a worker that has the chosen model is told
                self._service.settle()
                self._admitted.set()

    def _load(self) -> Offer | VitDeployError:
        try:
            loaded = self._service.prepare()
        except VitDeployError as error:
            return error.with_traceback(None)
        except Exception as error:
            return VitDeployError(f"{type(error).__name__}: {error}")
        identity = loaded.identity()
        self._service.standby = Standby(loaded, lambda: self._chosen.value == identity)
        return Offer(identity, str(loaded.model.path), loaded.device)

    def _fetch_totals(self) -> bytes:
        with self._fetching:
            self._beat(wants_totals=True)
            return self._totals.get()

    def _beat_if_due(self) -> None:
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + HEARTBEAT_S
            self._beat()

    def _beat(self, *, wants_totals: bool = False) -> None:
        with self._sending:  # held while counting, so that no count arrives after a newer one
            self._send(Heartbeat(self._service.metrics.families(), wants_totals))

    def _send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # the supervisor has gone, which ends this process
            self._pipe.send(message)

    def _forward_log(self) -> None:
        """The supervisor writes the log, for the libraries too, so a log that is full never holds up a worker."""
        queue: Any = SimpleNamespace(put_nowait=self._send)
        logging.getLogger().addHandler(QueueHandler(queue))
        progress.logger.addHandler(QueueHandler(queue))
        progress.logger.setLevel(logging.INFO)
        progress.logger.propagate = False
        warnings.showwarning = lambda message, *_, **__: progress.note(f"Warning: {message}")


def _started(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def _all_alive(threads: list[threading.Thread]) -> bool:
    return all(thread.is_alive() for thread in threads)
