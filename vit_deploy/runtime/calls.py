"""The three ways to wait for the scheduler: blocking, in an event loop, and as a stream."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from vit_deploy.errors import BadInputImage, CheckFailed
from vit_deploy.images.batches import batched
from vit_deploy.images.decode import image_in_row, name_of
from vit_deploy.runtime.guard import interruptible
from vit_deploy.runtime.preprocessor import Item, Preprocessor
from vit_deploy.runtime.scheduler import Postprocess, Result, Scheduler
from vit_deploy.system.threads import Future, ThreadPool

_LONG_CALLS = 4  # that event loops run at once; each fills batches by itself


class ImageCalls:
    """A call that fits one batch is one request. A longer or lazy one is a request for every `batch_size` images."""

    def __init__(self, scheduler: Scheduler, preprocessor: Preprocessor) -> None:
        self.preprocessor, self.batch_size = preprocessor, preprocessor.batch_size
        self._scheduler, self._guard = scheduler, scheduler.guard
        self._long_calls = ThreadPool(_LONG_CALLS, "vit-deploy-call")
        self._guard.on_close.append(self._close)

    @interruptible
    def run(self, images: Any, order: str, postprocess: Postprocess) -> list[Any]:
        """Returns what `postprocess` makes of each batch. One unreadable image fails the call."""
        with self._guard:
            items = self.preprocessor.items(images, order)
            if isinstance(items, list) and len(items) <= self.batch_size:
                return [wait(self._scheduler.submit(items, postprocess, blocking=True)).rows]
            return self._collect(items, postprocess)

    async def arun(self, images: Any, order: str, postprocess: Postprocess) -> list[Any]:
        """Does what `run` does. The work never needs the event loop, so closing the model there cannot deadlock."""
        import asyncio  # not for programs that never await

        items = self.preprocessor.items(images, order)
        if isinstance(items, list) and len(items) <= self._scheduler.batch_limit:
            return [(await asyncio.wrap_future(self._scheduler.submit(items, postprocess))).rows]
        ended = threading.Event()  # a thread cannot be cancelled, but its images can run out
        try:
            return await asyncio.wrap_future(self._start(takewhile(lambda _: not ended.is_set(), items), postprocess))
        finally:
            ended.set()

    def stream(self, items: Iterable[Item], postprocess: Postprocess) -> Iterator[Result]:
        """Yields a result for each batch, in order. Whatever ends it, the images before that are answered first."""
        self._require_open()  # before any image is read
        ahead = 1 + self.preprocessor.threads // self.batch_size  # batches that decode while one is awaited
        pending: deque[tuple[list[Item], Future[Result]]] = deque()
        try:
            for submitted in self._submit_all(items, postprocess):
                pending.append(submitted)
                if len(pending) > ahead:
                    yield from self._results(*pending.popleft(), postprocess)
            while pending:
                yield from self._results(*pending.popleft(), postprocess)
        finally:
            while pending:
                pending.pop()[1].cancel()

    @interruptible
    def _require_open(self) -> None:
        with self._guard:
            pass

    @interruptible
    def _start(self, items: Iterable[Item], postprocess: Postprocess) -> "Future[list[Any]]":
        with self._guard:
            future = self._long_calls.submit(self._collect, items, postprocess)
            self._guard.hold_until(future)
        return future

    def _collect(self, items: Iterable[Item], postprocess: Postprocess) -> list[Any]:
        batches = []
        with self._guard.continuing():
            for rows, errors in self.stream(items, postprocess):
                if errors:
                    raise errors[min(errors)]
                batches.append(rows)
            return batches or [wait(self._scheduler.submit([], postprocess, blocking=True)).rows]

    def _submit_all(
        self, items: Iterable[Item], postprocess: Postprocess
    ) -> Iterator[tuple[list[Item], "Future[Result]"]]:
        future = None
        try:
            for batch in batched(items, self.batch_size):
                future = self._scheduler.submit(batch, postprocess, skip_bad=True, after=future)
                yield batch, future
        except Exception as error:  # it takes its turn, after the images that the source gave before
            future = Future()
            future.set_exception(error)
            yield [], future

    def _results(self, batch: list[Item], future: "Future[Result]", postprocess: Postprocess) -> Iterator[Result]:
        """If the batch fails, its images run again one by one, which finds the image that is at fault."""
        try:
            result = wait(future)
        except Exception as error:
            if len(batch) > 1:
                for item in batch:
                    yield from self._results([item], self._scheduler.submit([item], postprocess), postprocess)
                if not isinstance(error, BadInputImage):  # no single image was at fault
                    raise
            elif batch and isinstance(error, BadInputImage):
                yield Result({}, {0: error})
            elif batch and isinstance(error, CheckFailed):
                raise CheckFailed(f"{name_of(image_in_row(batch[0].image), batch[0].position)}: {error}") from error
            else:
                raise
        else:
            yield result

    def _close(self) -> None:
        self._long_calls.shutdown(wait=False, cancel_futures=True)


def wait(future: "Future[Result]") -> Result:
    """Returns the future's result, and withdraws its request if the wait is interrupted."""
    try:
        return future.result()
    finally:
        future.cancel()
        del future  # or its error, this frame and the caller's images would hold each other
