"""The states of recurrent layers. A state cannot be rewound, so a prefix hit needs a snapshot.

A snapshot costs no copy. When a chunk ends at a block's edge, the sequence publishes its state
under that block's hash, and its next step reads from there and writes to a new state.

A step with draft tokens writes to a new state too. If one of them is wrong, the sequence goes back
to the state that the step read, and computes the accepted tokens again.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field

from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.caches.manager import CacheManager, Hit, Lookup
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS, BlockTable

_SNAPSHOT_EVERY_TOKENS = 1024  # in a prompt, for the sake of one that is edited in its middle
_LEAST_SHARED_BLOCKS = 2
_MOST_BRANCHES = 4  # each costs a step
# The next turn may part from an answer a few tokens before its end, and so before its last edge.
_RECENT_SNAPSHOTS = 2


@dataclass(slots=True)
class _Held:
    # The state to write. Before it comes the one to read, if the next step must leave that intact.
    states: list[int]
    # The lengths at which to leave a lasting snapshot.
    planned: list[int] = field(default_factory=list)
    # The hashes of its latest other snapshots. Each is discarded when newer ones replace it.
    recent: list[bytes] = field(default_factory=list)


class StateCache(CacheManager):
    can_rewind = False

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self._held: dict[Sequence, _Held] = {}

    def find(self, sequence: Sequence, limit: int, lookup: Lookup) -> Hit:
        for length in range(limit, 0, -1):
            if (state := lookup(sequence.block_hash(length - 1))) is not None:
                return Hit(length, [state])
        return Hit(0, [])

    def blocks_needed(self, sequence: Sequence, hit: Hit) -> int:
        return 1

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        for state in hit.blocks:
            self.pool.acquire(state)
        self._held[sequence] = _Held([*hit.blocks, self.pool.allocate()])

    def plan_snapshots(self, sequence: Sequence, matched: int, waiting: Iterable[Sequence]) -> None:
        """Plans a snapshot wherever an earlier or a waiting prompt parts from this one."""
        if sequence.salt is None:
            return
        done = sequence.num_computed_tokens // BLOCK_TOKENS
        shared = {matched, *(_shared_blocks(sequence, other, done) for other in waiting)}
        branches = sorted(blocks for blocks in shared if blocks >= done + _LEAST_SHARED_BLOCKS)
        lengths = {blocks * BLOCK_TOKENS for blocks in branches[:_MOST_BRANCHES]}
        # A template that drops earlier reasoning also changes the last few tokens of the prompt.
        lengths.add((sequence.prompt_length // BLOCK_TOKENS - 1) * BLOCK_TOKENS)
        lengths.update(range(0, sequence.prompt_length, _SNAPSHOT_EVERY_TOKENS))
        if sequence.images:  # another question about them would part from this prompt there
            lengths.add(sequence.images[-1].end // BLOCK_TOKENS * BLOCK_TOKENS)
        ahead = (length for length in lengths if length > sequence.num_computed_tokens)
        self._held[sequence].planned = sorted(ahead)

    def grow(self, sequence: Sequence, tokens: int) -> int:
        return tokens

    def grow_for_drafts(self, sequence: Sequence, tokens: int) -> int:
        states = self._held[sequence].states
        if len(states) == 1:
            # Nobody should have to wait for a state because of a draft.
            if not self.pool.has_room(2):
                return len(sequence.tokens)
            states.append(self.pool.allocate())
        return tokens

    def chunk_limit(self, sequence: Sequence) -> int:
        planned = self._held[sequence].planned
        return planned[0] if planned else len(sequence.tokens)

    def cut_chunk(self, start: int, end: int) -> int:
        """Ends the chunk at a block's edge, since only there can it leave a snapshot."""
        edge = end - end % BLOCK_TOKENS
        return edge if edge > start else end

    def table(self, sequence: Sequence, start: int) -> BlockTable:
        states = self._held[sequence].states
        follows_chunk_in_flight = start > sequence.num_computed_tokens
        return states[-1] if follows_chunk_in_flight else states[0], states[-1]

    def advance(self, sequence: Sequence, start: int) -> None:
        held, end = self._held[sequence], sequence.num_computed_tokens
        if len(held.states) > 1:
            self.pool.release(held.states.pop(0))
        # With a further chunk in flight, the state is already being overwritten.
        if sequence.salt is None or end % BLOCK_TOKENS or sequence.in_flight:
            return
        lasting = held.planned[:1] == [end]
        if lasting:
            del held.planned[0]
        elif len(held.recent) == _RECENT_SNAPSHOTS:
            self.pool.discard(held.recent.pop(0))
        digest = sequence.block_hash(end // BLOCK_TOKENS - 1)
        if self.pool.find(digest) is None and self.pool.has_room():  # nobody is preempted for it
            held.states = [self.pool.publish(held.states[0], digest), self.pool.allocate()]
            if not lasting:
                held.recent.append(digest)

    def trim(self, sequence: Sequence) -> None:
        """Frees nothing: after a wrong draft token, the next step reuses the second state."""

    def release(self, sequence: Sequence) -> None:
        for state in self._held.pop(sequence).states:
            self.pool.release(state)

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return self._held[sequence].states


def _shared_blocks(a: Sequence, b: Sequence, at_least: int) -> int:
    """Counts the leading blocks that both could skip. It gives 0 unless they exceed `at_least`."""
    most = min(a.num_findable_blocks, b.num_findable_blocks)
    if b.salt != a.salt or most <= at_least or a.block_hash(at_least) != b.block_hash(at_least):
        return 0
    return bisect.bisect(range(most), False, key=lambda i: a.block_hash(i) != b.block_hash(i))
