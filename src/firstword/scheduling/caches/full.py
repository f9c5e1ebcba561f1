"""The blocks of layers that attend to every position. A sequence holds all of its blocks."""

from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.caches.manager import CacheManager, Hit, Lookup
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS, BlockTable, blocks_for


class FullCache(CacheManager):
    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self._held: dict[Sequence, list[int]] = {}

    def find(self, sequence: Sequence, limit: int, lookup: Lookup) -> Hit:
        blocks = []
        for index in range(limit):
            if (block := lookup(sequence.block_hash(index))) is None:
                break
            blocks.append(block)
        return Hit(len(blocks), blocks)

    def blocks_needed(self, sequence: Sequence, hit: Hit) -> int:
        return blocks_for(len(sequence.tokens)) - hit.length

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        for block in hit.blocks:
            self.pool.acquire(block)
        self._held[sequence] = list(hit.blocks)

    def grow(self, sequence: Sequence, tokens: int) -> int:
        blocks = self._held[sequence]
        while len(blocks) * BLOCK_TOKENS < tokens:
            if not self.pool.has_room():
                return len(blocks) * BLOCK_TOKENS
            blocks.append(self.pool.allocate())
        return tokens

    def table(self, sequence: Sequence, start: int) -> BlockTable:
        return tuple(self._held[sequence])

    def advance(self, sequence: Sequence, start: int) -> None:
        blocks = self._held[sequence]
        for index in sequence.shareable_blocks(start, sequence.num_computed_tokens):
            blocks[index] = self.pool.publish(blocks[index], sequence.block_hash(index))

    def trim(self, sequence: Sequence) -> None:
        blocks = self._held[sequence]
        while len(blocks) > blocks_for(sequence.num_computed_tokens):
            self.pool.release(blocks.pop())

    def release(self, sequence: Sequence) -> None:
        # Release the tail first: other prompts are likelier to share the head.
        for block in reversed(self._held.pop(sequence)):
            self.pool.release(block)

    def blocks_of(self, sequence: Sequence) -> list[int]:
        return self._held[sequence]
