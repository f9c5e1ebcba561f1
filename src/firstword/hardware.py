"""The cores and memory that this process may really use, and memory that is paid for as used."""

import contextlib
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
_HUGE_PAGE_BYTES = 2 << 20


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2. Any of them may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / folder


def _cpu_quotas(root: Path) -> Iterator[int]:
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


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask and the cgroup's quota."""
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, min([len(cores), *_cpu_quotas(root)]))


def _figure(text: str, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def available_bytes(root: Path = _ROOT) -> int:
    """Memory that can be had without swapping, within the cgroup's limit."""
    free = _figure(_read(root / "proc/meminfo"), "MemAvailable") * 1024
    # Without /proc, as on macOS, assume that the system keeps a third.
    limits = [free or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 2 // 3]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # The file cache counts as used, but gives way.
            stat = _read(folder / "memory.stat")
            held = (_figure(stat, "anon") + _figure(stat, "shmem")) or _figure(stat, "total_rss")
            limits.append(int(limit) - held)
    return max(0, min(limits))


def reserve(size: int) -> NDArray[np.uint8]:
    """Zeroed memory that costs nothing until touched, in huge pages where the system has them."""
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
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


def peak_resident_bytes() -> int:
    own = _figure(_read(_ROOT / "proc/self/status"), "VmHWM") * 1024
    return own or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS


def cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"
