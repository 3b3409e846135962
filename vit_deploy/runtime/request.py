"""What the scheduler queues: some images of one call, and the future that answers them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from vit_deploy.errors import BadInputImage, VitDeployError
from vit_deploy.images.sizes import Size
from vit_deploy.runtime.backend import Arrays
from vit_deploy.runtime.preprocessor import Item, Sizes
from vit_deploy.runtime.shapes import in_order
from vit_deploy.system.threads import Future

# What a caller wants of the outputs: arrays by name, or a sequence, with a row for each image. If all the requests of
# a batch have equal ones, it runs once. That spares each a dozen NumPy calls, every one of which gives up the GIL.
Postprocess = Callable[[Arrays], Any]


class Result(NamedTuple):
    rows: Any  # from `Postprocess`, for the images that have no error
    errors: dict[int, BadInputImage]  # by index in the request; empty without `skip_bad`
    sizes: Sequence[Sizes] = ()  # for each row that was made from an image


class Request:
    def __init__(self, inputs: list[Item] | NDArray[Any], postprocess: Postprocess, skip_bad: bool) -> None:
        self.rows: Any = inputs.copy() if isinstance(inputs, list) else inputs  # each item becomes its row or its error
        self.count = len(inputs)
        self.size: Size | None = None  # of the input, where the model takes several
        self.sizes: Sequence[Sizes] = ()
        self.postprocess, self.skip_bad = postprocess, skip_bad
        self.errors: dict[int, BadInputImage] = {}
        self.steps_left = 0  # before it can be queued
        self.future: Future[Result] = Future()

    def take(self, prepared: Sequence[tuple[Any, Sizes]], *, ranged: bool) -> None:
        self.rows[:], self.sizes = [row for row, _ in prepared], [sizes for _, sizes in prepared]
        self.count = len(prepared)
        self.size = self.sizes[0].input if ranged and prepared else None

    def finish(self, rows: Any) -> None:
        self.future.set_result(Result(rows, self.errors, self.sizes))


def in_parts(whole: Request, places: list[list[int]]) -> list[Request]:
    """Returns a request for each list of indices. The last of them to end answers the whole, and it cancels them."""
    parts = [Request([], whole.postprocess, skip_bad=False) for _ in places]
    futures = [part.future for part in parts]
    for part, indices in zip(parts, places, strict=True):
        part.take([(whole.rows[index], whole.sizes[index]) for index in indices], ranged=True)
    whole.rows.clear()

    def part_done(future: "Future[Result]") -> None:
        if future.cancelled():
            return
        if error := future.exception():
            whole.future.set_exception(error)
        elif all(each.done() for each in futures) and not whole.future.done():
            try:
                whole.finish(in_order([each.result().rows for each in futures], places))
            except BaseException as failure:  # of any kind, or the caller would wait for ever
                whole.future.set_exception(without_traceback(failure))

    for future in futures:
        future.add_done_callback(part_done)
    whole.future.add_done_callback(lambda _: [future.cancel() for future in futures])
    return parts


def without_traceback(error: BaseException) -> BaseException:
    """Our errors say all in their text, and their frames would hold images and batches until the next collection."""
    if isinstance(error, VitDeployError):
        error.__traceback__ = error.__cause__ = error.__context__ = None
    return error
