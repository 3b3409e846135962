"""How much CPU this process may really use, which in a container is less than the machine has."""

import math
import os
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_ROOT = Path("/")
_INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512f": "AVX-512",
    "avx512_vnni": "AVX-512 VNNI",
    "amx_int8": "AMX",
    "asimddp": "NEON dot product",
}


def available_cpus() -> int:
    """Logical CPUs, within the affinity mask and every enclosing cgroup's quota."""
    return max(1, min([len(_allowed_cpus()), *(math.ceil(quota) for quota in _quotas())]))


def available_cores() -> int:
    """Threads for matrix work: a core's second hardware thread shares its arithmetic units, and only adds waiting."""
    topology = _ROOT / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in _allowed_cpus()}
    return min(len(cores), available_cpus())


def seconds_kept_waiting() -> float:
    """How long this process's threads have been ready to run with no core to run on; 0 where Linux does not say."""
    counters = (_read(path).split() for path in (_ROOT / "proc/self/task").glob("*/schedstat"))
    return sum(int(fields[1]) for fields in counters if fields) / 1e9


@cache
def cpu_name() -> str:
    from archspec.cpu import brand_string

    return (brand_string() or "").strip() or f"{platform.processor() or platform.machine()} CPU"


@cache
def matrix_instructions() -> tuple[str, ...]:
    """Returns those of this CPU's instructions that decide which library is fastest."""
    from archspec.cpu.detect import detected_info

    # Not `host()`: it names an older generation, without VNNI, when a virtual machine hides any one feature.
    features = detected_info().features
    return tuple(name for flag, name in _INSTRUCTIONS.items() if flag in features)


@cache
def is_amd_with_avx512() -> bool:
    from archspec.cpu.detect import detected_info

    return detected_info().vendor == "AuthenticAMD" and "AVX-512" in matrix_instructions()


def has_vnni() -> bool:
    return any("VNNI" in name for name in matrix_instructions())


def saturates_8_bit_sums() -> bool:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits."""
    return platform.machine().lower() in ("x86_64", "amd64") and not has_vnni()


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _quotas() -> Iterator[float]:
    mount = _ROOT / "sys/fs/cgroup"
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        group = Path(own.lstrip("/"))
        for level in (group, *group.parents):  # a container sees its own group at the top of the mount
            if not controllers:
                limit = _read(mount / level / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                limit = [_read(mount / "cpu" / level / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
            else:
                continue
            if len(limit) == 2 and all(part.isdigit() for part in limit):  # no limit is "max" or "-1"
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
