"""Sorts a model's text into reasoning, content and tool calls, as it arrives."""

import secrets
from dataclasses import dataclass, replace

from firstword.request import ToolCall
from firstword.structured.schema import Schema
from firstword.structured.tools import ToolUse
from firstword.text.detokenizer import start_of_partial
from firstword.text.dialects.dialect import Dialect
from firstword.text.reader import SPACE, MalformedError, Reader, Wait


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    label: str = ""  # follows the opener


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer may consist of."""

    thinking: Thinking | None = None
    starts_thinking: bool = False  # the prompt has the opener
    dialect: Dialect | None = None
    tools: ToolUse | None = None
    constrained: bool = False  # then the content is data, and markers in it are not ours

    @property
    def markers(self) -> tuple[str, ...]:
        own = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return own + (self.dialect.markers if self.dialect else ())


class Parser:
    """Appends to its three lists. Each of `calls` is the next part of a call's arguments."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[ToolCall] = []
        self.is_thinking = answer_format.starts_thinking
        self.finished = False  # it has made the one call that it may
        self._answer_format, self._reader = answer_format, Reader()
        self._schemas = (
            {t.name: t.schema for t in answer_format.tools.allowed} if answer_format.tools else {}
        )
        self._parallel = bool(answer_format.tools and answer_format.tools.parallel)
        self._lacks_arguments = False
        self._said = ""  # the end of the content
        self._steps = self._read()

    def feed(self, text: str) -> None:
        self._reader.text += text
        next(self._steps, None)

    def end(self) -> None:
        self._reader.ended = True
        next(self._steps, None)

    def open(self, name: str) -> Schema:
        if name not in self._schemas or (self.calls and not self._parallel):
            raise MalformedError
        self._close()
        index = self.calls[-1].index + 1 if self.calls else 0
        self.calls.append(ToolCall(index, f"call_{secrets.token_hex(12)}", name, ""))
        self._lacks_arguments = True
        return self._schemas[name]

    def write(self, arguments: str) -> None:
        if arguments:
            self.calls.append(replace(self.calls[-1], arguments=arguments))
            self._lacks_arguments = False

    def _close(self) -> None:
        if self._lacks_arguments:
            self.write("{}")

    def _read(self) -> Wait[None]:
        reader, answer_format, dialect = (
            self._reader,
            self._answer_format,
            self._answer_format.dialect,
        )
        if answer_format.thinking:
            yield from self._read_reasoning(answer_format.thinking)
        if dialect and (yield from reader.accept(dialect.opener)):
            yield from self._read_calls(dialect)
        elif dialect and dialect.bare:
            yield from self._read_calls(
                dialect, sure=bool(answer_format.tools and answer_format.tools.required)
            )
        markers = () if answer_format.constrained and not self.calls else answer_format.markers
        trim = SPACE if dialect and markers else ""
        while not self.finished:
            marker = yield from reader.until(markers, self._say, trim)
            if marker is None:
                return
            if any(start_of_partial(self._said, each) < len(self._said) for each in markers):
                self._say(" ")  # or the text around a dropped marker could join into one
            if dialect and marker == dialect.opener:
                yield from self._read_calls(dialect)

    def _say(self, text: str) -> None:
        self.content.append(text)
        self._said = (self._said + text)[-32:]

    def _read_reasoning(self, thinking: Thinking) -> Wait[None]:
        reader = self._reader
        if self.is_thinking or (yield from reader.accept(thinking.opener)):
            self.is_thinking = True
            yield from reader.accept(thinking.label, after="")
            yield from reader.skip()
            yield from reader.until([thinking.closer], self.reasoning.append, trim=SPACE)
            self.is_thinking = False
            yield from reader.skip("\n")

    def _read_calls(self, dialect: Dialect, sure: bool = True) -> Wait[None]:
        """Text that turns out to be no call is read again, as content. One cut short is not."""
        start, before = self._reader.at, len(self.calls)
        try:
            yield from dialect.read(self._reader, self)
            self._close()
        except MalformedError:
            if self._reader.ended and sure:
                self._reader.at = len(self._reader.text)
            elif len(self.calls) == before:
                self._reader.at = start
                return
        self.finished = not self._parallel
        yield from self._reader.skip()


def whole_calls(parts: list[ToolCall]) -> list[ToolCall]:
    """Joins the parts of each call."""
    grouped: dict[int, list[ToolCall]] = {}
    for part in parts:
        grouped.setdefault(part.index, []).append(part)
    return [
        replace(own[0], arguments="".join(part.arguments for part in own))
        for own in grouped.values()
    ]
