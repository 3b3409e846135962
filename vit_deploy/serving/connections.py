"""What uvicorn leaves unbounded: connections that send nothing, endless headers, and replies that are never read."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

PATIENCE_S = 20.0  # with a client that neither sends nor reads
MAX_CONNECTIONS = 4096
_MOST_UNREAD = 128 << 10  # bytes; uvicorn stops reading a body at half of that, so only headers get this far


class Connection(asyncio.Protocol):
    """Stands between the socket and uvicorn's protocol. A request finds it in its scope's state."""

    def __init__(self, *, app_state: dict[str, Any], open: set["Connection"], **options: Any) -> None:
        protocol: Any = AutoHTTPProtocol
        self._http = protocol(app_state=app_state | {"connection": self}, **options)
        self._open = open
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = self._deadline = math.inf
        self._on_timeout: Callable[[], object] | None = None
        self._on_loss: Callable[[], object] | None = None
        self._unread = 0
        self._blocked = False
        self.lost = False

    def begin(self, on_loss: Callable[[], object]) -> None:
        """A request's headers have arrived."""
        self._on_loss = on_loss
        self.heard()

    def expect(self, seconds: float, on_timeout: Callable[[], object] | None = None) -> None:
        """It is the client's turn. By default, one that lets the time pass is dropped."""
        self._deadline, self._on_timeout = time.monotonic() + seconds, on_timeout
        if self._deadline < self._rings_at and not self.lost:  # otherwise the timer is set again when it rings
            self._set_timer()

    def heard(self) -> None:
        """It is the server's turn."""
        self._unread, self._on_timeout = 0, None
        if not self._blocked:
            self._deadline = math.inf

    def end(self, on_loss: Callable[[], object]) -> None:
        if self._on_loss is on_loss:  # the next request may have begun
            self._on_loss = None
            self.expect(PATIENCE_S)

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._http.connection_made(transport)
        self._open.add(self)
        self.expect(PATIENCE_S)
        if len(self._open) > MAX_CONNECTIONS:
            self.abort()

    def data_received(self, data: bytes) -> None:
        if self._unread > _MOST_UNREAD:
            self.abort()
        else:
            self._unread += len(data)
            self._http.data_received(data)

    def eof_received(self) -> Any:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._blocked = True
        self.expect(PATIENCE_S)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._blocked = False
        if self._on_loss and not self._on_timeout:
            self._deadline = math.inf
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self._open.discard(self)
        self._deadline, self._on_timeout = math.inf, None
        self._set_timer()
        self._http.connection_lost(exc)
        self._http = None  # it refers back, and its buffers must not wait for the collector
        if self._on_loss:
            self._on_loss()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._rings_at = None, self._deadline
        if self._deadline < math.inf:
            self._timer = asyncio.get_running_loop().call_later(self._deadline - time.monotonic(), self._ring)

    def _ring(self) -> None:
        if self._deadline <= time.monotonic():
            self._deadline = math.inf
            (self._on_timeout or self.abort)()
        self._set_timer()
