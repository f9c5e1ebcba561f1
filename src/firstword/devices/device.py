"""The seam between the engine and the hardware."""

import copy
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from firstword.arrays import Bytes, Floats
from firstword.errors import ModelError
from firstword.graph.caches import Convolution, KVCache, LayerCache, Recurrence, StateSpace
from firstword.graph.graph import Graph
from firstword.graph.ops.base import Op
from firstword.graph.packed import Weights
from firstword.step import CacheGroup, Sample, StepPlan


@dataclass(frozen=True, kw_only=True)
class DeviceLimits:
    step_rows: int  # the most tokens that one step may compute
    text_rows: int  # how far `with_step_rows` can raise that
    head_dim: int
    experts: int
    state_dim: int  # of a recurrent state's keys and values
    filter_taps: int

    def check(self, graph: Graph, model: str) -> None:
        """Refuses a model that has a layer too large for the device's kernels."""
        sizes = [(len(call.matrices), self.experts, "number of experts") for call in graph.calls]
        for cache in graph.caches:
            if isinstance(cache, KVCache):
                sizes.append((cache.head_dim, self.head_dim, "head size"))
            elif isinstance(cache, Recurrence):
                state_dim = max(cache.key_dim, cache.value_dim)
                sizes.append((state_dim, self.state_dim, "recurrent head size"))
            elif isinstance(cache, StateSpace):
                state_dim = max(cache.head_dim, cache.state_dim)
                sizes.append((state_dim, self.state_dim, "recurrent head size"))
            if isinstance(cache, Recurrence | Convolution):
                sizes.append((cache.filter.taps, self.filter_taps, "convolution length"))
        for size, most, what in sizes:
            if size > most:
                raise ModelError(f"{model}: its {what} is {size}, but at most {most} is supported.")


class StageProfile(NamedTuple):
    label: str
    op: Op | None  # of the stage's first call; None for sampling
    seconds: float  # summed over all steps so far
    tiles: int  # the pieces of work that threads could share in the last step


class Pace:
    """Tells work that runs in pieces when its current piece is to end."""

    def __init__(self) -> None:
        self._deadline = 0.0

    def allow(self, seconds: float) -> None:
        self._deadline = time.perf_counter() + seconds

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.perf_counter()


class Runner(ABC):
    """Owns one model's weights, caches and scratch memory, and runs its steps.

    Only one thread may run steps. Blocks that no running step uses may be read and written from
    any thread.
    """

    steps_in_flight = 1  # how many steps it can work on at once
    works_in_background = False  # `start` hands a step to other threads or hardware, and returns
    restarts = 0  # how often it has lost the contents of its caches

    def __init__(self, groups: Sequence[CacheGroup], step_rows: int) -> None:
        self.groups, self.step_rows = groups, step_rows

    @property
    def waits_for_another_model(self) -> bool:
        """Whether `start` would first have to wait for a step of another model to end."""
        return False

    @abstractmethod
    def run(self, plan: StepPlan) -> list[Sample]:
        """Runs a step, whose last stage carries out the plan's draws. No logits come back."""

    def start(self, plan: StepPlan) -> Callable[[], list[Sample]]:
        """Begins `run`, and returns a function that waits for it. Steps finish in order."""
        return partial(self.run, plan)

    @abstractmethod
    def outputs(self, plan: StepPlan) -> Iterator[Floats]:
        """Runs a step that has no draws, and yields the graph's output for each logit row.

        A row is valid only until the next is taken.
        """

    def outputs_in_pieces(self, plan: StepPlan, out: Floats, pace: Pace) -> Iterator[None]:
        """Fills `out` as `outputs` would, and yields whenever a piece has had its time.

        The graph must make no host call. Only the CPU can stop within a step.
        """
        for row, values in zip(out, self.outputs(plan), strict=True):
            row[:] = values
        if pace.seconds_left <= 0:
            yield

    def step_seconds(self, elapsed_s: float) -> float:
        """Given the time since its start, says how long the latest step would take by itself."""
        return elapsed_s

    @abstractmethod
    def read_blocks(self, group: int, blocks: Sequence[int]) -> Bytes:
        """Copies out the blocks of a cache group as [block, byte], with all their layers."""

    @abstractmethod
    def write_blocks(self, group: int, blocks: Sequence[int], data: Bytes) -> None:
        """Fills blocks with what `read_blocks` gave for the same model, formats and rank layout."""

    def copy_blocks(
        self,
        source: "Runner",
        source_blocks: Sequence[Sequence[int]],
        own_blocks: Sequence[Sequence[int]],
        done: Callable[[int | None], None],
    ) -> None:
        """Fills its own blocks of each cache group from those of another replica.

        `done` is called later or at once, on any thread, with the bytes copied. It gets None if
        the runner loses its caches meanwhile.
        """
        copied_bytes = 0
        for group, (theirs, own) in enumerate(zip(source_blocks, own_blocks, strict=True)):
            data = source.read_blocks(group, theirs)
            self.write_blocks(group, own, data)
            copied_bytes += data.nbytes
        done(copied_bytes)

    def _require_blocks(self, group: int, blocks: Sequence[int]) -> None:
        if not all(0 <= block < self.groups[group].num_blocks for block in blocks):
            raise ValueError("The cache group has no such block.")

    def wait_until_ready(self) -> None:  # noqa: B027 (a local runner is always ready)
        """Waits through a restart, and then brings `restarts` up to date."""

    def profile(self) -> list[StageProfile]:
        return []

    def seconds_by_operation(self) -> dict[str, float]:
        """The time of all steps so far, summed by the stages' labels."""
        seconds: dict[str, float] = defaultdict(float)
        for stage in self.profile():
            seconds[stage.label] += stage.seconds
        return dict(seconds)


class Device(ABC):
    """Hardware with a kind of memory and some limits, which compiles graphs into runners."""

    memory_kind: str  # devices of one kind share one memory budget
    limits: DeviceLimits
    narrows_steps = False  # after the last write to a cache, it computes only the logit rows

    def with_step_rows(self, rows: int) -> Self:
        """Gives this device with room for larger steps, since an encoder needs a text in one."""
        device = copy.copy(self)
        device.limits = replace(self.limits, step_rows=rows)
        return device

    @property
    def has_own_memory(self) -> bool:
        """Whether it has memory that `compile` takes at once. The host's is taken when touched."""
        return self.memory_kind != "host"

    @property
    @abstractmethod
    def name(self) -> str:
        """The device as the start-up line describes it."""

    @abstractmethod
    def free_bytes(self) -> int:
        """The memory that the system would give out now. Untouched reservations count as free."""

    @abstractmethod
    def cache_bytes(self, cache: LayerCache) -> int:
        """The size of one layer's part of a block."""

    @abstractmethod
    def block_bytes(self, caches: Sequence[LayerCache]) -> int:
        """The memory that one block of a cache group with these layers takes, with any padding."""

    @abstractmethod
    def scratch_bytes(self, graph: Graph) -> int:
        """The memory that a runner of the graph needs besides its packed weights and caches."""

    @abstractmethod
    def compile(self, graph: Graph, weights: Weights, groups: Sequence[CacheGroup]) -> Runner:
        """Makes a runner. `groups` must cover the graph's caches, and may include unused ones."""
