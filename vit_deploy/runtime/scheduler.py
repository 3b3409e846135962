"""The one way to the backend: `submit` decodes a request's images, batches it with others, and resolves its future.

A lone request runs at once. Others wait only while the backend or the decoders are busy, and then share a batch.
A batch has images of one size, so a request with several is queued in parts.

Ctrl-C can stop a caller's thread between any two calls. So it takes only plain locks, whose `with` has no gap, and
whatever it leaves half done is either undone by the request's cancellation or harmless.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vit_deploy.errors import BadInputImage, MachineLacks
from vit_deploy.images.decode import HugeImage, refusing_huge_images
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.backend import Arrays, Backend
from vit_deploy.runtime.guard import Guard, interruptible
from vit_deploy.runtime.preprocessor import Item, Preprocessor
from vit_deploy.runtime.request import Postprocess, Request, Result, in_parts, without_traceback
from vit_deploy.runtime.shapes import equal_groups, size_in
from vit_deploy.system.heap import trim_heap
from vit_deploy.system.threads import Future, ThreadPool

QUEUED_BATCHES = 4  # while so many wait for the backend, no more images are decoded
_LONGEST_FILL_S = 0.025  # that a batch waits for images which queue for the decoders


class Scheduler:
    def __init__(
        self, guard: Guard, backend: Backend, preprocessor: Preprocessor | None, check: Callable[[Arrays], None]
    ) -> None:
        """Without a preprocessor it takes only finished batches. `check` raises for outputs that nobody may get."""
        self.guard = self._guard = guard
        # Another tool's graph may be quantized by the range of the whole batch, so its requests never share one.
        self.batch_limit = backend.max_batch if preprocessor else 1
        self.on_batch: Callable[[int], None] = lambda rows: None
        self.queued_rows = 0
        self._preprocessor: Any = preprocessor
        self._check = check
        self._queue: deque[Request] = deque()
        self._at_once, self._ranged = backend.at_once, backend.sizes is not None
        self._running: set[Request] = set()  # the first of each batch that has the backend
        self._lock = threading.RLock()
        self._queue_changed, self._slot_freed = threading.Condition(self._lock), threading.Condition(self._lock)
        self._runners = ThreadPool(backend.at_once, "vit-deploy-batch")
        self._decoders = ThreadPool(preprocessor.threads if preprocessor else 0, "vit-deploy-decode")
        self._huge_decoder = ThreadPool(1, "vit-deploy-decode-huge")
        guard.on_close.append(self._close)

    @interruptible
    def submit(
        self,
        inputs: list[Item] | NDArray[Any],
        postprocess: Postprocess,
        *,
        skip_bad: bool = False,
        after: "Future[Result] | None" = None,
        blocking: bool = False,
    ) -> "Future[Result]":
        """Starts a request for a batch or a window of images, or for a batch that is already preprocessed.

        Cancelling the future withdraws the request, unless its batch has started. With `skip_bad`, an unreadable image
        does not fail the others. With `after`, the images are decoded now, and run once that future is done. A caller
        that is about to wait says `blocking`, and its own thread then does what it can, which saves waking another.
        """
        request = Request(inputs, postprocess, skip_bad)
        with self._guard as backend:
            undecoded = range(len(inputs) if isinstance(inputs, list) else 0)
            if blocking and len(undecoded) == 1:
                request.take([self._preprocessor.row(inputs[0])], ranged=self._ranged)
                undecoded = range(0)
            elif self._ranged and not isinstance(inputs, list):
                request.size = size_in(backend.input, inputs.shape[1:])
            if not (blocking and not undecoded and self._run_here(backend, request)):
                self._start(request, undecoded, after)
        return request.future

    def _run_here(self, backend: Backend, request: Request) -> bool:
        """Answers the request on this thread, if it fills a batch, or if the backend is free and nobody waits."""
        if request.count >= self.batch_limit:
            outputs = self._infer(backend, request.rows, request.size)
        else:
            try:
                with self._lock:
                    if self._queue or len(self._running) >= self._at_once:
                        return False
                    self._running.add(request)
                outputs = self._infer(backend, request.rows, request.size)
                self._free_slot(request)
            except BaseException:  # unlike `finally`, this also covers an interrupt while the slot is being freed
                self._free_slot(request)
                raise
        request.finish(self._postprocess(request, outputs))
        return True

    def _free_slot(self, request: Request) -> None:
        with self._lock:
            self._running.discard(request)
            if self._queue:
                self._slot_freed.notify_all()

    def _start(self, request: Request, undecoded: range, after: "Future[Result] | None") -> None:
        rows = request.rows

        def drop_images(future: "Future[Result]") -> None:
            rows[:] = [None] * len(rows)  # a cancelled request may stay in a queue for a while

        request.steps_left = len(undecoded) + 1
        try:
            self._guard.hold_until(request.future)
            if undecoded:
                request.future.add_done_callback(drop_images)
            for index in undecoded:
                self._decoders.submit(self._decode_unless_huge, request, index)
            if after:
                after.add_done_callback(lambda _: self._step_done(request))
            else:
                self._step_done(request)
        except BaseException:
            request.future.cancel()
            raise

    def _decode_unless_huge(self, request: Request, index: int) -> None:
        """Huge images are decoded one at a time. They get a thread of their own, so that small ones do not wait."""
        if not self._decoders.has_backlog():
            with self._lock:
                self._queue_changed.notify_all()
        try:
            with refusing_huge_images():
                self._decode(request, index)
        except HugeImage:
            try:
                self._huge_decoder.submit(self._decode, request, index).add_done_callback(lambda _: trim_heap())
            except RuntimeError:  # no thread could be started
                self._decode(request, index)

    def _decode(self, request: Request, index: int) -> None:
        with self._lock:
            self._queue_changed.wait_for(lambda: self.queued_rows < QUEUED_BATCHES * self.batch_limit)
        if (item := request.rows[index]) is None:
            return
        try:
            request.rows[index] = self._preprocessor.row(item)
        except HugeImage:
            raise
        except BaseException as error:  # of any kind, or the caller would wait for ever
            request.rows[index] = without_traceback(error)
        self._step_done(request)

    def _step_done(self, request: Request) -> None:
        with self._lock:
            request.steps_left -= 1
            if request.steps_left:
                return
        try:
            self._enqueue(request)
        except Exception as error:
            request.future.set_exception(without_traceback(error))

    def _enqueue(self, request: Request) -> None:
        if isinstance(request.rows, list) and not request.sizes:
            errors = {index: row for index, row in enumerate(request.rows) if isinstance(row, BaseException)}
            for index, error in errors.items():
                if not (request.skip_bad and isinstance(error, BadInputImage)):
                    request.future.set_exception(error)
                    return
                request.errors[index] = error
            rows = request.rows.copy()
            if request.future.cancelled():  # and its images are dropped
                return
            request.take([row for index, row in enumerate(rows) if index not in errors], ranged=self._ranged)
        places = equal_groups([sizes.input for sizes in request.sizes], self.batch_limit) if self._ranged else []
        for part in in_parts(request, places) if len(places) > 1 else [request]:
            self._queue_part(part)

    def _queue_part(self, request: Request) -> None:
        with self._lock:
            if not request.future.cancelled():
                self._runners.submit(self._run_next_batch)  # one for each request, so a runner may find none left
                self._queue.append(request)
                self.queued_rows += request.count
                if self._is_worth_running():
                    self._queue_changed.notify_all()

    def _run_next_batch(self) -> None:
        with self._lock:
            self._queue_changed.wait_for(self._is_worth_running, _LONGEST_FILL_S)
            self._slot_freed.wait_for(lambda: not self._queue or len(self._running) < self._at_once)
            if not (requests := self._take_batch()):
                return
            self._running.add(requests[0])
        try:
            with self._guard.continuing() as backend:
                outcomes = self._outcomes(backend, requests)
        finally:
            self._free_slot(requests[0])
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                request.future.set_exception(outcome)
            else:
                request.finish(outcome)

    def _is_worth_running(self) -> bool:
        """While images queue for the decoders, those set the pace, and fuller batches leave them more of the CPU."""
        return not self._queue or not self._decoders.has_backlog() or self.queued_rows >= self._preprocessor.batch_size

    def _take_batch(self) -> list[Request]:
        """Takes the oldest request, so that none starves, and then those of its size in their order of arrival."""
        requests: list[Request] = []
        rows = place = 0
        with self._lock:
            while place < len(self._queue):
                request = self._queue[place]
                if requests and request.size != requests[0].size:
                    place += 1
                    continue
                if rows and rows + request.count > self.batch_limit:
                    break
                del self._queue[place]
                self.queued_rows -= request.count
                if request.future.set_running_or_notify_cancel():
                    requests.append(request)
                    rows += request.count
            if not self._queue:
                self.queued_rows = 0  # whatever an interrupted caller left
                self._slot_freed.notify_all()
            self._queue_changed.notify_all()
        return requests

    def _outcomes(self, backend: Backend, requests: list[Request]) -> list[Any]:
        """Runs the requests as one batch, and returns each one's rows or its error."""
        try:
            outputs = self._infer(backend, [row for request in requests for row in request.rows], requests[0].size)
        except BaseException as error:  # of any kind, or the callers would wait for ever
            if len(requests) == 1:
                return [without_traceback(error)]
        else:
            return self._share_out(requests, outputs)
        return [self._outcomes(backend, [request])[0] for request in requests]  # alone, each fails for its own reasons

    def _share_out(self, requests: list[Request], outputs: Arrays) -> list[Any]:
        spans = [slice(*ends) for ends in pairwise(accumulate((request.count for request in requests), initial=0))]
        if all(request.postprocess == requests[0].postprocess for request in requests):
            with suppress(Exception):  # the loop below finds which request it concerns
                whole = self._postprocess(requests[0], outputs)
                return [_rows_of(whole, span) for span in spans]
        outcomes = []
        for request, span in zip(requests, spans, strict=True):
            try:
                outcomes.append(self._postprocess(request, _rows_of(outputs, span)))
            except Exception as error:
                outcomes.append(without_traceback(error))
        return outcomes

    def _postprocess(self, request: Request, outputs: Arrays) -> Any:
        self._check(outputs)
        return request.postprocess(outputs)

    def _infer(self, backend: Backend, rows: Any, size: Size | None) -> Arrays:
        if not len(rows):
            return backend.empty_outputs()
        try:
            if isinstance(rows, np.ndarray):
                outputs = backend.run_in_pieces(rows)
            elif all(isinstance(row, np.ndarray) for row in rows):
                outputs = backend.run_in_pieces(_stacked(rows))
            else:
                outputs = self._preprocessor.run_on_gpu(rows, size)
        except MemoryError as error:
            raise MachineLacks(f"Too little memory for a batch of {len(rows)}. Use smaller ones.") from error
        self.on_batch(len(rows))
        return outputs

    def _close(self) -> None:
        with self._lock:  # only cancelled requests are left
            self._queue.clear()
            self.queued_rows = 0
            self._slot_freed.notify_all()
            self._queue_changed.notify_all()
        for pool in (self._decoders, self._huge_decoder, self._runners):
            pool.shutdown(wait=False, cancel_futures=True)


def _stacked(rows: list[NDArray[Any]]) -> NDArray[Any]:
    if len(rows) == 1:
        return rows[0][None]
    # np.stack gives up the GIL for each row, and the backend then idles until every woken caller has had it.
    joined = bytearray().join(np.ascontiguousarray(row).data for row in rows)
    return np.frombuffer(joined, rows[0].dtype).reshape(len(rows), *rows[0].shape)


def _rows_of(whole: Any, span: slice) -> Any:
    return {name: values[span].copy() for name, values in whole.items()} if isinstance(whole, dict) else whole[span]
