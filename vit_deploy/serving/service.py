"""The model behind the routes: who is let into the queue, whose fault a failure is, and whether the model is well."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import HTTPException

from vit_deploy import progress
from vit_deploy.errors import BadInputImage, MachineLacks
from vit_deploy.images import read_batch, to_model_input
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime.model import Model
from vit_deploy.serving.metrics import Metrics

T = TypeVar("T")

FRESH_S = 1.0  # for so long, an answer vouches for the backend
HUNG_S = 60.0  # with work to do and no answer
_PROBE_WAIT_S = 0.5  # a busy server is well, and must say so before its checker gives up


def busy() -> HTTPException:
    return HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})


class Service:
    def __init__(self, max_queue: int) -> None:
        self.max_queue = max_queue
        self.metrics = Metrics()
        self.info: dict[str, Any] = {}
        self._model: Model | None = None
        self._queued = 0
        self._answered_at = self._probed_at = 0.0
        self._failing = False
        self._probe: asyncio.Task[None] | None = None
        self.metrics.queued.set_function(lambda: self._queued)

    def start(self, model: Model, info: dict[str, Any]) -> None:
        """From any thread, once the model has passed its self-check."""
        preprocessing = model.require_manifest().preprocessing
        self._pixels = to_model_input(read_batch(PHOTOS[0], preprocessing), preprocessing, model.input)
        model.scheduler.on_batch = self.metrics.batch_size.observe
        self._answered_at = time.monotonic()
        self.info, self._model = info, model

    @property
    def model(self) -> Model:
        if self._model is None:
            raise HTTPException(503, "The model is still being loaded and checked.", {"Retry-After": "1"})
        return self._model

    def require_room(self, images: int) -> None:
        if images > self.max_queue:
            raise HTTPException(413, f"A request may have up to {self.max_queue} images, and this has {images}.")
        if self._queued + images > self.max_queue:
            raise busy()

    async def answer(self, images: int, call: Callable[[], Awaitable[T]]) -> T:
        self.require_room(images)
        self._queued += images
        try:
            result = await call()
        except BadInputImage as error:
            raise HTTPException(400, str(error)) from None
        except Exception as error:  # its text may name the server's files, so it goes to the log alone
            self._answered_at = min(self._answered_at, time.monotonic() - FRESH_S)
            progress.note(f"A request failed: {type(error).__name__}: {error}")
            status = 503 if isinstance(error, MachineLacks) else 500
            raise HTTPException(status, "The model failed. The server's log says why.") from None
        finally:
            self._queued -= images
        self._answered_at, self._failing = time.monotonic(), False
        return result

    async def require_health(self) -> None:
        """Unless it has just answered someone, the model is given a photograph."""
        model = self.model
        if time.monotonic() - self._answered_at >= FRESH_S:
            if self._probe is None or self._probe.done():
                self._probe, self._probed_at = asyncio.create_task(self._try(model)), time.monotonic()
            await asyncio.wait([self._probe], timeout=_PROBE_WAIT_S)
            hung = not self._probe.done() and time.monotonic() - max(self._probed_at, self._answered_at) > HUNG_S
            if self._failing or hung:
                raise HTTPException(503, f"The backend {'does not answer' if hung else 'is failing'}.")

    async def _try(self, model: Model) -> None:
        try:
            await asyncio.to_thread(model.run, self._pixels)
        except Exception as error:
            self._failing = True
            progress.note(f"The health check failed: {error}")
        else:
            self._answered_at, self._failing = time.monotonic(), False
