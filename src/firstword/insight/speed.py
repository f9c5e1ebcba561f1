"""Times a model's forward passes on random tokens, without the scheduler or text."""

import random
import statistics
import time
from dataclasses import dataclass, replace

from firstword.devices.device import Runner
from firstword.scheduling.cost import StepSize
from firstword.service.model import OpenModel
from firstword.step import BLOCK_TOKENS, Draw, StepPlan, blocks_for


@dataclass(frozen=True)
class Work:
    """Computing `tokens` more tokens for each of some sequences that are `depth` long."""

    decode: bool  # the tokens come one at a time; otherwise they are a prompt
    tokens: int
    sequences: int = 1
    depth: int = 0

    @property
    def name(self) -> str:
        name = "decode" if self.decode else f"prefill {self.tokens}"
        name += f", {self.sequences} sequences" if self.sequences > 1 else ""
        return name + (f" at depth {self.depth}" if self.depth else "")

    @property
    def kv_tokens(self) -> int:
        return self.sequences * blocks_for(self.depth + self.tokens) * BLOCK_TOKENS

    def chunks(self, step_rows: int) -> list[range]:
        """The positions that each step computes."""
        positions = range(self.depth, self.depth + self.tokens)
        size = 1 if self.decode else step_rows // self.sequences
        return [positions[first:][:size] for first in range(0, self.tokens, size)]

    def needs_logits(self, chunk: range) -> bool:
        return self.decode or chunk.stop == self.depth + self.tokens

    def plans(self, runner: Runner, vocab_size: int) -> list[StepPlan]:
        """Plans the steps. Their random tokens are seeded, since tokens choose the experts."""
        plans, generator = [], random.Random(0)
        for chunk in self.chunks(runner.step_rows):
            rows, count = len(chunk), self.sequences
            tokens = [generator.choices(range(vocab_size), k=rows) for _ in range(count)]
            last_rows = range(rows - 1, rows * count, rows) if self.needs_logits(chunk) else ()
            plans.append(StepPlan.side_by_side(runner.groups, tokens, chunk.start, last_rows))
        return plans

    def size(self, step_rows: int) -> StepSize:
        size = StepSize(steps=0)
        for chunk in self.chunks(step_rows):
            size = size.plus(chunk.start, len(chunk), self.needs_logits(chunk))
        return StepSize(len(self.chunks(step_rows)), *(self.sequences * each for each in size[1:]))


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median of the repeats
    seconds_by_operation: dict[str, float]  # their mean


class Stopwatch:
    def __init__(self, model: OpenModel, on_gpu: bool = False) -> None:
        """On a GPU the steps also take the likeliest tokens, so that no logits are downloaded."""
        self._on_gpu = on_gpu
        self._runner, self._vocab_size = model.runner, model.prompts.vocab_size
        self._filled = 0  # positions of the first sequence that hold real keys

    def time(self, work: Work, repeats: int) -> Timing:
        if work.depth and (work.sequences > 1 or self._filled < work.depth):
            self._run(Work(False, work.depth, work.sequences))
        self._run(Work(False, work.tokens, work.sequences, work.depth))  # touches its memory
        if self._on_gpu:  # the first steps of each size compile and capture their kernels
            self._run(work)
        self._filled = max(self._filled, work.depth)
        before = self._runner.seconds_by_operation()
        seconds = statistics.median(self._run(work) for _ in range(repeats))
        spent = {
            name: (total - before[name]) / repeats
            for name, total in self._runner.seconds_by_operation().items()
            if self._on_gpu or name != "sampling"  # without draws, that stage does nothing
        }
        return Timing(seconds, spent)

    def _run(self, work: Work) -> float:
        plans = work.plans(self._runner, self._vocab_size)
        began = time.perf_counter()
        for plan in plans:
            if self._on_gpu:
                self._runner.run(replace(plan, draws=[Draw()] * len(plan.logit_rows)))
            else:
                for _ in self._runner.outputs(plan):
                    pass
        return time.perf_counter() - began
