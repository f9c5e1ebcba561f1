"""Remembers prompts' log-probabilities, so that a request which wants them can still hit the cache.

A prefix hit skips the logits that they come from. They are therefore kept here under the hashes of
their blocks, whichever cache groups the model has.
"""

from collections import OrderedDict
from typing import NamedTuple

from firstword.request import Logprob
from firstword.scheduling.sequence import Sequence
from firstword.step import BLOCK_TOKENS


class _Entry(NamedTuple):
    top: int  # how many alternatives each token lists
    logprobs: list[Logprob | None]


class PromptLogprobCache:
    """An LRU cache of `max_blocks` blocks, or of the longest prompt so far if that has more.

    A pool of windows or states can have far fewer blocks than one prompt.
    """

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first

    def restore(self, sequence: Sequence) -> None:
        """Gives the sequence as many of the log-probabilities that it lacks as are known."""
        while sequence.needs_prompt_logprobs:
            index, have = divmod(len(sequence.prompt_logprobs), BLOCK_TOKENS)
            if index >= min(sequence.num_findable_blocks, sequence.prompt_length // BLOCK_TOKENS):
                return
            entry = self._entries.get(digest := sequence.block_hash(index))
            if entry is None or entry.top < (sequence.prompt_top or 0):
                return
            self._entries.move_to_end(digest)
            sequence.prompt_logprobs += entry.logprobs[have:]

    def store(self, sequence: Sequence, start: int, end: int) -> None:
        """Keeps the log-probabilities of the blocks that the tokens start:end fill."""
        if (top := sequence.prompt_top) is None:
            return
        for index in sequence.shareable_blocks(start, min(end, len(sequence.prompt_logprobs))):
            entry = self._entries.get(digest := sequence.block_hash(index))
            if entry is None or entry.top < top:
                first = index * BLOCK_TOKENS
                logprobs = sequence.prompt_logprobs[first : first + BLOCK_TOKENS]
                self._entries[digest] = _Entry(top, logprobs)
            self._entries.move_to_end(digest)
        if start < sequence.prompt_length <= end:
            # Drop a prompt's tail first: it is of no use without the head.
            for index in reversed(sequence.shareable_blocks(0, sequence.prompt_length)):
                if (digest := sequence.block_hash(index)) in self._entries:
                    self._entries.move_to_end(digest)
        self._max_blocks = max(self._max_blocks, sequence.prompt_length // BLOCK_TOKENS)
        while len(self._entries) > self._max_blocks:
            self._entries.popitem(last=False)
