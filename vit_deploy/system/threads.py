"""A thread pool and its futures, for a library whose callers may outlive the main thread, or press Ctrl-C."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Future(futures.Future[T]):
    """Works as its base does, also with asyncio, though not with `concurrent.futures.wait`. The first outcome stands.

    The base takes its lock in Python code. Ctrl-C there leaves the lock held, and the thread that brings the result
    then waits for ever. A `with` on a plain lock has no such gap.
    """

    def __init__(self) -> None:
        self._stage = "pending"
        self._value: Any = None
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Any], object]] = []
        self._changing, self._unfinished = threading.RLock(), threading.Lock()
        self._unfinished.acquire()

    def __repr__(self) -> str:
        return f"<Future {self._stage}>"

    def running(self) -> bool:
        return self._stage == "running"

    def cancelled(self) -> bool:
        return self._stage == "cancelled"

    def done(self) -> bool:
        return self._stage in ("cancelled", "finished")

    def cancel(self) -> bool:
        if self._stage == "pending":
            self._end("cancelled", ("pending",))
        return self._stage == "cancelled"

    def set_running_or_notify_cancel(self) -> bool:
        with self._changing:
            if self._stage != "pending":
                return False
            self._stage = "running"
            return True

    def set_result(self, result: T) -> None:
        self._end("finished", ("pending", "running"), value=result)

    def set_exception(self, exception: BaseException | None) -> None:
        self._end("finished", ("pending", "running"), error=exception)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        with self._changing:
            if not self.done():
                self._callbacks.append(fn)
                return
        fn(self)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is not None:
            ended = threading.Event()
            self.add_done_callback(lambda _: ended.set())
            if not ended.wait(timeout):
                raise futures.TimeoutError
        elif not self.done():
            with self._unfinished:
                pass
        if self._stage == "cancelled":
            raise futures.CancelledError
        return self._error

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is None:
            value: T = self._value
            return value
        try:
            raise error
        finally:
            del self, error  # or the error, this frame and the future would hold each other

    def _end(
        self, stage: str, only_from: tuple[str, ...], value: Any = None, error: BaseException | None = None
    ) -> None:
        with self._changing:
            if self._stage not in only_from:
                return
            self._value, self._error = value, error
            self._stage = stage
            self._unfinished.release()
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback(self)
            except Exception:  # the others must still run
                logging.getLogger("vit_deploy").exception("A future's callback failed.")


class ThreadPool(futures.Executor):
    """Works as `ThreadPoolExecutor` does, which refuses all work once the main thread has returned."""

    def __init__(self, size: int, thread_name_prefix: str) -> None:
        self._size, self._name = size, thread_name_prefix
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()
        self._cancelling = False
        _pools.add(self)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> "Future[Any]":
        with self._starting:
            if len(self._threads) < self._size:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        future: Future[Any] = Future()
        self._tasks.put(partial(self._run, future, partial(function, *arguments, **options)))
        return future

    def has_backlog(self) -> bool:
        """Returns whether tasks wait for a thread."""
        return not self._tasks.empty()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._cancelling = cancel_futures
        self._tasks.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # an idle thread holds nobody's data
        self._tasks.put(None)  # for the next thread; one whose start was interrupted is not on the list

    def _run(self, future: "Future[Any]", call: Callable[[], Any]) -> None:
        if self._cancelling:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
                del future, call  # or the error, this frame and the future would hold each other


_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


@atexit.register
def _join_all() -> None:
    """A thread that is in a library's native code as the interpreter ends can crash the process."""
    for pool in list(_pools):
        pool.shutdown(cancel_futures=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)
