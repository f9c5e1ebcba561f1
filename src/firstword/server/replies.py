"""What the routes' replies share: usage, timings and the framing of a stream."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from typing import Any

from firstword.request import Logprob, Piece, Result
from firstword.server.schemas import Generation
from firstword.service.service import Service

Json = dict[str, Any]


def to_json(value: Json) -> str:
    """In ASCII: some clients would split a stream's lines at U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class Reply(ABC):
    stream_end = ""

    def __init__(self, service: Service, choices: int) -> None:
        self.results: list[Result] = []
        self._tokenizer, self._n = service.tokenizer, choices

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Json:
        """Each piece is a whole answer."""

    @abstractmethod
    def chunks(self, piece: Piece) -> list[Json]: ...

    def first_chunks(self) -> list[Json]:
        return []

    def last_chunks(self) -> list[Json]:
        return []

    def failure_chunks(self, error: Json) -> list[Json]:
        return [error]

    def frame(self, chunk: Json) -> str:
        return f"data: {to_json(chunk)}\n\n"

    def usage(self) -> Json:
        prompts = [result for result in self.results if result.choice % self._n == 0]
        prompt = sum(len(result.prompt_token_ids) for result in prompts)
        completion = sum(len(result.token_ids) for result in self.results)
        reasoning = sum(result.reasoning_tokens for result in self.results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in prompts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _timings(self) -> Json:
        """Those of the choice that began first, up to the end of the last."""
        each = [result.timings for result in self.results]
        first = min(each, key=lambda timings: timings.ttft_s)
        return asdict(replace(first, total_s=max(timings.total_s for timings in each)))

    def _spelling(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _scores(self, logprobs: list[Logprob]) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": self._spelling(token), "logprob": logprob, "bytes": data}

        return [
            entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*t) for t in each.top]}
            for each in logprobs
        ]


class ChoicesReply(Reply):
    """Chat and text completions: a list of choices in an envelope."""

    stream_end = "data: [DONE]\n\n"
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, service: Service, body: Generation) -> None:
        super().__init__(service, body.n or 1)
        self._wants_ids = body.return_token_ids
        self._wants_usage = body.stream_options and body.stream_options.include_usage
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": service.name,
            "system_fingerprint": service.setup.fingerprint,
        }

    @abstractmethod
    def _choice(self, piece: Piece) -> Json:
        """A whole answer, given as one piece."""

    @abstractmethod
    def _deltas(self, piece: Piece) -> list[Json]:
        """The choices of the chunks that stream a piece."""

    def _prompt_fields(self, piece: Piece) -> Json:
        """What a first piece adds beside the choices."""
        return {}

    def whole(self, pieces: list[Piece]) -> Json:
        pieces.sort(key=lambda piece: piece.choice)
        self.results = [piece.result for piece in pieces if piece.result]
        choices = [self._choice(piece) for piece in pieces]
        fields = {"object": self.whole_kind, "choices": choices, **self._totals()}
        return self._envelope | fields | self._prompt_fields(pieces[0])

    def chunks(self, piece: Piece) -> list[Json]:
        chunks = [self._chunk([delta]) for delta in self._deltas(piece)]
        if piece.prompt_token_ids and chunks:
            chunks[0] |= self._prompt_fields(piece)
        if piece.result:
            self.results.append(piece.result)
            chunks[-1]["timings"] = asdict(piece.result.timings)
        return chunks

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | self._totals()] if self._wants_usage else []

    def _chunk(self, choices: list[Json]) -> Json:
        chunk: Json = {**self._envelope, "object": self.chunk_kind, "choices": choices}
        if self._wants_usage:
            chunk["usage"] = None
        return chunk

    def _totals(self) -> Json:
        return {"usage": self.usage(), "timings": self._timings()}
