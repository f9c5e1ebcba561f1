"""The blocks of sliding-window layers, which a sequence gives back as they leave the window."""

from dataclasses import dataclass

from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.caches.manager import CacheManager, Hit, Lookup
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS, WINDOW_SLACK_TOKENS, BlockTable, blocks_for


@dataclass(slots=True)
class _Held:
    first: int  # the index within the sequence of blocks[0]
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class WindowCache(CacheManager):
    """A sequence holds its window, and room for one step's rows ahead of it."""

    def __init__(self, pool: BlockPool, window: int, step_rows: int) -> None:
        super().__init__(pool)
        self._window, self._step_rows = window, step_rows
        self._held: dict[Sequence, _Held] = {}

    def _first_seen(self, position: int) -> int:
        """The index of the first block that a position attends to."""
        return max(0, position + 1 - self._window) // BLOCK_TOKENS

    def find(self, sequence: Sequence, limit: int, lookup: Lookup) -> Hit:
        """Searches backwards from the limit for a length whose whole window is cached."""
        length = limit
        found: list[int] = []
        while length - len(found) > self._first_seen(length * BLOCK_TOKENS):
            index = length - len(found) - 1
            if (block := lookup(sequence.block_hash(index))) is None:
                length, found = index, []
            else:
                found.append(block)
        return Hit(length, found[::-1])

    def blocks_needed(self, sequence: Sequence, hit: Hit) -> int:
        """Counts a whole window, so that the sequence is not preempted while it fills one."""
        first_held = (hit.length - len(hit.blocks)) * BLOCK_TOKENS
        reach = first_held + WINDOW_SLACK_TOKENS + self._window + self._step_rows + BLOCK_TOKENS
        wanted = blocks_for(min(len(sequence.tokens), reach)) - hit.length
        return min(wanted, self.pool.size - len(hit.blocks))

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        for block in hit.blocks:
            self.pool.acquire(block)
        self._held[sequence] = _Held(hit.length - len(hit.blocks), list(hit.blocks))

    def grow(self, sequence: Sequence, tokens: int) -> int:
        held = self._held[sequence]
        while held.end < blocks_for(min(tokens, sequence.num_computed_tokens + self._step_rows)):
            if not self.pool.has_room():
                return held.end * BLOCK_TOKENS
            held.blocks.append(self.pool.allocate())
        return tokens

    def chunk_limit(self, sequence: Sequence) -> int:
        """Keeps all the chunks in flight within the room that `grow` makes for one step."""
        return min(len(sequence.tokens), sequence.num_computed_tokens + self._step_rows)

    def table(self, sequence: Sequence, start: int) -> BlockTable:
        held = self._held[sequence]
        return [0] * held.first + held.blocks

    def advance(self, sequence: Sequence, start: int) -> None:
        held, end = self._held[sequence], sequence.num_computed_tokens
        for index in sequence.shareable_blocks(start, end):
            at = index - held.first
            held.blocks[at] = self.pool.publish(held.blocks[at], sequence.block_hash(index))
        while held.first < self._first_seen(end - WINDOW_SLACK_TOKENS):
            # Other requests branch off in a prompt or at an answer's end, seldom in its middle.
            in_answer = held.first * BLOCK_TOKENS >= sequence.prompt_length
            self.pool.release(held.blocks.pop(0), evict_first=in_answer)
            held.first += 1

    def trim(self, sequence: Sequence) -> None:
        held = self._held[sequence]
        while held.end > blocks_for(sequence.num_computed_tokens):
            self.pool.release(held.blocks.pop())

    def release(self, sequence: Sequence) -> None:
        for block in reversed(self._held.pop(sequence).blocks):
            self.pool.release(block)

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return self._held[sequence].blocks
