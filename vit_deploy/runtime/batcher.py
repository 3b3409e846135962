"""Calls that overlap share batches. There is no timer: a call waits only while the backend is busy."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from vit_deploy.runtime.backend import Arrays, Backend
from vit_deploy.runtime.feed import Batch
from vit_deploy.runtime.gpu.images import GpuRows
from vit_deploy.runtime.guard import Guard

BATCHES_WAITING = 4  # the queue's length; whoever finds it full waits for room


# What a caller wants of its outputs, row by row: arrays by name, or a sequence. Doing that once for a whole batch
# spares each caller a dozen NumPy calls, every one of which hands the GIL to another.
Finish = Callable[[Arrays, Batch], Any]


class Request(NamedTuple):
    batch: Batch
    finish: Finish
    future: "Future[Any]"


class Batcher:
    """Whoever calls `run` or `submit` holds the guard until the answer has come, or is no longer wanted."""

    def __init__(self, guard: Guard, limit: int, at_once: int) -> None:
        self.limit = limit  # rows in a shared batch
        self.on_batch: Callable[[int], None] = lambda rows: None
        self._guard = guard
        self._at_once = at_once
        self._lock = threading.RLock()
        self._work, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._queue: deque[Request] = deque()
        self._queued_rows = self._running = self._threads = 0
        self._closed = False
        guard.on_close.append(self._close)

    def run(self, backend: Backend, batch: Batch, finish: Finish) -> Any:
        """On the caller's own thread, if the backend is free or the batch is full."""
        if len(batch) >= self.limit:
            return finish(self._run(backend, batch), batch)
        with self._turn() as free:
            outputs = self._run(backend, batch) if free else {}
        if free:
            return finish(outputs, batch)
        future: Future[Any] = Future()
        try:
            self.submit(Request(batch, finish, future))
            return future.result()
        finally:
            future.cancel()  # after an interrupt

    def run_or_submit(self, request: Request) -> None:
        """For a thread that has nothing else to do, which saves waking another."""
        with self._turn() as free:
            outcomes = self._outcomes([request]) if free and request.future.set_running_or_notify_cancel() else []
        for outcome in outcomes:
            _resolve(request.future, outcome)
        if not free:
            self.submit(request)

    def submit(self, request: Request) -> None:
        """Cancelling its future takes the rows out, until their batch has started."""
        batch = request.batch
        with self._lock:
            while self._queued_rows + len(batch) > BATCHES_WAITING * self.limit and not self._closed:
                self._room.wait()
            if self._closed:  # only a call that was cancelled gets this far
                return
            if self._threads < self._at_once:
                threading.Thread(target=self._serve, name="vit-deploy-batches", daemon=True).start()
                self._threads += 1
            self._queue.append(request)
            self._queued_rows += len(batch)
            if self._running < self._at_once:
                self._work.notify()

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """Takes the backend, if it is free and nobody waits for it."""
        free = False
        try:
            with self._lock:
                if free := self._running < self._at_once and not self._queue:
                    self._running += 1
            yield free
        finally:
            if free:
                self._end_turn()

    def _end_turn(self) -> None:
        with self._lock:
            self._running -= 1
            if self._queue:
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
        outcomes = self._outcomes(requests) if requests else []
        self._end_turn()
        for request, outcome in zip(requests, outcomes, strict=True):
            _resolve(request.future, outcome)
        return True

    def _take(self) -> list[Request]:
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

    def _outcomes(self, requests: list[Request]) -> list[Any]:
        """Each one's result, or its error."""
        try:
            batch = _joined([request.batch for request in requests])
            with self._guard.helping() as backend:
                outputs = self._run(backend, batch)
            return _shared_out(requests, batch, outputs)
        except BaseException as error:  # of any kind, or its caller would wait for ever
            if len(requests) == 1:
                return [error]
        return [self._outcomes([request])[0] for request in requests]  # alone, each fails only for its own reasons

    def _run(self, backend: Backend, batch: Batch) -> Arrays:
        outputs = batch.run() if isinstance(batch, GpuRows) else backend.run(batch)
        self.on_batch(len(batch))
        return outputs


def _shared_out(requests: list[Request], batch: Batch, outputs: Arrays) -> list[Any]:
    spans = [slice(*ends) for ends in pairwise(accumulate((len(each.batch) for each in requests), initial=0))]
    if len({request.finish for request in requests}) == 1:
        with suppress(Exception):  # which of them it concerns shows below
            whole = requests[0].finish(outputs, batch)
            return [_part(whole, span) for span in spans]
    outcomes = []
    for request, span in zip(requests, spans, strict=True):
        try:
            outcomes.append(request.finish(_part(outputs, span), request.batch))
        except Exception as error:
            outcomes.append(error)
    return outcomes


def _part(whole: Any, span: slice) -> Any:
    return {name: values[span].copy() for name, values in whole.items()} if isinstance(whole, dict) else whole[span]


def _resolve(future: "Future[Any]", outcome: object) -> None:
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    for batch in batches:
        if isinstance(batch, GpuRows):
            return GpuRows(batch.images, [row for each in batches for row in each])
    # np.concatenate gives up the GIL for each part, and the backend then idles until every woken caller has had it.
    arrays = [np.ascontiguousarray(batch) for batch in batches if isinstance(batch, np.ndarray)]
    joined = np.frombuffer(bytearray().join(array.data for array in arrays), arrays[0].dtype)
    return joined.reshape(-1, *arrays[0].shape[1:])
