"""What the scheduler asks of each cache group, and the prefix lookup over all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.sequence import Sequence
from firstword.step import BlockTable

# It gives the block that has a hash, if there is one.
Lookup = Callable[[bytes], int | None]


class Hit(NamedTuple):
    """A sequence may skip its first `length` blocks if it takes `blocks` from the pool.

    `blocks` stand for the last len(blocks) of those that it skips.
    """

    length: int
    blocks: list[int]


class CacheManager(ABC):
    """Keeps one cache group's pool, and the blocks that each running sequence holds in it."""

    can_rewind = True  # it can keep the first tokens of a step, and forget the others

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    @abstractmethod
    def find(self, sequence: Sequence, limit: int, lookup: Lookup) -> Hit:
        """Gives the longest hit of at most `limit` blocks. It changes nothing."""

    @abstractmethod
    def blocks_needed(self, sequence: Sequence, hit: Hit) -> int:
        """How many blocks must be available, besides the hit's, to admit the sequence."""

    @abstractmethod
    def attach(self, sequence: Sequence, hit: Hit) -> None:
        """Takes the hit's blocks for a sequence that is being admitted."""

    def plan_snapshots(  # noqa: B027 (most kinds of cache need none)
        self, sequence: Sequence, matched: int, waiting: Iterable[Sequence]
    ) -> None:
        """Learns that an admitted sequence shares `matched` blocks with an earlier one."""

    @abstractmethod
    def grow(self, sequence: Sequence, tokens: int) -> int:
        """Allocates for a step towards a length of `tokens`. Returns the length that has room."""

    def grow_for_drafts(self, sequence: Sequence, tokens: int) -> int:
        """Like `grow`, where the tokens past the sequence's own may turn out wrong."""
        return self.grow(sequence, tokens)

    def chunk_limit(self, sequence: Sequence) -> int:
        """The position at which the sequence's next chunk must end at the latest."""
        return len(sequence.tokens)

    def cut_chunk(self, start: int, end: int) -> int:
        """Gives the best end, up to `end`, for a chunk that the step has no more room for."""
        return end

    @abstractmethod
    def table(self, sequence: Sequence, start: int) -> BlockTable:
        """The block table for a chunk from `start` on. Later changes must not alter it."""

    @abstractmethod
    def advance(self, sequence: Sequence, start: int) -> None:
        """Publishes what the tokens from `start` up to `num_computed_tokens` have filled."""

    @abstractmethod
    def trim(self, sequence: Sequence) -> None:
        """Gives back the room that was made for draft tokens which turned out wrong."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Gives back all the blocks of a running sequence."""

    @abstractmethod
    def blocks_of(self, sequence: Sequence) -> list[int]:
        """The blocks that a running sequence holds."""


def common_hit(
    caches: list[CacheManager], lookups: list[Lookup], sequence: Sequence, limit: int
) -> tuple[int, list[Hit]]:
    """Finds the most blocks, up to `limit`, that every cache lets the sequence skip.

    A window or a snapshot that one cache has for some length says nothing of shorter lengths. So
    whenever a cache lowers the length, all are asked again.
    """
    while True:
        hits = [c.find(sequence, limit, lookup) for c, lookup in zip(caches, lookups, strict=True)]
        if all(hit.length == limit for hit in hits):
            return limit, hits
        limit = min(hit.length for hit in hits)
