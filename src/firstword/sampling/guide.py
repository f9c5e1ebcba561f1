"""Keeps an answer within its grammar, and knows where in the answer the grammar applies."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from firstword.errors import RequestError
from firstword.ops.interface import Floats

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from firstword.sampling.grammars import Vocabulary

_TAIL_BYTES = 256
MAX_FORCED_BYTES = 8192  # every step tokenizes what is left of them


@dataclass(frozen=True)
class Exit:
    marker: bytes
    to: "Stage"
    at_start: bool = False  # only with nothing but whitespace before it


@dataclass(frozen=True)
class Stage:
    """A part of an answer. Without a grammar it is free text, which costs no mask."""

    grammar: "LLMatcher | None" = None  # at its start; it is only ever copied
    exits: Sequence[Exit] = ()
    banned: list[int] = field(default_factory=list)


class Guide:
    def __init__(self, vocabulary: "Vocabulary", stage: Stage) -> None:
        self._vocabulary = vocabulary
        self.finished = False  # the grammar is complete, and nothing can follow
        self._enter(stage)

    def _enter(self, stage: Stage) -> None:
        self._stage, self._tail = stage, b""
        self._matcher = stage.grammar and stage.grammar.deep_copy()

    def fork(self) -> "Guide":
        twin = copy.copy(self)
        twin._matcher = self._matcher and self._matcher.deep_copy()
        return twin

    def restrict(self, logits: Floats) -> None:
        if self._matcher:
            if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
                raise RequestError(
                    f"A grammar may force {MAX_FORCED_BYTES} bytes in a row at most."
                )
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            self._check(self._matcher)
            np.copyto(logits, -np.inf, where=allowed == 0)
            return
        logits[self._stage.banned] = -np.inf
        # A marker must end with its token, or what follows it there would escape the grammar.
        for way in self._stage.exits:
            for start, tokens in self._vocabulary.overshooting(way.marker).items():
                if self._tail.endswith(start):
                    logits[tokens] = -np.inf

    def advance(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume_token(token)
            self._check(self._matcher)
        data, exits = self._vocabulary.tokens[token], self._stage.exits
        if token not in self._vocabulary.hidden or any(data == way.marker for way in exits):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
        for way in exits:
            last = self._tail.lstrip() if way.at_start else self._tail[-len(way.marker) :]
            if last == way.marker:
                return self._enter(way.to)
        self.finished = bool(self._matcher and self._matcher.is_stopped())

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def count_possible(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens) if self._matcher and tokens else len(tokens)

    @staticmethod
    def _check(matcher: "LLMatcher") -> None:
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0][:200]
            raise RequestError(f"The grammar cannot go on from here: {reason}. Simplify it.")
