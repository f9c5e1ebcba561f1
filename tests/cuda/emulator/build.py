"""Compiles the runtime and the kernels with g++, into a cache that all processes share."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from ctypes import c_bool, c_char, c_int, c_long, c_size_t, c_void_p
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
FLAGS = [
    *("-std=c++20", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-plt", "-fwrapv"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fcf-protection=none"),
    *(["-march=x86-64-v3"] if platform.machine() == "x86_64" else []),
]
RUNTIME_FLAGS = ["-O3", "-Wall", "-Wl,-Bsymbolic-functions"]
KERNEL_FLAGS = [
    *("-O1", "-g1", "-fno-exceptions", "-nostdinc", "-nostdlib", "-Werror=stack-usage=32768"),
    "-fsanitize=thread,alignment,bounds-strict",
    "-fsanitize=shift-exponent,integer-divide-by-zero,float-cast-overflow",
    *("-fno-sanitize-recover=all", "--param=tsan-instrument-func-entry-exit=0"),
]


class Entry(ctypes.Structure):
    _fields_ = (("run", c_void_p), ("parameter_bytes", c_size_t))


class Launch(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("parameter", c_void_p),
        *((name, c_int) for name in ("grid_x", "grid_y", "threads", "shared_bytes")),
        *((name, c_int) for name in ("overlaps", "order", "seed")),
    )


class Report(ctypes.Structure):
    _fields_ = (("fault", c_int), ("code_offset", c_long), ("message", c_char * 400))


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _read_sources(folder):
    files = sorted(p for p in folder.rglob("*") if p.suffix in (".h", ".cuh", ".cu", ".cpp"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def _made_once(path, make):
    """Lets one process make the file or folder, while the others wait for it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                draft = Path(f"{path}.{os.getpid()}")
                make(draft)
                draft.rename(path)
    return path


def _compiled(library, folder, arguments):
    def make(draft):
        command = ["g++", *FLAGS, *arguments, "-o", draft]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"g++ could not build {library.name}:\n{result.stderr}")

    return _made_once(library, make)


@functools.cache
def runtime():
    name = f"runtime-{_digest(_read_sources(HERE), FLAGS, RUNTIME_FLAGS)}.so"
    path = _compiled(CACHE / name, HERE, [*RUNTIME_FLAGS, "runtime.cpp"])
    library = ctypes.CDLL(path)
    for function, result, arguments in [
        (library.allocate, c_void_p, [c_size_t]),
        (library.release, None, [c_void_p, c_size_t]),
        (library.is_global, c_bool, [c_void_p]),
        (library.open_memory, None, [c_bool]),
        (library.copy, c_bool, [c_void_p, c_void_p, c_size_t]),
        (library.run_grid, None, [ctypes.POINTER(Launch), ctypes.POINTER(Report)]),
    ]:
        function.restype, function.argtypes = result, arguments
    library.path = path
    return library


@functools.cache
def _sources_for_host(sources):
    """Copies the kernels' folder, with the emulator's intrinsics in place of the real ones."""

    def make(draft):
        shutil.copytree(sources, draft)
        for name in ("intrinsics.cuh", "runtime.h", "entry.cpp"):
            shutil.copy(HERE / name, draft)

    key = _digest(_read_sources(sources), runtime().path, KERNEL_FLAGS)
    return _made_once(CACHE / f"kernels-{key}", make)


class HostKernel:
    """A kernel's source, compiled for the CPU and loaded."""

    def __init__(self, sources, name, macros):
        folder = _sources_for_host(sources)
        which = [f"-DKERNEL_NAME={name}", f'-DKERNEL_FILE="{name}.cu"', *macros]
        arguments = [*KERNEL_FLAGS, *which, "-I.", "entry.cpp", runtime().path, "-lc", "-lgcc"]
        self.path = _compiled(folder / f"{name}-{_digest(macros)}.so", folder, arguments)
        self.entry = Entry.in_dll(ctypes.CDLL(self.path), "entry")

    def source_lines(self, code_offset):
        """Names the line of an instruction, and the lines at which its function was inlined."""
        command = ["addr2line", "--inlines", "--basenames", "-e", self.path, hex(code_offset)]
        lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        return [line.split()[0] for line in lines if not line.startswith("entry.cpp")]


host_kernel = functools.cache(HostKernel)
