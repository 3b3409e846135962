"""The signals that stop and reload a server."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass
class Signals:
    """What has been asked for. Handlers only set these: an exception could strike while a lock is held, or be lost."""

    stop: bool = False
    reload: bool = False


@contextmanager
def noting_signals(second_stop: signal.Handlers) -> Iterator[Signals]:
    """Notes SIGTERM and SIGINT as a stop, and SIGHUP as a reload. A second stop gets the action `second_stop`."""
    signals = Signals()

    def stop(*_: object) -> None:
        signals.stop = True
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, second_stop)

    def reload(*_: object) -> None:
        signals.reload = True

    handlers: dict[int, Callable[..., None]] = {signal.SIGTERM: stop, signal.SIGINT: stop}
    if hasattr(signal, "SIGHUP"):
        handlers[signal.SIGHUP] = reload
    with ExitStack() as restoring:
        for number, handler in handlers.items():
            restoring.callback(signal.signal, number, signal.signal(number, handler))
        yield signals
