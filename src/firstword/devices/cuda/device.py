"""An NVIDIA GPU as a device."""

import functools
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from firstword.devices.cpu.device import CpuDevice
from firstword.devices.cuda.compiler import Kernel
from firstword.devices.cuda.driver import Gpu, Memory, Stream
from firstword.devices.cuda.launches import MAX_EXPERTS, spare_bytes
from firstword.devices.cuda.library import KernelLibrary
from firstword.devices.cuda.runner import CudaRunner
from firstword.devices.cuda.self_check import Needs, digest
from firstword.devices.cuda.stages import STEP_ROWS, buffer_bytes, into_stages, lowered_for_gpu
from firstword.devices.cuda.structs import struct
from firstword.devices.cuda.tiles import ProductTile
from firstword.devices.device import Device, Runner
from firstword.devices.stages import place_values
from firstword.errors import OptionError
from firstword.graph.caches import LayerCache
from firstword.graph.graph import Graph
from firstword.graph.packed import Weights
from firstword.step import CacheGroup

_READ_MEMORY = Kernel.of("read_memory", threads=512, loads=8)
_READ_BLOCK_BYTES = 512 * 8 * 16
_checked: set[tuple[Gpu, Needs | str, ProductTile | None]] = set()


@functools.cache
def _open(index: int, kernel_folder: Path) -> tuple[Gpu, KernelLibrary]:
    gpu = Gpu(index)
    return gpu, KernelLibrary(gpu, kernel_folder)


class CudaDevice(Device):
    """On a GPU, weights and pools take their memory when the graph is compiled."""

    limits = replace(CpuDevice.limits, step_rows=STEP_ROWS, experts=MAX_EXPERTS)

    def __init__(self, index: int, cpu: CpuDevice, cache_folder: Path) -> None:
        self.memory_kind, self._cpu = f"cuda:{index}", cpu
        self.gpu, self._library = _open(index, cache_folder / "kernels")
        if self.gpu.process != os.getpid():
            raise OptionError(
                "A forked process cannot use a GPU that its parent has opened. "
                "Start it with multiprocessing's spawn method."
            )

    @property
    def name(self) -> str:
        return f"{self.gpu.name} (cuda:{self.gpu.index})"

    def free_bytes(self) -> int:
        return self.gpu.free_bytes()

    def cache_bytes(self, cache: LayerCache) -> int:
        return self._cpu.cache_bytes(cache)

    def block_bytes(self, caches: Sequence[LayerCache]) -> int:
        return sum(map(self.cache_bytes, caches))

    def scratch_bytes(self, graph: Graph) -> int:
        """Takes the larger need of float and quantized weights, since theirs is not known yet."""

        def size(is_quantized: bool) -> int:
            lowered = lowered_for_gpu(graph, lambda _: is_quantized)
            stages = into_stages(lowered, layout_of=lambda _: "")
            return place_values(stages, lowered.output, buffer_bytes, self.limits.step_rows)[1]

        return max(size(False), size(True)) + spare_bytes(graph, self.limits.step_rows)

    def compile(self, graph: Graph, weights: Weights, groups: Sequence[CacheGroup]) -> Runner:
        runner = self._runner(graph, weights, groups, self.limits.step_rows)
        self._library.load(runner.kernels())  # so that no request waits for the compiler
        self._check(Needs.of(graph, weights))
        for layout, tile in runner.product_tiles:
            self._check(layout, tile)
        return runner

    def _runner(
        self,
        graph: Graph,
        weights: Weights,
        groups: Sequence[CacheGroup],
        step_rows: int = STEP_ROWS,
        tile: ProductTile | None = None,
    ) -> CudaRunner:
        graph = lowered_for_gpu(graph, weights.is_quantized)
        return CudaRunner(
            graph,
            weights,
            groups,
            gpu=self.gpu,
            library=self._library,
            step_rows=step_rows,
            only_tile=tile,
        )

    def _check(self, subject: Needs | str, tile: ProductTile | None = None) -> None:
        if (self.gpu, subject, tile) in _checked:
            return
        on_gpu = digest(subject, functools.partial(self._runner, tile=tile))
        if on_gpu != digest(subject, self._cpu.compile):
            raise OptionError(
                f"The {self.name} gave other results than the CPU in the check at start-up, so its "
                "answers could be wrong. Update NVIDIA's driver, or use --device cpu."
            )
        _checked.add((self.gpu, subject, tile))

    def bandwidth(self) -> float:
        """Measures how many bytes a second the GPU reads from its memory."""
        blocks = min(2 << 30, self.free_bytes() // 4) // _READ_BLOCK_BYTES
        memory, stream = Memory(self.gpu, blocks * _READ_BLOCK_BYTES), Stream(self.gpu)
        function, arguments = self._library[_READ_MEMORY], struct("Reading", data=memory.address)

        def seconds(repeats: int) -> float:
            began = time.perf_counter()
            for _ in range(repeats):
                stream.launch(function, (blocks, 1), arguments)
            stream.wait()
            return (time.perf_counter() - began) / repeats

        once = seconds(1)
        repeats = max(1, min(50, int(0.03 / once)))
        return memory.size / min(seconds(repeats) for _ in range(3))
