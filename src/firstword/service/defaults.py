"""What a model's own files say about sampling and stopping."""

import secrets
from dataclasses import dataclass, replace
from typing import Any

from firstword.checkpoint.settings import Settings
from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.sampling.sampler import Suppressed
from firstword.text.turn_ends import TurnEnds

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any]
    eos_ids: frozenset[int]
    chat_stops: tuple[str, ...]  # these strings end the answer to a chat, as EOS does
    suppressed: Suppressed

    @classmethod
    def read(
        cls,
        config: Settings,
        generation: Settings,
        *,
        tokenizer_eos: int | None,
        turn_ends: TurnEnds,
        vocab_size: int,
    ) -> "Defaults":
        sampling: dict[str, Any] = {key: generation.get(key, v) for key, v in _NEUTRAL.items()}
        if generation.get("do_sample") is False:
            sampling["temperature"] = 0.0
        try:
            SamplingParams(**sampling)
        except RequestError as cause:
            generation.refuse(str(cause))
        eos_ids = [tokenizer_eos, *turn_ends.ids]
        for settings in (config, generation):
            given = settings.get("eos_token_id")
            eos_ids += given if isinstance(given, list) else [given]
        suppressed = Suppressed(
            always=_listed_ids(generation, "suppress_tokens", vocab_size),
            at_start=_listed_ids(generation, "begin_suppress_tokens", vocab_size),
        )
        eos = frozenset(i for i in eos_ids if type(i) is int and 0 <= i < vocab_size)
        return cls(
            sampling=sampling, eos_ids=eos, chat_stops=turn_ends.texts, suppressed=suppressed
        )

    def fill(self, params: SamplingParams, reasoning_effort: str | None) -> SamplingParams:
        usual: dict[str, Any] = {"seed": secrets.randbits(63), "reasoning_effort": reasoning_effort}
        usual |= self.sampling
        missing = {key: value for key, value in usual.items() if getattr(params, key) is None}
        return replace(params, **missing)


def _listed_ids(settings: Settings, key: str, vocab_size: int) -> tuple[int, ...]:
    """Reads a list of token ids, and skips those outside the vocabulary, as transformers does."""
    ids = settings.get(key, [])
    if not isinstance(ids, list) or not all(type(token) is int for token in ids):
        settings.refuse(f"{key} is {ids!r:.40}; it must be a list of token ids.")
    return tuple(token for token in ids if 0 <= token < vocab_size)
