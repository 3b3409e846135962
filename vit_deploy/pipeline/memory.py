"""Python's garbage collector and the C heap, during a long job."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from vit_deploy.system.heap import trim_heap

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Importing and tracing make millions of objects that live on, and each collection walks through them again."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _OBJECTS_BETWEEN_COLLECTIONS), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """The libraries and the opened model live through the job, and take a second to walk through each time."""
    if gc.get_freeze_count():  # by the program, whose choice stands
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_memory() -> None:
    """Traces and graphs hold their weights in reference cycles, and the next step needs that room."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()
