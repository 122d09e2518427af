"""The cores and memory that a container or a batch system leaves us."""

import os

import pytest

from trainshed_core import machine


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes this process's cgroups and their files, on a machine of 64 cores."""

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OUR_CGROUPS", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    return write


V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "80000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "450000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/abc", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}, 2),
        ("3:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_a_cpu_quota_limits_the_cores_but_leaves_one(cgroups, membership, files, cpus):
    cgroups(membership, files)
    assert machine.usable_cpus() == cpus


def test_affinity_limits_the_cores(cgroups, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 4, 9})
    assert machine.usable_cpus() == 3


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "1048576", "job/step/memory.max": "max"}),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "1048576"}),
    ],
)
def test_a_memory_limit_counts(cgroups, membership, files):
    assert machine.usable_memory_bytes() > 2**20
    cgroups(membership, files)
    assert machine.usable_memory_bytes() == 2**20
