"""A backend's lifetime: calls in flight, closing, and forks."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vit_deploy.errors import BadInput
from vit_deploy.runtime.backend import Backend

_CLOSED = "This model is closed. Load it again."
_FORKED = (
    "This model was loaded before the process forked, and neither thread pools nor CUDA survive a fork.\n"
    "Load it in each worker after the fork, or start workers with 'spawn'."
)


class Guard:
    """`with guard as backend` holds the backend open for one call."""

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._refusal: str | None = None
        self._lock = threading.RLock()  # re-entrant, as a signal handler may close the model in mid-call
        self._idle = threading.Condition(self._lock)
        self._callers: list[object] = []
        self.on_close: list[Callable[[], None]] = []
        _guards.add(self)

    def __enter__(self) -> Backend:
        return self.hold(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        self.release(threading.get_ident())

    @contextmanager
    def helping(self) -> Iterator[Backend]:
        """For a thread that works on calls which have begun elsewhere, and which `close` lets finish."""
        backend = self.hold(threading.get_ident(), begun=True)
        try:
            yield backend
        finally:
            self.__exit__()

    def hold(self, caller: object, *, begun: bool = False) -> Backend:
        """`caller` is a thread's id, or stands for a call that moves between threads."""
        with self._lock:
            self._callers.append(caller)  # before the test, so that no signal handler closes in between
            if (self._refusal and not begun and self._callers.count(caller) == 1) or self._backend is None:
                self.release(caller)
                raise BadInput(self._refusal)
            return self._backend

    def release(self, caller: object) -> None:
        with self._lock:
            self._callers.remove(caller)
            if self._refusal:
                self._release_if_idle()

    @property
    def calls(self) -> int:
        return len(self._callers)

    def close(self) -> None:
        """Refuse new calls, wait for those in flight, and free everything."""
        with self._lock:
            self._refusal = self._refusal or _CLOSED
            self._release_if_idle()
            if threading.get_ident() not in self._callers:  # otherwise this thread's own call frees it as it ends
                self._idle.wait_for(lambda: self._backend is None)

    def _release_if_idle(self) -> None:
        if self._backend is not None and not self._callers:
            backend, self._backend = self._backend, None
            self._idle.notify_all()
            while self.on_close:
                self.on_close.pop()()
            backend.close()

    def _abandon(self) -> None:
        if self._backend is not None:
            # Never destroyed, not even at exit: that would wait for threads which exist only in the parent.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backend))
        self._backend = None
        self._refusal = self._refusal or _FORKED
        self._lock = threading.RLock()  # another thread may have held the old one
        self._idle = threading.Condition(self._lock)


_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()


def _abandon_all() -> None:
    for guard in list(_guards):
        guard._abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
