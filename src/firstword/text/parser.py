"""Sorts a model's text into reasoning, content and tool calls, as it arrives."""

import secrets
from dataclasses import dataclass, replace
from functools import cached_property

from firstword.request import ToolCall
from firstword.structured.schema import Schema
from firstword.structured.tools import ToolUse
from firstword.text.channels import Channels
from firstword.text.detokenizer import start_of_partial
from firstword.text.dialects.dialect import Dialect
from firstword.text.reader import SPACE, MalformedError, Reader, Wait
from firstword.text.thinking import Thinking

_BETWEEN_MESSAGES = "\n\n"
_AROUND_CALLS = "\n"  # it stands for the whitespace that was trimmed around a call or a thought


@dataclass(frozen=True)
class AnswerFormat:
    """What one answer may consist of. The parser and the grammar both follow it."""

    thinking: Thinking | None = None
    starts_thinking: bool = False  # the prompt ends with the opener of the reasoning
    dialect: Dialect | None = None
    tools: ToolUse | None = None
    constrained: bool = False  # a grammar binds the content, so markers in it are plain data
    channels: Channels | None = None  # the answer is a series of messages, each with a header
    ends_thought_by_call: bool = False  # the model may open a call without closing its reasoning
    prefill: str = ""  # the start of the content or of the reasoning, which ends the prompt

    @property
    def is_bound(self) -> bool:
        """Whether the answer must meet a constraint or make a call."""
        return self.constrained or bool(self.tools and self.tools.required)

    @cached_property
    def calls_in_thought(self) -> dict[str, str]:
        """Maps each text that starts a call within reasoning to its part after the opener.

        The text names a tool, so that reasoning may still mention the opener.
        """
        if not (self.ends_thought_by_call and self.dialect and self.tools):
            return {}
        signs = (sign for tool in self.tools.allowed for sign in self.dialect.signs(tool.name))
        return {self.dialect.opener + sign: sign for sign in signs}

    @cached_property
    def bare_calls(self) -> tuple[str, ...]:
        """The texts that start a call although its opener is missing."""
        if not (self.dialect and self.tools):
            return ()
        return tuple(s for tool in self.tools.allowed for s in self.dialect.bare_signs(tool.name))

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
        self.finished = False  # the answer has made its calls, and nothing may follow them
        self._answer_format, self._reader = answer_format, Reader()
        tools = answer_format.tools
        self._schemas = {tool.name: tool.schema for tool in tools.allowed} if tools else {}
        self._parallel = bool(tools and tools.parallel)
        self._lacks_arguments = self._needs_break = False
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
        dialect, thinking = answer_format.dialect, answer_format.thinking
        tags = (yield from self._read_reasoning(thinking)) if thinking else ()
        if dialect and not self.calls:
            has_begun = yield from self._read_next_call(dialect)
            tools = answer_format.tools
            # Under "auto", the grammar has not bound a call that starts in an unusual way.
            is_safe = tools and (answer_format.is_bound or not any(t.strict for t in tools.allowed))
            if tools and dialect.bare and is_safe and not has_begun:
                yield from self._read_calls(dialect, is_surely_call=tools.required)
        if dialect and self.calls and answer_format.is_bound:
            # Such an answer has no room for free text, so it ends where the calls do.
            while not self.finished and (yield from self._read_next_call(dialect)):
                pass
            self.finished = True
        markers = () if answer_format.constrained else answer_format.markers + tags
        signs = answer_format.bare_calls if markers and dialect and not dialect.bare else ()
        trim = SPACE if (dialect or tags) and markers else ""
        while not self.finished:
            marker = yield from self._read_content(markers, trim, signs)
            if marker is None:
                return
            if dialect and marker in signs:
                reader.at -= len(marker)
                if not (yield from self._read_calls(dialect)):
                    self._add_content(marker)
                    reader.at += len(marker)
            elif dialect and marker in dialect.openers:
                yield from self._read_calls(dialect)
            elif thinking and thinking.label and marker == thinking.opener:
                yield from self._read_thought(thinking)  # Gemma 4 opens its channel at any place
                self._needs_break = bool(trim)

    def _read_next_call(self, dialect: Dialect) -> Wait[bool]:
        """Reads the calls that start here after any whitespace, and returns whether any did."""
        if (yield from self._reader.accept(*dialect.openers)):
            return (yield from self._read_calls(dialect))
        is_data = self._answer_format.constrained and not self.calls
        signs = () if is_data else self._answer_format.bare_calls
        if sign := (yield from self._reader.accept(*signs)):
            self._reader.at -= len(sign)
            return (yield from self._read_calls(dialect))
        return False

    def _read_messages(self, channels: Channels) -> Wait[None]:
        """Reads an answer in which each message's header says what the message is."""
        reader, dialect = self._reader, self._answer_format.dialect
        markers = () if self._answer_format.constrained else channels.markers
        while not self.finished and (yield from reader.peek()):
            kind = "reasoning" if self.is_thinking else (yield from channels.read_header(reader))
            if kind == "call" and dialect and (yield from self._read_calls(dialect)):
                continue  # a call that failed is read again as content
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

    def _read_content(
        self, markers: tuple[str, ...], trim: str = "", signs: tuple[str, ...] = ()
    ) -> Wait[str | None]:
        """Reads content up to the next marker or sign and returns that, or None at the end."""
        marker = yield from self._reader.until(markers + signs, self._add_content, trim)
        tail = self._content_tail
        if marker and any(start_of_partial(tail, each) < len(tail) for each in markers):
            # Without a space, the text around a dropped marker could join into a new one.
            self._add_content(" ")
        return marker

    def _add_content(self, text: str) -> None:
        if self._needs_break and self._content_tail:
            text = _AROUND_CALLS + text
        self._needs_break = False
        self.content.append(text)
        self._content_tail = (self._content_tail + text)[-32:]

    def _read_reasoning(self, thinking: Thinking) -> Wait[tuple[str, ...]]:
        """Reads any reasoning, and returns the markers that close the content after it."""
        reader, is_free = self._reader, not self._answer_format.constrained
        is_continued = self.is_thinking and bool(self._answer_format.prefill)
        if is_free and not self.is_thinking:
            yield from reader.skip(thinking.lead)
        if not (self.is_thinking or (yield from reader.accept(thinking.opener))):
            return ()
        yield from self._read_thought(thinking, is_continued=is_continued)
        yield from reader.skip(SPACE if thinking.is_prose and is_free else "\n")
        if (
            is_free
            and thinking.content_tags
            and (yield from reader.accept(thinking.content_tags[0]))
        ):
            yield from reader.skip()
            return thinking.content_tags[1:]
        return ()

    def _read_thought(self, thinking: Thinking, is_continued: bool = False) -> Wait[None]:
        """Reads what follows the opener of reasoning, up to its closer or the end of the answer."""
        reader, dialect = self._reader, self._answer_format.dialect
        signs = self._answer_format.calls_in_thought
        self.is_thinking = True
        if not is_continued:
            yield from reader.accept(thinking.label, after="")
            yield from reader.skip()
        end = yield from reader.until([thinking.closer, *signs], self.reasoning.append, trim=SPACE)
        if dialect and end in signs:
            reader.at -= len(signs[end])
            ends = [thinking.closer, *dialect.openers]
            while end not in (thinking.closer, None) and not self.finished:
                self.is_thinking = False
                yield from self._read_calls(dialect)
                if not self.finished:
                    end = yield from reader.until(ends, self.reasoning.append, trim=SPACE)
            # A model that does close its thought would now write the same calls again.
            self.finished = True
        self.is_thinking = False

    def _read_calls(self, dialect: Dialect, is_surely_call: bool = True) -> Wait[bool]:
        """Reads the tool calls that start at the reader's position, and returns whether any did.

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
                return False
        self.finished, self._needs_break = not self._parallel, True
        yield from self._reader.skip()
        return True


def whole_calls(parts: list[ToolCall]) -> list[ToolCall]:
    """Joins the streamed parts of each tool call."""
    grouped: dict[int, list[ToolCall]] = {}
    for part in parts:
        grouped.setdefault(part.index, []).append(part)
    return [
        replace(group[0], arguments="".join(part.arguments for part in group))
        for group in grouped.values()
    ]
