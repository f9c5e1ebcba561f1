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
    """The markers that a model writes around its reasoning."""

    opener: str
    closer: str
    label: str = ""  # a word after the opener that is not part of the reasoning


@dataclass(frozen=True)
class AnswerFormat:
    """What one answer may consist of. The parser and the grammar both follow it."""

    thinking: Thinking | None = None
    starts_thinking: bool = False  # the prompt ends with the opener of the reasoning
    dialect: Dialect | None = None
    tools: ToolUse | None = None
    constrained: bool = False  # a grammar binds the content, so markers in it are plain data

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that give the answer its structure, and so are not content."""
        reasoning = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return reasoning + (self.dialect.markers if self.dialect else ())


class Parser:
    """Takes an answer's text through `feed`, and appends to `reasoning`, `content` and `calls`.

    Each entry of `calls` is the next part of a call's arguments; `whole_calls` joins them. `open`
    and `write` are for the dialect, as the protocol `Calls` describes.
    """

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[ToolCall] = []
        self.is_thinking = answer_format.starts_thinking
        self.finished = False  # the answer has made the only call that it is allowed
        self._answer_format, self._reader = answer_format, Reader()
        tools = answer_format.tools
        self._schemas = {tool.name: tool.schema for tool in tools.allowed} if tools else {}
        self._parallel = bool(tools and tools.parallel)
        self._lacks_arguments = False
        self._content_tail = ""  # the last few characters of the content
        self._steps = self._read()

    def feed(self, text: str) -> None:
        self._reader.text += text
        next(self._steps, None)

    def end(self) -> None:
        """Marks the end of the text, which releases whatever was held back."""
        self._reader.ended = True
        next(self._steps, None)

    def open(self, name: str) -> Schema:
        if name not in self._schemas or (self.calls and not self._parallel):
            raise MalformedError
        self._close_call()
        index = self.calls[-1].index + 1 if self.calls else 0
        self.calls.append(ToolCall(index, f"call_{secrets.token_hex(12)}", name, ""))
        self._lacks_arguments = True
        return self._schemas[name]

    def write(self, arguments: str) -> None:
        if arguments:
            self.calls.append(replace(self.calls[-1], arguments=arguments))
            self._lacks_arguments = False

    def _close_call(self) -> None:
        if self._lacks_arguments:
            self.write("{}")

    def _read(self) -> Wait[None]:
        reader, answer_format = self._reader, self._answer_format
        dialect = answer_format.dialect
        if answer_format.thinking:
            yield from self._read_reasoning(answer_format.thinking)
        if dialect and (yield from reader.accept(dialect.opener)):
            yield from self._read_calls(dialect)
        elif dialect and dialect.bare:
            required = bool(answer_format.tools and answer_format.tools.required)
            yield from self._read_calls(dialect, is_surely_call=required)
        markers = () if answer_format.constrained and not self.calls else answer_format.markers
        trim = SPACE if dialect and markers else ""
        while not self.finished:
            marker = yield from reader.until(markers, self._add_content, trim)
            if marker is None:
                return
            tail = self._content_tail
            if any(start_of_partial(tail, each) < len(tail) for each in markers):
                # Without a space, the text around a dropped marker could join into a new one.
                self._add_content(" ")
            if dialect and marker == dialect.opener:
                yield from self._read_calls(dialect)

    def _add_content(self, text: str) -> None:
        self.content.append(text)
        self._content_tail = (self._content_tail + text)[-32:]

    def _read_reasoning(self, thinking: Thinking) -> Wait[None]:
        reader = self._reader
        if self.is_thinking or (yield from reader.accept(thinking.opener)):
            self.is_thinking = True
            yield from reader.accept(thinking.label, after="")
            yield from reader.skip()
            yield from reader.until([thinking.closer], self.reasoning.append, trim=SPACE)
            self.is_thinking = False
            yield from reader.skip("\n")

    def _read_calls(self, dialect: Dialect, is_surely_call: bool = True) -> Wait[None]:
        """Reads the tool calls that start at the reader's position.

        Text that turns out to be no call is read again as content. If it was surely meant as a call
        and the answer's end cut it short, the rest is dropped instead.
        """
        start, before = self._reader.at, len(self.calls)
        try:
            yield from dialect.read(self._reader, self)
            self._close_call()
        except MalformedError:
            if self._reader.ended and is_surely_call:
                self._reader.at = len(self._reader.text)
            elif len(self.calls) == before:
                self._reader.at = start
                return
        self.finished = not self._parallel
        yield from self._reader.skip()


def whole_calls(parts: list[ToolCall]) -> list[ToolCall]:
    """Joins the streamed parts of each tool call."""
    grouped: dict[int, list[ToolCall]] = {}
    for part in parts:
        grouped.setdefault(part.index, []).append(part)
    return [
        replace(group[0], arguments="".join(part.arguments for part in group))
        for group in grouped.values()
    ]
