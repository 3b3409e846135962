"""Any number of images through the model, a batch at a time, with the next being decoded meanwhile."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from vit_deploy.errors import BadInputImage, CheckFailed
from vit_deploy.images.batches import batched, map_ahead, map_all
from vit_deploy.images.decode import name_of, out_of_row
from vit_deploy.runtime.feed import Batch, Feed, Item
from vit_deploy.runtime.gpu.images import Row

Run = Callable[[Batch], Any]  # to a row for each image
Read = tuple[str, Row | BadInputImage]  # with the image's name


class Answered(NamedTuple):
    outputs: Any  # a row for each image that has no error
    errors: list[BadInputImage | None]  # for each image


def outputs_of_all(feed: Feed, run: Run, items: Iterable[Item]) -> Iterator[Any]:
    """For calls that one bad image fails."""
    if isinstance(items, list) and 0 < len(items) <= feed.size:  # nothing to overlap
        yield run(feed.batch(map_all(feed.prepare, items, feed.threads)))
        return
    for outputs, errors in answer_all(feed, run, items):
        if error := next(filter(None, errors), None):
            raise error
        yield outputs


def answer_all(feed: Feed, run: Run, items: Iterable[Item]) -> Iterator[Answered]:
    """Whatever ends it, the images before that are answered first."""

    def read(item: Item) -> Read:
        name = name_of(out_of_row(item.image), item.position)
        try:
            return name, feed.prepare(item)
        except BadInputImage as error:
            return name, error

    with closing(map_ahead(read, items, feed.threads, feed.size + feed.threads)) as reads:
        for batch in batched(reads, feed.size):
            yield from _answer(feed, run, batch)


def _answer(feed: Feed, run: Run, batch: list[Read]) -> Iterator[Answered]:
    rows = [row for _, row in batch if not isinstance(row, BadInputImage)]
    try:
        outputs = run(feed.batch(rows)) if rows else {}
    except (BadInputImage, CheckFailed) as error:  # the GPU could not decode one, or one overflows the model
        if len(batch) > 1:
            for one in batch:
                yield from _answer(feed, run, [one])
            if isinstance(error, CheckFailed):  # it is the batch that fails
                raise
        elif isinstance(error, CheckFailed):
            raise CheckFailed(f"{batch[0][0]}: {error}") from error
        else:
            yield Answered({}, [error])
    else:
        yield Answered(outputs, [row if isinstance(row, BadInputImage) else None for _, row in batch])
