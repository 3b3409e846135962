"""Calls that overlap share batches. There is no timer: a call waits only while the backend is busy."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from vit_deploy.runtime.backend import Arrays, Backend
from vit_deploy.runtime.feed import Batch
from vit_deploy.runtime.gpu_images import GpuRows
from vit_deploy.runtime.guard import Guard

BATCHES_WAITING = 4  # the queue's length; whoever finds it full waits for room


class _Request(NamedTuple):
    batch: Batch
    future: "Future[Arrays]"


class Batcher:
    """Whoever calls `run` or `submit` holds the guard until the answer has come, or is no longer wanted."""

    def __init__(self, guard: Guard, limit: int, at_once: int) -> None:
        self.limit = limit  # rows in a shared batch
        self.on_batch: Callable[[int], None] = lambda rows: None
        self._guard = guard
        self._at_once = at_once
        self._lock = threading.RLock()
        self._work, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._queue: deque[_Request] = deque()
        self._queued_rows = self._running = self._threads = 0
        self._closed = False
        guard.on_close.append(self._close)

    def run(self, backend: Backend, batch: Batch) -> Arrays:
        """On the caller's own thread, if the backend is free or the batch is full."""
        if len(batch) >= self.limit:
            return self._run(backend, batch)
        free = False
        try:
            with self._lock:
                if free := self._running < self._at_once and not self._queue:
                    self._running += 1
            if free:
                return self._run(backend, batch)
        finally:
            if free:
                with self._lock:
                    self._running -= 1
                    if self._queue:
                        self._work.notify()
        future: Future[Arrays] = Future()
        try:
            self.submit(batch, future)
            return future.result()
        finally:
            future.cancel()  # after an interrupt

    def submit(self, batch: Batch, future: "Future[Arrays]") -> None:
        """Cancelling `future` takes the rows out, until their batch has started."""
        with self._lock:
            while self._queued_rows + len(batch) > BATCHES_WAITING * self.limit and not self._closed:
                self._room.wait()
            if self._closed:  # only a call that was cancelled gets this far
                return
            if self._threads < self._at_once:
                threading.Thread(target=self._serve, name="vit-deploy-batches", daemon=True).start()
                self._threads += 1
            self._queue.append(_Request(batch, future))
            self._queued_rows += len(batch)
            if self._running < self._at_once:
                self._work.notify()

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.clear()
            self._work.notify_all()
            self._room.notify_all()

    def _serve(self) -> None:
        while self._serve_one():  # in a frame of its own, so that an idle thread holds nobody's data
            pass

    def _serve_one(self) -> bool:
        with self._lock:
            self._work.wait_for(lambda: self._closed or (self._queue and self._running < self._at_once))
            if self._closed:
                return False
            requests = self._take()
            self._running += 1
        outcomes = self._outcomes([request.batch for request in requests]) if requests else []
        with self._lock:
            self._running -= 1
            if self._queue:
                self._work.notify()
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                request.future.set_exception(outcome)
            else:
                request.future.set_result(outcome)
        return True

    def _take(self) -> list[_Request]:
        """In order of arrival, so that none starves."""
        requests, rows = [], 0
        while self._queue and rows + len(self._queue[0].batch) <= self.limit:
            request = self._queue.popleft()
            self._queued_rows -= len(request.batch)
            if request.future.set_running_or_notify_cancel():
                requests.append(request)
                rows += len(request.batch)
        self._room.notify_all()
        return requests

    def _outcomes(self, batches: list[Batch]) -> list[Arrays | BaseException]:
        try:
            with self._guard.helping() as backend:
                if len(batches) == 1:
                    return [self._run(backend, batches[0])]
                outputs = self._run(backend, _joined(batches))
            ends = np.cumsum([len(batch) for batch in batches]).tolist()
            return [
                {name: values[end - len(batch) : end].copy() for name, values in outputs.items()}
                for batch, end in zip(batches, ends, strict=True)
            ]
        except BaseException as error:  # of any kind, or its caller would wait for ever
            if len(batches) == 1:
                return [error]
        return [self._outcomes([batch])[0] for batch in batches]  # alone, each fails only for its own reasons

    def _run(self, backend: Backend, batch: Batch) -> Arrays:
        outputs = batch.run() if isinstance(batch, GpuRows) else backend.run(batch)
        self.on_batch(len(batch))
        return outputs


def _joined(batches: list[Batch]) -> Batch:
    for batch in batches:
        if isinstance(batch, GpuRows):
            return GpuRows(batch.images, [row for each in batches for row in each])
    return np.concatenate([batch for batch in batches if isinstance(batch, np.ndarray)])
