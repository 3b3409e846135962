"""What every request passes first: the API key, the limits on its body and its reply, and the metrics."""

import asyncio
import hmac
import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vit_deploy import progress
from vit_deploy.serving import connections
from vit_deploy.serving.connections import MAX_BODY
from vit_deploy.serving.metrics import Metrics
from vit_deploy.serving.replies import as_error

MAX_HELD = 8 * MAX_BODY  # of all bodies and replies together
SLOWEST_UPLOAD = 32 << 10  # bytes a second, after a start of `TIMEOUT_S`
_DISCARD_S = 5.0
_SMALL_REPLY = 64 << 10  # a connection's own buffer takes so much without waiting for the client
_REPLY_PIECE = 256 << 10  # bytes; a client has `TIMEOUT_S` to read each

_TOO_LARGE = f"The body is over the limit of {MAX_BODY >> 20} MiB. Scale the images down, or send fewer at once."


def _memory_is_full() -> HTTPException:
    detail = "Other requests and their replies take all the memory that is set aside for them. Try again shortly."
    return HTTPException(429, detail, {"Retry-After": "1"})


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics, api_key: str | None) -> None:
        self.held_bytes = 0
        self._app, self._metrics = app, metrics
        self._key = api_key and api_key.encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, stream = time.perf_counter(), _RequestStream(self, scope, receive, send)
        connection = scope["state"]["connection"]
        scope["state"]["reserve_reply"] = stream.reserve_reply
        connection.begin(stream.task)
        try:
            if not connection.lost:
                await self._answer(scope, stream)
        except asyncio.CancelledError:  # the client has gone, or uvicorn has ended its drain
            if not connection.lost and not stream.status:
                stream.give_up()
                stopping = HTTPException(503, "The server stopped before it could answer. Send the request again.")
                await as_error(scope["path"], stopping)(scope, stream.receive, stream.send)
            elif not connection.lost:
                connection.abort()
        finally:
            stream.release()
            connection.end(stream.task)
            # nginx's 499 stands for a client that left first.
            self._metrics.answered(scope["path"], stream.status or 499, time.perf_counter() - started)

    async def _answer(self, scope: Scope, stream: "_RequestStream") -> None:
        try:
            self._admit(scope["path"], stream)
            await self._app(scope, stream.receive, stream.send)
            return
        except HTTPException as error:
            refusal = as_error(scope["path"], error)
        except Exception as error:
            if scope["state"]["connection"].lost:
                return
            progress.note(f"A request failed: {type(error).__name__}: {error}")
            refusal = as_error(scope["path"], HTTPException(500, "The server failed. Its log says why."))
        await refusal(scope, stream.receive, stream.send)

    def _admit(self, path: str, stream: "_RequestStream") -> None:
        if self._key and path != "/health":
            scheme, _, token = stream.headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._key):
                detail = "Send the server's API key as a header: Authorization: Bearer KEY"
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if stream.length > MAX_BODY:
            raise HTTPException(413, _TOO_LARGE)
        if stream.length and self.held_bytes + stream.length > MAX_HELD:
            raise _memory_is_full()


class _RequestStream:
    """One request's ASGI `receive` and `send`, with limits on the body's speed and on the memory that both take."""

    def __init__(self, admission: AdmissionMiddleware, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        assert task
        self.task = task
        self.headers = dict(scope["headers"])
        self.length = int(self.headers.get(b"content-length", 0))
        self.status: int | None = None
        self._admission, self._receive, self._send = admission, receive, send
        self._received = 0  # only bytes that have arrived count, so nobody reserves memory by announcing a body
        self._reserved = 0  # for the reply
        self._more_body = bool(self.length or b"transfer-encoding" in self.headers)
        self._deadline = time.monotonic() + connections.TIMEOUT_S
        self._must_close = self._more_body and b"expect" in self.headers  # until asked for, the body may never come
        self._timed_out = False

    async def receive(self) -> Message:
        self._must_close = False
        message = await self._next_message(min(connections.TIMEOUT_S, self._deadline - time.monotonic()))
        if message is None:
            raise HTTPException(408, "The body arrived too slowly.")
        size = len(message.get("body", b""))
        self._received += size
        self._admission.held_bytes += size
        self._deadline += size / SLOWEST_UPLOAD
        if self._received > MAX_BODY:
            raise HTTPException(413, _TOO_LARGE)
        if self._admission.held_bytes > MAX_HELD:
            raise _memory_is_full()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._admission.held_bytes -= self._received
            self._received = 0
            self.reserve_reply(int(dict(message["headers"])[b"content-length"]))
            self.status = message["status"]
            if self._must_close:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await self._send(message)
            return
        body = message["body"]  # all of it, as no route streams its reply
        if len(body) > _SMALL_REPLY or self._more_body:
            for start in range(0, len(body), _REPLY_PIECE):
                await self._send({**message, "body": body[start : start + _REPLY_PIECE], "more_body": True})
            await self._discard_body()
            message = {**message, "body": b""}  # sending it waits until the client has read the rest
        await self._send(message)

    def reserve_reply(self, size: int) -> None:
        """Counts the reply as `size` bytes from now on, or refuses the request if there is no room for that.

        Large replies leave room for one body, so that slow readers never shut out small requests. The very largest
        count as all that one reply may have, so that each can be served when it is the only one.
        """
        size = min(size, MAX_HELD - 2 * MAX_BODY) if size > _SMALL_REPLY else 0
        growth = size - self._reserved
        if growth > 0 and self._admission.held_bytes + growth > MAX_HELD - MAX_BODY:
            raise _memory_is_full()
        self._admission.held_bytes += growth
        self._reserved = size

    def give_up(self) -> None:
        """Stops reading the body. The connection then closes after the reply."""
        self._more_body, self._must_close = False, True

    def release(self) -> None:
        self._admission.held_bytes -= self._received + self._reserved

    async def _discard_body(self) -> None:
        """Closing with the body unread would reset the connection, and many clients would never show the refusal."""
        deadline = time.monotonic() + _DISCARD_S
        while self._more_body:
            if time.monotonic() > deadline or await self._next_message(deadline - time.monotonic()) is None:
                raise asyncio.CancelledError  # which drops the connection

    async def _next_message(self, timeout: float) -> Message | None:
        """Returns None after the timeout. `asyncio.wait_for` would start a task for every piece of every body."""
        timer = asyncio.get_running_loop().call_later(timeout, self._time_out)
        try:
            message = await self._receive()
        except asyncio.CancelledError:
            if not self._timed_out:
                raise
            self.give_up()
            return None
        finally:
            timer.cancel()
        self._more_body = message.get("more_body", False)
        return message

    def _time_out(self) -> None:
        self._timed_out = True
        self.task.cancel()
