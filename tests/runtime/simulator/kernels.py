"""The product's own CUDA source, compiled for the CPU. Every access is checked against the live device memory."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

SOURCE = (files("vit_deploy.runtime.gpu") / "resize.cu").read_text()
C_TYPES = {"i64": ctypes.c_longlong, "int": ctypes.c_int, "float": ctypes.c_float, "double": ctypes.c_double}
PARAMETERS = {
    name: [parameter.split()[0] for parameter in parameters.split(",")]
    for name, parameters in re.findall(r"__global__ void (\w+)\(([^)]*)\)", SOURCE)
}

PRELUDE = """
#include <math.h>
#define __device__ inline
#define __global__
static struct { unsigned x, y; } blockIdx, threadIdx, blockDim, gridDim;
static struct Region { long long start, size; char* content; } *regions;
static long long region_count, fault, last;

template <typename Pointer>
Pointer translated(long long address) {
    static char nowhere[256];
    const long long size = sizeof(*Pointer()), alignment = alignof(decltype(*Pointer()));
    for (long long tried = 0; tried < region_count; ++tried, last = last + 1 < region_count ? last + 1 : 0) {
        const Region& region = regions[last];
        if (region.start <= address && address + size <= region.start + region.size && address % alignment == 0)
            return (Pointer)(region.content + (address - region.start));
    }
    fault = address | 1;
    return (Pointer)nowhere;
}
#define reinterpret_cast translated
"""
LAUNCHER = """
extern "C" long long launch_{name}(Region* live, long long count, unsigned x, unsigned y, unsigned threads, {typed}) {{
    regions = live, region_count = count, fault = last = 0, gridDim = {{x, y}}, blockDim = {{threads, 1}};
    for (blockIdx.y = y; blockIdx.y--;)  // backwards, as no order is promised
        for (blockIdx.x = x; blockIdx.x--;)
            for (threadIdx.x = threads; threadIdx.x--;) {name}({names});
    return fault;
}}
"""


@functools.cache
def library():
    if not (compiler := shutil.which("c++")):
        pytest.skip("the simulated device needs a C++ compiler to run our kernels")
    launchers = (
        LAUNCHER.format(
            name=name,
            typed=", ".join(f"{kind} a{index}" for index, kind in enumerate(kinds)),
            names=", ".join(f"a{index}" for index in range(len(kinds))),
        )
        for name, kinds in PARAMETERS.items()
    )
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        command = [compiler, "-x", "c++", "-", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-o", built]
        subprocess.run(command, input="".join([PRELUDE, SOURCE, *launchers]), text=True, check=True)
        return ctypes.PyDLL(str(built))  # it keeps the GIL, as the launchers share their indices


def bound(device, name, blocks, threads, parameters):
    """The launch as work for a stream. Its arguments are copied now, as the driver copies them."""
    addresses = (ctypes.c_void_p * len(PARAMETERS[name])).from_address(parameters)
    kinds = [C_TYPES[kind] for kind in PARAMETERS[name]]
    arguments = [kind(kind.from_address(address).value) for kind, address in zip(kinds, addresses, strict=True)]
    launcher, gpu = getattr(library(), f"launch_{name}"), device.current
    launcher.restype = ctypes.c_longlong

    def work():
        live = [(start, content) for start, (content, where) in list(device.allocations.items()) if where == gpu]
        regions = np.array([(start, len(content), content.ctypes.data) for start, content in live], np.int64)
        fault = launcher(
            ctypes.c_void_p(regions.ctypes.data), ctypes.c_longlong(len(live)), *blocks, threads, *arguments
        )
        device.require(not fault, f"the kernel {name} strays to about {fault:#x}")

    return work
