"""Python's garbage collector and the C heap, during a long job."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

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


def release_memory() -> None:
    """Traces and graphs hold their weights in reference cycles, and the next step needs that room."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":  # which keeps freed memory for itself
        ctypes.CDLL(None).malloc_trim(0)
