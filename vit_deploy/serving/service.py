"""The model behind the routes: loading and replacing it, the queue's limit, its failures, and its health."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from vit_deploy import progress
from vit_deploy.errors import BadInputImage, BadInputText, MachineLacks
from vit_deploy.images import read_batch, to_model_input
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime.model import Model
from vit_deploy.serving.metrics import Metrics

FRESH_S = 1.0  # for so long, an answer vouches for the backend
HUNG_S = 60.0  # with work to do and no answer
_PROBE_WAIT_S = 0.5  # a busy server is well, and must say so before its checker gives up

Loader = Callable[[], tuple[Model, dict[str, Any]]]  # gives a model that passed its self-check, and its /info


class Loaded(NamedTuple):
    model: Model
    info: dict[str, Any]
    photograph: Any  # as the model takes it, for health checks


def too_many_requests() -> HTTPException:
    return HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})


class Service:
    """Requests use it from the event loop, while the main thread loads and reloads it."""

    def __init__(self, loader: Loader, max_queue: int, metrics: Metrics) -> None:
        self.max_queue, self.metrics = max_queue, metrics
        self.queued = 0
        self._loader = loader
        self._loaded: Loaded | None = None
        self._users: set[object] = set()
        self._answered_at = self._probed_at = 0.0
        self._request_failed = self._probe_failed = False  # since the last answer
        self._probe: Future[Any] | None = None

    @property
    def loaded(self) -> Loaded:
        if self._loaded is None:
            raise HTTPException(503, "The model is still being loaded and checked.", {"Retry-After": "1"})
        return self._loaded

    def load(self) -> Model:
        """Serves the artefact as it now is on disk. Any earlier model answers until then, and finishes its requests."""
        model, info = self._loader()
        preprocessing = model.require_manifest().preprocessing
        photograph = to_model_input(read_batch(PHOTOS[0], preprocessing), preprocessing, model.input)
        model.scheduler.on_batch = self.metrics.batch_size.observe
        earlier, self._loaded, self._probe = self._loaded, Loaded(model, info, photograph), None
        self._answered()
        self.metrics.workers.set(1)
        if earlier:
            users, deadline = self._users.copy(), time.monotonic() + HUNG_S
            while users & self._users and time.monotonic() < deadline:
                time.sleep(0.01)
            earlier.model.scheduler.guard.close(wait=False)
        return model

    def reload(self) -> None:
        try:
            model = self.load()
        except Exception as error:
            self.metrics.reloads.labels("failed").inc()
            progress.note(f"The reload failed, so the earlier model is still served. {error}")
        else:
            self.metrics.reloads.labels("ok").inc()
            progress.inform(f"Reloaded {model.path}, on {model.backend} ({model.device_name}).")

    def close(self) -> None:
        if self._loaded:
            self._loaded.model.close()

    def require_room(self, images: int) -> None:
        if images > self.max_queue:
            raise HTTPException(413, f"A request may have up to {self.max_queue} images, and this has more.")
        if self.queued + images > self.max_queue:
            raise too_many_requests()

    @contextmanager
    def answering(self, images: int) -> Iterator[Model]:
        """Takes places in the queue for one call of the model, and turns its failure into the right status."""
        self.require_room(images)
        self._count(images)
        try:
            with self._using() as loaded:
                yield loaded.model
        except HTTPException:
            raise
        except (BadInputImage, BadInputText) as error:
            raise HTTPException(400, str(error)) from None
        except Exception as error:  # its text may name the server's files, so it goes to the log alone
            self._request_failed = True
            progress.note(f"A request failed: {type(error).__name__}: {error}")
            status = 503 if isinstance(error, MachineLacks) else 500
            raise HTTPException(status, "The model failed. The server's log says why.") from None
        finally:
            self._count(-images)
        self._answered()

    async def require_health(self) -> None:
        if probe := self._start_probe():
            deadline = time.monotonic() + _PROBE_WAIT_S
            while not probe.done() and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
            if fault := self._fault():
                raise HTTPException(503, f"The backend {fault}.")

    def watch(self) -> str | None:
        """Returns what is wrong with the backend, if anything. It probes only when requests fail or wait."""
        fault = self._fault()
        if self._request_failed or self.queued:
            self._start_probe()
        return fault

    def _start_probe(self) -> "Future[Any] | None":
        """Gives the model a photograph, unless it has just answered someone."""
        with self._using() as loaded:
            if time.monotonic() - self._answered_at < FRESH_S and not self._request_failed:
                return None
            if self._probe is None or self._probe.done():
                self._probed_at = time.monotonic()
                self._probe = loaded.model.scheduler.submit(loaded.photograph, dict)
                self._probe.add_done_callback(self._probe_ended)
            return self._probe

    def _probe_ended(self, probe: "Future[Any]") -> None:
        if error := probe.exception():
            self._probe_failed = True
            progress.note(f"The health check failed: {error}")
        else:
            self._answered()

    def _fault(self) -> str | None:
        probe = self._probe
        if probe and not probe.done() and time.monotonic() - max(self._probed_at, self._answered_at) > HUNG_S:
            return "does not answer"
        return "is failing" if self._probe_failed else None

    def _answered(self) -> None:
        self._answered_at, self._request_failed, self._probe_failed = time.monotonic(), False, False

    def _count(self, images: int) -> None:
        self.queued += images
        self.metrics.queued.set(self.queued)

    @contextmanager
    def _using(self) -> Iterator[Loaded]:
        """Keeps a reload from closing the model that it yields."""
        self._users.add(user := object())
        try:
            yield self.loaded
        finally:
            self._users.remove(user)
