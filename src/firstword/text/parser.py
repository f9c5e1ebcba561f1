"""Sorts a model's text into reasoning, content and tool calls, as it arrives."""

import secrets
from dataclasses import dataclass, replace

from firstword.request import ToolCall
from firstword.structured.schema import Schema
from firstword.structured.tools import ToolUse
from firstword.text.channels import Channels
from firstword.text.detokenizer import start_of_partial
from firstword.text.dialects.dialect import Dialect
from firstword.text.reader import SPACE, MalformedError, Reader, Wait
from firstword.text.thinking import Thinking

_BETWEEN_MESSAGES = "\n\n"


@dataclass(frozen=True)
class AnswerFormat:
    """What one answer may consist of. The parser and the grammar both follow it."""

    thinking: Thinking | None = None
    starts_thinking: bool = False  # the prompt ends with the opener of the reasoning
    dialect: Dialect | None = None
    tools: ToolUse | None = None
    constrained: bool = False  # a grammar binds the content, so markers in it are plain data
    channels: Channels | None = None  # the answer is a series of messages, each with a header

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that give the answer its structure, and so are not content."""
        if self.channels:
            return self.channels.markers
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
        channels = answer_format.channels
        self._steps = self._read_messages(channels) if channels else self._read()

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
        tags: tuple[str, ...] = ()
        if answer_format.thinking:
            tags = yield from self._read_reasoning(answer_format.thinking)
        if dialect and (yield from reader.accept(*dialect.openers)):
            yield from self._read_calls(dialect)
        elif dialect and dialect.bare:
            required = bool(answer_format.tools and answer_format.tools.required)
            yield from self._read_calls(dialect, is_surely_call=required)
        is_data = answer_format.constrained and not self.calls
        markers = () if is_data else answer_format.markers + tags
        trim = SPACE if (dialect or tags) and markers else ""
        while not self.finished and (marker := (yield from self._read_content(markers, trim))):
            if dialect and marker in dialect.openers:
                yield from self._read_calls(dialect)

    def _read_messages(self, channels: Channels) -> Wait[None]:
        """Reads an answer in which each message's header says what the message is."""
        reader, dialect = self._reader, self._answer_format.dialect
        markers = () if self._answer_format.constrained else channels.markers
        while not self.finished and (yield from reader.peek()):
            kind, before = (yield from channels.read_header(reader)), len(self.calls)
            if kind == "call" and dialect:
                yield from self._read_calls(dialect)
            if len(self.calls) > before:  # a call that failed is read again as content
                continue
            if not (yield from reader.peek()):
                return
            if kind == "reasoning":
                if self.reasoning:
                    self.reasoning.append(_BETWEEN_MESSAGES)
                self.is_thinking = True
                yield from reader.until([channels.end], self.reasoning.append)
                self.is_thinking = False
                continue
            if self._content_tail:
                self._add_content(_BETWEEN_MESSAGES)
            while (yield from self._read_content(markers)) not in (channels.end, None):
                pass

    def _read_content(self, markers: tuple[str, ...], trim: str = "") -> Wait[str | None]:
        """Reads content up to the next marker and returns that marker, or None at the end."""
        marker = yield from self._reader.until(markers, self._add_content, trim)
        tail = self._content_tail
        if marker and any(start_of_partial(tail, each) < len(tail) for each in markers):
            # Without a space, the text around a dropped marker could join into a new one.
            self._add_content(" ")
        return marker

    def _add_content(self, text: str) -> None:
        self.content.append(text)
        self._content_tail = (self._content_tail + text)[-32:]

    def _read_reasoning(self, thinking: Thinking) -> Wait[tuple[str, ...]]:
        """Reads any reasoning, and returns the markers that close the content after it."""
        reader, is_free = self._reader, not self._answer_format.constrained
        if is_free:
            yield from reader.skip(thinking.lead)
        if not (self.is_thinking or (yield from reader.accept(thinking.opener))):
            return ()
        self.is_thinking = True
        yield from reader.accept(thinking.label, after="")
        yield from reader.skip()
        yield from reader.until([thinking.closer], self.reasoning.append, trim=SPACE)
        self.is_thinking = False
        yield from reader.skip(SPACE if thinking.is_prose and is_free else "\n")
        if (
            is_free
            and thinking.content_tags
            and (yield from reader.accept(thinking.content_tags[0]))
        ):
            yield from reader.skip()
            return thinking.content_tags[1:]
        return ()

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
