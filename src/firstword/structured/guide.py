"""Masks the tokens that would take an answer outside its grammar.

An answer passes through phases, such as reasoning, free text and tool calls. A grammar binds only
some of them, and a marker in the text leads from one phase to the next.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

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

    def __init__(self, vocabulary: GrammarVocabulary, phase: Phase) -> None:
        self._vocabulary = vocabulary
        self.finished = False  # the grammar is complete, and nothing can follow
        self._enter(phase)

    def _enter(self, phase: Phase) -> None:
        self._phase, self._tail = phase, b""
        self._matcher = phase.grammar and phase.grammar.deep_copy()

    def fork(self) -> "Guide":
        """Returns an independent guide at the same position."""
        twin = copy.copy(self)
        twin._matcher = self._matcher and self._matcher.deep_copy()
        return twin

    def restrict(self, logits: NDArray[np.float32]) -> None:
        """Sets the logit of every token that may not come next to minus infinity, in place."""
        if self._matcher:
            if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
                raise RequestError(
                    f"A grammar may force {MAX_FORCED_BYTES} bytes in a row at most."
                )
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            self._check(self._matcher)
            np.copyto(logits, -np.inf, where=allowed == 0)
            return
        logits[self._phase.banned] = -np.inf
        # A marker must end where a token ends, or the rest of that token would escape the grammar.
        for transition in self._phase.transitions:
            for start, tokens in self._vocabulary.overshooting(transition.marker).items():
                if self._tail.endswith(start):
                    logits[tokens] = -np.inf

    def advance(self, token: int) -> None:
        """Moves past a sampled token, and into the next phase if the token completes a marker."""
        if self._matcher:
            self._matcher.consume_token(token)
            self._check(self._matcher)
        data, transitions = self._vocabulary.tokens[token], self._phase.transitions
        if token not in self._vocabulary.hidden or any(data == t.marker for t in transitions):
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

    def count_possible(self, tokens: list[int]) -> int:
        """Returns how many of these draft tokens, from the first on, the grammar allows."""
        return self._matcher.validate_tokens(tokens) if self._matcher and tokens else len(tokens)

    @staticmethod
    def _check(matcher: "LLMatcher") -> None:
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0][:200]
            raise RequestError(f"The grammar cannot go on from here: {reason}. Simplify it.")
