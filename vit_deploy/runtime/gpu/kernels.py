"""Our own CUDA kernels: compiled by NVRTC for the GPU at hand, and launched through the driver."""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from typing import Any

from vit_deploy.engine.cuda import CudaError
from vit_deploy.errors import MachineLacks
from vit_deploy.system import driver
from vit_deploy.system.packages import require

BLOCK = 128  # threads


@cache
def compiled(file: str, compute_capability: str) -> bytes:
    """Machine code, which unlike PTX also loads on a driver that is older than the compiler."""
    source = (files("vit_deploy.runtime.gpu") / file).read_bytes()
    try:
        nvrtc = import_module("cuda.bindings.nvrtc")
        program = _checked(*nvrtc.nvrtcCreateProgram(source, file.encode(), 0, [], []))
    except (ImportError, OSError, RuntimeError) as error:
        package = "nvidia-cuda-nvrtc-cu12" if driver.driver_cuda() == driver.OLDEST_CUDA else "nvidia-cuda-nvrtc"
        raise MachineLacks(f"Resizing on the GPU needs NVRTC ({error}).\nRun: pip install {package}") from error
    try:
        # Fused multiply-adds would round differently from Pillow.
        options = [f"--gpu-architecture=sm_{compute_capability.replace('.', '')}".encode(), b"--fmad=false"]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            reason = log.decode(errors="replace").strip("\0\n")
            raise MachineLacks(f"NVRTC cannot compile {file} for this GPU: {reason}\nInstall a later NVRTC.")
        code = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(status: Any, result: Any = None) -> Any:
    if int(status):
        raise MachineLacks(f"NVRTC failed with {status.name}.")
    return result


class Kernels:
    """Make, use and close it with the GPU selected."""

    def __init__(self, file: str, names: Sequence[str], compute_capability: str) -> None:
        self._driver = require("cuda.bindings.driver", "tensorrt")
        self._module = self._call("cuModuleLoadData", compiled(file, compute_capability))
        try:
            self._functions = {name: self._call("cuModuleGetFunction", self._module, name.encode()) for name in names}
        except BaseException:
            self.close()
            raise

    def launch(self, name: str, blocks: tuple[int, int], stream: Any, *arguments: Any) -> None:
        """`arguments` are ctypes values, of the kernel's own types."""
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        parameters = ctypes.addressof(addresses)
        self._call("cuLaunchKernel", self._functions[name], *blocks, 1, BLOCK, 1, 1, 0, int(stream), parameters, 0)

    def close(self) -> None:
        self._driver.cuModuleUnload(self._module)

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if int(status):
            cure = " Free some GPU memory." if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else ""
            raise CudaError(f"{function} failed with {status.name}.{cure}", status.name)
        return results[0] if results else None
