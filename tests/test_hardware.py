import os
import sys

import pytest

from firstword import hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /sys")
GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores of two threads each, and 64 GiB."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write({siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    write({"proc/meminfo": f"MemAvailable: {64 << 20} kB", "proc/self/cgroup": "0::/pod/box"})
    return write


def test_physical_cores_within_the_mask(machine, monkeypatch):
    assert hardware.usable_cores(machine({})) == 8
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1})
    assert hardware.usable_cores(machine({})) == 2


@pytest.mark.parametrize(("quota", "cores"), [("max", 8), (250000, 2), (50000, 1), (9900000, 8)])
@pytest.mark.parametrize("folder", ["", "pod/", "pod/box/"])
def test_the_cpu_quota(machine, quota, cores, folder):
    root = machine({f"sys/fs/cgroup/{folder}cpu.max": f"{quota} 100000"})
    assert hardware.usable_cores(root) == cores


def test_the_memory_limit(machine):
    assert hardware.available_bytes(machine({"sys/fs/cgroup/memory.max": "max"})) == 64 * GIB
    stat = f"anon {GIB}\nfile {2 * GIB}"
    root = machine({"sys/fs/cgroup/pod/memory.max": 4 * GIB, "sys/fs/cgroup/pod/memory.stat": stat})
    assert hardware.available_bytes(root) == 3 * GIB


def test_cgroups_version_1(machine):
    root = machine(
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
        }
    )
    assert (hardware.usable_cores(root), hardware.available_bytes(root)) == (3, 2 * GIB)


def test_untouched_pools_do_not_keep_the_process_from_forking():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    pools = [hardware.reserve(memory // 2) for _ in range(5)]
    if (child := os.fork()) == 0:
        os._exit(int(pools[0][0]))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "stat",
    [
        f"rss {GIB}\nshmem 4096\ntotal_rss {6 * GIB - 4096}\ntotal_shmem 4096",
        f"anon {6 * GIB - 4096}\nfile {GIB}\nshmem 4096",
    ],
    ids=["version 1", "version 2"],
)
def test_shared_memory_counts_beside_anonymous_memory(machine, stat):
    root = machine({"sys/fs/cgroup/pod/memory.max": 8 * GIB, "sys/fs/cgroup/pod/memory.stat": stat})
    assert hardware.available_bytes(root) == 2 * GIB


def test_ranks_take_shares_of_the_mask_within_a_node(machine, monkeypatch):
    nodes = {f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 8 // 4}/a": "" for cpu in range(16)}
    root, taken = machine(nodes), []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: taken.append(sorted(cpus)))
    assert [hardware.take_share_of_cores(rank, 3, root) for rank in range(3)] == [2, 2, 4]
    assert taken == [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    assert {hardware.take_share_of_cores(rank, 20, root) for rank in range(20)} == {1}
