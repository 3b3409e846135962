"""The C heap."""

import ctypes
import platform


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc would keep it for this process."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
