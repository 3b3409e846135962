import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from vit_deploy.errors import MachineLacks
from vit_deploy.runtime.backends import ort
from vit_deploy.system import cpus

V1 = "sys/fs/cgroup/cpu/cpu.cfs"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sixteen logical CPUs, and the given files."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cpus, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    return write


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {}, 16),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ("0::/", {"sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"sys/fs/cgroup/pod/cpu.max": "200000 100000", "sys/fs/cgroup/pod/app/cpu.max": "max 100"}, 2),
        ("5:memory:/x\n4:cpu,cpuacct:/docker/1", {f"{V1}_quota_us": 400000, f"{V1}_period_us": 100000}, 4),
        ("4:cpu,cpuacct:/", {f"{V1}_quota_us": -1, f"{V1}_period_us": 100000}, 16),
    ],
)
def test_threads_follow_the_containers_limit(machine, groups, files, expected):
    machine({"proc/self/cgroup": groups, **files})
    assert cpus.available_cpus() == ort.session_options(threads=None).intra_op_num_threads == expected


def test_inference_takes_one_thread_for_each_core(machine):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    machine({siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    assert (cpus.available_cpus(), ort.session_options(threads=None).intra_op_num_threads) == (16, 8)
    assert ort.session_options(threads=3).intra_op_num_threads == 3


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="compares with Linux's own list")
def test_the_instructions_are_those_that_linux_lists():
    flags = Path("/proc/cpuinfo").read_text().split()
    assert ("AVX2" in cpus.matrix_instructions()) == ("avx2" in flags)
    assert cpus.has_vnni() == bool({"avx_vnni", "avx512_vnni"} & set(flags))


@pytest.mark.parametrize(
    ("version", "online", "refused"), [("1.24.2", "0-7", True), ("1.24.2", "0-11", False), ("1.25.0", "0-7", False)]
)
def test_an_onnxruntime_that_offline_cores_would_abort_is_refused(tmp_path, version, online, refused, monkeypatch):
    (tmp_path / "present").write_text("0-11\n")
    (tmp_path / "online").write_text(f"{online}\n")
    monkeypatch.setattr(ort, "_CPUS", tmp_path)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr(ort, "installed_packages", lambda: {"onnxruntime-gpu": version})
    with pytest.raises(MachineLacks, match="nvpmodel") if refused else nullcontext():
        assert ort.require_onnxruntime().InferenceSession
