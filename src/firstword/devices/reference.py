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
from firstword.step import CacheGroup, LogitEdits, Sample, StepPlan


def edited_logits(raw: Floats, edits: LogitEdits | None) -> Floats:
    """Specifies what a device's sampling stage makes of a row before it draws a token."""
    logits = raw.copy()
    if edits is None:
        return logits
    logits[edits.bias_ids] += edits.biases
    seen, penalty = logits[edits.seen_ids], edits.repetition_penalty
    seen = np.where(seen > 0, seen / penalty, seen * penalty)
    seen -= edits.seen_counts * edits.frequency_penalty
    logits[edits.seen_ids] = seen - np.sign(edits.seen_counts) * edits.presence_penalty
    if edits.mask.size:
        logits[np.unpackbits(edits.mask, count=len(logits), bitorder="little") == 0] = -np.inf
    logits[edits.banned_ids] = -np.inf
    without_ends = logits.copy()
    without_ends[edits.early_end_ids] = -np.inf
    return logits if without_ends.max() == -np.inf else without_ends


class ReferenceRunner(Runner):
    """Runs a graph in NumPy, with dequantized weights and with blocks of floats."""

    def __init__(
        self, graph: Graph, weights: Weights, groups: Sequence[CacheGroup], cpu: CpuDevice
    ) -> None:
        super().__init__(groups, cpu.limits.step_rows)
        self._graph, self._isa = graph, cpu.isa
        self._last_reader = {value: call for call in graph.calls for value in call.inputs}
        self._weights: dict[Weight, Floats] = {}
        self._weights.update(weights.vectors.items())
        self._weights.update((m, packed.to_floats()) for m, packed in weights.matrices.items())
        self._blocks: dict[tuple[LayerCache, int], Floats] = {}

    def run(self, plan: StepPlan) -> list[Sample]:
        """Draws tokens with the native sampler, so that a seed means the same on both backends."""
        rows = zip(self.outputs(plan), plan.draws, strict=True)
        return [Sample(*self._isa.sample(np.ascontiguousarray(row), draw)) for row, draw in rows]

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
        self._require_blocks(group, blocks)
        caches = members(self.groups[group], self._graph.caches)
        data = np.zeros((len(blocks), sum(cache.block_floats for cache in caches)), np.float32)
        for block, row in zip(blocks, data, strict=True):
            for cache, part in _by_layer(caches, row):
                part[:] = self._blocks.get((cache, block), 0)
        return data.view(np.uint8)

    def write_blocks(self, group: int, blocks: Sequence[int], data: Bytes) -> None:
        self._require_blocks(group, blocks)
        caches = members(self.groups[group], self._graph.caches)
        for block, row in zip(blocks, data.view(np.float32), strict=True):
            for cache, part in _by_layer(caches, row):
                self._blocks[cache, block] = part.copy()


def _by_layer(caches: Sequence[LayerCache], block: Floats) -> Iterator[tuple[LayerCache, Floats]]:
    for cache in caches:
        yield cache, block[: cache.block_floats]
        block = block[cache.block_floats :]


class ReferenceDevice(CpuDevice):
    """The NumPy backend. It has the CPU's limits and pool sizes, so that both schedule alike."""

    @property
    def name(self) -> str:
        return "reference backend"

    def scratch_bytes(self, graph: Graph) -> int:
        return super().scratch_bytes(graph) + 4 * graph.parameters

    def compile(self, graph: Graph, weights: Weights, groups: Sequence[CacheGroup]) -> Runner:
        return ReferenceRunner(graph, weights, groups, self)
