"""All the cache groups of one engine, as one memory that sequences enter and leave."""

from collections.abc import Iterable

from firstword.scheduling.caches import GroupGrant, make_managers
from firstword.scheduling.caches.manager import Lookup, common_hit
from firstword.scheduling.prefix import Prefix
from firstword.scheduling.prompt_logprobs import PromptLogprobCache
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS, CacheGroup

_MOST_LOGPROB_BLOCKS = 1 << 16


class CacheSet:
    def __init__(self, groups: list[CacheGroup], step_rows: int, grant: GroupGrant | None) -> None:
        self.managers = make_managers(groups, step_rows, grant)
        self.can_rewind = all(cache.can_rewind for cache in self.managers)
        most_blocks = max((group.num_blocks for group in groups), default=0)
        self.prompt_logprobs = PromptLogprobCache(min(most_blocks, _MOST_LOGPROB_BLOCKS))

    def find_prefix(self, sequence: Sequence, lookups: list[Lookup] | None = None) -> Prefix:
        """Finds the longest prefix hit, and restores any cached prompt log-probabilities.

        `lookups` replace those of the pools, to ask what the hit would be with more blocks.
        """
        self.prompt_logprobs.restore(sequence)
        matched = skippable = sequence.num_findable_blocks
        if sequence.needs_prompt_logprobs:
            known = len(sequence.prompt_logprobs)
            matched = min(matched, known // BLOCK_TOKENS)
            # The next log-probability comes from the logits of the token before it.
            skippable = (known - 1) // BLOCK_TOKENS
        lookups = lookups or [cache.pool.find for cache in self.managers]
        # The first group is the one that keeps the most of a sequence.
        matched = self.managers[0].find(sequence, matched, lookups[0]).length if lookups else 0
        length, hits = common_hit(self.managers, lookups, sequence, min(matched, skippable))
        return Prefix(length, hits, matched)

    def fits(self, sequence: Sequence, prefix: Prefix, without: Iterable[Sequence] = ()) -> bool:
        """Whether the sequence can be admitted, or could be if some running ones were gone."""
        gone = list(without)
        for cache, hit in zip(self.managers, prefix.hits, strict=True):
            references, kept = cache.pool.references, set(hit.blocks if gone else ())
            held = (block for other in gone for block in cache.blocks_of(other))
            freed = sum(references[block] == 1 and block not in kept for block in held)
            if not cache.pool.has_room(cache.blocks_needed(sequence, hit) - freed, hit.blocks):
                return False
        return True

    def takes_at_most(self, sequence: Sequence, prefix: Prefix, share: float) -> bool:
        """Whether admitting the sequence takes no more than this share of any pool."""
        pairs = zip(self.managers, prefix.hits, strict=True)
        return all(c.blocks_needed(sequence, hit) <= share * c.pool.size for c, hit in pairs)

    def attach(self, sequence: Sequence, prefix: Prefix, waiting: list[Sequence]) -> None:
        sequence.unshare()
        sequence.num_computed_tokens = prefix.length * BLOCK_TOKENS
        for cache, hit in zip(self.managers, prefix.hits, strict=True):
            cache.attach(sequence, hit)
            cache.plan_snapshots(sequence, prefix.matched, waiting)
        self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: Sequence, tokens: int) -> int:
        """Allocates blocks for a length of `tokens`, and returns the length that has room."""
        for cache in self.managers:
            tokens = cache.grow(sequence, tokens)
        return tokens

    def advance(self, sequence: Sequence, end: int) -> None:
        """Counts the tokens before `end` as computed, and publishes the blocks that this fills."""
        start, sequence.num_computed_tokens = sequence.num_computed_tokens, end
        sequence.num_redone_tokens = 0
        for cache in self.managers:
            cache.advance(sequence, start)
        self.prompt_logprobs.store(sequence, start, end)

    def release(self, sequence: Sequence) -> None:
        for cache in self.managers:
            cache.release(sequence)
        sequence.in_flight, sequence.num_computed_tokens = [], 0
        sequence.num_redone_tokens = 0
