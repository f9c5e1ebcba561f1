"""Makes each answer's draws. A token depends only on logits, settings, history and seed."""

import copy
import hashlib
import math
import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from firstword.errors import EngineError
from firstword.request import Logprob, SamplingParams
from firstword.step import Draw, LogitEdits, Sample
from firstword.structured.guide import Guide

_NO_IDS = np.empty(0, np.int32)


class Suppressed(NamedTuple):
    """The tokens that a model's own files forbid."""

    always: tuple[int, ...] = ()
    at_start: tuple[int, ...] = ()  # as an answer's first token, unless a grammar leaves no other


_NONE_SUPPRESSED = Suppressed()


def require_finite(sample: Sample) -> None:
    if sample.token < 0 or not math.isfinite(sample.logprob):
        raise EngineError(
            "The model's logits are not finite. Its weights may be damaged, or may overflow."
        )


def as_logprob(sample: Sample) -> Logprob:
    require_finite(sample)
    return Logprob(sample.token, sample.logprob, tuple(sample.top))


class Sampler:
    """The state of one answer's sampling. Making a draw does not change it; `accept` does."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        eos_ids: Collection[int],
        guide: Guide | None = None,
        suppressed: Suppressed = _NONE_SUPPRESSED,
    ) -> None:
        """`params` must have the model's defaults and a seed filled in."""
        assert params.temperature is not None and params.top_p is not None
        top_k = min(max(params.top_k or 0, 0), 2**31 - 1)
        self._filters = params.temperature, top_k, params.top_p, params.min_p or 0.0
        self._eos_ids = np.array(list(eos_ids), np.int32)
        self._never_ids = np.array(suppressed.always, np.int32)
        self._not_first_ids = np.array(suppressed.at_start, np.int32)
        self._bias_ids = np.array(list(params.logit_bias), np.int32)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)
        self._repetition = params.repetition_penalty or 1.0
        self._penalized = bool(
            self._repetition != 1 or params.frequency_penalty or params.presence_penalty
        )
        self._begin(params, prompt, guide)

    def _begin(self, params: SamplingParams, prompt: Sequence[int], guide: Guide | None) -> None:
        assert params.seed is not None
        self.guide, self._params = guide, params
        self._seed, self._choice, self._position = params.seed % 2**64, 0, len(prompt)
        self._first_position, self._may_end_at = len(prompt), len(prompt) + params.min_tokens
        self._counts: dict[int, int] = {}  # how often the answer has used each token
        # These are the prompt's other tokens. Forks share the array, so it is never changed.
        self._prompt_only = np.fromiter(set(prompt if self._repetition != 1 else ()), np.int32)

    def for_prompt(
        self, params: SamplingParams, prompt: Sequence[int], guide: Guide | None
    ) -> "Sampler":
        """Returns a sampler that shares this one's biases. `params` may differ only in the seed."""
        twin = copy.copy(self)
        twin._begin(params, prompt, guide)
        return twin

    def fork(self) -> "Sampler":
        """Returns an independent copy that has the same noise ahead of it."""
        twin = copy.copy(self)
        twin._counts = dict(self._counts)
        twin.guide = self.guide and self.guide.fork()
        return twin

    def for_choice(self, choice: int) -> "Sampler":
        """Returns a copy with the noise of one of the request's `n` answers."""
        twin = self.fork()
        twin._choice = choice
        return twin

    @property
    def finished(self) -> bool:
        """Whether the answer's grammar is complete."""
        return self.guide is not None and self.guide.finished

    def next_draw(self) -> Draw:
        key = 0
        if self._params.temperature:  # a greedy draw has no noise
            stream = struct.pack("<QI", self._seed, self._choice) + self._position.to_bytes(8)
            key = int.from_bytes(hashlib.blake2b(stream, digest_size=8).digest())
        return Draw(*self._filters, key, top_logprobs=self._params.logprobs, edits=self._edits())

    def draws(self, draft_tokens: Sequence[int]) -> list[Draw]:
        """Gives the next draw, and one more after each draft token, as if those were accepted.

        The list ends early at a draft token that breaks or completes the grammar. If the grammar
        itself fails further on, that is raised only when the answer really gets there.
        """
        draws = [self.next_draw()]
        if draft_tokens:
            with suppress(Exception):
                ahead = self.fork()
                for token in draft_tokens:
                    ahead.accept(token)
                    if ahead.finished:
                        break
                    draws.append(ahead.next_draw())
        return draws

    def draws_ahead(self) -> list[Draw]:
        """Gives the draw after the next one, or none if that depends on the token in between."""
        if self._penalized or self.guide:
            return []
        ahead = copy.copy(self)
        ahead._position += 1
        return [ahead.next_draw()]

    def accept(self, token: int) -> None:
        self._position += 1
        if self._penalized:
            if token not in self._counts:
                self._prompt_only = self._prompt_only[self._prompt_only != token]
            self._counts[token] = self._counts.get(token, 0) + 1
        if self.guide:
            self.guide.advance(token)

    def _edits(self) -> LogitEdits | None:
        params, guide, used, unused = self._params, self.guide, self._counts, self._prompt_only
        banned = self._never_ids
        if guide:
            banned = np.concatenate([banned, np.array(guide.banned(), np.int32)])
        too_early = self._eos_ids if self._position < self._may_end_at else _NO_IDS
        if self._position == self._first_position and len(self._not_first_ids):
            too_early = np.union1d(too_early, self._not_first_ids)
        if not (used or len(unused) or params.logit_bias or len(too_early) or len(banned) or guide):
            return None
        counts = np.zeros(len(used) + len(unused), np.float32)
        counts[: len(used)] = np.fromiter(used.values(), np.float32)
        return LogitEdits(
            bias_ids=self._bias_ids,
            biases=self._biases,
            seen_ids=np.concatenate([np.fromiter(used, np.int32), unused]),
            seen_counts=counts,
            repetition_penalty=self._repetition,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            mask=np.frombuffer(guide.mask() if guide else b"", np.uint8),
            banned_ids=banned,
            early_end_ids=too_early,
        )
