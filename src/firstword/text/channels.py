"""The messages that make up an answer in Harmony, the format of gpt-oss.

<|channel|>analysis<|message|>Reasoning.<|end|>
<|start|>assistant<|channel|>commentary<|message|>A preamble, which announces a call.<|end|>
<|start|>assistant<|channel|>final<|message|>The content.<|return|>

There are no line breaks between them, and the prompt ends with the first `<|start|>assistant`.
A message whose header names a function is a call, which `dialects/harmony.py` reads.
"""

from typing import Literal

from firstword.text.reader import Reader, Wait
from firstword.text.thinking import ANALYSIS

CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
_START, _RECIPIENT = "<|start|>", "to="
_CONTENT_TYPES = ("json", "code")  # these may come without <|constrain|>
_HEADER_PARTS = (_START, CHANNEL, CONSTRAIN, _RECIPIENT, MESSAGE, *_CONTENT_TYPES)
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Channels:
    """The headers that the grammar allows, and a reader that takes those and looser ones."""

    end = ANALYSIS.closer  # it ends a message, while <|return|> and <|call|> end the answer
    next_message = f"{_START}assistant"  # what follows `end`, before the next header
    markers = (_START, CHANNEL, CONSTRAIN, MESSAGE, end, "<|return|>", "<|call|>")
    preamble = f"{CHANNEL}commentary{MESSAGE}"  # the header of content that a call follows
    finals: tuple[str, ...] = tuple(  # the headers of the content that ends the answer
        f"{CHANNEL}final{kind}{MESSAGE}"
        for kind in ("", " json", f" {CONSTRAIN}json", f" {CONSTRAIN}JSON")
    )
    to_function = f"{_RECIPIENT}functions."  # it opens a call, and the function's name follows
    no_reasoning = f"{ANALYSIS.opener}{end}{next_message}"  # an empty message of reasoning

    @staticmethod
    def effort(level: str) -> str:
        """Returns the nearest of the three levels of reasoning that the model was trained on."""
        return _EFFORTS.get(level, level)

    def read_header(self, reader: Reader) -> Wait[Literal["reasoning", "content", "call"]]:
        """Reads a header, and returns what its message is.

        It stops early after `to_function`, and before anything that cannot be part of a header.
        """
        channel = ""
        while True:
            start = reader.at
            part = yield from reader.accept(self.to_function, *_HEADER_PARTS)
            if part == self.to_function:
                return "call"
            if part == MESSAGE:
                break
            if part is None and reader.ended:
                yield from reader.skip()
                if any(map(reader.ends_within, _HEADER_PARTS)):  # the answer's end cut it short
                    reader.at = start = len(reader.text)
            if part is None or (part in _CONTENT_TYPES and not channel):
                reader.at = start
                break
            if part not in _CONTENT_TYPES:
                name = yield from reader.name()
                channel = name if part == CHANNEL else channel
        return "reasoning" if channel == "analysis" else "content"


CHANNELS = Channels()
