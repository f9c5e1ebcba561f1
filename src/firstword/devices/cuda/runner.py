"""Runs a graph on a GPU. A step is a copy in, a few captured graphs, and a small copy out."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

import numpy as np

from firstword.arrays import Bytes, Floats
from firstword.devices.cuda.compiler import Kernel
from firstword.devices.cuda.driver import CaptureBrokenError, CapturedGraph, Gpu, Memory, Stream
from firstword.devices.cuda.launches import (
    STOP_CLOCK,
    Binder,
    Launcher,
    StepShape,
    spare_bytes,
)
from firstword.devices.cuda.library import KernelLibrary
from firstword.devices.cuda.memory import Buffers, Constants, Pools
from firstword.devices.cuda.stages import HEAD_ROWS, into_stages
from firstword.devices.cuda.step_data import BodyEncoder, Head, Words
from firstword.devices.cuda.structs import struct
from firstword.devices.cuda.tiles import AttentionKind, ProductTile
from firstword.devices.device import Runner, StageProfile
from firstword.devices.given import GivenBuffers
from firstword.devices.stages import label_of
from firstword.graph.graph import Call, Graph
from firstword.graph.ops.base import Op, Value
from firstword.graph.ops.control import Given, HostCall
from firstword.graph.packed import Weights
from firstword.step import CacheGroup, Sample, StepPlan

_LEAST_BUFFER_BYTES = 1 << 20


@dataclass
class _Segment:
    """Stages that run without the host, each with its place in the profile."""

    in_head: bool
    launchers: list[tuple[int, Launcher]] = field(default_factory=list)
    captured: dict[StepShape, CapturedGraph] = field(default_factory=dict)


@dataclass
class _Pause:
    """A host call between two segments. Its values cross through the host's memory."""

    in_head: bool
    op: HostCall
    call: Call
    seconds: float = 0.0


def _power_of_two(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


class CudaRunner(Runner):
    works_in_background = True

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        groups: Sequence[CacheGroup],
        *,
        gpu: Gpu,
        library: KernelLibrary,
        step_rows: int,
        only_tile: ProductTile | None = None,
    ) -> None:
        """`graph` must be lowered for the GPU. The self-check gives all products `only_tile`."""
        super().__init__(groups, step_rows)
        self._gpu, self._library, self._output = gpu, library, graph.output
        # Blocks are copied on a stream of their own, since any thread may ask during a step.
        self._stream, self._side_stream = Stream(gpu), Stream(gpu)
        stages = into_stages(graph, lambda matrix: weights.matrices[matrix].layout)
        self._buffers = Buffers(
            gpu,
            stages,
            graph.output,
            spare_bytes=spare_bytes(graph, step_rows),
            step_rows=step_rows,
        )
        self._pools = Pools(gpu, graph, groups)
        self._constants = Constants(gpu, self._stream, graph, weights)
        binder = Binder(gpu, self._constants, self._buffers, self._pools, only_tile)
        self.product_tiles = binder.product_tiles

        on_host = self._buffers.on_host
        self._given = GivenBuffers(graph, lambda value: on_host(value, step_rows)[:, : value.width])
        self._parts: list[_Segment | _Pause] = []
        self._stages: list[tuple[str, Op | None]] = []
        for stage in stages:
            op, in_head = stage[0].op, stage[0].output.in_head
            if isinstance(op, Given):
                self._upload(stage[0].output, step_rows)  # it starts out as zeros
                continue
            if isinstance(op, HostCall):
                self._parts.append(_Pause(in_head, op, stage[0]))
                continue
            last = self._parts[-1] if self._parts else None
            if not isinstance(last, _Segment) or last.in_head != in_head:
                self._parts.append(last := _Segment(in_head))
            last.launchers.append((len(self._stages), binder.bind(stage)))
            self._stages.append((label_of(stage), op))
        self._growing = growing = {
            name: Memory(gpu, _LEAST_BUFFER_BYTES) for name in ("body", "head", "results")
        }
        self._sampling = _Segment(in_head=True)
        if graph.output:
            launcher = binder.sampling(graph.output, lambda: growing["results"].address)
            self._sampling.launchers.append((len(self._stages), launcher))
            self._stages.append(("sampling", None))
        self._encoder = BodyEncoder(graph, groups, binder.task_lists, step_rows)

        self._clocks = Memory(gpu, 8 * len(self._stages))
        self._stream.upload(self._clocks.address, np.zeros(len(self._stages), np.int64))
        self._stream.wait()
        self._capturing = threading.Lock()  # another thread may ask for the profile
        self._blocks = [0] * len(self._stages)

    def kernels(self) -> set[Kernel]:
        """Every kernel that some step would launch."""
        found, kinds = {STOP_CLOCK}, get_args(AttentionKind)
        for segment in self._segments():
            most = HEAD_ROWS if segment.in_head else _power_of_two(self.step_rows)
            for shape in (StepShape(1 << power, kinds) for power in range(most.bit_length())):
                found |= {each.kernel for _, stage in segment.launchers for each in stage(shape)}
        return found

    def run(self, plan: StepPlan) -> list[Sample]:
        return self.start(plan)()

    def start(self, plan: StepPlan) -> Callable[[], list[Sample]]:
        if plan.draws and len(plan.draws) != len(self._logit_rows(plan)):
            raise ValueError("each logit row needs a draw, and the graph an output")
        try:
            self._run_body(plan)
            # The host prepares the first draws while the GPU is busy with the body.
            head = self._run_slice(plan, 0) if self._logit_rows(plan) else None
        except BaseException:
            self._stream.wait()  # the caller will give the step's blocks to others
            raise
        return partial(self._samples, plan, head)

    def _samples(self, plan: StepPlan, started: Head | None) -> list[Sample]:
        samples: list[Sample] = []
        for first in self._slices(plan):
            head = started if started and first == 0 else self._run_slice(plan, first)
            results = np.empty(head.result_words, np.int32)
            self._stream.download(results, self._growing["results"].address)
            samples += head.samples(results)
        self._stream.wait()
        return samples

    def outputs(self, plan: StepPlan) -> Iterator[Floats]:
        self._run_body(plan)
        self._stream.wait()
        return self._output_slices(plan)

    def _output_slices(self, plan: StepPlan) -> Iterator[Floats]:
        for first in self._slices(plan):
            self._run_slice(plan, first)
            yield from self._output_rows(min(HEAD_ROWS, len(plan.logit_rows) - first))

    def _output_rows(self, count: int) -> Floats:
        assert self._output
        return self._download(self._output, count)

    def _logit_rows(self, plan: StepPlan) -> Sequence[int]:
        return plan.logit_rows if self._output else ()

    def _slices(self, plan: StepPlan) -> range:
        return range(0, len(self._logit_rows(plan)), HEAD_ROWS)

    def _run_body(self, plan: StepPlan) -> None:
        body = self._encoder.encode(plan)
        self._send("body", body.words)
        for value, rows in self._given.fill(plan).items():
            self._upload(value, rows)
        self._run_parts(plan, len(plan.tokens), False, body.attention)

    def _run_slice(self, plan: StepPlan, first: int) -> Head:
        """Starts the head, and any draws, on the logit rows from `first` on."""
        assert self._output
        rows, draws = plan.logit_rows[first:][:HEAD_ROWS], plan.draws[first:][:HEAD_ROWS]
        head = Head(rows, draws, self._output.width, plan)
        self._reserve("results", 4 * head.result_words)
        self._send("head", head.words)
        self._run_parts(plan, len(rows), True, ())
        if draws:
            self._replay(self._sampling, StepShape(_power_of_two(len(rows))))
        return head

    def _run_parts(
        self, plan: StepPlan, rows: int, in_head: bool, attention: tuple[AttentionKind, ...]
    ) -> None:
        for part in self._parts:
            if part.in_head != in_head:
                continue
            if isinstance(part, _Segment):
                self._replay(part, StepShape(_power_of_two(rows), attention))
                continue
            self._stream.wait()
            began, output = time.perf_counter(), part.call.output
            inputs = [self._download(value, rows) for value in part.call.inputs]
            result = self._buffers.on_host(output, rows)
            part.op.function(plan, inputs, result[:, : output.width])
            self._upload(output, rows)
            part.seconds += time.perf_counter() - began

    def _upload(self, value: Value, tokens: int) -> None:
        self._stream.upload(self._buffers.address(value), self._buffers.on_host(value, tokens))

    def _download(self, value: Value, tokens: int) -> Floats:
        rows = self._buffers.on_host(value, tokens)
        self._stream.download(rows, self._buffers.address(value))
        return rows[:, : value.width]

    def _segments(self) -> list[_Segment]:
        return [part for part in (*self._parts, self._sampling) if isinstance(part, _Segment)]

    def _reserve(self, name: str, size: int) -> None:
        if size > self._growing[name].size:
            self._stream.wait()
            self._growing[name] = Memory(self._gpu, 2 * size)
            for segment in self._segments():  # their graphs hold the old address
                if segment.in_head == (name != "body"):
                    segment.captured.clear()

    def _send(self, name: str, words: Words) -> None:
        self._reserve(name, words.nbytes)
        self._stream.upload(self._growing[name].address, words)

    def _replay(self, segment: _Segment, shape: StepShape) -> None:
        if shape not in segment.captured:
            launch_all = partial(self._launch, segment, shape)
            try:
                with self._capturing:
                    segment.captured[shape] = self._stream.capture(launch_all)
            except CaptureBrokenError:  # the next step of this shape tries again
                return launch_all()
        self._stream.replay(segment.captured[shape])

    def _launch(self, segment: _Segment, shape: StepShape) -> None:
        step = self._growing["head" if segment.in_head else "body"].address
        previous = None
        for index, launcher in segment.launchers:
            clock = self._clocks.address + 8 * index
            for kernel, grid, arguments in launcher(shape):
                arguments.launch = struct("Launch", step=step, clock=clock, previous_clock=previous)
                self._stream.launch(self._library[kernel], grid, arguments)
                self._blocks[index], previous = grid[0] * grid[1], clock
        last = struct("Launch", step=step, previous_clock=previous)
        self._stream.launch(self._library[STOP_CLOCK], (1, 1), last)

    def _runs(self, group: int, blocks: Sequence[int], data: Bytes) -> Iterator[tuple[int, Bytes]]:
        """Yields the address and the data of each run of neighbouring blocks."""
        starts = [i for i in range(len(blocks)) if i == 0 or blocks[i] != blocks[i - 1] + 1]
        for start, end in zip(starts, [*starts[1:], len(blocks)], strict=False):
            address = self._pools.memory[group].address + blocks[start] * data.shape[1]
            yield address, data[start:end]

    def read_blocks(self, group: int, blocks: Sequence[int]) -> Bytes:
        self._require_blocks(group, blocks)
        data = np.empty((len(blocks), self._pools.block_bytes[group]), np.uint8)
        for address, rows in self._runs(group, blocks, data):
            self._side_stream.download(rows, address)
        return data

    def write_blocks(self, group: int, blocks: Sequence[int], data: Bytes) -> None:
        self._require_blocks(group, blocks)
        if data.shape != (len(blocks), self._pools.block_bytes[group]):
            raise ValueError("The data does not fit these blocks.")
        for address, rows in self._runs(group, blocks, np.ascontiguousarray(data, np.uint8)):
            self._side_stream.upload(address, rows)
        self._side_stream.wait()

    def profile(self) -> list[StageProfile]:
        nanoseconds = np.empty(len(self._stages), np.int64)
        with self._capturing:
            self._stream.download(nanoseconds, self._clocks.address)
        figures = zip(self._stages, (nanoseconds / 1e9).tolist(), self._blocks, strict=True)
        pauses = [part for part in self._parts if isinstance(part, _Pause)]
        return [StageProfile(*stage, seconds, blocks) for stage, seconds, blocks in figures] + [
            StageProfile(pause.op.label, pause.op, pause.seconds, tiles=1) for pause in pauses
        ]
