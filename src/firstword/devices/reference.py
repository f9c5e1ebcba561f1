"""Runs each operation's NumPy reference: slow, and the specification that kernels must meet."""

from collections.abc import Iterator, Sequence

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.devices.cpu.device import CpuDevice
from firstword.devices.device import Runner
from firstword.graph.caches import LayerCache, members
from firstword.graph.graph import Graph
from firstword.graph.ops.base import ReferenceStep, Value
from firstword.graph.packed import Weights
from firstword.graph.weights import Weight
from firstword.step import CacheGroup, StepPlan


class ReferenceRunner(Runner):
    """Its weights are the floats that the packed ones stand for, and its blocks hold floats."""

    def __init__(
        self, graph: Graph, weights: Weights, groups: Sequence[CacheGroup], step_rows: int
    ) -> None:
        super().__init__(groups, step_rows)
        self._graph = graph
        self._last_reader = {value: call for call in graph.calls for value in call.inputs}
        self._weights: dict[Weight, Floats] = {}
        self._weights.update(weights.vectors.items())
        self._weights.update((m, packed.to_floats()) for m, packed in weights.matrices.items())
        self._blocks: dict[tuple[LayerCache, int], Floats] = {}

    def outputs(self, plan: StepPlan) -> Iterator[Floats]:
        step = ReferenceStep(plan, self._weights, self.groups, self._blocks)
        live: dict[Value, Floats] = {}
        for call in self._graph.calls:
            live[call.output] = call.op.reference(step, *(live[value] for value in call.inputs))
            for value in set(call.inputs) - {self._graph.output}:
                if self._last_reader[value] is call:
                    del live[value]
        return iter(live[self._graph.output] if self._graph.output else ())

    def read_blocks(self, group: int, blocks: Sequence[int]) -> Bytes:
        caches = members(self.groups[group], self._graph.caches)
        data = np.zeros((len(blocks), sum(cache.block_floats for cache in caches)), np.float32)
        for block, row in zip(blocks, data, strict=True):
            for cache, part in _by_layer(caches, row):
                part[:] = self._blocks.get((cache, block), 0)
        return data.view(np.uint8)

    def write_blocks(self, group: int, blocks: Sequence[int], data: Bytes) -> None:
        caches = members(self.groups[group], self._graph.caches)
        for block, row in zip(blocks, data.view(np.float32), strict=True):
            for cache, part in _by_layer(caches, row):
                self._blocks[cache, block] = part.copy()


def _by_layer(caches: Sequence[LayerCache], block: Floats) -> Iterator[tuple[LayerCache, Floats]]:
    for cache in caches:
        yield cache, block[: cache.block_floats]
        block = block[cache.block_floats :]


class ReferenceDevice(CpuDevice):
    """It keeps the CPU's limits and pool sizes, so that both schedule requests alike."""

    @property
    def name(self) -> str:
        return "reference backend"

    def scratch_bytes(self, graph: Graph) -> int:
        return super().scratch_bytes(graph) + 4 * graph.parameters

    def compile(self, graph: Graph, weights: Weights, groups: Sequence[CacheGroup]) -> Runner:
        return ReferenceRunner(graph, weights, groups, self.limits.step_rows)
