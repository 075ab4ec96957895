"""The CPUs, memory and devices available to this process. Linux-specific calls belong in this module."""

import ctypes
import math
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
PROC_CGROUP_PATH = Path("/proc/self/cgroup")


def _read_cgroup_values(controller: str, *names: str) -> list[list[str]]:
    """Return the tokens in the files `names`, as one list for this process's cgroup and one for each ancestor."""
    values = []
    for line in PROC_CGROUP_PATH.read_text().splitlines() if PROC_CGROUP_PATH.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            relative = Path(group.lstrip("/"))
            for directory in (relative, *relative.parents):
                files = [CGROUPS / (controllers and controller) / directory / name for name in names]
                with suppress(OSError):
                    values.append([token for file in files for token in file.read_text().split()])
    return values


def count_cores() -> int:
    """Return the number of CPUs that this process's affinity and its cgroup quota allow."""
    cpu_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = _read_cgroup_values("cpu", "cpu.max") + _read_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cpu_count, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def get_memory_limit_bytes() -> int:
    limits = _read_cgroup_values("memory", "memory.max") + _read_cgroup_values("memory", "memory.limit_in_bytes")
    # The limits of `ulimit -v` and `ulimit -d`.
    limits += [[str(resource.getrlimit(kind)[0])] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([psutil.virtual_memory().total, *(int(limit) for (limit,) in limits if limit.isdigit())])


def has_native_bf16() -> bool:
    if sys.platform != "linux":
        return False
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith("flags")), "").split()
    return "avx512_bf16" in flags or "amx_bf16" in flags


def has_nvidia_driver() -> bool:
    """Whether a GPU may exist, without importing torch, which takes a second."""
    return Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory to the kernel, which causes page faults on the next batch."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def make_idle_threads_sleep() -> None:
    """Disable OpenMP's spin-waiting, which on a busy machine starves the thread that is being waited for.

    OpenMP reads OMP_WAIT_POLICY when torch is imported, here and in the workers.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
