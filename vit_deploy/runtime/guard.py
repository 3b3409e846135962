"""A backend's lifetime: calls in flight, closing, and forks."""

import atexit
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar, cast

import vit_deploy.system.threads  # noqa: F401 (its exit handler must be the older one, so that it runs after ours)
from vit_deploy.errors import BadInput
from vit_deploy.runtime.backend import Backend

F = TypeVar("F", bound=Callable[..., Any])

_RECHECK_S = 0.1  # Ctrl-C may have kept a cancelled future from announcing itself
_CLOSED = "This model is closed. Load it again."
_FORKED = (
    "This model was loaded before the process forked, and neither thread pools nor CUDA survive a fork.\n"
    "Load it in each worker after the fork, or start workers with 'spawn'."
)


class Guard:
    """Keeps a backend open while it is in use. `with guard as backend` holds it for one call, or raises if closed.

    Ctrl-C can come inside `__enter__` or `__exit__`, so a method that does this on a user's thread is `interruptible`.
    """

    def __init__(self, backend: Backend) -> None:
        self.refusal: str | None = None  # why new calls are refused
        self.on_close: list[Callable[[], None]] = []
        self._backend: Backend | None = backend
        self._lock = threading.RLock()  # re-entrant, as a signal handler may close the model in mid-call
        self._idle = threading.Condition(self._lock)
        self._threads: list[int] = []  # each one's id, once for each of its holds
        self._futures: set[Future[Any]] = set()
        _guards.add(self)

    def __enter__(self) -> Backend:
        return self._hold_on_this_thread(begun=False)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._threads.remove(threading.get_ident())
            if self.refusal:
                self._free_if_idle()

    def continuing(self) -> AbstractContextManager[Backend]:
        """Holds the backend for a thread that carries on a call which began elsewhere, and which `close` waits for."""
        return _Continuing(self)

    def hold_until(self, future: "Future[Any]") -> None:
        """Extends this thread's hold until the future is done or cancelled."""
        with self._lock:
            self._futures.add(future)
        future.add_done_callback(self._release)

    def close(self, *, wait: bool = True) -> None:
        """Refuses new calls, and frees everything when those in flight have ended."""
        with self._lock:
            self.refusal = self.refusal or _CLOSED
            self._free_if_idle()
            if wait and threading.get_ident() not in self._threads:  # a thread cannot wait for its own call
                while self._backend is not None:
                    self._idle.wait(_RECHECK_S)
                    self._free_if_idle()

    def _hold_on_this_thread(self, *, begun: bool) -> Backend:
        thread = threading.get_ident()
        with self._lock:
            self._threads.append(thread)  # before the test, so that no signal handler closes in between
            if self._backend is None or (self.refusal and not begun and self._threads.count(thread) == 1):
                self.__exit__()
                raise BadInput(self.refusal)
            return self._backend

    def _release(self, future: "Future[Any]") -> None:
        with self._lock:
            self._futures.discard(future)
            if self.refusal:
                self._free_if_idle()

    def _free_if_idle(self) -> None:
        if self._backend is not None and not self._threads and all(future.done() for future in tuple(self._futures)):
            backend, self._backend = self._backend, None
            self._idle.notify_all()
            while self.on_close:
                self.on_close.pop()()
            backend.close()

    def abandon(self) -> None:
        """Refuses all calls in a forked child."""
        if self._backend is not None:
            # Never destroyed, not even at exit: that would wait for threads which exist only in the parent.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backend))
        self._backend = None
        self.refusal = self.refusal or _FORKED
        self._lock = threading.RLock()  # another thread may have held the old one
        self._idle = threading.Condition(self._lock)


class _Continuing:
    """A generator would release its hold whenever it was collected, if Ctrl-C had left it unfinished."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def __enter__(self) -> Backend:
        return self._guard._hold_on_this_thread(begun=True)

    def __exit__(self, *exception: object) -> None:
        self._guard.__exit__()


def interruptible(method: F) -> F:
    """Makes a method give up the holds that it took on its object's `_guard`, wherever an exception stops it."""

    @wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        guard, thread = self._guard, threading.get_ident()
        held = guard._threads.count(thread)
        try:
            return method(self, *arguments, **options)
        except BaseException:
            while guard._threads.count(thread) > held:
                guard.__exit__()
            raise

    return cast(F, call)


_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Closes every model while CUDA is still there."""
    for guard in list(_guards):
        guard.close()


def _abandon_all() -> None:
    for guard in list(_guards):
        guard.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
