"""Loads kernels onto a GPU, and keeps them on disk so that each is compiled only once."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from firstword import hardware
from firstword.devices.cuda import compiler
from firstword.devices.cuda.compiler import Kernel
from firstword.devices.cuda.driver import Function, Gpu
from firstword.files import replacing
from firstword.progress import progress

_CHECKSUM_BYTES = 16


class KernelLibrary:
    """One GPU's kernels. Each file is a checksum and a cubin, and a damaged one is made again."""

    def __init__(self, gpu: Gpu, folder: Path) -> None:
        self._gpu, self._folder = gpu, folder
        self._functions: dict[Kernel, Function] = {}
        self._lock = threading.Lock()
        files = sorted(path for path in compiler.SOURCES.rglob("*") if path.is_file())
        sources = xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, files)))
        self._stamp = sources, compiler.FLAGS, compiler.compiler_version(), gpu.architecture

    def __getitem__(self, kernel: Kernel) -> Function:
        if kernel not in self._functions:
            self.load([kernel])
        return self._functions[kernel]

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Makes these kernels ready, compiling any new ones side by side."""
        with self._lock:
            cubins = {each: self._read(each) for each in set(kernels) - self._functions.keys()}
            if missing := [kernel for kernel, cubin in cubins.items() if not cubin]:
                with (
                    ThreadPoolExecutor(hardware.usable_cores()) as pool,
                    progress("Compiling GPU kernels", len(missing)) as advance,
                ):
                    for kernel, cubin in zip(missing, pool.map(self._make, missing), strict=True):
                        cubins[kernel] = cubin
                        advance()
            for kernel, cubin in cubins.items():
                self._functions[kernel] = Function(
                    self._gpu, cubin, kernel.name, kernel.threads, kernel.shared_bytes
                )

    def _path(self, kernel: Kernel) -> Path:
        digest = xxhash.xxh3_128_hexdigest(repr((self._stamp, kernel)).encode())
        return self._folder / f"{kernel.name}-{digest}.cubin"

    def _read(self, kernel: Kernel) -> bytes:
        with suppress(OSError):
            data = self._path(kernel).read_bytes()
            if data[:_CHECKSUM_BYTES] == xxhash.xxh3_128_digest(data[_CHECKSUM_BYTES:]):
                return data[_CHECKSUM_BYTES:]
        return b""

    def _make(self, kernel: Kernel) -> bytes:
        cubin = compiler.compile_kernel(kernel, self._gpu.architecture).cubin
        # Packed weights share this cache, and have already warned if it cannot be written.
        with suppress(OSError), replacing(self._path(kernel)) as file:
            file.write(xxhash.xxh3_128_digest(cubin) + cubin)
        return cubin
