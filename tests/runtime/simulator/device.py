"""The simulated GPU's state: raw memory behind pointers, and streams that work only when they are waited for."""

import itertools
import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager

import numpy as np

POISON = 0xFF  # reads as NaN
_DEVICE_ADDRESSES = 1 << 56  # outside any process's address space, so the host cannot touch them unnoticed


class Violation(BaseException):
    """Undefined behaviour on a real GPU. It is no Exception, so that the product cannot handle it."""


class Stream:
    def __init__(self, gpu):
        self.gpu = gpu
        self.queue = deque()
        self.submitted = 0
        self.frees = weakref.WeakSet()  # live objects whose destructors will use it
        self.capture = None  # the work recorded so far, while capturing

    @property
    def completed(self):
        return self.submitted - len(self.queue)

    def submit(self, work):
        if self.capture is not None:
            self.capture.append(work)
        else:
            self.queue.append(work)
            self.submitted += 1

    def run_until(self, position=None):
        while self.queue and (position is None or self.completed < position):
            self.queue.popleft()()


class Device:
    def __init__(self, gpus):
        self.gpus = gpus
        self.driver_version = self.runtime_version = 13000
        self.memory_limit = None  # bytes
        self.lock = threading.RLock()
        self.violations = []
        self.calls = Counter()
        self.trace = None  # set to a list to record every CUDA call
        self.failures = []  # the injected failures that have happened
        self.copied = Counter()  # bytes, by direction
        self.inspector_layers = None  # what the engine inspector reports, instead of the graph's nodes
        self.distort = None  # a function from an engine's outputs to wrong ones
        self.miscompile = None  # a function that changes an ONNX model as the builder reads it
        self.logged_by_enqueue = None  # an error that an enqueue logs, though it reports success
        self.builds = []
        self.allocations = {}  # address: (bytes, the GPU's index or None for pinned memory)
        self.streams = {1: Stream(0)}  # the legacy default stream
        self.events = {}
        self.graphs = {}
        self.modules = {}
        self.functions = {}
        self.objects = weakref.WeakSet()  # TensorRT's engines and contexts
        self._handles = itertools.count(0x1000, 0x10)
        self._next_address = _DEVICE_ADDRESSES
        self._failing = {}
        self._thread = threading.local()

    @property
    def current(self):
        return getattr(self._thread, "gpu", None)

    @current.setter
    def current(self, gpu):
        self._thread.gpu = gpu

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise Violation(rule)

    def fail(self, function, *, after=0, times=1):
        """Make a CUDA or TensorRT call report failure, and do nothing, once `after` more have succeeded."""
        first = self.calls[function] + after + 1
        self._failing[function] = range(first, first + times)

    def fails(self, function):
        with self.lock:
            self.calls[function] += 1
            failing = self.calls[function] in self._failing.get(function, ())
            if failing:
                self.failures.append(function)
            return failing

    def leaks(self):
        held = {
            "allocations": len(self.allocations),
            "streams": len(self.streams) - 1,
            "events": len(self.events),
            "graphs": len(self.graphs),
            "modules": len(self.modules),
            "TensorRT objects": len(self.objects),
        }
        return {kind: count for kind, count in held.items() if count}

    def handle(self, table, value):
        handle = next(self._handles)
        table[handle] = value
        return handle

    def stream(self, handle):
        self.require(int(handle) in self.streams, f"{int(handle):#x} is no live stream")
        return self.streams[int(handle)]

    def free_on_stream(self, owner, handle):
        """As nvImageCodec's images, whose destructors free their memory on the stream that they were made on."""
        self.stream(handle).frees.add(owner)

    def allocate(self, size, gpu):
        """The address, or None if it does not fit."""
        with self.lock:
            if gpu is not None and self.memory_limit is not None and self.memory_used + size > self.memory_limit:
                return None
            content = np.full(size, POISON, np.uint8)
            if gpu is None:
                address = content.ctypes.data
            else:
                address, self._next_address = self._next_address, self._next_address + (size // 256 + 2) * 256
            self.allocations[address] = content, gpu
            return address

    @contextmanager
    def full_memory(self):
        self.memory_limit = self.memory_used
        try:
            yield
        finally:
            self.memory_limit = None

    @property
    def memory_used(self):
        return sum(len(content) for content, gpu in list(self.allocations.values()) if gpu is not None)

    def locate(self, address, size):
        """The live bytes at an address, and the GPU that they are on."""
        for start, (content, gpu) in list(self.allocations.items()):
            if start <= address and address + size <= start + len(content):
                return content[address - start : address - start + size], gpu
        return self.require(False, f"{size} bytes at {address:#x} are neither live device memory nor pinned")

    def array(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        content, gpu = self.locate(address, size)
        self.require(gpu is not None, "a tensor is bound to host memory")
        return content.view(dtype).reshape(shape)
