"""What the replies of OpenAI's routes share: usage, timings, log-probabilities and choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import ClassVar

from firstword.request import Logprob, Piece, PrefillProgress
from firstword.server.apis.openai.bodies import GenerationBody
from firstword.server.json_text import Json
from firstword.server.reply import Reply
from firstword.server.sse import DATA_EVENTS
from firstword.service.choosing import Served


class OpenAIReply(Reply):
    """The parts that all three generating routes write in the same way."""

    def __init__(self, served: Served, choices_per_prompt: int) -> None:
        super().__init__(choices_per_prompt)
        self._tokenizer = served.service.tokenizer

    def _timings(self) -> Json:
        """Returns the timings of the choice that began first, with the longest total time."""
        each = [result.timings for result in self.results]
        first = min(each, key=lambda timings: timings.ttft_s)
        return asdict(replace(first, total_s=max(timings.total_s for timings in each)))

    def _token_text(self, token: int) -> str:
        """Returns a token's text, or its escaped bytes if they are not whole characters."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _logprob_entries(self, logprobs: list[Logprob]) -> list[Callable[[], Json]]:
        """Returns a function for each token, so that `to_json` builds one entry at a time."""

        def entry(token: int, logprob: float) -> Json:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": self._token_text(token), "logprob": logprob, "bytes": data}

        def with_alternatives(each: Logprob) -> Json:
            top = [entry(*pair) for pair in each.top]
            return entry(each.token_id, each.logprob) | {"top_logprobs": top}

        return [partial(with_alternatives, each) for each in logprobs]


class ChoicesReply(OpenAIReply):
    """The reply of a chat or text completion, which is a list of choices in an envelope."""

    framing = DATA_EVENTS
    id_prefix: str
    whole_object: str  # the "object" field of a whole reply
    chunk_object: str  # the "object" field of a chunk
    no_text: ClassVar[Json]  # the fields of a chunk's choice that adds nothing to its answer

    def __init__(self, served: Served, body: GenerationBody) -> None:
        super().__init__(served, body.n or 1)
        self._wants_ids = body.return_token_ids
        self.wants_progress = bool(body.return_progress)
        self._wants_usage = body.stream_options and body.stream_options.include_usage
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": served.name,
            "system_fingerprint": served.fingerprint,
        }

    @abstractmethod
    def _choice(self, piece: Piece) -> Json:
        """Returns the choice for a piece that holds a whole answer."""

    @abstractmethod
    def _deltas(self, piece: Piece) -> list[Json]:
        """Returns one choice for each of the chunks that stream a piece."""

    def _prompt_fields(self, piece: Piece) -> Json:
        """Returns the fields that an answer's first piece adds to the envelope."""
        return {}

    def whole(self, pieces: list[Piece]) -> Json:
        pieces.sort(key=lambda piece: piece.choice)
        self.results = [piece.result for piece in pieces if piece.result]
        choices = [partial(self._choice, piece) for piece in pieces]
        fields = {"object": self.whole_object, "choices": choices, **self._totals()}
        return self._envelope | fields | self._prompt_fields(pieces[0])

    def chunks(self, piece: Piece) -> list[Json]:
        if isinstance(piece, PrefillProgress):
            return [self._progress_chunk(piece)]
        chunks = [self._chunk([delta]) for delta in self._deltas(piece)]
        if piece.prompt_token_ids and chunks:
            chunks[0] |= self._prompt_fields(piece)
        if piece.result:
            self.results.append(piece.result)
            chunks[-1]["timings"] = asdict(piece.result.timings)
        return chunks

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | self._totals()] if self._wants_usage else []

    def _progress_chunk(self, piece: PrefillProgress) -> Json:
        """Reports progress as llama.cpp does. Some clients need a choice in every chunk."""
        choice = {"index": piece.choice, **self.no_text, "logprobs": None, "finish_reason": None}
        progress = {
            "total": piece.total,
            "cache": piece.cached,
            "processed": piece.processed,
            "time_ms": round(1000 * piece.elapsed_s),
        }
        return self._chunk([choice]) | {"prompt_progress": progress}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk: Json = {**self._envelope, "object": self.chunk_object, "choices": choices}
        if self._wants_usage:
            chunk["usage"] = None
        return chunk

    def _totals(self) -> Json:
        counts = self.token_counts()
        usage = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.generated,
            "total_tokens": counts.prompt + counts.generated,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
            "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
        }
        return {"usage": usage, "timings": self._timings()}
