"""The part of cuda-bindings that the product calls. Enums, handle types and error texts are the real ones."""

import functools
import time
from types import SimpleNamespace

from cuda.bindings import driver as real_driver
from cuda.bindings import runtime as real

from tests.runtime.simulator import kernels
from tests.runtime.simulator.device import Stream

Status = real.cudaError_t
REAL_NAMES = ("cudaMemcpyKind", "cudaStreamCaptureMode", "cudaStreamNonBlocking", "cudaGetErrorString")


class _Refused(Exception):
    pass


def entry(results=0, failure=Status.cudaErrorLaunchFailure, success=Status.cudaSuccess):
    """Makes a method answer as the bindings do, with a status and then its results, and lets it be failed."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            device = self.device
            time.sleep(0)  # the real call releases the GIL
            with device.lock:
                if device.trace is not None:
                    device.trace.append((method.__name__, arguments, results))
                try:
                    if failure is not None and device.fails(method.__name__):
                        raise _Refused(failure)
                    result = method(self, *arguments)
                except _Refused as refusal:
                    return (refusal.args[0], *[None] * results)
            return (success, *[result] * results)

        return call

    return decorate


def driver_entry(results=0, failure=real_driver.CUresult.CUDA_ERROR_LAUNCH_FAILED):
    return entry(results, failure, real_driver.CUresult.CUDA_SUCCESS)


class CudaRuntime:
    def __init__(self, device):
        self.device = device

    def names(self):
        simulated = {name: getattr(self, name) for name in dir(self) if name.startswith("cuda")}
        return simulated | {name: getattr(real, name) for name in REAL_NAMES}

    def _gpu(self):
        self.device.require(self.device.current is not None, "this thread has selected no GPU")
        return self.device.current

    def _forget(self, table, handle):
        self.device.require(int(handle) in table, f"{int(handle):#x} is freed twice, or was never created")
        return table.pop(int(handle))

    def _allocate(self, size, gpu):
        self.device.require(size > 0, "an allocation of no bytes gives a null pointer")
        if (address := self.device.allocate(size, gpu)) is None:
            raise _Refused(Status.cudaErrorMemoryAllocation)
        return address

    @entry(failure=None)
    def cudaGetLastError(self):
        pass

    @entry(1, failure=None)
    def cudaDriverGetVersion(self):
        return self.device.driver_version

    @entry(1, failure=None)
    def cudaRuntimeGetVersion(self):
        return self.device.runtime_version

    @entry(1, Status.cudaErrorInitializationError)
    def cudaGetDeviceCount(self):
        if self.device.driver_version // 1000 < self.device.runtime_version // 1000:
            raise _Refused(Status.cudaErrorInsufficientDriver)
        if not self.device.gpus:
            raise _Refused(Status.cudaErrorNoDevice)
        return len(self.device.gpus)

    @entry(1)
    def cudaGetDeviceProperties(self, device):
        name, capability = self.device.gpus[device]
        properties = real.cudaDeviceProp()
        properties.name = name.encode().ljust(256, b"\0")
        properties.major, properties.minor = map(int, capability.split("."))
        return properties

    @entry()
    def cudaSetDevice(self, device):
        if not 0 <= device < len(self.device.gpus):
            raise _Refused(Status.cudaErrorInvalidDevice)
        self.device.current = device

    @entry(1, Status.cudaErrorMemoryAllocation)
    def cudaMalloc(self, size):
        return self._allocate(size, self._gpu())

    @entry(1, Status.cudaErrorMemoryAllocation)
    def cudaMallocHost(self, size):
        return self._allocate(size, None)

    @entry(failure=None)
    def cudaFree(self, devPtr):
        self._gpu()  # or the real one would open a context on GPU 0
        for stream in list(self.device.streams.values()):
            stream.run_until()  # as the real one, it waits for the GPU
        self.device.require(self._forget(self.device.allocations, devPtr)[1] is not None, "cudaFree of host memory")

    @entry(failure=None)
    def cudaFreeHost(self, ptr):
        self.device.require(self._forget(self.device.allocations, ptr)[1] is None, "cudaFreeHost of device memory")

    @entry(1)
    def cudaPointerGetAttributes(self, ptr):
        attributes = real.cudaPointerAttributes()
        attributes.device = self.device.locate(ptr, 1)[1]
        return attributes

    @entry()
    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        device = self.device
        device.require(kind == real.cudaMemcpyKind.cudaMemcpyDefault, "only inferred directions are simulated")

        def copy():
            (target, to_gpu), (source, from_gpu) = device.locate(dst, count), device.locate(src, count)
            target[:] = source
            device.copied["within" if None not in (to_gpu, from_gpu) else "out" if to_gpu is None else "in"] += count

        device.stream(stream).submit(copy)

    @entry(1)
    def cudaStreamCreateWithFlags(self, flags):
        self.device.require(flags == real.cudaStreamNonBlocking, "a blocking stream waits for the default stream")
        return real.cudaStream_t(self.device.handle(self.device.streams, Stream(self._gpu())))

    @entry(failure=None)
    def cudaStreamDestroy(self, stream):
        gone = self._forget(self.device.streams, stream)
        self.device.require(not gone.queue, "a stream is destroyed while busy")
        self.device.require(not gone.frees, "a stream is destroyed before memory that will be freed on it")

    @entry()
    def cudaStreamSynchronize(self, stream):
        self.device.require(self.device.stream(stream).capture is None, "a capturing stream is synchronised")
        self.device.stream(stream).run_until()

    @entry(1)
    def cudaEventCreate(self):
        event = SimpleNamespace(gpu=self._gpu(), stream=None, position=0, time=None)
        return real.cudaEvent_t(self.device.handle(self.device.events, event))

    @entry(failure=None)
    def cudaEventDestroy(self, event):
        self._forget(self.device.events, event)

    @entry()
    def cudaEventRecord(self, event, stream):
        self._gpu()
        record, queue = self.device.events[int(event)], self.device.stream(stream)
        self.device.require(int(stream) == 1 or record.gpu == queue.gpu, "an event is recorded on another GPU")
        record.time = None
        queue.submit(lambda: setattr(record, "time", time.perf_counter()))
        record.stream, record.position = queue, queue.submitted

    @entry()
    def cudaStreamWaitEvent(self, stream, event, flags):
        record = self.device.events[int(event)]
        if record.stream:
            self.device.stream(stream).submit(functools.partial(record.stream.run_until, record.position))

    @entry(1)
    def cudaEventElapsedTime(self, start, end):
        times = [self.device.events[int(event)].time for event in (start, end)]
        if None in times:
            raise _Refused(Status.cudaErrorNotReady)
        return 1000 * (times[1] - times[0])

    @entry(failure=Status.cudaErrorStreamCaptureUnsupported)
    def cudaStreamBeginCapture(self, stream, mode):
        local = real.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self.device.require(mode == local, "any other mode breaks other threads' calls")
        self.device.stream(stream).capture = []

    @entry(1, failure=None)
    def cudaStreamEndCapture(self, stream):
        queue = self.device.stream(stream)
        self.device.require(queue.capture is not None, "no capture has begun")
        recorded, queue.capture = queue.capture, None  # even a failed capture ends
        if self.device.fails("cudaStreamEndCapture"):
            raise _Refused(Status.cudaErrorStreamCaptureInvalidated)
        return real.cudaGraph_t(self.device.handle(self.device.graphs, recorded))

    @entry(1, Status.cudaErrorMemoryAllocation)
    def cudaGraphInstantiate(self, graph, flags):
        return real.cudaGraphExec_t(self.device.handle(self.device.graphs, list(self.device.graphs[int(graph)])))

    @entry()
    def cudaGraphLaunch(self, graphExec, stream):
        for work in self.device.graphs[int(graphExec)]:
            self.device.stream(stream).submit(work)

    @entry(failure=None)
    def cudaGraphDestroy(self, graph):
        self._forget(self.device.graphs, graph)

    @entry(failure=None)
    def cudaGraphExecDestroy(self, graphExec):
        self._forget(self.device.graphs, graphExec)


class CudaDriver:
    """A context's handle is its GPU's index plus one."""

    def __init__(self, device):
        self.device = device

    def names(self):
        return {name: getattr(self, name) for name in dir(self) if name.startswith("cu")}

    @driver_entry(1, real_driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
    def cuModuleLoadData(self, image):
        self.device.require(self.device.current is not None, "this thread has selected no GPU")
        self.device.require(image.startswith(b"\x7fELF"), "the module is not machine code")
        return real_driver.CUmodule(self.device.handle(self.device.modules, (image, self.device.current)))

    @driver_entry(1)
    def cuModuleGetFunction(self, hmod, name):
        self.device.require(b"\0" + name + b"\0" in self.device.modules[int(hmod)][0], f"there is no kernel {name}")
        return real_driver.CUfunction(self.device.handle(self.device.functions, (int(hmod), name.decode())))

    @driver_entry(failure=None)
    def cuModuleUnload(self, hmod):
        self.device.require(self.device.modules.pop(int(hmod))[1] == self.device.current, "it is another GPU's module")

    @driver_entry()
    def cuLaunchKernel(
        self,
        f,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        hStream,
        kernelParams,
        extra,
    ):
        device, (module, name) = self.device, self.device.functions[int(f)]
        gpus = {device.modules[module][1], device.stream(hStream).gpu, device.current}
        device.require(len(gpus) == 1, "kernel, stream and thread disagree on the GPU")
        device.require(gridDimX > 0 and 0 < gridDimY < 2**16 and 0 < blockDimX <= 1024, "no GPU takes such a grid")
        device.require((gridDimZ, blockDimY, blockDimZ, sharedMemBytes, extra) == (1, 1, 1, 0, 0), "is not simulated")
        device.stream(hStream).submit(kernels.bound(device, name, (gridDimX, gridDimY), blockDimX, kernelParams))

    def cuCtxGetCurrent(self):
        gpu = self.device.current
        return real_driver.CUresult.CUDA_SUCCESS, real_driver.CUcontext(0 if gpu is None else gpu + 1)

    def cuCtxSetCurrent(self, ctx):
        self.device.current = int(ctx) - 1 if int(ctx) else None
        return (real_driver.CUresult.CUDA_SUCCESS,)
