"""The functions of NVIDIA's driver that firstword calls, for a machine with emulated GPUs.

Work waits in its stream until the host waits for it, so a missing wait shows. After a kernel's
fault every call fails, as it does on a GPU.
"""

import ctypes
import itertools
import json
import random
import sys
import threading
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cuda.bindings import driver as cu

from firstword.devices.cuda import compiler

from . import build

ORDERS = ("forward", "reverse", "shuffled")
# These are in the order of Fault in threads.h.
FAULTS = (None, "ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "ILLEGAL_INSTRUCTION", "LAUNCH_FAILED")
SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227}  # others have 99
DEFAULT_SHARED_LIMIT = 48 << 10
MOST_PARAMETER_BYTES = 4096
CUBIN_MARK = b"emulated cubin "

# One lock serves all machines, because they share the runtime.
lock = threading.RLock()
_handles = itertools.count(0xE0000)


@dataclass(frozen=True)
class Settings:
    gpus: int = 1
    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 4
    shared_bytes: int | None = None  # by default, that of a real GPU of this capability
    memory_bytes: int = 4 << 30
    driver_version: int | None = cu.CUDA_VERSION  # None means that no driver is installed
    order: str | None = None  # one of ORDERS; by default each launch draws one
    seed: int = 0


class DriverError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = getattr(cu.CUresult, f"CUDA_ERROR_{status}")


def require(condition, message, status="INVALID_VALUE"):
    if not condition:
        raise DriverError(status, message)


@dataclass
class Context:
    machine: "Machine"
    allocations: dict = field(default_factory=dict)  # sizes by address
    objects: dict = field(default_factory=dict)  # by handle

    def add(self, kind, thing):
        self.objects[handle := next(_handles)] = kind, thing
        return kind(handle)

    def get(self, kind, handle):
        found, thing = self.objects.get(int(handle), (None, None))
        require(found is kind, f"this context has no such {kind.__name__}", "INVALID_HANDLE")
        return thing

    def remove(self, kind, handle):
        self.get(kind, handle)
        del self.objects[int(handle)]


@dataclass
class Stream:
    work: deque = field(default_factory=deque)
    captured: list | None = None
    capture_failed: bool = False

    def forbid_capture(self, what):
        if self.captured is not None:
            self.capture_failed = True
            raise DriverError("STREAM_CAPTURE_UNSUPPORTED", f"a capture forbids {what}")


@dataclass
class Function:
    sources: Path
    name: str
    threads: int
    macros: tuple
    shared_limit: int = DEFAULT_SHARED_LIMIT

    def built(self):
        return build.host_kernel(self.sources, self.name, self.macros)


class Current(threading.local):
    """Each thread has a stack of contexts. None stands for no context, or for a real one."""

    def __init__(self):
        self.stack = [None]


current = Current()
contexts = {}  # of all machines, by handle


def compile_kernel(kernel, architecture):
    """The "cubin" only names the kernel. g++ runs when it is first launched."""
    token = json.dumps([architecture, kernel.name, kernel.threads, kernel.macros])
    return compiler.Compiled(CUBIN_MARK + token.encode(), "", "")


class Machine:
    def __init__(self, settings):
        self.settings = settings
        self.violations = []  # the message of each call that failed
        self.open = None  # the product's cache of this machine's GPUs
        self.fault = None  # the status with which all calls fail
        self._started = False
        self._primary = {}
        self._random = random.Random(settings.seed)

    def call(self, name, *arguments):
        """Returns what the bindings do: a status, and then the results."""
        with lock:
            try:
                require(self._started or name == "cuInit", "cuInit comes first", "NOT_INITIALIZED")
                if self.fault and not name.startswith("cuCtx"):
                    return (self.fault,)
                result = getattr(self, name)(*arguments)
            except DriverError as error:
                self.violations.append(str(error))
                print(f"Emulated GPU: {name}: {error}", file=sys.stderr)
                return (error.status,)
        results = () if result is None else result if isinstance(result, tuple) else (result,)
        return cu.CUresult.CUDA_SUCCESS, *results

    def break_down(self, status="ECC_UNCORRECTABLE"):
        """Makes every later call fail."""
        self.fault = DriverError(status, "").status

    @property
    def context(self):
        require(current.stack[-1], "this thread has no current context", "INVALID_CONTEXT")
        return current.stack[-1]

    @property
    def shared_bytes(self):
        usual = SHARED_KIB.get(tuple(self.settings.capability), 99) << 10
        return self.settings.shared_bytes or usual

    # Devices and contexts

    def cuInit(self, flags):
        if self.settings.driver_version is None:
            raise RuntimeError("Failed to dlopen libcuda.so.1")
        require(flags == 0, "the flags must be 0")
        require(self.settings.gpus, "the machine has no GPU", "NO_DEVICE")
        self._started = True

    def cuDriverGetVersion(self):
        return self.settings.driver_version

    def cuDeviceGetCount(self):
        return self.settings.gpus

    def cuDeviceGet(self, ordinal):
        require(0 <= ordinal < self.settings.gpus, "there is no such GPU", "INVALID_DEVICE")
        return cu.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return b"Emulated GPU\0".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.settings.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.settings.capability[1],
            "MULTIPROCESSOR_COUNT": self.settings.multiprocessors,
            "CLOCK_RATE": 1_000_000,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_bytes,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": self.shared_bytes + 1024,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        if int(device) not in self._primary:
            self._primary[int(device)] = handle = next(_handles)
            contexts[handle] = Context(self)
        return cu.CUcontext(self._primary[int(device)])

    # bindings.py keeps the stack of current contexts, since it may hold those of other machines.
    def cuCtxSetCurrent(self, context):
        pass

    def cuCtxPushCurrent(self, context):
        pass

    def cuCtxPopCurrent(self):
        return cu.CUcontext(next(h for h, c in contexts.items() if c is self.context))

    # Memory

    def cuMemGetInfo(self):
        total = self.settings.memory_bytes
        return total - sum(self.context.allocations.values()), total

    def cuMemAlloc(self, size):
        require(size > 0, "the size must be positive")
        free, _ = self.cuMemGetInfo()
        require(size <= free, f"{size} bytes are wanted and {free} are free", "OUT_OF_MEMORY")
        address = build.runtime().allocate(size)
        require(address, "the emulator has used up its addresses", "OUT_OF_MEMORY")
        self.context.allocations[address] = size
        return cu.CUdeviceptr(address)

    def cuMemFree(self, address):
        context = self.context
        require(int(address) in context.allocations, "no allocation starts at this address")
        free = partial(build.runtime().release, int(address), context.allocations.pop(int(address)))
        streams = [thing for kind, thing in list(context.objects.values()) if kind is cu.CUstream]
        _device.when_idle(lambda: ([self._finish(stream) for stream in streams], free()))

    def _check_copy(self, device, host, size):
        require(host and not build.runtime().is_global(host), "the host pointer is not the host's")
        spans = list(self.context.allocations.items())
        inside = any(start <= device and device + size <= start + n for start, n in spans)
        require(inside, f"the {size} bytes on the device are not all in one allocation")

    def _copy(self, to, source, size):
        require(build.runtime().copy(to, source, size), "it copies freed memory", "ILLEGAL_ADDRESS")

    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        stream = self.context.get(cu.CUstream, stream)
        stream.forbid_capture("a copy from pageable memory")
        self._check_copy(int(device), host, size)
        stream.work.append(partial(self._copy, int(device), ctypes.string_at(host, size), size))

    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        stream = self.context.get(cu.CUstream, stream)
        stream.forbid_capture("a copy to pageable memory")
        self._check_copy(int(device), host, size)
        stream.work.append(partial(self._copy, host, int(device), size))

    # Kernels

    def cuModuleLoadData(self, image):
        require(image.startswith(CUBIN_MARK), "it is not an emulated cubin", "INVALID_IMAGE")
        architecture, name, threads, macros = json.loads(image.removeprefix(CUBIN_MARK))
        own = "sm_{}{}".format(*self.settings.capability)
        require(architecture == own, f"it is for {architecture}, not {own}", "NO_BINARY_FOR_GPU")
        function = Function(compiler.SOURCES, name, threads, tuple(macros))
        return self.context.add(cu.CUmodule, function)

    def cuModuleGetFunction(self, module, name):
        function = self.context.get(cu.CUmodule, module)
        require(name.decode() == function.name, "the module has no such kernel", "NOT_FOUND")
        return self.context.add(cu.CUfunction, function)

    def cuFuncSetAttribute(self, function, attribute, value):
        function = self.context.get(cu.CUfunction, function)
        match attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_"):
            case "MAX_DYNAMIC_SHARED_SIZE_BYTES":
                most = self.shared_bytes
                require(0 <= value <= most, f"{function.name} wants {value} of {most} shared bytes")
                function.shared_limit = value
            case "PREFERRED_SHARED_MEMORY_CARVEOUT":
                require(-1 <= value <= 100, "the carveout is a percentage")
            case other:
                raise NotImplementedError(other)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        function = self.context.get(cu.CUfunction, function)
        stream = self.context.get(cu.CUstream, config.hStream)
        x, y, threads = config.gridDimX, config.gridDimY, config.blockDimX
        name, shared = function.name, config.sharedMemBytes
        assert (config.gridDimZ, config.blockDimY, config.blockDimZ, extra) == (1, 1, 1, 0)
        require(0 < x < 2**31 and 0 < y < 2**16, f"{name} has a grid of {x} by {y} blocks")
        require(0 < threads <= min(1024, function.threads), f"{name} has {threads} threads")
        assert threads % 32 == 0, "The emulator runs only whole warps."
        require(shared <= function.shared_limit, f"{name} has not asked for {shared} shared bytes")
        overlaps = False
        for attribute in config.attrs[: config.numAttrs]:
            assert attribute.id.name == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
            overlaps = bool(attribute.value.programmaticStreamSerializationAllowed)
            supported = self.settings.capability[0] >= 9
            require(supported, "kernels overlap only from capability 9.0", "NOT_SUPPORTED")
        kernel = function.built()
        size = kernel.entry.parameter_bytes
        require(size <= MOST_PARAMETER_BYTES, f"{name} has a parameter of {size} bytes")
        parameter = (ctypes.c_longdouble * (size // 16 + 1))()
        ctypes.memmove(parameter, ctypes.c_void_p.from_address(parameters), size)
        addresses = ctypes.addressof(kernel.entry), ctypes.addressof(parameter)
        launch = build.Launch(*addresses, x, y, threads, shared, overlaps)
        launch.keeps_alive = parameter
        queue = stream.work if stream.captured is None else stream.captured
        queue.append(partial(self._run, function, launch))

    def _run(self, function, launch):
        order = self.settings.order or self._random.choice(ORDERS)
        launch.order, launch.seed = ORDERS.index(order), self._random.randrange(1, 2**31)
        report = build.Report()
        build.runtime().run_grid(launch, report)
        if report.fault:
            lines = function.built().source_lines(report.code_offset) if report.code_offset else []
            raise DriverError(
                FAULTS[report.fault],
                f"in {function.name}, {report.message.decode()}"
                + "".join(f"\n  at {line}" for line in lines)
                + f"\n  in {order} order, with {' '.join(function.macros)}",
            )

    # Streams and graphs

    def _finish(self, stream):
        if stream.work and not self.fault:
            try:
                _device.run(stream.work)
            except DriverError as error:
                self.fault = error.status
                raise

    def cuStreamCreate(self, flags):
        return self.context.add(cu.CUstream, Stream())

    def cuStreamDestroy(self, handle):
        stream = self.context.get(cu.CUstream, handle)
        self.context.remove(cu.CUstream, handle)
        _device.when_idle(partial(self._finish, stream))

    def cuStreamSynchronize(self, stream):
        stream = self.context.get(cu.CUstream, stream)
        stream.forbid_capture("waiting for the stream")
        self._finish(stream)

    def cuStreamBeginCapture(self, stream, mode):
        stream = self.context.get(cu.CUstream, stream)
        assert mode == cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        require(stream.captured is None, "the stream is already capturing", "ILLEGAL_STATE")
        stream.captured, stream.capture_failed = [], False

    def cuStreamEndCapture(self, stream):
        stream = self.context.get(cu.CUstream, stream)
        require(stream.captured is not None, "the stream is not capturing", "ILLEGAL_STATE")
        work, stream.captured = stream.captured, None
        require(not stream.capture_failed, "the capture failed", "STREAM_CAPTURE_INVALIDATED")
        return self.context.add(cu.CUgraph, work)

    def cuGraphInstantiate(self, graph, flags):
        return self.context.add(cu.CUgraphExec, self.context.get(cu.CUgraph, graph))

    def cuGraphDestroy(self, graph):
        self.context.remove(cu.CUgraph, graph)

    def cuGraphExecDestroy(self, graph):
        self.context.remove(cu.CUgraphExec, graph)

    def cuGraphLaunch(self, graph, stream):
        stream = self.context.get(cu.CUstream, stream)
        stream.forbid_capture("launching a graph")
        stream.work.extend(self.context.get(cu.CUgraphExec, graph))


class _Device:
    """Runs queued work. The garbage collector may free things meanwhile, and those frees wait."""

    def __init__(self):
        self._busy = False
        self._later = deque()

    def run(self, work):
        self._busy = True
        build.runtime().open_memory(True)
        try:
            while work:
                work.popleft()()
        finally:
            build.runtime().open_memory(False)
            self._busy = False
        while self._later:
            self._later.popleft()()

    def when_idle(self, action):
        if self._busy:
            self._later.append(action)
        else:
            action()


_device = _Device()
