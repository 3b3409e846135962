"""The model behind the routes: loading and replacing it, the queue's limit, its failures, and its health."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
from starlette.exceptions import HTTPException

from vit_deploy import progress
from vit_deploy.errors import BadInputImage, BadInputText, MachineLacks
from vit_deploy.images import read_batch, to_model_input
from vit_deploy.photos import PHOTOS
from vit_deploy.runtime.model import Model
from vit_deploy.serving.metrics import Metrics
from vit_deploy.system.heap import trim_heap

FRESH_S = 1.0  # for so long, an answer vouches for the backend
HUNG_S = 60.0  # with work to do and no answer
_PROBE_WAIT_S = 0.5  # a busy server is well, and must say so before its checker gives up

Loader = Callable[[], tuple[Model, dict[str, Any]]]  # gives a model that passed its self-check, and its /info


class Loaded(NamedTuple):
    model: Model
    info: dict[str, Any]
    photograph: Any  # as the model takes it, for health checks

    @property
    def device(self) -> str:
        return f"{self.model.backend} ({self.model.device_name})"

    def identity(self) -> int:
        """Returns a hash of the manifest, which holds the labels and the checksum of every file."""
        return int.from_bytes(hashlib.sha256(msgspec.json.encode(self.model.manifest)).digest()[:8], "little")


class Standby(NamedTuple):
    """A model that takes over at the moment at which the supervisor chooses it."""

    loaded: Loaded
    is_chosen: Callable[[], bool]


def note_reload(metrics: Metrics, path: object, device: str) -> None:
    metrics.reloads.labels("ok").inc()
    progress.inform(f"Reloaded {path}, on {device}.")


def note_reload_failure(metrics: Metrics, error: Exception) -> None:
    metrics.reloads.labels("failed").inc()
    progress.note(f"The reload failed, so the earlier model is still served. {error}")


def too_many_requests() -> HTTPException:
    return HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})


class Service:
    """Requests use it from the event loop, while another thread loads and reloads it."""

    def __init__(self, loader: Loader, max_queue: int, metrics: Metrics) -> None:
        self.max_queue, self.metrics = max_queue, metrics
        self.queued = 0
        self.standby: Standby | None = None
        metrics.queued.set_function(lambda: self.queued)
        self._loader = loader
        self._loaded: Loaded | None = None
        self._users: set[object] = set()  # calls in progress, whose model a reload must not close
        self._answered_at = self._probed_at = 0.0
        self._request_failed = self._probe_failed = False  # since the last answer
        self._probe: Future[Any] | None = None

    @property
    def loaded(self) -> Loaded:
        if (standby := self.standby) and standby.is_chosen():
            return standby.loaded
        if self._loaded is None:
            raise HTTPException(
                503, "No model has been loaded and checked yet. The log says more.", {"Retry-After": "1"}
            )
        return self._loaded

    def prepare(self) -> Loaded:
        """Loads and checks the artefact as it now is on disk, and does not serve it yet."""
        self.settle()  # so that there are never three copies
        model, info = self._loader()
        preprocessing = model.require_manifest().preprocessing
        photograph = to_model_input(read_batch(PHOTOS[0], preprocessing), preprocessing, model.input)
        model.scheduler.on_batch = self.metrics.batch_size.observe
        return Loaded(model, info, photograph)

    def settle(self) -> None:
        """Keeps the standby model if it was chosen, and otherwise frees it."""
        if standby := self.standby:
            if standby.is_chosen():
                self._switch_to(standby.loaded)
            else:
                self.standby = None
                standby.loaded.model.close()
                trim_heap()

    def load(self) -> None:
        """Serves the artefact as it now is on disk, in a server of one process. Any earlier model answers meanwhile."""
        self._switch_to(self.prepare())
        self.metrics.workers.set(1)

    def reload(self) -> None:
        try:
            self.load()
        except Exception as error:
            note_reload_failure(self.metrics, error)
        else:
            note_reload(self.metrics, self.loaded.model.path, self.loaded.device)

    def close(self) -> None:
        if self._loaded:
            self._loaded.model.close()

    def require_room(self, images: int, noun: str = "images") -> None:
        if images > self.max_queue:
            raise HTTPException(413, f"A request may have up to {self.max_queue} {noun}, and this has more.")
        if self.queued + images > self.max_queue:
            raise too_many_requests()

    @contextmanager
    def answering(self, images: int) -> Iterator[Model]:
        """Takes places in the queue for one call of the model, and turns its failure into the right status."""
        self.require_room(images)
        self.queued += images
        self._users.add(user := object())
        try:
            yield self.loaded.model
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
            self._users.remove(user)
            self.queued -= images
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
        self._users.add(user := object())
        try:
            loaded = self.loaded
            if time.monotonic() - self._answered_at < FRESH_S and not self._request_failed:
                return None
            if self._probe is None or self._probe.done():
                self._probed_at = time.monotonic()
                self._probe = loaded.model.scheduler.submit(loaded.photograph, dict)
                self._probe.add_done_callback(self._probe_ended)
            return self._probe
        finally:
            self._users.remove(user)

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

    def _switch_to(self, loaded: Loaded) -> None:
        """The earlier model finishes its requests, and is then freed."""
        earlier, self._loaded, self._probe = self._loaded, loaded, None
        self.standby = None
        self._answered()
        if earlier:
            users, deadline = self._users.copy(), time.monotonic() + HUNG_S
            while users & self._users and time.monotonic() < deadline:
                time.sleep(0.01)
            earlier.model.scheduler.guard.close(wait=False)
            trim_heap()
