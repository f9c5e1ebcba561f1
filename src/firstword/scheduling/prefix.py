"""What the caches have of a prompt, and what other sequences are about to add to that."""

from typing import NamedTuple

from firstword.scheduling.caches.manager import Hit
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS


class Prefix(NamedTuple):
    """A sequence's prefix hit over all cache groups. Both lengths are in blocks."""

    length: int  # the sequence can skip this much
    hits: list[Hit]  # the blocks that it then takes from each cache group
    # An earlier sequence had this much in common with it. That is more than `length` where a
    # window or a snapshot is missing, or where log-probabilities need a block computed again.
    matched: int


class Upcoming:
    """The blocks that running sequences will publish next. Nobody else should compute them."""

    def __init__(self) -> None:
        self._fillers: dict[bytes, Sequence] = {}
        self._firsts: set[int] = set()  # the index of the first block of each run that was added

    def add(self, sequence: Sequence, start: int, end: int) -> None:
        filled = sequence.shareable_blocks(start, end)
        self._firsts.update(filled[:1])
        for index in filled:
            self._fillers[sequence.block_hash(index)] = sequence

    def add_next_block(self, sequence: Sequence) -> None:
        """Adds a prefilling sequence's work in flight, and the block after that."""
        end = min(len(sequence.tokens), sequence.num_started_tokens + BLOCK_TOKENS)
        self.add(sequence, sequence.num_computed_tokens, end)

    def filler_for(self, sequence: Sequence, prefix: Prefix) -> Sequence | None:
        """Finds a running sequence whose progress will give this one a longer hit."""
        # States alone keep no trace of a prompt between its snapshots, so a chunk that shares the
        # sequence's prefix may begin well past the match.
        unmatched = range(prefix.matched, sequence.num_findable_blocks)
        lacking = [index for index in (prefix.matched, *self._firsts) if index in unmatched]
        if prefix.length < prefix.matched and not sequence.needs_prompt_logprobs:
            lacking.append(prefix.matched - 1)  # its window or its snapshot
        for other in filter(None, (self._fillers.get(sequence.block_hash(i)) for i in lacking)):
            if not sequence.needs_prompt_logprobs:
                return other
            if other.prompt_top is not None and other.prompt_top >= (sequence.prompt_top or 0):
                return other
        return None
