"""The few calls of NVIDIA's driver that we use. It stays thin, since emulation cannot test it."""

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuda.bindings import driver as cu
from numpy.typing import NDArray

from firstword.errors import EngineError, OptionError, UnavailableError

_LEAST_CAPABILITY = (8, 0)
_OVERLAP_CAPABILITY = (9, 0)
_ADVICE = "Use --device cpu on this machine."


class CaptureBrokenError(Exception):
    """Another thread waited for the whole GPU during a capture, as PyTorch may. It is no fault."""


def _checked(call: str, *arguments: object) -> Any:
    """Calls the driver. Returns its one result, or a list if it has none or several."""
    status, *results = getattr(cu, call)(*arguments)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise EngineError(
            "The GPU is out of memory. Stop other programs that use it, or lower --kv-memory."
        )
    if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
        raise CaptureBrokenError
    if status != cu.CUresult.CUDA_SUCCESS:
        # After most errors the driver refuses all further work from this process.
        raise UnavailableError(
            f"The GPU's driver failed with {status.name} in {call}. "
            "Check the GPU with nvidia-smi, and start firstword again."
        )
    return results[0] if len(results) == 1 else results


def count_gpus() -> int:
    """Starts the driver, and explains what is missing if there is no GPU to use."""
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:  # the bindings could not load the driver's library
        raise OptionError(f"NVIDIA's driver is not installed. {_ADVICE}") from error
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise OptionError(f"No NVIDIA GPU is visible. Check CUDA_VISIBLE_DEVICES. {_ADVICE}")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise OptionError(f"NVIDIA's driver did not start: {status.name}. {_ADVICE}")
    found, needed = _checked("cuDriverGetVersion") // 1000, cu.CUDA_VERSION // 1000
    if found < needed:
        raise OptionError(f"NVIDIA's driver supports CUDA {found}. Update it to CUDA {needed}.")
    return int(_checked("cuDeviceGetCount"))


class Gpu:
    """One GPU. Any thread may use it."""

    def __init__(self, index: int) -> None:
        if index >= (count := count_gpus()):
            raise OptionError(f"There is no cuda:{index}. The last GPU is cuda:{count - 1}.")
        self.index, device = index, _checked("cuDeviceGet", index)

        def attribute(name: str) -> int:
            which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked("cuDeviceGetAttribute", which, device))

        self.name: str = _checked("cuDeviceGetName", 128, device).partition(b"\0")[0].decode()
        major, minor = map(attribute, ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"))
        if (major, minor) < _LEAST_CAPABILITY:
            raise OptionError(
                f"The {self.name} has compute capability {major}.{minor}, but firstword needs "
                f"8.0 or newer. {_ADVICE}"
            )
        self.architecture = f"sm_{major}{minor}"
        self.overlaps_kernels = (major, minor) >= _OVERLAP_CAPABILITY
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.clock_hz = 1000 * attribute("CLOCK_RATE")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._context = _checked("cuDevicePrimaryCtxRetain", device)
        self.process = os.getpid()  # a forked child cannot use the context

    def call(self, name: str, *arguments: object) -> Any:
        """Calls the driver on this GPU, and restores the thread's context for other libraries."""
        _checked("cuCtxPushCurrent", self._context)
        try:
            return _checked(name, *arguments)
        finally:
            cu.cuCtxPopCurrent()

    def free_with(self, owner: object, call: str, handle: object) -> None:
        """Frees a handle when its owner is collected."""

        def free() -> None:
            with suppress(EngineError):  # a driver that has failed refuses this too
                self.call(call, handle)

        weakref.finalize(owner, free).atexit = False

    def free_bytes(self) -> int:
        return int(self.call("cuMemGetInfo")[0])


class Memory:
    """Bytes on the GPU, which start with arbitrary contents."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.address, self.size = int(gpu.call("cuMemAlloc", max(1, size))), size
        gpu.free_with(self, "cuMemFree", self.address)


class Function:
    """A loaded kernel. It stays loaded until the process ends."""

    def __init__(self, gpu: Gpu, cubin: bytes, name: str, threads: int, shared_bytes: int) -> None:
        self.threads, self.shared_bytes = threads, shared_bytes
        module = gpu.call("cuModuleLoadData", cubin)
        self.handle = gpu.call("cuModuleGetFunction", module, name.encode())
        kinds = cu.CUfunction_attribute
        limit = kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        gpu.call("cuFuncSetAttribute", self.handle, limit, shared_bytes)
        # Kernels can share a multiprocessor only if they divide its L1 cache in the same way.
        carveout = kinds.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        gpu.call("cuFuncSetAttribute", self.handle, carveout, 100)


class CapturedGraph:
    def __init__(self, gpu: Gpu, graph: object) -> None:
        self.handle = gpu.call("cuGraphInstantiate", graph, 0)
        gpu.free_with(self, "cuGraphExecDestroy", self.handle)


class Stream:
    """A queue of copies and kernels, which run in their order."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._uploading: list[NDArray[Any]] = []
        self._handle = gpu.call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        gpu.free_with(self, "cuStreamDestroy", self._handle)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Starts copying a contiguous array, which must stay unchanged until the next `wait`."""
        if array.size:
            self._gpu.call(
                "cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._handle
            )
            self._uploading.append(array)

    def download(self, array: NDArray[Any], address: int) -> None:
        """Fills a contiguous array once all earlier work is done, and waits for that."""
        if array.size:
            self._gpu.call(
                "cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._handle
            )
        self.wait()

    def wait(self) -> None:
        uploaded, self._uploading = self._uploading, []
        self._gpu.call("cuStreamSynchronize", self._handle)
        uploaded.clear()

    def launch(
        self, function: Function, grid: tuple[int, int], arguments: ctypes.Structure
    ) -> None:
        """Queues a kernel with its one struct. intrinsics.cuh says how kernels may overlap."""
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = function.threads, 1, 1
        config.sharedMemBytes, config.hStream = function.shared_bytes, self._handle
        if self._gpu.overlaps_kernels:
            overlap = cu.CUlaunchAttribute()
            kinds = cu.CUlaunchAttributeID
            overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
        self._gpu.call("cuLaunchKernelEx", config, function.handle, ctypes.addressof(pointers), 0)

    def capture(self, launch_all: Callable[[], None]) -> CapturedGraph:
        """Records the kernels that `launch_all` launches, instead of running them."""
        # The relaxed mode lets other models allocate and free memory meanwhile.
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._gpu.call("cuStreamBeginCapture", self._handle, mode)
        try:
            launch_all()
        finally:
            graph = self._gpu.call("cuStreamEndCapture", self._handle)
        try:
            return CapturedGraph(self._gpu, graph)
        finally:
            self._gpu.call("cuGraphDestroy", graph)

    def replay(self, graph: CapturedGraph) -> None:
        self._gpu.call("cuGraphLaunch", graph.handle, self._handle)
