"""Decides which tokens each step computes, and which blocks hold them."""

import bisect
import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from firstword.request import Logprob
from firstword.scheduling.batch import Batch
from firstword.scheduling.caches import GroupGrant, make_managers
from firstword.scheduling.caches.manager import Hit, common_hit
from firstword.scheduling.cost import CostModel, StepSize
from firstword.scheduling.prompt_logprobs import PromptLogprobCache
from firstword.scheduling.sequence import Chunk, Sequence
from firstword.step import BLOCK_TOKENS, CacheGroup, chunk_rows

# Without a target, a step that also prefills may take this many times one that only decodes.
DEFAULT_SLOWDOWN = 4
# Prefill gets this much of every step, however tight the target. So few rows are nearly free.
_LEAST_PREFILL_ROWS = 4
_MOST_LOGPROB_BLOCKS = 1 << 16
_ARRIVAL = attrgetter("arrival")


class _PrefillBudget(NamedTuple):
    """Bounds a step that prefills while somebody is decoding."""

    seconds: float
    least_rows: int


class Prefix(NamedTuple):
    """What the caches have of a sequence. Both lengths are in blocks."""

    length: int  # that it can skip
    hits: list[Hit]  # what that takes from each cache group
    # An earlier sequence had this much in common with it. That is more than `length` where a
    # window or a snapshot is missing, or where log-probabilities need a block computed again.
    matched: int


class _Upcoming:
    """The blocks that steps already planned will publish."""

    def __init__(self) -> None:
        self._fillers: dict[bytes, Sequence] = {}
        self._firsts: set[int] = set()  # the index of the first block that each chunk fills

    def add(self, chunk: Chunk) -> None:
        filled = chunk.sequence.shareable_blocks(chunk.start, chunk.end)
        self._firsts.update(filled[:1])
        for index in filled:
            self._fillers[chunk.sequence.block_hash(index)] = chunk.sequence

    def would_extend(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether the sequence will have a longer hit if it waits for those steps."""
        # States alone keep no trace of a prompt between its snapshots, so a chunk that shares the
        # sequence's prefix may begin well past the match.
        unmatched = range(prefix.matched, sequence.num_findable_blocks)
        lacking = [index for index in (prefix.matched, *self._firsts) if index in unmatched]
        if prefix.length < prefix.matched and not sequence.needs_prompt_logprobs:
            lacking.append(prefix.matched - 1)  # its window or its snapshot
        fillers = filter(None, (self._fillers.get(sequence.block_hash(i)) for i in lacking))
        if not sequence.needs_prompt_logprobs:
            return any(fillers)
        wanted = sequence.prompt_top or 0
        return any(other.prompt_top is not None and other.prompt_top >= wanted for other in fillers)


class Scheduler:
    """First come, first served. The oldest sequence is never preempted, so none starves.

    No sequence may grow past what the cache groups can hold.
    """

    def __init__(
        self,
        groups: list[CacheGroup],
        *,
        step_rows: int,
        tpot_target_s: float | None = None,
        pipeline_stages: int = 1,
        slowdown: float = DEFAULT_SLOWDOWN,
        grant: GroupGrant | None = None,
    ) -> None:
        self.groups, self.step_rows, self.tpot_target_s = groups, step_rows, tpot_target_s
        self._pipeline_stages, self._slowdown, self._grant = pipeline_stages, slowdown, grant
        self._chunk_rows = chunk_rows(step_rows, pipeline_stages)
        self.caches = make_managers(groups, step_rows, grant)
        most_blocks = max((group.num_blocks for group in groups), default=0)
        self.prompt_logprobs = PromptLogprobCache(min(most_blocks, _MOST_LOGPROB_BLOCKS))
        self.cost = CostModel()
        self.waiting: list[Sequence] = []  # both lists are ordered by arrival
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self.just_preempted: list[Sequence] = []
        self._arrivals = itertools.count()

    def start_over(self) -> None:
        """Sends every sequence back to wait, and forgets what the caches held."""
        while self.running:
            self._requeue(self.running[-1])
        self.caches = make_managers(self.groups, self.step_rows, self._grant)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence.is_running else self.waiting
        del queue[bisect.bisect_left(queue, sequence.arrival, key=_ARRIVAL)]
        if sequence.is_running:
            for cache in self.caches:
                cache.release(sequence)
        sequence.is_running, sequence.in_flight, sequence.num_computed_tokens = False, [], 0

    def schedule(self) -> Batch:
        self._grow_running()
        batch = Batch()
        prefilling = []
        # A pipeline needs as many steps as it has stages, to keep them all busy.
        most_decoding = -(-len(self.running) // self._pipeline_stages)
        for sequence in self.running:
            if sequence.num_pending_tokens > 1:
                prefilling.append(sequence)
            elif len(batch.chunks) < most_decoding and not sequence.in_flight:
                batch.add(Chunk(sequence, sequence.num_computed_tokens, len(sequence.tokens)))
        if prefilling or self.waiting:
            self._fill_with_prefill(batch, prefilling)
        for chunk in batch.chunks:
            chunk.sequence.in_flight.append(chunk)
        return batch

    def record(self, chunk: Chunk, prompt_logprobs: Iterable[Logprob] = ()) -> None:
        """Notes that a step has computed the chunk, but not yet its draft tokens."""
        chunk.sequence.in_flight.remove(chunk)
        chunk.sequence.prompt_logprobs += prompt_logprobs
        self._advance(chunk.sequence, chunk.end)

    def make_room(self, sequence: Sequence, draft_tokens: int) -> int:
        """Returns for how many draft tokens there are blocks. Nobody is preempted for them."""
        return self._grow(sequence, len(sequence.tokens) + draft_tokens) - len(sequence.tokens)

    def settle_drafts(self, sequence: Sequence) -> None:
        """Publishes the KV of the accepted draft tokens, once they have joined the sequence."""
        self._advance(sequence, max(sequence.num_computed_tokens, len(sequence.tokens) - 1))
        for cache in self.caches:
            cache.trim(sequence)

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """It also gives the sequence any cached prompt log-probabilities that it wants."""
        self.prompt_logprobs.restore(sequence)
        matched = skippable = sequence.num_findable_blocks
        if sequence.needs_prompt_logprobs:
            known = len(sequence.prompt_logprobs)
            matched = min(matched, known // BLOCK_TOKENS)
            # The next log-probability comes from the logits of the token before it.
            skippable = (known - 1) // BLOCK_TOKENS
        # The first group is the one that keeps the most of a sequence.
        matched = self.caches[0].find(sequence, matched).length if self.caches else 0
        length, hits = common_hit(self.caches, sequence, min(matched, skippable))
        return Prefix(length, hits, matched)

    def _advance(self, sequence: Sequence, end: int) -> None:
        start, sequence.num_computed_tokens = sequence.num_computed_tokens, end
        for cache in self.caches:
            cache.advance(sequence, start)
        self.prompt_logprobs.store(sequence, start, end)

    def _grow(self, sequence: Sequence, tokens: int) -> int:
        """Returns for how many of that many tokens there is room."""
        for cache in self.caches:
            tokens = cache.grow(sequence, tokens)
        return tokens

    def _grow_running(self) -> None:
        """Gives every running sequence room for all its tokens, at the cost of the newest."""
        self.just_preempted = []
        for sequence in self.running:  # preemption shortens the list from its end
            length = len(sequence.tokens)
            while sequence.is_running and self._grow(sequence, length) < length:
                self.just_preempted.append(self.running[-1])
                self._requeue(self.running[-1])
                self.num_preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        bisect.insort(self.waiting, sequence, key=_ARRIVAL)

    def _fill_with_prefill(self, batch: Batch, prefilling: list[Sequence]) -> None:
        """Continues the prompts that have begun, and then admits waiting ones, while rows last."""
        budget, upcoming = self._prefill_budget(batch.size), _Upcoming()
        if self._pipeline_stages > 1:
            for chunk in (chunk for sequence in self.running for chunk in sequence.in_flight):
                upcoming.add(chunk)
        for sequence in prefilling:
            if not self._add_chunk(batch, budget, upcoming, sequence):
                return
        # The copy is bounded, so that the cost of a step does not grow with the queue.
        for sequence in self.waiting[: self.step_rows - len(self.running)]:
            prefix = self.find_prefix(sequence)
            if upcoming.would_extend(sequence, prefix):
                continue
            start, hits = prefix.length * BLOCK_TOKENS, zip(self.caches, prefix.hits, strict=True)
            if not all(cache.fits(sequence, hit) for cache, hit in hits):
                return
            if not self._rows_that_fit(batch, budget, Chunk(sequence, start, len(sequence.tokens))):
                return
            self._admit(sequence, prefix)
            if not self._add_chunk(batch, budget, upcoming, sequence):
                return

    def _add_chunk(
        self, batch: Batch, budget: _PrefillBudget | None, upcoming: _Upcoming, sequence: Sequence
    ) -> bool:
        """Adds the sequence's next chunk. Returns whether the step has room for more."""
        start = sequence.num_started_tokens
        limit = min((c.chunk_limit(sequence) for c in self.caches), default=len(sequence.tokens))
        end = start + self._rows_that_fit(batch, budget, Chunk(sequence, start, limit))
        if end < limit:
            end = min((cache.cut_chunk(start, end) for cache in self.caches), default=end)
        if end > start:
            batch.add(Chunk(sequence, start, end))
            upcoming.add(batch.chunks[-1])
        return end == limit

    def _admit(self, sequence: Sequence, prefix: Prefix) -> None:
        self.remove(sequence)
        sequence.is_running, sequence.num_computed_tokens = True, prefix.length * BLOCK_TOKENS
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        bisect.insort(self.running, sequence, key=_ARRIVAL)
        for cache, hit in zip(self.caches, prefix.hits, strict=True):
            cache.attach(sequence, hit)
            others = itertools.islice(self.waiting, self.step_rows)
            cache.plan_snapshots(sequence, prefix.matched, others)
        self._grow(sequence, len(sequence.tokens))

    def _prefill_budget(self, decoding: StepSize) -> _PrefillBudget | None:
        """There is none if nobody is decoding."""
        least_rows = decoding.rows + _LEAST_PREFILL_ROWS
        if not decoding.rows:  # in a pipeline, those that decode in other steps wait for this one
            for sequence in self.running:
                if sequence.num_pending_tokens == 1:
                    decoding = decoding.plus(sequence.num_computed_tokens, 1, 1)
        if not decoding.rows:
            return None
        seconds = self.tpot_target_s or self._slowdown * self.cost.predict_s(decoding)
        return _PrefillBudget(seconds, least_rows)

    def _rows_that_fit(self, batch: Batch, budget: _PrefillBudget | None, wanted: Chunk) -> int:
        rows = min(wanted.end - wanted.start, self._chunk_rows, self.step_rows - batch.size.rows)
        if budget:

            def predict_s(count: int) -> float:
                chunk = Chunk(wanted.sequence, wanted.start, wanted.start + count)
                return self.cost.predict_s(batch.size_with(chunk))

            # Do not trust the cost model far beyond the steps that it has seen.
            trusted = min(rows, 2 * self.cost.most_rows_seen - batch.size.rows)
            fitting = bisect.bisect_right(range(1, trusted + 1), budget.seconds, key=predict_s)
            rows = min(rows, max(fitting, budget.least_rows - batch.size.rows))
        return max(rows, 0)
