"""Logits to a token, as a pure function of the settings, the history, the seed and the position."""

import copy
import hashlib
import math
import struct
from array import array
from collections.abc import Callable, Collection, Sequence

import numpy as np

from firstword.arrays import Floats
from firstword.devices.cpu.isa import Isa
from firstword.errors import EngineError
from firstword.request import Logprob, SamplingParams
from firstword.structured.guide import Guide

_NOT_FINITE = "The model's logits are not finite. Its weights may be damaged, or may overflow."


def score(isa: Isa, logits: Floats, token: int, top: int) -> Logprob:
    logprob, likeliest = isa.logprobs(logits, token, top)
    if not math.isfinite(logprob):
        raise EngineError(_NOT_FINITE)
    return Logprob(token, logprob, tuple(likeliest))


class Sampler:
    """Draws one answer. `params` has the model's defaults and a seed filled in."""

    def __init__(
        self,
        isa: Isa,
        params: SamplingParams,
        prompt: Sequence[int],
        choice: int,
        eos_ids: Collection[int],
        guide: Guide | None = None,
    ) -> None:
        assert params.temperature is not None and params.top_p is not None
        assert params.seed is not None
        self._isa, self._params, self.guide = isa, params, guide
        top_k = min(max(params.top_k or 0, 0), 2**31 - 1)
        self._filters = params.temperature, top_k, params.top_p, params.min_p or 0.0
        self._stream = struct.pack("<QI", params.seed % 2**64, choice)
        self.watcher: Callable[[Floats, Floats], None] | None = None  # of raw and adjusted logits
        self._position = len(prompt)
        self._may_end_at = len(prompt) + params.min_tokens
        self._eos_ids = list(eos_ids)
        self._bias_ids = np.array(list(params.logit_bias), np.intp)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)

        self._repetition = params.repetition_penalty or 1.0
        self._penalized = bool(
            self._repetition != 1 or params.frequency_penalty or params.presence_penalty
        )
        # Each token seen so far, and how often the answer has used it.
        self._seen = array("q", dict.fromkeys(prompt) if self._repetition != 1 else ())
        self._counts = array("f", bytes(4 * len(self._seen)))
        self._slots = {token: slot for slot, token in enumerate(self._seen)}

    def fork(self) -> "Sampler":
        """A copy with the same noise ahead of it, for a drafter."""
        twin = copy.copy(self)
        twin._seen, twin._counts, twin._slots = self._seen[:], self._counts[:], dict(self._slots)
        twin.guide = self.guide and self.guide.fork()
        return twin

    @property
    def finished(self) -> bool:
        """The answer's grammar is complete."""
        return self.guide is not None and self.guide.finished

    def draw(self, logits: Floats) -> tuple[int, Logprob | None]:
        token, top = self.choose(logits), self._params.logprobs
        return token, None if top is None else score(self._isa, logits, token, top)

    def choose(self, logits: Floats) -> int:
        """The next token, which joins the history."""
        digest = hashlib.blake2b(self._stream + self._position.to_bytes(8), digest_size=8).digest()
        adjusted = self._adjusted(logits)
        if self.watcher:
            self.watcher(logits, adjusted)
        token = self._isa.sample(adjusted, *self._filters, int.from_bytes(digest))
        if token < 0:
            raise EngineError(_NOT_FINITE)
        self._position += 1
        if self._penalized:
            self._count(token)
        if self.guide:
            self.guide.advance(token)
        return token

    def _count(self, token: int) -> None:
        if token not in self._slots:
            self._slots[token] = len(self._seen)
            self._seen.append(token)
            self._counts.append(0)
        self._counts[self._slots[token]] += 1

    def _adjusted(self, raw: Floats) -> Floats:
        too_early = self._position < self._may_end_at
        if not (self._seen or self._params.logit_bias or too_early or self.guide):
            return raw
        logits = raw.copy()
        logits[self._bias_ids] += self._biases
        if self._seen:
            ids, counts = np.array(self._seen), np.array(self._counts)
            seen = logits[ids]
            seen = np.where(seen > 0, seen / self._repetition, seen * self._repetition)
            seen -= counts * self._params.frequency_penalty
            logits[ids] = seen - np.sign(counts) * self._params.presence_penalty
        if self.guide:
            if np.isnan(raw.max()):  # the mask could hide it
                raise EngineError(_NOT_FINITE)
            self.guide.restrict(logits)
        if too_early:
            ends, logits[self._eos_ids] = logits[self._eos_ids], -np.inf
            if self.guide and logits.max() == -np.inf:  # the grammar allows nothing else
                logits[self._eos_ids] = ends
        return logits
