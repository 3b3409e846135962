"""Other libraries' tensors on the simulated GPU. Each is still being written, on its own stream, when it is passed."""

import ctypes
import warnings
from types import SimpleNamespace

import numpy as np
from cuda import core
from cuda.core import Buffer

from tests.runtime.simulator.device import Stream

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def buffers_on(device):
    """cuda.core's own buffers, told what they would ask the driver: which GPU an address is on."""

    class Resource(core.MemoryResource):
        is_device_accessible, is_host_accessible, device_id = True, False, None

        def deallocate(self, *arguments, **options):
            self.owner = None

    def from_handle(ptr, size, owner):
        resource = Resource()
        resource.device_id, resource.owner = device.locate(ptr, size)[1], owner
        with warnings.catch_warnings(action="ignore"):  # that there is no driver
            return Buffer.from_handle(ptr, size, mr=resource, stream=core.Stream.from_handle(77))

    return SimpleNamespace(from_handle=from_handle)


class _Tensor:
    def __init__(self, device, values, *, gpu=0, default_stream=False):
        self._device, self._gpu = device, gpu
        self._allocation = device.allocate(values.nbytes + 1, gpu)
        self._handle = 1 if default_stream else device.handle(device.streams, Stream(gpu))
        self._stream = device.streams[self._handle]
        address = self._allocation + 1  # a slice of a larger tensor need not be aligned
        self._interface = values.__array_interface__ | {"data": (address, False)}

        def write():
            device.locate(address, values.nbytes)[0][:] = np.frombuffer(values.tobytes("A"), np.uint8)

        self._stream.submit(write)

    def __del__(self):
        self._stream.queue.clear()
        del self._device.allocations[self._allocation]
        if self._handle != 1:
            del self._device.streams[self._handle]


class InterfaceTensor(_Tensor):
    """As Numba's: it names its stream, or in version 2 uses the default one, and the consumer must wait."""

    @property
    def __cuda_array_interface__(self):
        return self._interface | ({"version": 2} if self._handle == 1 else {"version": 3, "stream": self._handle})


class DlpackTensor(_Tensor):
    """As PyTorch's: it makes the consumer's stream wait, and its array interface names no stream."""

    @property
    def __cuda_array_interface__(self):
        return self._interface | {"version": 2}

    def __dlpack_device__(self):
        return 2, self._gpu

    def __dlpack__(self, *, stream=None, max_version=None):
        self._device.stream(stream or 1).submit(self._stream.run_until)
        capsule = np.asarray(SimpleNamespace(__array_interface__=self._interface, owner=self)).__dlpack__()
        _device_field(capsule)[:] = self.__dlpack_device__()
        return capsule


def _device_field(capsule):
    return (ctypes.c_int32 * 2).from_address(_pointer_of(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))


def read_back(device, array):
    return consume(device, array)()


def consume(device, array):
    """Checks that both protocols describe the same memory. The reader that it returns holds only the capsule."""
    interface = array.__cuda_array_interface__
    if not len(array):
        return lambda: np.empty(interface["shape"], interface["typestr"])
    capsule = array.__dlpack__(stream=1)
    assert tuple(_device_field(capsule)) == array.__dlpack_device__() == (2, device.locate(interface["data"][0], 1)[1])
    _device_field(capsule)[:] = 1, 0  # so that NumPy decodes the capsule; its memory is never read
    exporter = type("Exporter", (), {"__dlpack__": lambda self, **options: capsule})
    consumer = np.from_dlpack(exporter())
    decoded = consumer.__array_interface__
    assert [decoded[key] for key in ("shape", "typestr")] == [interface[key] for key in ("shape", "typestr")]
    assert decoded["data"][0] == interface["data"][0] and interface["stream"] is None
    return lambda: device.array(consumer.ctypes.data, consumer.shape, consumer.dtype).copy()
