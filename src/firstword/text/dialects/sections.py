"""DeepSeek and Kimi: a section of calls, each with a name and JSON between markers of its own.

Kimi K2 writes, without the line breaks:

<|tool_calls_section_begin|>
<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|>
<|tool_calls_section_end|>

DeepSeek V3.1 has other markers and the bare name. V3 and R1 write `function` in the name's place,
then the name, and then the arguments in a Markdown code block.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from firstword.structured.lark import Lark, either
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import Calls, Dialect, json_arguments, repeated
from firstword.text.messages import Markup, Messages, Spliced, to_json
from firstword.text.reader import Reader, Wait

_FENCE, _END_OF_FENCE = "\n```json\n", "\n```"


class _Sections(Dialect):
    closer: str
    call_opener: str
    separator: str  # it follows the first word of a call
    call_closer: str
    _after_arguments = ""

    @abstractmethod
    def _read_head(self, reader: Reader) -> Wait[str]:
        """Reads what comes before a call's arguments, and returns the tool's name."""

    @abstractmethod
    def _head(self, lark: Lark, name: str) -> str:
        """Returns the Lark expression for what comes before a call's arguments."""

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        yield from reader.expect(self.call_opener)
        while True:
            calls.open((yield from self._read_head(reader)))
            yield from reader.json_value(calls.write)
            yield from reader.accept("```")
            yield from reader.expect(self.call_closer)
            if not (yield from reader.accept(self.call_opener)):
                break
        yield from reader.accept_closer(self.closer)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        body = either(f"{self._head(lark, t.name)} {json_arguments(lark, t)}" for t in tools)
        end = lark.markup(self._after_arguments + self.call_closer)
        call = lark.rule(f"{lark.markup(self.call_opener)} {body} {end}")
        # The next call and the section's end begin alike. Were one of them sure to follow, the
        # characters that they share would be forced, and neither could come as its own token.
        calls = repeated(call, r'"\n"?', many)
        return f"{calls} {lark.markup(self.closer)}"


def _deepseek_marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class DeepSeek(_Sections):
    opener, closer = _deepseek_marker("tool calls begin"), _deepseek_marker("tool calls end")
    call_opener = _deepseek_marker("tool call begin")
    separator = _deepseek_marker("tool sep")
    call_closer = _deepseek_marker("tool call end")
    markers = (opener, closer, call_opener, separator, call_closer)
    needs_own_tokens = True

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self._is_fenced = "```json" in template
        self._after_arguments = _END_OF_FENCE if self._is_fenced else ""

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return DeepSeek.opener in template

    def _read_head(self, reader: Reader) -> Wait[str]:
        name = yield from reader.name()
        yield from reader.expect(self.separator)
        if self._is_fenced:
            name = yield from reader.name()
            yield from reader.expect(_FENCE.strip())
        return name

    def _around_name(self) -> tuple[str, str]:
        return (f"function{self.separator}", _FENCE) if self._is_fenced else ("", self.separator)

    def _head(self, lark: Lark, name: str) -> str:
        return lark.markup(name.join(self._around_name()))

    def adapt(self, messages: Messages) -> Messages:
        """Gives each call the type that clients may leave out, since the templates print it."""
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["type"] = "function"
        return messages

    def instructions(self, tools: Sequence[Tool]) -> dict[str, Any]:
        parts: list[str | Spliced] = ["## Tools\nYou can call these tools:\n"]
        for tool in tools:
            function = tool.declaration["function"]
            parts.append(f"\n### {tool.name}\nDescription: {function['description']}\n")
            parts.append(f"\nParameters: {to_json(function['parameters'])}\n")
        example = self.write([("tool_name", {"argument_name": "value"})])
        parts += ["\nWrite calls in exactly this form, with the arguments as JSON:\n", example]
        return {"content": Spliced(parts)}

    def write(self, calls: Sequence[tuple[str, object]]) -> Spliced:
        before_name, after_name = self._around_name()
        parts: list[str | Markup] = [Markup(self.opener)]
        for index, (name, arguments) in enumerate(calls):
            gap = "\n" if index and self._is_fenced else ""
            parts += [Markup(gap + self.call_opener + before_name), name, Markup(after_name)]
            parts += [to_json(arguments), Markup(self._after_arguments + self.call_closer)]
        return Spliced([*parts, Markup(self.closer)])


class Kimi(_Sections):
    opener, closer = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_opener, call_closer = "<|tool_call_begin|>", "<|tool_call_end|>"
    separator = "<|tool_call_argument_begin|>"
    markers = (opener, closer, call_opener, separator, call_closer)

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return Kimi.opener in template

    def _read_head(self, reader: Reader) -> Wait[str]:
        call_id = yield from reader.name()
        yield from reader.expect(self.separator)
        return call_id.removeprefix("functions.").rpartition(":")[0]

    def _head(self, lark: Lark, name: str) -> str:
        return f"{lark.text(f'functions.{name}')} /:[0-9]{{1,5}}/ {lark.markup(self.separator)}"

    def adapt(self, messages: Messages) -> Messages:
        """Rewrites call ids as the model writes them, since they are where it reads the name."""
        ids: dict[str, str] = {}
        count = 0
        for message in messages:
            if "loop.index0" in self._template:  # the first template counts within each turn
                count = 0
            for call in message.get("tool_calls", ()):
                own = f"functions.{call['function'].get('name')}:{count}"
                ids[str(call.get("id"))] = own
                call["id"] = own
                count += 1
            if (given := str(message.get("tool_call_id"))) in ids and message["role"] == "tool":
                message["tool_call_id"] = ids[given]
        return messages
