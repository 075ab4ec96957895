import os
import subprocess
import sys

import psutil
import pytest

from matinee import hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups and affinity are Linux's")
GB = 10**9


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    """Return a function that writes the cgroup files of a job on a machine of 64 CPUs."""

    def write_files(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "PROC_CGROUP_PATH", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    return write_files


def test_cores_follow_the_affinity():
    command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable, "-c"]
    assert subprocess.check_output([*command, "from matinee import hardware; print(hardware.count_cores())"]) == b"1\n"


def test_the_tightest_limit_of_a_group_and_its_ancestors_applies(write_cgroup_files):
    write_cgroup_files("0::/slurm/job/step", {
        "slurm/cpu.max": "800000 100000", "slurm/job/cpu.max": "250000 100000", "slurm/job/step/cpu.max": "max 100000",
        "slurm/memory.max": GB, "slurm/job/memory.max": 2 * GB, "slurm/job/step/memory.max": "max",
        "slurm/other/cpu.max": "100000 100000",
    })  # fmt: skip
    assert (hardware.count_cores(), hardware.get_memory_limit_bytes()) == (3, GB)


def test_version_1_limits_count_in_a_container_that_sees_only_its_own_group(write_cgroup_files):
    write_cgroup_files("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/docker/abc", {
        "cpu/cpu.cfs_quota_us": 50_000, "cpu/cpu.cfs_period_us": 100_000, "memory/memory.limit_in_bytes": GB,
    })  # fmt: skip
    assert (hardware.count_cores(), hardware.get_memory_limit_bytes()) == (1, GB)


def test_without_limits_the_whole_machine_counts(write_cgroup_files):
    write_cgroup_files("4:memory:/\n2:cpu:/", {
        "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000, "memory/memory.limit_in_bytes": 2**63 - 4096,
    })  # fmt: skip
    assert (hardware.count_cores(), hardware.get_memory_limit_bytes()) == (64, psutil.virtual_memory().total)
