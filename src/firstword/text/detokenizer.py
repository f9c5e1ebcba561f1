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
        self.stopped = False

    def feed(self, new: str, may_stop: bool = True) -> str:
        text, searched = self._held + new, len(self._held)
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """Returns the text that is still held back. Call it when the answer has ended."""
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Returns where the text ends in an incomplete `stop`, or its length if it does not."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
