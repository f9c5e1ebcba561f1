"""The CPU as a device."""

from collections.abc import Sequence

from firstword import hardware
from firstword.arrays import Bytes, Floats
from firstword.devices.cpu import _native, memory
from firstword.devices.cpu.isa import Isa
from firstword.devices.cpu.runner import CpuRunner
from firstword.devices.cpu.stages import STEP_ROWS, buffer_bytes, into_stages
from firstword.devices.device import Device, DeviceLimits, Runner
from firstword.devices.stages import place_values
from firstword.graph.caches import LayerCache
from firstword.graph.graph import Graph
from firstword.graph.packed import PackedMatrix, Weights
from firstword.graph.rewrites.lowering import lowered
from firstword.graph.rewrites.narrowing import narrowed
from firstword.step import CacheGroup

ThreadPool = _native.ThreadPool


class CpuDevice(Device):
    memory_kind = "host"
    narrows_steps = True
    limits = DeviceLimits(
        step_rows=STEP_ROWS,
        text_rows=_native.MAX_ROWS,
        head_dim=_native.MAX_HEAD_DIM,
        experts=_native.MAX_EXPERTS,
        state_dim=_native.MAX_STATE_DIM,
        filter_taps=_native.MAX_TAPS,
    )

    def __init__(self, isa: Isa, pool: ThreadPool) -> None:
        self.isa, self.pool = isa, pool

    @property
    def name(self) -> str:
        return f"{self.pool.threads} thread{'s' if self.pool.threads > 1 else ''}, {self.isa.name}"

    def free_bytes(self) -> int:
        return hardware.available_bytes()

    def cache_bytes(self, cache: LayerCache) -> int:
        return memory.cache_bytes(cache)

    def block_bytes(self, caches: Sequence[LayerCache]) -> int:
        return memory.block_stride(caches)

    def scratch_bytes(self, graph: Graph) -> int:
        """Counts all activations as floats, since the weights' formats are not known yet."""
        graph = lowered(graph, is_quantized=lambda _: False)
        stages = into_stages(graph)
        return place_values(stages, graph.output, buffer_bytes, self.limits.step_rows)[1]

    def compile(self, graph: Graph, weights: Weights, groups: Sequence[CacheGroup]) -> Runner:
        graph = narrowed(lowered(graph, weights.is_quantized))
        return CpuRunner(
            graph, weights, groups, isa=self.isa, pool=self.pool, step_rows=self.limits.step_rows
        )

    def pack(
        self, rows: Bytes, float_type: str, into: PackedMatrix, importance: Floats | None = None
    ) -> bool:
        """Packs rows of floats into a matrix of their shape. Returns whether they were finite."""
        return self.isa.pack(rows, float_type, into.layout, importance, into.panels)
