"""A thread pool for a library whose callers may outlive the main thread."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any


class ThreadPool(Executor):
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

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._cancelling = cancel_futures
        for _ in range(self._size):
            self._tasks.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # an idle thread holds nobody's data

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
