"""Masks the tokens that would take an answer outside its grammar.

An answer passes through phases, such as reasoning, free text and tool calls. A grammar binds only
some of them, and a marker in the text leads from one phase to the next.
"""

import copy
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from firstword.errors import RequestError
from firstword.structured.vocabulary import GrammarVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_TAIL_BYTES = 256  # how much of a phase's latest text is kept, to find markers in
_MOST_TOKENS_OF_CHARACTER = 3  # a character that has begun is complete after this many more tokens
# Every step tokenizes the rest of the text that a grammar forces, so its length needs a limit.
MAX_FORCED_BYTES = 8192


@dataclass(frozen=True)
class Transition:
    """A marker that ends a phase, and the phase that follows it."""

    marker: bytes
    to: "Phase"
    at_start: bool = False  # the marker counts only if nothing but whitespace precedes it
    # This end of the marker belongs to the next phase. Such a marker is only a sign that a call has
    # begun, so it bans no token, and does not count if the rest of its last token is no call.
    shared: bytes = b""


@dataclass(frozen=True)
class Phase:
    """One part of an answer. Without a grammar it is free text, for which no mask is computed."""

    grammar: "LLMatcher | None" = None  # shared between requests, so only copies may advance
    transitions: Sequence[Transition] = ()
    banned: list[int] = field(default_factory=list)  # tokens that free text may not contain
    any_tokens: bool = False  # as in `Lark.document`; to ask for forced text would undo it
    after: "Phase | None" = None  # it follows as soon as the grammar could end
    out_of_budget: "Phase | None" = None  # it follows once reasoning has used its tokens

    @cached_property
    def openers(self) -> list[Transition]:
        """The transitions whose whole marker belongs to this phase, and so can ban tokens."""
        return [each for each in self.transitions if not each.shared]

    @cached_property
    def any_marker(self) -> re.Pattern[bytes]:
        return re.compile(b"|".join(re.escape(each.marker) for each in self.transitions) or b"(?!)")


class Guide:
    """Follows one answer through its phases, and says which tokens may come next."""

    def __init__(self, vocabulary: GrammarVocabulary, phase: Phase, nbytes: int) -> None:
        self._vocabulary = vocabulary
        self.nbytes = nbytes  # about how much each fork takes once it is used
        self.finished = False  # the grammar is complete, and nothing can follow
        self._budget: float = math.inf  # the tokens that reasoning may still use
        self._enter(phase)

    def _enter(self, phase: Phase, tail: bytes = b"") -> None:
        self._phase, self._tail = phase, tail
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

    def with_budget(self, tokens: int) -> "Guide":
        """Returns a guide that closes the reasoning after this many of its tokens."""
        twin = self.fork()
        twin._budget = tokens
        twin._enforce_budget()
        return twin

    def after_text(self, text: str) -> "Guide":
        """Returns the guide for the rest of a constrained answer that starts with this text."""
        twin, tokens = self.fork(), self._vocabulary(text.encode())
        if twin._matcher and not twin._matcher.consume_tokens(tokens):
            raise RequestError(
                "The final message cannot be continued into an answer that meets the constraint.",
                "messages",
            )
        twin._tail = text.encode()[-_TAIL_BYTES:]
        return twin

    def mask(self) -> bytes:
        """Gives a bit for each token that the grammar allows next. It is empty in free text."""
        if not self._matcher:
            return b""
        if not self._phase.any_tokens and len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise RequestError(f"A grammar may force {MAX_FORCED_BYTES} bytes in a row at most.")
        mask = self._matcher.compute_bitmask()
        self._check(self._matcher)
        return mask

    def banned(self) -> list[int]:
        """Lists the few tokens that may not come next, whatever the mask says."""
        banned, tokens = list(self._phase.banned), self._vocabulary.tokens
        # A token that goes on past a marker must suit the grammar that the marker leads to.
        for transition in self._phase.openers:
            marker, grammar = transition.marker, transition.to.grammar
            for start, found in self._vocabulary.overshooting(marker).items() if grammar else ():
                if self._ends_with(start, transition.at_start):
                    rests = ((start + tokens[token]).partition(marker)[2] for token in found)
                    fits = self._fitting(transition.to, rests)
                    banned += [token for token, fit in zip(found, fits, strict=True) if not fit]
        return banned

    def _ends_with(self, text: bytes, at_start: bool) -> bool:
        return self._tail.lstrip() == text if at_start else self._tail.endswith(text)

    def _fitting(self, phase: Phase, texts: Iterable[bytes]) -> list[bool]:
        """Returns whether the phase may start with each of the texts."""
        matcher, spell = phase.grammar and phase.grammar.deep_copy(), self._vocabulary.bytewise
        return [not matcher or matcher.validate_tokens(spell(text)) == len(text) for text in texts]

    def advance(self, token: int) -> None:
        """Moves past a sampled token, and into the next phase if the token ends this one."""
        phase, data = self._phase, self._vocabulary.tokens[token]
        if self._matcher:
            self._matcher.consume_token(token)
            self._check(self._matcher)
        if phase.out_of_budget:
            self._budget -= 1
        if token not in self._vocabulary.hidden or any(data in t.marker for t in phase.transitions):
            self._tail = self._tail[-_TAIL_BYTES:] + data
            self._follow_marker(new_bytes=len(data))
        if self._matcher and self._phase.after and self._matcher.is_accepting():
            self._enter(self._phase.after, tail=data)  # the token may have begun the next marker
        self._enforce_budget()
        self.finished = bool(self._matcher and self._matcher.is_stopped())

    def _follow_marker(self, new_bytes: int) -> None:
        """Takes the first transition whose marker ends within the tail's last bytes."""
        tail = self._tail
        if not self._phase.any_marker.search(tail):
            return
        for transition in self._phase.transitions:
            marker = transition.marker
            start = tail.find(marker, max(0, len(tail) - new_bytes - len(marker) + 1))
            if start < 0 or (transition.at_start and tail[:start].strip()):
                continue
            rest = transition.shared + tail[start + len(marker) :]
            if not rest or self._fitting(transition.to, [rest])[0]:
                self._enter(transition.to, tail=rest)
                if rest and self._matcher:
                    self._matcher.consume_tokens(self._vocabulary.bytewise(rest))
                return

    def _enforce_budget(self) -> None:
        """Closes reasoning that has used its tokens, though not in the middle of a character."""
        if (closing := self._phase.out_of_budget) and self._budget <= 0:
            is_between_characters = not self._tail[-4:].decode(errors="replace").endswith("\ufffd")
            if is_between_characters or self._budget <= -_MOST_TOKENS_OF_CHARACTER:
                self._enter(closing)

    def forced(self) -> list[int]:
        """Returns the next tokens, for as long as the grammar leaves no choice."""
        matcher = None if self._phase.any_tokens else self._matcher
        return matcher.compute_ff_tokens() if matcher else []

    @staticmethod
    def _check(matcher: "LLMatcher") -> None:
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0][:200]
            raise RequestError(f"The grammar cannot go on from here: {reason}. Simplify it.")
