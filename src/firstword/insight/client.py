"""Times streamed requests to any OpenAI-compatible server."""

import http.client
import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from firstword.errors import FirstwordError

_TIMEOUT_S = 900
_KV_USED = re.compile(rb"^firstword_kv_used_bytes(?:\{.*\})? (\S+)$", re.MULTILINE)
# A server that is down, or that does not speak this API, can cause any of these.
_FAILURES = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError)


@dataclass
class TimedRequest:
    """The measurements of one request. Its moments are readings of `time.perf_counter`.

    `text_at` has the arrival of each chunk of text. Token counts come from the server's usage
    report, because a chunk may hold several tokens.
    """

    sent_at: float
    text_at: list[float] = field(default_factory=list)
    ended_at: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    @property
    def ttft_s(self) -> float:
        return (self.text_at[0] if self.text_at else self.ended_at) - self.sent_at

    @property
    def latency_s(self) -> float:
        return self.ended_at - self.sent_at

    @property
    def tpot_s(self) -> float:
        return (self.latency_s - self.ttft_s) / max(1, self.output_tokens - 1)


class Client:
    def __init__(self, url: str, api_key: str | None = None, chat: bool = False) -> None:
        try:
            self._url = urlsplit(url if "://" in url else f"http://{url}")
            valid = (
                self._url.scheme in ("http", "https") and self._url.hostname and self._url.port != 0
            )
        except ValueError:
            valid = False
        if not valid:
            raise FirstwordError(f"{url!r} is not a URL such as http://127.0.0.1:8000.")
        self._root = self._url.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._chat = chat

    @contextmanager
    def _open(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        with closing(
            kind(self._url.hostname or "", self._url.port, timeout=_TIMEOUT_S)
        ) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, self._root + path, data, self._headers)
            response = connection.getresponse()
            if response.status != 200:
                text = response.read(300).decode(errors="replace")
                raise ValueError(f"HTTP {response.status} {' '.join(text.split())}")
            yield response

    def first_model(self) -> str:
        try:
            with self._open("/v1/models") as response:
                return str(json.load(response)["data"][0]["id"])
        except _FAILURES as cause:
            raise FirstwordError(
                f"No model list from {self._url.hostname}: {cause}. Check --url and --api-key."
            ) from None

    def kv_used_bytes(self) -> float | None:
        """Sums the KV memory in use over a firstword server's models. Other servers give None."""
        with suppress(*_FAILURES), self._open("/metrics") as response:
            if b"\nfirstword_" in (metrics := response.read()):
                return math.fsum(map(float, _KV_USED.findall(metrics)))
        return None

    def complete(self, model: str, prompt: str | list[int], output_tokens: int) -> TimedRequest:
        body = {
            "model": model,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= (
            {"messages": [{"role": "user", "content": prompt}]}
            if self._chat
            else {"prompt": prompt}
        )
        request = TimedRequest(time.perf_counter())
        try:
            with self._open(
                "/v1/chat/completions" if self._chat else "/v1/completions", body
            ) as lines:
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _record_chunk(request, json.loads(line[5:]))
            if not request.output_tokens:
                raise ValueError("the stream ended without usage")
        except _FAILURES as cause:
            request.error = str(cause) or type(cause).__name__
        request.ended_at = time.perf_counter()
        return request


def _record_chunk(request: TimedRequest, chunk: Mapping[str, Any]) -> None:
    if chunk.get("error"):
        raise ValueError(json.dumps(chunk["error"])[:300])
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        if choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
            request.text_at.append(time.perf_counter())
    if usage := chunk.get("usage"):
        request.prompt_tokens = int(usage["prompt_tokens"])
        request.output_tokens = int(usage["completion_tokens"])
