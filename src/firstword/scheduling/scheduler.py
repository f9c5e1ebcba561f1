"""Decides which tokens each step computes, and which blocks hold them."""

import bisect
import itertools
from collections.abc import Iterable
from operator import attrgetter

from firstword.scheduling import prefix
from firstword.scheduling.batch import Batch, Chunk
from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.cost import CostModel, Load
from firstword.scheduling.sequence import Sequence, blocks_for
from firstword.step import BLOCK_TOKENS, MAX_STEP_ROWS

# Without a target, a step that also prefills may take this many times one that only decodes.
_DEFAULT_SLOWDOWN = 4
# Prefill gets this much of every step, however tight the target. So few rows are nearly free.
_LEAST_PREFILL_ROWS = 4
_ARRIVAL = attrgetter("arrival")


class Scheduler:
    """First come, first served. The oldest sequence is never preempted, so none starves.

    No sequence may grow past the size of the pool.
    """

    def __init__(
        self, blocks: int, tpot_target_s: float | None = None, max_rows: int = MAX_STEP_ROWS
    ) -> None:
        self.pool = BlockPool(blocks)
        self.cost = CostModel()
        self.waiting: list[Sequence] = []  # both by arrival
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self.just_preempted: list[Sequence] = []
        self.tpot_target_s, self._max_rows = tpot_target_s, max_rows
        self._arrivals = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence.blocks else self.waiting
        del queue[bisect.bisect_left(queue, sequence.arrival, key=_ARRIVAL)]
        # Release the tail first: other prompts are likelier to share the head.
        for block in reversed(sequence.blocks):
            self.pool.release(block)
        sequence.blocks = []
        sequence.num_computed_tokens = 0

    def schedule(self) -> Batch:
        self._grow_running()
        batch = Batch()
        prefilling = []
        for sequence in self.running:
            if sequence.num_pending_tokens == 1:
                batch.add(Chunk(sequence, sequence.num_computed_tokens, len(sequence.tokens)))
            else:
                prefilling.append(sequence)
        if prefilling or self.waiting:
            self._fill_with_prefill(batch, prefilling)
        return batch

    def record(self, chunk: Chunk, scores: Iterable[object] = ()) -> None:
        """The step has computed the chunk."""
        chunk.sequence.scores += scores
        prefix.advance(self.pool, chunk.sequence, chunk.end)

    def make_room(self, sequence: Sequence, guesses: int) -> int:
        """For how many guesses there are blocks. Nobody is preempted for a guess."""
        while (
            len(sequence.blocks) < blocks_for(len(sequence.tokens) + guesses)
            and self.pool.available()
        ):
            sequence.blocks.append(self.pool.allocate())
        return min(guesses, len(sequence.blocks) * BLOCK_TOKENS - len(sequence.tokens))

    def settle_guesses(self, sequence: Sequence) -> None:
        """The right guesses have joined the tokens. Only now may their blocks be published."""
        prefix.advance(
            self.pool, sequence, max(sequence.num_computed_tokens, len(sequence.tokens) - 1)
        )
        while len(sequence.blocks) > blocks_for(sequence.num_computed_tokens):
            self.pool.release(sequence.blocks.pop())

    def _grow_running(self) -> None:
        """Gives every running sequence room for all its tokens, at the cost of the newest."""
        self.just_preempted = []
        for sequence in self.running:  # preemption shortens the list from its end
            while sequence.blocks and len(sequence.blocks) * BLOCK_TOKENS < len(sequence.tokens):
                if self.pool.available():
                    sequence.blocks.append(self.pool.allocate())
                else:
                    newest = self.running[-1]
                    self.remove(newest)
                    bisect.insort(self.waiting, newest, key=_ARRIVAL)
                    self.just_preempted.append(newest)
                    self.num_preemptions += 1

    def _fill_with_prefill(self, batch: Batch, prefilling: list[Sequence]) -> None:
        decoding = batch.load
        # Blocks that this step will publish, and the alternatives that their scores will list.
        coming: dict[bytes, int] = {}

        def take(chunk: Chunk) -> bool:
            batch.add(chunk)
            sequence, top = chunk.sequence, chunk.sequence.score_top
            for index in prefix.filled_blocks(sequence, chunk.start, chunk.end):
                coming[sequence.block_hash(index)] = -1 if top is None else top
            return chunk.reaches_end

        for sequence in prefilling:
            chunk = self._largest_chunk(batch, decoding, sequence, sequence.num_computed_tokens)
            if chunk is None or not take(chunk):
                return
        # A copy, bounded so that a step's cost does not grow with the queue.
        for sequence in self.waiting[: self._max_rows - len(self.running)]:
            hit = prefix.find_prefix(self.pool, sequence)
            wanted = sequence.score_top if sequence.needs_scores else None
            if hit.next_hash in coming and coming[hit.next_hash] >= (
                -1 if wanted is None else wanted
            ):
                continue  # it will be a hit at the next step
            missing = blocks_for(len(sequence.tokens)) - len(hit.blocks)
            if missing > self.pool.available(keeping=hit.blocks):
                return
            chunk = self._largest_chunk(batch, decoding, sequence, len(hit.blocks) * BLOCK_TOKENS)
            if chunk is None:
                return
            self._admit(sequence, hit.blocks, missing)
            if not take(chunk):
                return

    def _admit(self, sequence: Sequence, found: list[int], missing: int) -> None:
        self.remove(sequence)
        prefix.attach(self.pool, sequence, found)
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        bisect.insort(self.running, sequence, key=_ARRIVAL)

    def _largest_chunk(
        self, batch: Batch, decoding: Load, sequence: Sequence, start: int
    ) -> Chunk | None:
        rows = min(len(sequence.tokens) - start, self._max_rows - batch.load.rows)
        if decoding.rows:
            budget_s = self.tpot_target_s or _DEFAULT_SLOWDOWN * self.cost.predict_s(decoding)

            def predict_s(count: int) -> float:
                return self.cost.predict_s(batch.load_with(Chunk(sequence, start, start + count)))

            # Do not trust the model far beyond what it has seen.
            trusted = min(rows, 2 * self.cost.most_rows_seen - batch.load.rows)
            fitting = bisect.bisect_right(range(1, trusted + 1), budget_s, key=predict_s)
            owed = _LEAST_PREFILL_ROWS - (batch.load.rows - decoding.rows)
            rows = min(rows, max(fitting, owed))
        return Chunk(sequence, start, start + rows) if rows > 0 else None
