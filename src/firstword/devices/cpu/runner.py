"""Runs a graph as one native call for each step, without the GIL."""

import time
from collections.abc import Callable, Iterator, Sequence

from firstword.arrays import Bytes, Floats
from firstword.devices.cpu import _native
from firstword.devices.cpu.binding import Binder
from firstword.devices.cpu.isa import Isa
from firstword.devices.cpu.memory import allocate_blocks, by_layer
from firstword.devices.cpu.stages import (
    HEAD_ROWS,
    buffer_bytes,
    buffer_shape,
    count_pieces,
    into_stages,
)
from firstword.devices.device import Pace, Runner, StageProfile
from firstword.devices.given import GivenBuffers
from firstword.devices.stages import label_of, place_values
from firstword.graph.caches import LayerCache, members
from firstword.graph.graph import Call, Graph
from firstword.graph.ops.base import Op, Value
from firstword.graph.ops.control import Given, HostCall, Narrow
from firstword.graph.packed import Weights
from firstword.hardware import reserve
from firstword.step import CacheGroup, Sample, StepPlan


class _Pause:
    """A place where the native program returns, so that a host call can run."""

    def __init__(self, op: HostCall, call: Call, binder: Binder) -> None:
        self.op, self.in_head, self.seconds = op, call.output.in_head, 0.0
        self._fanout = call.output.fanout
        self._inputs = [binder.floats(value) for value in call.inputs]
        self._output = binder.floats(call.output)

    def run(self, plan: StepPlan, tokens: int) -> None:
        began, rows = time.perf_counter(), tokens * self._fanout
        if rows:
            self.op.function(plan, [x[:rows] for x in self._inputs], self._output[:rows])
        self.seconds += time.perf_counter() - began


class CpuRunner(Runner):
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        groups: Sequence[CacheGroup],
        *,
        isa: Isa,
        pool: _native.ThreadPool,
        step_rows: int,
    ) -> None:
        """`graph` must be lowered."""
        super().__init__(groups, step_rows)
        self._threads, self.works_in_background = pool, pool.threads > 1
        self._pools: list[Bytes] = []
        layers: dict[LayerCache, Bytes] = {}
        for group in groups:
            caches = members(group, graph.caches)
            self._pools.append(allocate_blocks(caches, group.num_blocks))
            layers |= by_layer(caches, self._pools[-1])

        stages = into_stages(graph)
        offsets, scratch_bytes = place_values(stages, graph.output, buffer_bytes, step_rows)
        scratch = reserve(scratch_bytes)

        def buffer(value: Value) -> Bytes:
            rows, size = buffer_shape(value, step_rows)
            return scratch[offsets[value] :][: rows * size].reshape(rows, size)

        binder = Binder(weights, groups, buffer, layers.__getitem__)
        self._program = _native.Program(isa, pool, step_rows, HEAD_ROWS)
        for stage in stages:
            binder.write_stage(self._program, stage, count_pieces(stage, pool.threads))
        self._stages: list[tuple[str, Op | None]] = [
            (label_of(stage), stage[0].op)
            for stage in stages
            if not isinstance(stage[0].op, Given | HostCall | Narrow)
        ]
        self._given = GivenBuffers(graph, binder.floats)
        self._pauses: list[_Pause] = []
        self._narrowed_buffers: list[Bytes] = []
        self._wide_pauses = 0  # so many of the pauses come before the narrowing
        for call in graph.calls:
            if isinstance(call.op, HostCall):
                self._pauses.append(_Pause(call.op, call, binder))
            elif isinstance(call.op, Narrow):
                self._narrowed_buffers = [buffer(value) for value in call.inputs]
                self._wide_pauses = len(self._pauses)
        self._head_pauses = [pause for pause in self._pauses if pause.in_head]
        self._output_rows: list[Floats] = []
        if graph.output:
            self._program.start_stage(1)
            self._program.sample(binder.floats(graph.output))
            self._stages.append(("sampling", None))
            self._output_rows = list(binder.floats(graph.output))

    @property
    def waits_for_another_model(self) -> bool:
        return self._threads.is_taken

    def run(self, plan: StepPlan) -> list[Sample]:
        return self._samples(self._run_to_first_slice(plan))

    def start(self, plan: StepPlan) -> Callable[[], list[Sample]]:
        """The pool's other threads begin the step, and the caller joins them when it waits."""
        if self._pauses or self._narrows(plan) or not self.works_in_background:
            return super().start(plan)
        self._given.fill(plan)
        self._start_part(_native.Part.whole, plan, waits=False)

        def wait() -> list[Sample]:
            self._program.wait()
            return self._samples(plan)

        return wait

    def _samples(self, plan: StepPlan) -> list[Sample]:
        samples: list[Sample] = []
        for first in range(0, len(plan.logit_rows), HEAD_ROWS):
            if first:
                self._run_head(plan, first)
            samples += map(Sample._make, self._program.take_samples())
        return samples

    def outputs(self, plan: StepPlan) -> Iterator[Floats]:
        return self._output_slices(self._run_to_first_slice(plan))

    def outputs_in_pieces(self, plan: StepPlan, out: Floats, pace: Pace) -> Iterator[None]:
        self._given.fill(plan)
        self._run_part(_native.Part.none, plan, [])
        while not self._program.advance(pace.seconds_left):
            yield
        for first in range(0, len(out), HEAD_ROWS):
            if pace.seconds_left <= 0:
                yield
            self._run_head(plan, first)
            out[first : first + HEAD_ROWS] = self._output_rows[: len(out) - first]

    def _output_slices(self, plan: StepPlan) -> Iterator[Floats]:
        for first in range(0, len(plan.logit_rows), HEAD_ROWS):
            if first:
                self._run_head(plan, first)
            yield from self._output_rows[: len(plan.logit_rows) - first]

    def _run_to_first_slice(self, plan: StepPlan) -> StepPlan:
        """Runs the body, and the head on its first rows. Returns the plan that the head runs by."""
        self._given.fill(plan)
        if not self._narrows(plan):
            self._run_part(_native.Part.whole, plan, self._pauses)
            return plan
        self._run_part(_native.Part.wide, plan, self._pauses[: self._wide_pauses])
        if plan.logit_rows:
            rows, plan = plan.narrowed()
            for buffer in self._narrowed_buffers:
                buffer[: len(rows)] = buffer[rows]
            self._run_part(_native.Part.narrow, plan, self._pauses[self._wide_pauses :])
        return plan

    def _narrows(self, plan: StepPlan) -> bool:
        return bool(self._narrowed_buffers) and len(plan.logit_rows) < len(plan.tokens)

    def _run_part(self, part: _native.Part, plan: StepPlan, pauses: list[_Pause]) -> None:
        self._go_through(pauses, plan, self._start_part(part, plan, waits=True))

    def _start_part(self, part: _native.Part, plan: StepPlan, waits: bool) -> int:
        """Returns how many rows the head has in it."""
        head_rows = 0 if part in (_native.Part.wide, _native.Part.none) else HEAD_ROWS
        logit_rows, draws = plan.logit_rows[:head_rows], plan.draws[:head_rows]
        rows = plan.tokens, plan.positions, plan.row_offsets, plan.tables
        by_row = plan.token_types, plan.adapters, plan.rows_ahead
        self._program.run(*rows, logit_rows, draws, *by_row, part, waits)
        return len(logit_rows)

    def _run_head(self, plan: StepPlan, first: int) -> None:
        """Runs the head again, on the logit rows from `first` on."""
        logit_rows = plan.logit_rows[first : first + HEAD_ROWS]
        self._program.run_head(logit_rows, plan.draws[first : first + HEAD_ROWS])
        self._go_through(self._head_pauses, plan, len(logit_rows))

    def _go_through(self, pauses: list[_Pause], plan: StepPlan, head_rows: int) -> None:
        for pause in pauses:
            pause.run(plan, head_rows if pause.in_head else len(plan.tokens))
            self._program.resume()

    def read_blocks(self, group: int, blocks: Sequence[int]) -> Bytes:
        self._require_blocks(group, blocks)
        return self._pools[group][list(blocks)]

    def write_blocks(self, group: int, blocks: Sequence[int], data: Bytes) -> None:
        self._require_blocks(group, blocks)
        pool = self._pools[group]
        if data.shape != (len(blocks), pool.shape[1]):
            raise ValueError("The data does not fit these blocks.")
        pool[list(blocks)] = data

    def profile(self) -> list[StageProfile]:
        figures = self._program.stage_seconds(), self._program.stage_tiles()
        native = [
            StageProfile(*stage, seconds, tiles)
            for stage, seconds, tiles in zip(self._stages, *figures, strict=True)
        ]
        return native + [StageProfile(p.op.label, p.op, p.seconds, tiles=1) for p in self._pauses]
