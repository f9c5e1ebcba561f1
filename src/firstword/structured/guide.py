"""Masks the tokens that would take an answer outside its grammar.

An answer passes through phases, such as reasoning, free text and tool calls. A grammar binds only
some of them, and a marker in the text leads from one phase to the next.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from firstword.errors import RequestError
from firstword.structured.vocabulary import GrammarVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_TAIL_BYTES = 256  # how much of a phase's latest text is kept, to find markers in
# Every step tokenizes the rest of the text that a grammar forces, so its length needs a limit.
MAX_FORCED_BYTES = 8192


@dataclass(frozen=True)
class Transition:
    """A marker that ends a phase, and the phase that follows it."""

    marker: bytes
    to: "Phase"
    at_start: bool = False  # the marker counts only if nothing but whitespace precedes it


@dataclass(frozen=True)
class Phase:
    """One part of an answer. Without a grammar it is free text, for which no mask is computed."""

    grammar: "LLMatcher | None" = None  # shared between requests, so only copies may advance
    transitions: Sequence[Transition] = ()
    banned: list[int] = field(default_factory=list)  # tokens that free text may not contain


class Guide:
    """Follows one answer through its phases, and says which tokens may come next."""

    def __init__(self, vocabulary: GrammarVocabulary, phase: Phase, nbytes: int) -> None:
        self._vocabulary = vocabulary
        self.nbytes = nbytes  # about how much each fork takes once it is used
        self.finished = False  # the grammar is complete, and nothing can follow
        self._enter(phase)

    def _enter(self, phase: Phase) -> None:
        self._phase, self._tail = phase, b""
        vars(self).pop("_matcher", None)

    @cached_property
    def _matcher(self) -> "LLMatcher | None":
        """The grammar is copied at its first use, so answers that wait share it."""
        return self._phase.grammar and self._phase.grammar.deep_copy()

    def fork(self) -> "Guide":
        """Returns an independent guide at the same position."""
        twin = copy.copy(self)
        if matcher := vars(self).get("_matcher"):
            twin._matcher = matcher.deep_copy()
        return twin

    def mask(self) -> bytes:
        """Gives a bit for each token that the grammar allows next. It is empty in free text."""
        if not self._matcher:
            return b""
        if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise RequestError(f"A grammar may force {MAX_FORCED_BYTES} bytes in a row at most.")
        mask = self._matcher.compute_bitmask()
        self._check(self._matcher)
        return mask

    def banned(self) -> list[int]:
        """Lists the few tokens that may not come next in free text."""
        if self._matcher:
            return []
        banned = list(self._phase.banned)
        # A marker must end where a token ends, or the rest of that token would escape the grammar.
        for transition in self._phase.transitions:
            for start, tokens in self._vocabulary.overshooting(transition.marker).items():
                if self._tail.endswith(start):
                    banned += tokens
        return banned

    def advance(self, token: int) -> None:
        """Moves past a sampled token, and into the next phase if the token completes a marker."""
        if self._matcher:
            self._matcher.consume_token(token)
            self._check(self._matcher)
        data, transitions = self._vocabulary.tokens[token], self._phase.transitions
        if token not in self._vocabulary.hidden or any(data in t.marker for t in transitions):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
        for transition in transitions:
            marker = transition.marker
            last = self._tail.lstrip() if transition.at_start else self._tail[-len(marker) :]
            if last == marker:
                return self._enter(transition.to)
        self.finished = bool(self._matcher and self._matcher.is_stopped())

    def forced(self) -> list[int]:
        """Returns the next tokens, for as long as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens() if self._matcher else []

    @staticmethod
    def _check(matcher: "LLMatcher") -> None:
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0][:200]
            raise RequestError(f"The grammar cannot go on from here: {reason}. Simplify it.")
