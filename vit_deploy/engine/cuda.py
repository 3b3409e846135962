"""The CUDA runtime through cuda-bindings, with every status checked."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vit_deploy.errors import MachineLacks
from vit_deploy.system.packages import require

_CURES = {
    "cudaErrorMemoryAllocation": "Free some GPU memory, or build with a smaller `max_batch`.",
    "cudaErrorInitializationError": "CUDA does not survive a fork. Start workers with 'spawn', or load after the fork.",
}


class CudaError(MachineLacks):
    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


class Cuda:
    def __init__(self) -> None:
        self.api = require("cuda.bindings.runtime", "tensorrt")
        self._driver = require("cuda.bindings.driver", "tensorrt")

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a runtime function, and return its result, if it has one."""
        status, *results = getattr(self.api, function)(*arguments)
        if int(status):
            self.api.cudaGetLastError()  # or the next, innocent call is blamed
            reason = self.api.cudaGetErrorString(status)[1].decode()
            message = f"{function} failed with {status.name}: {reason}.\n{_CURES.get(status.name, '')}"
            raise CudaError(message.strip(), status.name)
        return results[0] if results else None

    def release(self, function: str, *arguments: Any) -> None:
        """For cleaning up, which has to go on after a fault and must not hide it."""
        with suppress(CudaError):
            self.call(function, *arguments)

    @contextmanager
    def on(self, device: int, *, cleaning_up: bool = False) -> Iterator[None]:
        """Select a GPU for this thread, and afterwards give the caller's selection back."""
        # Restoring with cudaSetDevice would create a context, hundreds of megabytes, on a GPU that nobody uses.
        status, earlier = self._driver.cuCtxGetCurrent()
        (self.release if cleaning_up else self.call)("cudaSetDevice", device)
        try:
            yield
        finally:
            if not int(status) and (int(earlier) or device):  # a thread with no context means GPU 0
                self._driver.cuCtxSetCurrent(earlier)
