"""Calls from an event loop. They finish on other threads, so closing the model from the loop cannot deadlock."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from vit_deploy.errors import BadInputImage, MachineLacks
from vit_deploy.runtime.batcher import Batcher, Finish, Request
from vit_deploy.runtime.feed import Feed, Item
from vit_deploy.runtime.guard import Guard
from vit_deploy.runtime.streaming import Run, outputs_of_all

if TYPE_CHECKING:
    from vit_deploy.runtime.model import Model

_LONG_CALLS = 4  # at once; each fills batches by itself


class Awaiting:
    def __init__(self, guard: Guard, feed: Feed, batcher: Batcher) -> None:
        self._guard, self._feed, self._batcher = guard, feed, batcher
        # One more, for a lone call that runs its own batch.
        self._decoders = ThreadPoolExecutor(feed.threads + 1, thread_name_prefix="vit-deploy-decode")
        self._long_calls = ThreadPoolExecutor(_LONG_CALLS, thread_name_prefix="vit-deploy-call")
        guard.on_close.append(self._close)

    async def outputs(self, model: "Model", images: Any, order: str, finish: Finish) -> list[Any]:
        """What `finish` makes of each batch."""
        import asyncio  # not for programs that never await

        # The guard's list keeps the model alive, so that its finalizer never waits on the thread that it runs on.
        caller, abandoned = (model, object()), threading.Event()
        self._guard.hold(caller)
        try:
            items = self._feed.take(images, order)
            future: Future[Any]
            if short := isinstance(items, list) and 0 < len(items) <= self._batcher.limit:
                future = _ShortCall(self._guard, self._feed, self._batcher, list(items), finish).start(self._decoders)
            else:
                future = self._long_calls.submit(self._long_call, partial(model._run, finish=finish), items, abandoned)
        except BaseException:
            self._guard.release(caller)
            raise
        future.add_done_callback(lambda _: self._guard.release(caller))
        try:
            result: Any = await asyncio.wrap_future(future)
        except MemoryError as error:
            raise MachineLacks("Too little memory for a batch. Send fewer images at once.") from error
        finally:
            abandoned.set()
            del future  # or its error, this frame and the images would hold each other until a collection
        return [result] if short else result

    def _long_call(self, run: Run, items: Any, abandoned: threading.Event) -> list[Any]:
        batches = []
        with self._guard.helping():
            for result in outputs_of_all(self._feed, run, items):
                if abandoned.is_set():
                    break
                batches.append(result)
        return batches

    def _close(self) -> None:
        self._decoders.shutdown(wait=False, cancel_futures=True)
        self._long_calls.shutdown(wait=False, cancel_futures=True)


class _ShortCall:
    """Its images are decoded side by side, and the thread that finishes the last one queues them for a batch."""

    def __init__(self, guard: Guard, feed: Feed, batcher: Batcher, items: list[Item], finish: Finish) -> None:
        self._guard, self._feed, self._batcher = guard, feed, batcher
        self._finish = finish
        self._slots: list[Any] = list(items)  # each item, then its row or its error
        self._left = len(items)
        self._lock = threading.Lock()
        self._future: Future[Any] = Future()

    def start(self, pool: ThreadPoolExecutor) -> "Future[Any]":
        slots = self._slots
        self._future.add_done_callback(lambda _: slots.clear())  # a cancelled call's images do not wait in the pool
        for position in range(len(slots)):
            pool.submit(self._read, position)
        return self._future

    def _read(self, position: int) -> None:
        try:
            row: Any = self._feed.prepare(self._slots[position])
        except BadInputImage as error:
            row = BadInputImage(str(error))  # without the traceback, which holds the image
        except BaseException as error:  # of any kind, or the caller would wait for ever
            row = error
        with self._lock:
            try:
                self._slots[position] = row
            except IndexError:  # it was cancelled
                return
            self._left -= 1
            if self._left:
                return
        self._queue(self._slots.copy())

    def _queue(self, rows: list[Any]) -> None:
        failure = next((row for row in rows if isinstance(row, BaseException)), None)
        try:
            if rows and not failure:
                send = self._batcher.run_or_submit if self._guard.calls == 1 else self._batcher.submit
                send(Request(self._feed.batch(rows), self._finish, self._future))
        except BaseException as error:
            failure = error
        if failure and self._future.set_running_or_notify_cancel():
            self._future.set_exception(failure)
