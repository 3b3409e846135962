"""GPU tensors of other libraries, in and out, through DLPack and the CUDA array interface."""

import math
import os
import weakref
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from vit_deploy.engine.cuda import Cuda
from vit_deploy.errors import BadInput, MachineLacks

_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13
_LEGACY_DEFAULT_STREAM = 1


@dataclass(frozen=True)
class Borrowed:
    """A caller's tensor, valid while `owner` lives."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: int | None  # None where only CUDA can tell, from the address
    wait_for: int | None  # a stream that may still be writing it
    owner: object

    @property
    def contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, _packed(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == packed for size, stride, packed in pairs)


def is_on_gpu(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def borrow(tensor: Any, stream: int) -> Borrowed:
    """DLPack comes first: its producer orders `stream` after its own work, and PyTorch names no stream otherwise."""
    try:
        if hasattr(tensor, "__dlpack__"):
            return _from_dlpack(tensor, stream)
        return from_interface(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
        raise BadInput(f"Cannot share the {type(tensor).__name__} on the GPU: {error}") from error


def _cuda_core(part: str = "") -> Any:
    try:
        return import_module(f"cuda.core{part}")
    except ImportError as error:  # no extra is named: beside a system's TensorRT, each would replace it
        raise MachineLacks(f'DLPack needs cuda-core ({error}).\nRun: pip install "cuda-core<1.3"') from error


def _from_dlpack(tensor: Any, stream: int) -> Borrowed:
    view = _cuda_core(".utils").StridedMemoryView.from_dlpack(tensor, stream_ptr=stream)
    return Borrowed(
        address=view.ptr,
        dtype=str(view.dtype),
        shape=view.shape,
        strides=view.strides or _packed(view.shape),
        device=view.device_id if tensor.__dlpack_device__()[0] == _DLPACK_CUDA else None,
        wait_for=None,
        owner=view,
    )


def from_interface(tensor: Any) -> Borrowed:
    interface = tensor.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    dtype, shape, strides = np.dtype(interface["typestr"]), tuple(interface["shape"]), interface.get("strides")
    return Borrowed(
        address=interface["data"][0],
        dtype=str(dtype),
        shape=shape,
        strides=tuple(stride // dtype.itemsize for stride in strides) if strides else _packed(shape),
        device=None,
        wait_for=interface.get("stream") if interface["version"] >= 3 else _LEGACY_DEFAULT_STREAM,
        owner=tensor,
    )


def _packed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class DeviceMemory:
    """An allocation that lives as long as any array in it does, whatever becomes of the model."""

    def __init__(self, cuda: Cuda, device: int, size: int) -> None:
        self.device = device
        self.address = int(cuda.call("cudaMalloc", max(size, 1)))
        weakref.finalize(self, _free, cuda, device, self.address, os.getpid()).atexit = False


def _free(cuda: Cuda, device: int, address: int, owner: int) -> None:
    if os.getpid() == owner:
        with cuda.on(device, cleaning_up=True):
            cuda.release("cudaFree", address)  # waits for the GPU, so a consumer's last kernel is safe


class DeviceArray:
    """A finished output on the GPU. `torch.from_dlpack`, `cupy.asarray` and the like take it without a copy."""

    def __init__(self, memory: DeviceMemory, offset: int, shape: tuple[int, ...], dtype: str) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self._memory = memory
        self.address = memory.address + offset

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.address if math.prod(self.shape) else 0, False
        return dict(version=3, shape=self.shape, typestr=self.dtype.str, data=data, strides=None, stream=None)  # noqa: C408

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._memory.device

    def __dlpack__(
        self, *, stream: object = None, max_version: object = None, dl_device: object = None, copy: bool | None = None
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("This array is shared only in place, on its own GPU.")
        size = math.prod(self.shape) * self.dtype.itemsize
        buffer = _cuda_core().Buffer.from_handle(self.address, size, owner=self._memory)
        view = _cuda_core(".utils").StridedMemoryView.from_buffer(buffer, self.shape, dtype=self.dtype)
        return view.__dlpack__(max_version=max_version)  # the output is finished, so no stream has to wait

    def __array__(self, *arguments: object, **options: object) -> Any:
        raise BadInput("This output is on the GPU. Copy it with, for example, torch.from_dlpack(output).cpu().")

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} on GPU {self._memory.device}>"
