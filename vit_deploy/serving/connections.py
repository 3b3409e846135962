"""What uvicorn leaves unbounded: the number of connections, those that send nothing, and replies that nobody reads."""

import asyncio
import math
import sys
import time
from importlib.util import find_spec
from typing import Any

from vit_deploy import progress

# Not httptools, which loses the body of a request that offers HTTP/2, as Java's client does by default.
if find_spec("zttp"):
    from uvicorn.protocols.http.zttp_impl import ZttpProtocol as HttpProtocol
else:  # on Python 3.10; it takes 0.2 ms more for each request
    from uvicorn.protocols.http.h11_impl import H11Protocol as HttpProtocol  # type: ignore[assignment]

TIMEOUT_S = 20.0  # for a client that neither sends nor reads
MAX_BODY = 32 << 20
MAX_CONNECTIONS = 4096
_OTHER_FILES = 128  # descriptors kept for the model, its reload, and connections that are being accepted
_NOTE_EVERY_S = 60.0

_UNREADABLE = (
    b'{"detail":"The address and headers are over the limit of 16 KiB, or the request is not valid HTTP/1.1. '
    b'Send a long list of labels in a form: curl -F files=@cat.jpg -F labels=cat,dog"}'
)
_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b"
)


def connection_limit() -> int:
    """Raises this process's limit on open files as far as needed and allowed, and returns how many connections fit."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    wanted = MAX_CONNECTIONS + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - _OTHER_FILES, min(allowed // 2, MAX_CONNECTIONS))


class Connections:
    """The open connections of one process. Beyond the limit, the one that has been idle longest makes room."""

    def __init__(self, limit: int) -> None:
        self.open: set[Connection] = set()
        self.idle: dict[Connection, None] = {}  # oldest first
        self._limit = limit
        self._noted_at = -math.inf

    def make_room(self) -> None:
        if len(self.open) <= self._limit:
            return
        next(iter(self.idle)).abort()
        if time.monotonic() > self._noted_at + _NOTE_EVERY_S:
            self._noted_at = time.monotonic()
            cure = "Raise the hard limit of ulimit -n" if self._limit < MAX_CONNECTIONS else "Add `workers`"
            progress.note(f"Over {self._limit:,} connections are open, so idle ones are dropped. {cure}.")


class Connection(asyncio.Protocol):
    """Stands between the socket and uvicorn's protocol. A request finds it in its scope's state."""

    def __init__(self, *, app_state: dict[str, Any], connections: Connections, **options: Any) -> None:
        self._http: Any = HttpProtocol(app_state=app_state | {"connection": self}, **options)
        # uvicorn's own refusal is plain text, and names no cause.
        self._http.send_400_response = self._refuse  # type: ignore[method-assign]
        self._connections = connections
        self._request: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline: float | None = None
        self._reply_is_unread = False
        self._discarded = 0  # bytes, since a refusal
        self._closed = False

    @property
    def lost(self) -> bool:
        """Whether no reply can be sent any more."""
        return self._closed or not self._http

    def begin(self, request: "asyncio.Task[Any]") -> None:
        """Notes the task that answers a request. It is cancelled if the client hangs up, and so leaves the queue."""
        self._request = request
        self._reset_timer()

    def end(self, request: "asyncio.Task[Any]") -> None:
        if self._request is request:  # the next may have begun
            self._request = None
            self._reset_timer()

    def abort(self) -> None:
        self._forget()
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._http.connection_made(transport)
        self._connections.open.add(self)
        self._reset_timer()
        self._connections.make_room()

    def data_received(self, data: bytes) -> None:
        if self._http:
            self._http.data_received(data)
            return
        self._discarded += len(data)
        if self._discarded > MAX_BODY:
            self.abort()

    def pause_writing(self) -> None:
        self._reply_is_unread = True
        self._reset_timer()
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self._reply_is_unread = False
        self._reset_timer()
        if self._http:
            self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._end_http(exc)

    def _refuse(self, msg: str) -> None:
        """Answers what the parser cannot read, and then discards the rest of the request.

        Closing with the body unread would reset the connection, and many clients would never show the refusal.
        """
        if self._reply_is_unread:  # the refusal could land in the middle of that reply
            self.abort()
            return
        self._end_http(ConnectionAbortedError(msg))
        self._transport.write(_REFUSAL % (len(_UNREADABLE), _UNREADABLE))
        self._transport.write_eof()
        self._transport.resume_reading()

    def _end_http(self, exc: Exception | None) -> None:
        if self._http:
            self._http.connection_lost(exc)
            self._http = None  # it refers back, and its buffers must not wait for the collector
        if self._request:
            self._request.cancel()

    def _forget(self) -> None:
        self._closed = True
        self._connections.open.discard(self)
        self._reset_timer()
        if self._timer:
            self._timer.cancel()

    def _reset_timer(self) -> None:
        """The timer runs whenever it is the client's turn: to send a request's headers, or to read a reply."""
        self._connections.idle.pop(self, None)
        self._deadline = None
        if not self._closed and (self._reply_is_unread or not self._request):
            self._deadline = time.monotonic() + TIMEOUT_S
            if not self._timer:  # one that is set already looks at the deadline again, which is cheaper than a new one
                self._timer = asyncio.get_running_loop().call_later(TIMEOUT_S, self._check_deadline)
            if not self._reply_is_unread:
                self._connections.idle[self] = None

    def _check_deadline(self) -> None:
        self._timer = None
        if self._deadline is None:
            return
        if (left := self._deadline - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_deadline)
        else:
            self.abort()
