"""Which CUDA the NVIDIA driver supports, and so which builds to install. It needs only the standard library."""

import ctypes
import os

OLDEST_CUDA = 12
CUDA_EXTRAS = (
    "export",
    "gpu",
    "tensorrt",
    "rtx",
    "cuda",
    "gpu-decode",
)  # each brings CUDA 13, and has a twin for CUDA 12


def driver_cuda() -> int | None:
    """CUDA's major version; None without a driver. Asking starts no CUDA, so a fork stays safe."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def extra_for(extra: str, cuda: int | None) -> str:
    return f"{extra}-cu12" if cuda == OLDEST_CUDA and extra in CUDA_EXTRAS else extra
