"""Turns tokens into text as they arrive, and ends the text at the first stop string."""

import codecs
from collections.abc import Sequence

from firstword.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes tokens one by one. A character is held back until its last byte arrives."""

    def __init__(self, tokenizer: Tokenizer, show_control: bool = False) -> None:
        self._tokenizer = tokenizer
        self._hidden = () if show_control else tokenizer.control
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token: int) -> str:
        if token in self._hidden:
            return ""
        return self._decoder.decode(self._tokenizer.token_bytes(token))


class StopMatcher:
    """Passes text through, holding back whatever could be the start of a stop string.

    The stop that ends first wins, so the result does not depend on how the text is split.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        # Where in the held text each stop may still begin. No place is ruled out twice, so the
        # work is linear in the text, however nearly the stops match it.
        self._starts = [0] * len(stops)
        self.matched: str | None = None

    def feed(self, new: str, may_stop: bool = True) -> str:
        text, candidates = self._held + new, list(zip(self._stops, self._starts, strict=True))
        matches = [
            (start + len(stop), start)
            for stop, earliest in candidates
            if may_stop and (start := text.find(stop, earliest)) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.matched = text[start:end]
            self.release()
            return text[:start]
        starts = [start_of_partial(text, stop, earliest) for stop, earliest in candidates]
        safe = min(starts, default=len(text))
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def release(self) -> str:
        """Returns the text that is still held back. Call it when the answer has ended."""
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return held


def start_of_partial(text: str, stop: str, earliest: int = 0) -> int:
    """Returns where the text ends in an incomplete `stop`, or its length if it does not."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
