"""The log line of a request. It has counts, times and reasons, and never a client's text."""

import logging
import re
import secrets
from dataclasses import asdict, dataclass
from urllib.parse import quote

log = logging.getLogger("firstword")

_USABLE_ID = re.compile(r"[\w.:/+=@|-]{1,128}", re.ASCII)


def request_id(given: str | None) -> str:
    """Takes the client's id, unless it could be mistaken for more of the line."""
    return given if given and _USABLE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"


@dataclass
class LogLine:
    request_id: str
    method: str
    path: str
    status: int = 0
    seconds: float = 0.0
    model: str | None = None
    texts: int | None = None  # how many were embedded or reranked
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    ttft_s: float | None = None  # from the request's arrival, so with any wait for its model
    error: str | None = None

    def write(self) -> None:
        """Logs the line as text, and attaches its `fields` for a formatter that writes JSON."""
        self.path = quote(self.path)[:100]
        parts = [f"{self.request_id} {self.method} {self.path} {self.status} {self.seconds:.2f} s"]
        if self.model is not None:
            parts.append(f"model {self.model}")
        if self.texts is not None:
            parts.append(f"{self.texts} texts, {self.prompt_tokens} tokens")
        if self.generated_tokens is not None:
            parts.append(f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached)")
            parts.append(f"{self.generated_tokens} generated")
        if self.ttft_s is not None:
            parts.append(f"TTFT {self.ttft_s:.3f} s")
        if self.error is not None:
            parts.append(f"error: {' '.join(self.error.split())}")
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        log.info("%s", ", ".join(parts), extra={"fields": fields})
