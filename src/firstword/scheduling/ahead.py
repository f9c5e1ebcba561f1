"""Prepares the next step while the kernels run, for the usual case that everybody just decodes."""

from dataclasses import replace
from typing import Self

from firstword.scheduling.batch import Batch
from firstword.scheduling.cost import StepSize
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Chunk
from firstword.step import BLOCK_TOKENS, BlockTable, Draw, StepPlan


class PreparedStep:
    """The step that the scheduler will choose if each sequence gains a token and nothing else.

    Preparing changes no state, so one that turns out wrong is simply dropped.
    """

    def __init__(self, scheduler: Scheduler, running: Batch, plan: StepPlan) -> None:
        self._scheduler = scheduler
        self._sequences = list(scheduler.running)
        chunks = [Chunk(chunk.sequence, chunk.end, chunk.end + 1) for chunk in running.chunks]
        size = StepSize()
        for chunk in chunks:
            size = size.plus(chunk.start, 1, 1)
        self.batch = Batch(chunks, size)
        self._tokens: list[int] = []
        self._draws: list[Draw] = []
        self._tables: list[list[BlockTable]] = [
            [cache.table(chunk.sequence, chunk.start) for chunk in chunks]
            for cache in scheduler.caches
        ]
        self._plan = replace(
            plan,
            tokens=self._tokens,
            positions=[chunk.start for chunk in chunks],
            tables=self._tables,
            draws=self._draws,
        )

    @classmethod
    def after(cls, running: Batch, plan: StepPlan, scheduler: Scheduler) -> Self | None:
        """Gives the step after a running one, if that has one row for every sequence's answer."""
        chunks = running.chunks
        if scheduler.waiting or scheduler.running != [chunk.sequence for chunk in chunks]:
            return None
        in_answers = all(c.draws and c.start >= c.sequence.prompt_length for c in chunks)
        has_a_row_each = len(plan.tokens) == len(chunks)
        return cls(scheduler, running, plan) if in_answers and has_a_row_each else None

    def begin(self) -> bool:
        """Takes the place of `Scheduler.schedule`. Returns False if that must decide after all."""
        scheduler = self._scheduler
        if scheduler.waiting or scheduler.running != self._sequences:
            return False
        for index, chunk in enumerate(self.batch.chunks):
            # At a block's edge, the last step has published a block and this one needs another.
            if chunk.start % BLOCK_TOKENS == 0:
                if scheduler.memory.grow(chunk.sequence, chunk.end) < chunk.end:
                    return False  # the blocks taken so far are those that `schedule` would take
                for tables, cache in zip(self._tables, scheduler.caches, strict=True):
                    tables[index] = cache.table(chunk.sequence, chunk.start)
        for chunk in self.batch.chunks:
            chunk.sequence.in_flight.append(chunk)
        return True

    def plan(self) -> StepPlan:
        """Completes the plan, once each chunk has its one draw."""
        for chunk in self.batch.chunks:
            self._tokens.append(chunk.sequence.tokens[-1])
            self._draws += chunk.draws
        return self._plan
