"""Finds the cores and memory that this process may use, and allocates memory lazily."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from firstword.errors import OptionError

_ROOT = Path("/")
# Without this flag, Linux refuses to fork a process whose untouched pools exceed its memory.
# Python names it only from 3.13 on.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_HUGE_PAGE_BYTES = 2 << 20


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup (v1 or v2) and its ancestors, since any may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / folder


def _cpu_quotas(root: Path) -> Iterator[int]:
    """Yields the CPU quota of each cgroup that has one, rounded down to whole cores."""
    for folder in _cgroup_folders(root, "cpu"):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            yield int(words[0]) // int(words[1])


def _sysctl(name: str) -> int:
    output = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True).stdout
    return int(output) if output.strip().isdigit() else 0


def _cores(root: Path) -> list[tuple[str, list[int]]]:
    """Lists the NUMA node and the logical CPUs of each physical core in the affinity mask."""
    cores: dict[object, tuple[str, list[int]]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((path.name for path in folder.glob("node*")), "")
        core = _read(folder / "topology/thread_siblings_list") or cpu
        cores.setdefault(core, (node, []))[1].append(cpu)
    return list(cores.values())


def take_share_of_cores(index: int, count: int, root: Path = _ROOT) -> int:
    """Pins this thread to the cores of rank `index`, one of `count` ranks on this host.

    Ranks are spread evenly over the NUMA nodes, and those on one node divide its cores, so no rank
    spans two nodes. Returns the number of threads that the rank should run.
    """
    if sys.platform == "darwin":
        return max(1, usable_cores() // count)
    nodes: dict[str, list[list[int]]] = {}
    for node, cpus in _cores(root):
        nodes.setdefault(node, []).append(cpus)
    node_of_rank = [rank * len(nodes) // count for rank in range(count)]
    own_node = node_of_rank[index]
    cores = list(nodes.values())[own_node]
    ranks_on_node = node_of_rank.count(own_node)
    index_on_node = index - node_of_rank.index(own_node)
    first = len(cores) * index_on_node // ranks_on_node
    end = len(cores) * (index_on_node + 1) // ranks_on_node
    # With more ranks than cores, several ranks get the same core.
    own = cores[first : max(end, first + 1)]
    os.sched_setaffinity(0, [cpu for core in own for cpu in core])
    return max(1, min([len(own), *(quota // count for quota in _cpu_quotas(root))]))


def usable_cores(root: Path = _ROOT) -> int:
    """Counts the physical cores in the affinity mask, up to the cgroup's CPU quota."""
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    return max(1, min([len(_cores(root)), *_cpu_quotas(root)]))


def _named_number(text: str, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def available_bytes(root: Path = _ROOT) -> int:
    """Returns how much memory can be allocated without swapping or passing a cgroup's limit."""
    free = _named_number(_read(root / "proc/meminfo"), "MemAvailable") * 1024
    # Without /proc, as on macOS, assume that the system keeps a third.
    limits = [free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 2 // 3]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # A cgroup's usage includes the file cache, which the kernel can reclaim. Count only the
            # memory that it cannot.
            stat = _read(folder / "memory.stat")
            names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
            held = sum(_named_number(stat, name) for name in names)
            limits.append(int(limit) - held)
    return max(0, min(limits))


def reserve(size: int) -> NDArray[np.uint8]:
    """Returns `size` zeroed bytes that take physical memory only once they are touched.

    They are aligned to a huge page, and use huge pages where the system has them.
    """
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, OverflowError):
        raise OptionError(
            f"The system refused {format_bytes(size)} of memory. Lower --kv-memory, or raise "
            "the process's limit on address space."
        ) from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE_BYTES
    return memory[start : start + size]


def return_freed_memory() -> None:
    """Asks glibc to give the system back what it keeps of small objects, such as a tokenizer's."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def peak_resident_bytes() -> int:
    own = _named_number(_read(_ROOT / "proc/self/status"), "VmHWM") * 1024
    return own or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS


def cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"
