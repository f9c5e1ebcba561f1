"""What chat and text completions share: the envelope, usage, timings and the order of chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from typing import Any

from firstword.request import Piece, Result
from firstword.server.schemas import Generation
from firstword.service.service import Service

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, service: Service, body: Generation) -> None:
        self.results: list[Result] = []
        self._tokenizer = service.tokenizer
        self._n, self._wants_ids = body.n or 1, body.return_token_ids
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

    def usage(self) -> Json:
        prompts = [result for result in self.results if result.choice % self._n == 0]
        prompt = sum(len(result.prompt_token_ids) for result in prompts)
        completion = sum(len(result.token_ids) for result in self.results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in prompts)},
        }

    def _totals(self) -> Json:
        """Timings are those of the choice that began first, up to the end of the last."""
        each = [result.timings for result in self.results]
        first = min(each, key=lambda timings: timings.ttft_s)
        timings = replace(first, total_s=max(timings.total_s for timings in each))
        return {"usage": self.usage(), "timings": asdict(timings)}

    def _spelling(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
