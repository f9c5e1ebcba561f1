"""Drafts with a small model, which samples with the target's own noise."""

import bisect
import math
import time
from dataclasses import dataclass, field, replace

from firstword.devices.device import Runner
from firstword.errors import FirstwordError
from firstword.sampling.sampler import Sampler, require_finite
from firstword.scheduling.batch import Batch
from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.caches.full import FullCache
from firstword.scheduling.cost import CostModel, StepSize
from firstword.scheduling.sequence import Chunk, Sequence
from firstword.speculation.draft_states import DraftStates
from firstword.speculation.drafter import Acceptance, Draft, DraftBudget
from firstword.step import BLOCK_TOKENS, Draw, StepPlan, blocks_for

# A draft token's level of confidence is its probability under the draft model. One more level
# stands for a token that has not been drafted yet.
_EDGES = [math.log(probability) for probability in (0.15, 0.3, 0.5, 0.7, 0.9)]
_PRIORS = (0.3, 0.45, 0.55, 0.7, 0.8, 0.93, 0.65)
_NOT_YET_DRAFTED = len(_PRIORS) - 1
_LEAST_CATCH_UP_ROWS = 32
# Its timings may be from a busier moment, so after this many idle steps it tries one sequence.
_RETRY_STEPS = 64
# Reading a prompt must pay for itself within this many steps, plus as many as have gone by.
_LEAST_PAYBACK_STEPS = 32


@dataclass(eq=False)
class _Shadow:
    """The draft model's state for a sequence. Both hold the same list of tokens."""

    sequence: Sequence
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(_PRIORS))
    # The last draft tokens, as (position, token, level), and the position up to which they have KV.
    drafted: list[tuple[int, int, int]] = field(default_factory=list)
    fed_until: int = 0


@dataclass(eq=False)
class _Run:
    """One sequence's drafting within a step."""

    draft: Draft
    shadow: _Shadow
    sampler: Sampler
    chance: float = 1.0  # that all its draft tokens so far will be accepted


class ModelDrafter:
    def __init__(self, runner: Runner, max_context: int, vocab_sizes: tuple[int, int]) -> None:
        """`vocab_sizes` are the draft model's and the target's, which may differ by padding."""
        # Sliding-window layers keep every block here, so all cache groups can share one table.
        kv_blocks = (group.num_blocks for group in runner.groups if group.kind != "state")
        self.cache = FullCache(BlockPool(min(kv_blocks, default=blocks_for(max_context))))
        states = sum(group.num_blocks for group in runner.groups if group.kind == "state")
        self._states = DraftStates(states) if states else None
        self._runner, self._max_context = runner, max_context
        self._vocab_size, self._target_vocab_size = vocab_sizes
        self._cost = CostModel()
        self._shadows: dict[Sequence, _Shadow] = {}
        self._idle_steps = 0
        plan = replace(StepPlan.side_by_side(runner.groups, [[0]], 0, [0]), draws=[Draw()])
        for _ in range(4):  # without a first timing, a long prompt would make it look slow
            began = time.perf_counter()
            runner.run(plan)
            self._cost.observe(StepSize().plus(0, 1, 1), time.perf_counter() - began)

    def propose(self, drafts: list[Draft], budget: DraftBudget) -> None:
        runs = []
        for draft in drafts:
            shadow = self._shadow_of(draft.sequence)
            if self._states and not (shadow.sequence.is_running or self._states.has_room()):
                continue
            draft.room = min(draft.room, self._max_context - len(draft.sequence.tokens))
            runs.append(_Run(draft, shadow, draft.sampler))
        self._idle_steps += 1
        runs = self._promising(runs, budget)
        for run in runs:
            run.sampler = run.sampler.fork()
        runs = self._first_round(runs, budget)
        while runs := self._promising(runs, budget):
            batch, ready = Batch(), []
            for run in runs:
                sequence, at = run.shadow.sequence, run.shadow.fed_until
                chunk = Chunk(sequence, at, at, run.draft.tokens[-1:])
                if self._make_room(sequence, at + 1) and self._ask_for_token(run, chunk):
                    batch.add(chunk)
                    ready.append(run)
                    run.shadow.fed_until += 1
            runs = self._draft(ready, batch, budget)

    def forget(self, sequence: Sequence) -> None:
        shadow = self._shadows.pop(sequence, None)
        if shadow and shadow.sequence.is_running:
            self.cache.release(shadow.sequence)
            if self._states:
                self._states.release(shadow.sequence)

    def _shadow_of(self, sequence: Sequence) -> _Shadow:
        """Brings the shadow up to date: the KV of accepted draft tokens counts as computed.

        A recurrent state has not kept them, so it reads them again.
        """
        if sequence not in self._shadows:
            salt = None if self._states else sequence.salt  # it keeps no snapshots for prefix hits
            self._shadows[sequence] = _Shadow(Sequence(sequence.tokens, salt))
        shadow, tokens = self._shadows[sequence], sequence.tokens
        if not shadow.drafted:
            shadow.acceptance.relax()
        for position, token, level in shadow.drafted:
            if position >= len(tokens):
                break
            right = tokens[position] == token
            shadow.acceptance.observe(level, right)
            shadow.acceptance.observe(_NOT_YET_DRAFTED, right)
            if not right:
                break
            if not self._states and position < min(shadow.fed_until, len(tokens) - 1):
                self._advance(shadow.sequence, position + 1)
        shadow.drafted = []
        return shadow

    def _promising(self, runs: list[_Run], budget: DraftBudget) -> list[_Run]:
        """Keeps the runs that are worth another round, if the round is worth running at all."""
        # Each run's gain is the chance that one more draft token would be accepted.
        gains = {run: run.chance * run.shadow.acceptance.chances[_NOT_YET_DRAFTED] for run in runs}
        runs = [r for r in runs if len(r.draft.tokens) < r.draft.room and budget.is_worth(gains[r])]
        drafting_s = 0.0
        if self._idle_steps < _RETRY_STEPS:
            size, behind = StepSize(), 0.0
            for run in runs:
                sequence = run.draft.sequence
                size = size.plus(len(sequence.tokens), 1, 1)
                if not run.draft.tokens:
                    ahead = _LEAST_PAYBACK_STEPS + len(sequence.tokens) - sequence.prompt_length
                    behind += run.shadow.sequence.num_pending_tokens / ahead
            drafting_s = self._cost.predict_s(size._replace(rows=size.rows + int(behind)))
        else:
            runs = sorted(runs, key=lambda run: run.shadow.sequence.num_pending_tokens)[:1]
        total = sum(gains[run] for run in runs)
        return runs if runs and budget.is_worth(total, len(runs), drafting_s) else []

    def _first_round(self, runs: list[_Run], budget: DraftBudget) -> list[_Run]:
        """Feeds the draft model the tokens that it lacks. A long prompt takes several steps."""
        batch, ready = Batch(), []
        spare_s = min(budget.seconds, budget.limit_s - budget.seconds)
        for run in sorted(runs, key=lambda run: run.shadow.sequence.num_pending_tokens):
            sequence = run.shadow.sequence
            if not sequence.is_running:
                if self._states:
                    if not self._states.has_room():
                        continue
                    self._states.attach(sequence)
                hit = self.cache.find(sequence, sequence.num_findable_blocks, self.cache.pool.find)
                self.cache.attach(sequence, hit)
                sequence.is_running, sequence.num_computed_tokens = True, hit.length * BLOCK_TOKENS
            start = sequence.num_computed_tokens
            rows = min(sequence.num_pending_tokens, self._runner.step_rows - batch.size.rows)
            while (
                rows > _LEAST_CATCH_UP_ROWS
                and self._cost.predict_s(batch.size.plus(start, rows, 1)) > spare_s
            ):
                rows //= 2
            if rows and self._make_room(sequence, start + rows):
                batch.add(chunk := Chunk(sequence, start, start + rows))
                run.shadow.fed_until = start + rows
                if chunk.reaches_end and self._ask_for_token(run, chunk):
                    ready.append(run)
        ready = self._draft(ready, batch, budget)
        for chunk in batch.chunks:
            self._advance(chunk.sequence, chunk.end)
        return ready

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Allocates all the missing blocks, or else none, so that others can have them."""
        missing = blocks_for(tokens) - len(self.cache.blocks_of(sequence))
        return self.cache.pool.has_room(missing) and self.cache.grow(sequence, tokens) == tokens

    def _advance(self, sequence: Sequence, end: int) -> None:
        start, sequence.num_computed_tokens = sequence.num_computed_tokens, end
        self.cache.advance(sequence, start)

    def _draft(self, runs: list[_Run], batch: Batch, budget: DraftBudget) -> list[_Run]:
        """Runs the batch, which has a draw for each run. Returns the runs that go on."""
        if not batch.chunks:
            return []
        began, going = time.perf_counter(), []
        for run, sample in zip(runs, self._runner.run(self._plan(batch)), strict=True):
            try:
                require_finite(sample)
                run.sampler.accept(token := sample.token)
            except FirstwordError:  # a broken draft model costs only its drafts
                run.shadow.acceptance.observe(_NOT_YET_DRAFTED, False)
                continue
            level = bisect.bisect(_EDGES, sample.logprob)
            run.shadow.drafted.append((run.shadow.fed_until, token, level))
            run.chance *= run.shadow.acceptance.chances[level]
            if budget.is_worth(run.chance):
                budget.take(run.chance)
                run.draft.tokens.append(token)
                if not run.sampler.finished:
                    going.append(run)
        spent_s = time.perf_counter() - began
        self._cost.observe(batch.size, spent_s)
        self._idle_steps = 0
        budget.seconds += spent_s
        return going

    def _ask_for_token(self, run: _Run, chunk: Chunk) -> bool:
        """Gives the chunk the run's next draw. A grammar that fails is the target's to report."""
        try:
            draw = run.sampler.next_draw()
        except FirstwordError:
            return False
        chunk.draws = [draw._replace(top_logprobs=0, vocab_size=self._target_vocab_size)]
        return True

    def _plan(self, batch: Batch) -> StepPlan:
        """Plans a step, replacing any padding token that the draft model has no embedding for."""
        plan = batch.plan([self.cache] * len(self._runner.groups))
        tables = list(plan.tables)
        if self._states:  # their group comes last
            tables[-1] = [self._states.table(chunk) for chunk in batch.chunks]
        tokens = [min(token, self._vocab_size - 1) for token in plan.tokens]
        return replace(plan, tokens=tokens, tables=tables)
