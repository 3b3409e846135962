"""A stand-in for TensorRT on a real GPU: PyTorch computes on the raw pointers and the stream that it is handed.

Nothing else is replaced, so lanes, streams, pinned buffers, CUDA graphs and DLPack meet the real driver.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from cuda.bindings import driver, runtime

from tests.runtime.simulator import as_module, engine
from tests.runtime.simulator.device import Device
from tests.runtime.simulator.tensorrt import library_names
from tests.torch_graph import TorchGraph
from vit_deploy.engine.gpus import gpu_status

VERSION = "11.4.0.106"


def require_gpu():
    if not (gpu_status().gpus and torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU that PyTorch can use")


@contextmanager
def standin_tensorrt():
    require_gpu()
    device = RealDevice([(gpu.name, gpu.compute_capability) for gpu in gpu_status().gpus])
    library = SimpleNamespace(device=device, version=VERSION, rtx=False)
    names = library_names(device, VERSION, rtx=False) | {"Runtime": lambda logger: Runtime(library, logger)}
    with pytest.MonkeyPatch.context() as patch, device.pytorch:
        patch.setitem(sys.modules, "tensorrt", as_module("tensorrt", names))
        yield device
    torch.cuda.synchronize()  # a fault in queued work shows here
    torch.cuda.empty_cache()
    assert not device.violations


class RealDevice(Device):
    def __init__(self, gpus):
        super().__init__(gpus)
        # One thread, so that a new caller needs no memory for a cuBLAS handle, as with TensorRT.
        self.pytorch = ThreadPoolExecutor(1)

    @property
    def current(self):
        status, gpu = driver.cuCtxGetDevice()
        return None if int(status) else int(gpu)


def view(address, shape, dtype):
    interface = {"version": 2, "shape": tuple(shape), "typestr": np.dtype(dtype).str, "data": (address, False)}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def keep_busy(square, times=1):
    """Delays the current stream, so that work which does not wait for it really reads too early."""
    for _ in range(times):
        torch.mm(square, square)


class Context(engine.IExecutionContext):
    def execute_async_v3(self, stream_handle):
        device = self._device
        device.require(stream_handle > 2, "the default stream makes TensorRT synchronise the whole device")
        device.require(device.current == self._engine._gpu, "engine and thread disagree on the GPU")
        device.require(self._scratch, "the context has no scratch memory")
        if self._fails("execute_async_v3"):
            return False
        try:
            device.pytorch.submit(self._launch, stream_handle).result()
        except RuntimeError as error:  # as TensorRT does when CUDA refuses a launch
            return bool(self._refuse(str(error)))
        return True

    def _launch(self, stream_handle):
        owner = self._engine
        with torch.cuda.stream(torch.cuda.ExternalStream(stream_handle, owner._gpu)), torch.inference_mode():
            batch = view(self._addresses[owner._input], self._shape, owner._dtype(owner._input))
            staged = view(self._scratch, self._shape, owner._dtype(owner._input)).copy_(batch)
            keep_busy(owner._square)
            for name, values in owner._network(staged).items():
                view(self._addresses[name], values.shape, owner._dtype(name)).copy_(values)


class Engine(engine.ICudaEngine):
    _context_class = Context

    def __init__(self, owner, header, graph):
        super().__init__(owner, header, graph)
        self.device_memory_size_v2 = max(engine.SCRATCH_BYTES, 4 * int(np.prod(header["profile"][2])))
        self._network = TorchGraph(onnx.load_from_string(graph), f"cuda:{self._gpu}")
        self._square = torch.ones(2048, 2048, device=f"cuda:{self._gpu}")
        torch.cuda.current_stream(self._gpu).synchronize()


class Runtime(engine.Runtime):
    _engine_class = Engine

    def deserialize_cuda_engine(self, serialized_engine):
        try:
            return super().deserialize_cuda_engine(serialized_engine)
        except RuntimeError as error:
            return self._refuse(str(error))


@contextmanager
def full_memory():
    held, size = [], 1 << 36
    torch.cuda.synchronize()
    while size >= 256:
        status, address = runtime.cudaMalloc(size)
        if int(status):
            size //= 2
        else:
            held.append(address)
    runtime.cudaGetLastError()
    try:
        yield
    finally:
        for address in held:
            runtime.cudaFree(address)


def unfinished_tensor(values):
    """Its last kernel is queued on the current stream, some tens of milliseconds away."""
    source = torch.from_numpy(values).cuda()
    tensor = torch.zeros_like(source)
    keep_busy(torch.ones(4096, 4096, device="cuda"), 10)
    return tensor.copy_(source)


def unfinished_interface(values, *, default_stream):
    """The same, offered as Numba offers it: through the array interface alone."""
    stream = torch.cuda.default_stream() if default_stream else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensor = unfinished_tensor(values)
    named = {"version": 2} if default_stream else {"version": 3, "stream": stream.cuda_stream}
    return SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__ | named, owners=(tensor, stream))
