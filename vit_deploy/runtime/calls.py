"""The three ways to wait for the scheduler: blocking, in an event loop, and as a stream."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any, TypeVar

from vit_deploy.errors import BadInputImage, CheckFailed
from vit_deploy.images.decode import image_in_row, name_of
from vit_deploy.runtime.answers.choice import ImageOutputs
from vit_deploy.runtime.guard import interruptible
from vit_deploy.runtime.pace import paced_batches
from vit_deploy.runtime.preprocessor import Item, Preprocessor
from vit_deploy.runtime.request import Postprocess, Result
from vit_deploy.runtime.scheduler import Scheduler
from vit_deploy.system.threads import Future, ThreadPool

T = TypeVar("T")
Finish = Callable[[Result], Any]  # what a call keeps of each batch

_LONG_CALLS = 4  # that event loops run at once; each fills batches by itself


class ImageCalls:
    """A call that fits one batch is one request. A longer or lazy one is a request for every `batch_size` images."""

    def __init__(self, scheduler: Scheduler, preprocessor: Preprocessor) -> None:
        self.preprocessor, self.batch_size = preprocessor, preprocessor.batch_size
        self._scheduler, self._guard = scheduler, scheduler.guard
        self._long_calls = ThreadPool(_LONG_CALLS, "vit-deploy-call")
        self._guard.on_close.append(self._close)

    def run(self, images: Any, order: str, postprocess: Postprocess, size: object = None) -> list[Any]:
        """Returns what `postprocess` makes of each batch, on the engine's thread. An unreadable image fails it all."""
        return self._run(images, order, size, postprocess, _rows)

    async def arun(self, images: Any, order: str, postprocess: Postprocess, size: object = None) -> list[Any]:
        """Does what `run` does. The work never needs the event loop, so closing the model there cannot deadlock."""
        return await self._arun(images, order, size, postprocess, _rows)

    def answer(self, images: Any, order: str, function: Callable[[ImageOutputs], T], size: object = None) -> list[T]:
        """Returns what `function` makes of each image. It may be slow, as it runs on the caller's thread."""
        return list(chain.from_iterable(self._run(images, order, size, dict, partial(_answers, function))))

    async def aanswer(
        self, images: Any, order: str, function: Callable[[ImageOutputs], T], size: object = None
    ) -> list[T]:
        """Does what `answer` does. `function` runs on a thread that is neither the engine's nor the event loop's."""
        return list(chain.from_iterable(await self._arun(images, order, size, dict, partial(_answers, function))))

    def each(
        self, images: Any, order: str = "rgb", size: object = None, live: bool | None = False
    ) -> Iterator[ImageOutputs | BadInputImage]:
        """Yields each image's outputs and sizes, or why it cannot be read, in order and in bounded memory."""
        items = self.preprocessor.items(images, order, size)
        for result in self.stream(items, dict, live=bool(live) if isinstance(items, list) else live):
            outputs = _each_image(result)
            for index in range(len(result.sizes) + len(result.errors)):
                yield result.errors[index] if index in result.errors else next(outputs)

    def stream(self, items: Iterable[Item], postprocess: Postprocess, live: bool | None = False) -> Iterator[Result]:
        """Yields a result for each batch, in order. Whatever ends it, the images before that are answered first."""
        self._require_open()  # before any image is read
        ahead = 1 + self.preprocessor.threads // self.preprocessor.window  # batches that decode while one is awaited
        pending: deque[tuple[list[Item], Future[Result]]] = deque()
        try:
            for batch, future, at_once in self._submit_all(items, postprocess, live):
                pending.append((batch, future))
                while len(pending) > (0 if at_once else ahead):
                    yield from self._results(*pending.popleft(), postprocess)
            while pending:
                yield from self._results(*pending.popleft(), postprocess)
        finally:
            while pending:
                pending.pop()[1].cancel()

    @interruptible
    def _run(self, images: Any, order: str, size: object, postprocess: Postprocess, finish: Finish) -> list[Any]:
        with self._guard:
            items = self.preprocessor.items(images, order, size)
            if isinstance(items, list) and len(items) <= self.batch_size:
                return [finish(wait(self._scheduler.submit(items, postprocess, blocking=True)))]
            return self._collect(items, postprocess, finish)

    async def _arun(self, images: Any, order: str, size: object, postprocess: Postprocess, finish: Finish) -> list[Any]:
        import asyncio  # not for programs that never await

        items = self.preprocessor.items(images, order, size)
        if isinstance(items, list) and len(items) <= self._scheduler.batch_limit:
            result = await asyncio.wrap_future(self._scheduler.submit(items, postprocess))
            return [result.rows if finish is _rows else await asyncio.to_thread(finish, result)]
        ended = threading.Event()  # a thread cannot be cancelled, but its images can run out
        try:
            wanted = takewhile(lambda _: not ended.is_set(), items)
            return await asyncio.wrap_future(self._start(wanted, postprocess, finish))
        finally:
            ended.set()

    @interruptible
    def _require_open(self) -> None:
        with self._guard:
            pass

    @interruptible
    def _start(self, items: Iterable[Item], postprocess: Postprocess, finish: Finish) -> "Future[list[Any]]":
        with self._guard:
            future = self._long_calls.submit(self._collect, items, postprocess, finish)
            self._guard.hold_until(future)
        return future

    def _collect(self, items: Iterable[Item], postprocess: Postprocess, finish: Finish) -> list[Any]:
        batches = []
        with self._guard.continuing():
            for result in self.stream(items, postprocess):
                if result.errors:
                    raise result.errors[min(result.errors)]
                batches.append(finish(result))
            return batches or [finish(wait(self._scheduler.submit([], postprocess, blocking=True)))]

    def _submit_all(
        self, items: Iterable[Item], postprocess: Postprocess, live: bool | None
    ) -> Iterator[tuple[list[Item], "Future[Result]", bool]]:
        future = None
        try:
            for batch, at_once in paced_batches(items, self.preprocessor.window, live):
                future = self._scheduler.submit(batch, postprocess, skip_bad=True, after=future)
                yield batch, future, at_once
        except Exception as error:  # it takes its turn, after the images that the source gave before
            future = Future()
            future.set_exception(error)
            yield [], future, True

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


def _rows(result: Result) -> Any:
    return result.rows


def _each_image(result: Result) -> Iterator[ImageOutputs]:
    for index, sizes in enumerate(result.sizes):
        yield ImageOutputs({name: values[index] for name, values in result.rows.items()}, sizes.own, sizes.input)


def _answers(function: Callable[[ImageOutputs], T], result: Result) -> list[T]:
    return list(map(function, _each_image(result)))


def wait(future: "Future[Result]") -> Result:
    """Returns the future's result, and withdraws its request if the wait is interrupted."""
    try:
        return future.result()
    finally:
        future.cancel()
        del future  # or its error, this frame and the caller's images would hold each other
