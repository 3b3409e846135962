"""What every request passes first: the key, the limits on its body, and the metrics."""

import asyncio
import hmac
import time
from collections.abc import Callable

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vit_deploy import progress
from vit_deploy.serving import connections
from vit_deploy.serving.service import Service, busy

MAX_BODY = 32 << 20
MAX_BODIES = 8 * MAX_BODY  # held at once
SLOWEST_UPLOAD = 32 << 10  # bytes a second, after a start of `PATIENCE_S`
_DISCARD_S = 5.0

_TOO_LARGE = f"The body is over the limit of {MAX_BODY >> 20} MiB. Scale the images down, or send fewer at once."


class Door:
    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self.app, self.service = app, service
        self.key = api_key and api_key.encode(errors="surrogateescape")
        self.held = 0  # bytes of bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, task, started = scope["state"]["connection"], asyncio.current_task(), time.perf_counter()
        assert task
        cancel = task.cancel
        visit = _Visit(self, scope, receive, send, cancel)
        connection.begin(cancel)  # a client that hangs up takes its images out of the queue
        try:
            if not connection.lost:
                await visit.answer()
        except asyncio.CancelledError:
            if not connection.lost:
                raise
        finally:
            self.held -= visit.held
            connection.end(cancel)
            self.service.metrics.answered(scope["path"], visit.status, time.perf_counter() - started)


class _Visit:
    def __init__(self, door: Door, scope: Scope, receive: Receive, send: Send, cancel: Callable[[], object]) -> None:
        self._cancel, self._timed_out = cancel, False
        self._door, self._scope, self._receive, self._send = door, scope, receive, send
        self._connection = scope["state"]["connection"]
        self._headers = dict(scope["headers"])
        self._length = int(self._headers.get(b"content-length", 0))
        self._more = bool(self._length or b"transfer-encoding" in self._headers)
        self._deadline = time.monotonic() + connections.PATIENCE_S
        self._closes = b"expect" in self._headers  # while true, nobody knows whether a body will follow
        self.held = 0
        self.status = 499  # as nginx notes a client that left first

    async def answer(self) -> None:
        try:
            self._check()
            await self._door.app(self._scope, self._read, self._write)
            return
        except HTTPException as error:
            reply = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        except Exception:  # FastAPI has answered 500
            if not self._connection.lost:
                progress.logger.exception("A request failed.")
            return
        await reply(self._scope, self._read, self._write)

    def _check(self) -> None:
        if self._door.key and self._scope["path"] != "/health":
            scheme, _, token = self._headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._door.key):
                detail = "Send the server's API key as a header: Authorization: Bearer KEY"
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if self._length > MAX_BODY:
            raise HTTPException(413, _TOO_LARGE)
        if self._length and self._door.held + self._length > MAX_BODIES:
            raise busy()

    async def _read(self) -> Message:
        """Only bytes that have arrived count, so a client cannot reserve memory by announcing a body."""
        self._closes = False
        self._connection.expect(min(connections.PATIENCE_S, self._deadline - time.monotonic()), self._time_out)
        try:
            message = await self._receive()
        except asyncio.CancelledError:
            if not self._timed_out or self._connection.lost:
                raise
            self._closes, self._more = True, False
            raise HTTPException(408, "The body arrived too slowly.") from None
        self._connection.heard()
        self._more = message.get("more_body", False)
        size = len(message.get("body", b""))
        self.held += size
        self._door.held += size
        self._deadline += size / SLOWEST_UPLOAD
        if self.held > MAX_BODY:
            raise HTTPException(413, _TOO_LARGE)
        if self._door.held > MAX_BODIES:
            raise busy()
        return message

    def _time_out(self) -> None:
        self._timed_out = True
        self._cancel()

    async def _write(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            if self._closes and (self._more or self.status == 408):
                message["headers"] = [*message["headers"], (b"connection", b"close")]
        elif self._more and not message.get("more_body"):
            # The whole refusal goes out now. Closing with the body unread would reset the connection, and many
            # clients would then never show it; so the rest is taken and dropped, for a while.
            await self._send({**message, "more_body": True})
            self._door.held -= self.held
            self.held, end = 0, time.monotonic() + _DISCARD_S
            while self._more:
                self._connection.expect(end - time.monotonic())
                self._more = (await self._receive()).get("more_body", False)
                self._connection.heard()
                if self._more and time.monotonic() > end:
                    self._connection.abort()
            message = {"type": "http.response.body"}
        await self._send(message)
