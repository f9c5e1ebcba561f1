"""One answer in the making, as the scheduler sees it."""

import hashlib
from array import array
from dataclasses import dataclass, field, replace

from firstword.arrays import Floats
from firstword.images.layout import ImageSpan
from firstword.request import Logprob
from firstword.step import BLOCK_TOKENS, Draw


@dataclass(eq=False, slots=True)
class Sequence:
    """An answer's tokens, of which some are computed. Prefill and decode both close that gap."""

    tokens: list[int]
    salt: bytes | None = b""  # only equal salts share blocks; None shares nothing
    prompt_top: int | None = None  # it wants prompt log-probabilities with this many alternatives
    priority: int = 0  # a lower one goes first
    request: object = None  # the sequences of one request share its turn; None shares with nobody
    adapter: int = 0  # as in StepPlan; the salt must tell adapters apart too
    images: tuple[ImageSpan, ...] = ()

    prompt: list[int] = field(init=False)  # the choices of one prompt share this list
    prompt_length: int = field(init=False)
    arrival: int = 0
    is_running: bool = False  # it holds blocks; otherwise it waits, or has been removed
    num_computed_tokens: int = 0
    # Its last step could not keep these accepted tokens, so its next computes them again.
    num_redone_tokens: int = 0
    num_cached_tokens: int | None = None  # as found at its first admission
    # The blocks that it last seemed able to skip, and the hash whose arrival would add to them.
    expected_hit: tuple[int, bytes | None] | None = None
    # Its chunks in steps that have begun and not finished, oldest first.
    in_flight: list["Chunk"] = field(default_factory=list)
    # There is one for each prompt token so far. Nothing predicts the first token.
    prompt_logprobs: list[Logprob | None] = field(default_factory=lambda: [None])
    # What the tower has made of the spans that it is about to compute.
    image_vectors: dict[ImageSpan, Floats] = field(default_factory=dict)
    # A picture's number, and its place in the tower's queue.
    image_ticket: tuple[int, int] = (-1, 0)
    _hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt, self.prompt_length = self.tokens, len(self.tokens)

    def fork(self) -> "Sequence":
        """Returns another choice of this new prompt, which costs next to nothing while it waits."""
        return replace(self, in_flight=[], prompt_logprobs=[None], image_vectors={})

    def unshare(self) -> None:
        """Copies what it shares with its forks. That must happen before it gains a token."""
        if self.tokens is self.prompt:
            self.tokens, self._hashes = list(self.tokens), list(self._hashes)

    @property
    def num_pending_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_pending_tokens == 1 + self.num_redone_tokens

    @property
    def num_started_tokens(self) -> int:
        return self.in_flight[-1].end if self.in_flight else self.num_computed_tokens

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.prompt_top is not None and len(self.prompt_logprobs) < self.prompt_length

    @property
    def num_findable_blocks(self) -> int:
        """How many blocks the cache may supply. Logits are not cached, so one token must remain."""
        return 0 if self.salt is None else (len(self.tokens) - 1) // BLOCK_TOKENS

    def shareable_blocks(self, start: int, end: int) -> range:
        """The indexes of the blocks that become full, and so shareable, with tokens start:end."""
        return range(0) if self.salt is None else range(start // BLOCK_TOKENS, end // BLOCK_TOKENS)

    def block_hash(self, index: int) -> bytes:
        """The hash stands for the salt, and every token and image up to this full block's end."""
        while len(self._hashes) <= index:
            parent = self._hashes[-1] if self._hashes else _digest(b"salt:" + (self.salt or b""))
            start = len(self._hashes) * BLOCK_TOKENS
            tokens = array("i", self.tokens[start : start + BLOCK_TOKENS])
            spans = (s for s in self.images if start <= s.start < start + BLOCK_TOKENS)
            images = b"".join(span.start.to_bytes(4) + span.digest for span in spans)
            self._hashes.append(_digest(b"next:" + parent + tokens.tobytes() + images))
        return self._hashes[index]


@dataclass(eq=False, slots=True)
class Chunk:
    """A sequence's part of a step: its tokens start:end, and then any draft tokens."""

    sequence: Sequence
    start: int
    end: int
    draft_tokens: list[int] = field(default_factory=list)
    # They choose the next token, and one more after each draft token. A prompt's middle has none.
    draws: list[Draw] = field(default_factory=list)

    @property
    def reaches_end(self) -> bool:
        """Whether the logits of its last token predict a token that is not known yet."""
        return self.start < self.end == len(self.sequence.tokens)

    @property
    def prompt_logprob_positions(self) -> range:
        """The positions whose logits give a wanted log-probability of the next prompt token."""
        sequence = self.sequence
        if not sequence.needs_prompt_logprobs:
            return range(0)
        first = max(self.start, len(sequence.prompt_logprobs) - 1)
        return range(first, min(self.end, sequence.prompt_length - 1))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=32).digest()
