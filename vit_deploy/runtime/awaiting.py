"""Calls from an event loop. They finish on other threads, so closing the model from the loop cannot deadlock."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from vit_deploy.errors import BadInputImage, MachineLacks
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.batcher import Batcher
from vit_deploy.runtime.feed import Feed, Item
from vit_deploy.runtime.guard import Guard
from vit_deploy.runtime.streaming import outputs_of_all

if TYPE_CHECKING:
    from vit_deploy.runtime.model import Model

_LONG_CALLS = 4  # at once; each fills batches by itself


class Awaiting:
    def __init__(self, guard: Guard, feed: Feed, batcher: Batcher) -> None:
        self._guard, self._feed, self._batcher = guard, feed, batcher
        self._decoders = ThreadPoolExecutor(feed.threads, thread_name_prefix="vit-deploy-decode")
        self._long_calls = ThreadPoolExecutor(_LONG_CALLS, thread_name_prefix="vit-deploy-call")
        guard.on_close.append(self._close)

    async def outputs(self, model: "Model", images: Any, order: str, name: str) -> list[Arrays]:
        """The output `name`, a batch at a time."""
        import asyncio  # not for programs that never await

        # The guard's list keeps the model alive, so that its finalizer never waits on the thread that it runs on.
        caller, abandoned = (model, object()), threading.Event()
        self._guard.hold(caller)
        try:
            items = self._feed.take(images, order)
            future: Future[Any]
            if short := isinstance(items, list) and 0 < len(items) <= self._batcher.limit:
                future = _ShortCall(self._feed, self._batcher, list(items)).start(self._decoders)
            else:
                future = self._long_calls.submit(self._long_call, model, items, name, abandoned)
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
        return [model._finite(result)] if short else result

    def _long_call(self, model: "Model", items: Any, name: str, abandoned: threading.Event) -> list[Arrays]:
        batches = []
        with self._guard.helping():
            for outputs in outputs_of_all(self._feed, model.run, items):
                if abandoned.is_set():
                    break
                batches.append({name: outputs[name]})
        return batches

    def _close(self) -> None:
        self._decoders.shutdown(wait=False, cancel_futures=True)
        self._long_calls.shutdown(wait=False, cancel_futures=True)


class _ShortCall:
    """Its images are decoded side by side, and the thread that finishes the last one queues them for a batch."""

    def __init__(self, feed: Feed, batcher: Batcher, items: list[Item]) -> None:
        self._feed, self._batcher = feed, batcher
        self._slots: list[Any] = list(items)  # each item, then its row or its error
        self._left = len(items)
        self._lock = threading.Lock()
        self._future: Future[Arrays] = Future()

    def start(self, pool: ThreadPoolExecutor) -> "Future[Arrays]":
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
                self._batcher.submit(self._feed.batch(rows), self._future)
        except BaseException as error:
            failure = error
        if failure and self._future.set_running_or_notify_cancel():
            self._future.set_exception(failure)
