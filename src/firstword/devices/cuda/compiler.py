"""Compiles kernels with NVRTC to machine code. An older driver would refuse newer PTX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from firstword.errors import EngineError

SOURCES = Path(__file__).with_name("kernels")
# The compiler may neither fuse nor approximate arithmetic, nor flush subnormal numbers to zero.
FLAGS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
)


@dataclass(frozen=True)
class Kernel:
    """The function `name` of kernels/`name`.cu, compiled for one block size and some constants."""

    name: str
    threads: int
    shared_bytes: int = 0
    constants: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def of(cls, name: str, threads: int, shared_bytes: int = 0, **constants: int | str) -> "Kernel":
        """Describes a kernel whose source sees each constant as a macro, named in capitals."""
        return cls(name, threads, shared_bytes, tuple((k.upper(), v) for k, v in constants.items()))

    @property
    def macros(self) -> list[str]:
        sizes = ("THREADS", self.threads), ("SHARED_BYTES", self.shared_bytes)
        return [f"-D{name}={value}" for name, value in (*sizes, *self.constants)]


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # the assembler's report of registers and spills


def compiler_version() -> str:
    try:
        return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
    except RuntimeError as cause:  # the bindings load the library only when it is first called
        raise ImportError("NVRTC was not found") from cause


def compile_kernel(kernel: Kernel, architecture: str) -> Compiled:
    """Compiles for an architecture such as sm_90. That needs no GPU, and releases the GIL."""
    file = f"{kernel.name}.cu"
    options = [*FLAGS, *kernel.macros, f"-arch={architecture}", f"-I{SOURCES}", "-Xptxas=-v"]
    _, program = nvrtc.nvrtcCreateProgram((SOURCES / file).read_bytes(), file.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _result(program, "ProgramLog").rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise EngineError(f"NVRTC could not compile {file} for {architecture}:\n{log}")
        ptx = _result(program, "PTX").rstrip(b"\0").decode()
        return Compiled(_result(program, "CUBIN"), ptx, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _result(program: Any, kind: str) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
    result = bytearray(size)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, result)
    return bytes(result)
