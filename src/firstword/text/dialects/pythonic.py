"""LFM2 and OLMo 3: calls as Python writes them. A value may be Python's or JSON's, or a mixture.

<|tool_call_start|>[weather(city='Oslo', hourly=True), now()]<|tool_call_end|>

<function_calls>weather(city="Oslo", hourly=true)
now()</function_calls>
"""

import string
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from firstword.structured.lark import COLON, COMMA, Lark, bracketed, either
from firstword.structured.schema import MAX_DEPTH, Schema, alternatives, members, nodes, standalone
from firstword.structured.tools import Tool
from firstword.structured.values import ValueRules
from firstword.text.dialects.dialect import (
    Calls,
    Dialect,
    enclosed,
    repeated,
    write_characters,
)
from firstword.text.dialects.literals import ValueReader
from firstword.text.messages import Messages, Spliced, to_json
from firstword.text.reader import MalformedError, Reader, Wait

_ESCAPES = dict(zip("\\'\"abfnrtv\n", [*"\\'\"\a\b\f\n\r\t\v", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_ANY_ARGUMENT = r"""/[^=(),'" \t\r\n]+=/"""
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"\\([^xuUN]|x{_HEX}{{2}}|u{_HEX}{{4}}|U00(0{_HEX}|10){_HEX}{{4}})"
# Some templates leave line breaks within a string as they are, so models do too.
_STRING = rf"""('([^'\\]|{_ESCAPE})*'|"([^"\\]|{_ESCAPE})*")"""


class _Pythonic(Dialect):
    closer: str
    brackets: tuple[str, str]  # around all the calls
    between_calls: str

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        yield from reader.expect(self.brackets[0])
        while True:
            name = yield from reader.name()
            yield from reader.expect("(")
            known = [key for node in nodes(calls.open(name)) for key in members(node) if "=" in key]
            values = _Values(reader, calls)
            yield from values.items(")", partial(values.bare_key, "=", known), MAX_DEPTH)
            yield from reader.skip()
            if (yield from reader.accept(",")) is None and (yield from reader.peek()) in "]<":
                break
        yield from reader.accept(self.brackets[1])
        yield from reader.accept_closer(self.closer)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        call = lark.rule(either(_Rules(lark, tool).call() for tool in tools))
        between = COMMA if "," in self.between_calls else lark.text(self.between_calls)
        calls = repeated(call, between, many)
        if all(self.brackets):
            calls = bracketed("".join(self.brackets), calls)
        return f"{calls} {lark.markup(self.closer)}"

    def write(self, calls: Sequence[tuple[str, object]]) -> Spliced:
        written = []
        for name, arguments in calls:
            named = arguments if isinstance(arguments, dict) else {"invalid_json": arguments}
            pairs = (f"{key}={self._literal(value)}" for key, value in named.items())
            written.append(f"{name}({', '.join(pairs)})")
        text = self.between_calls.join(written).join(self.brackets)
        return enclosed(self.opener, text, self.closer)

    def _literal(self, value: object) -> str:
        return to_json(value)


class LFM2(_Pythonic):
    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"
    markers = (opener, closer)
    brackets, between_calls = ("[", "]"), ", "

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        # The first templates write no calls, and are known by the way in which they list tools.
        lists_tools = "List of tools: " in template and "<|im_start|>" in template
        return lists_tools or LFM2.opener in template

    def _literal(self, value: object) -> str:
        return str(value) if value is None or isinstance(value, bool) else to_json(value)


class OLMo3(_Pythonic):
    opener, closer = "<function_calls>", "</function_calls>"
    markers = (opener, closer)
    brackets, between_calls = ("", ""), "\n"

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return OLMo3.opener in template and "<|im_start|>environment" in template

    def adapt(self, messages: Messages) -> Messages:
        """Gives tool results the role `environment`, without which OLMo 3 Think drops them."""
        return [m | {"role": "environment"} if m["role"] == "tool" else m for m in messages]

    def instructions(self, tools: Sequence[Tool]) -> dict[str, Any]:
        """Fills in `functions`, without which OLMo 3 Think is told that it has none."""
        example = self.write([("function_name", {"argument_name": "value"})])
        text = "You can call the functions that follow. Write calls in this form: "
        functions = to_json([tool.declaration for tool in tools])
        return {"content": Spliced([text, example]), "functions": functions}


class _Values(ValueReader):
    quotes = ("'", '"')

    def string(self, quote: str) -> Wait[None]:
        write = partial(write_characters, self._calls)
        self._calls.write('"')
        while (found := (yield from self._reader.until([quote, "\\"], write))) == "\\":
            self._calls.write((yield from self._escape()))
        if found is None:
            raise MalformedError
        self._calls.write('"')

    def _escape(self) -> Wait[str]:
        """Reads what follows a backslash, and returns its meaning as JSON spells it."""
        reader = self._reader
        if digits := (yield from reader.take(string.octdigits, limit=3)):
            return to_json(chr(int(digits, 8)))[1:-1]
        kind = yield from reader.take("".join([*_ESCAPES, *_HEX_DIGITS]), limit=1)
        if kind not in _HEX_DIGITS:
            return to_json(_ESCAPES.get(kind, "\\"))[1:-1]  # an unknown escape keeps its backslash
        digits = yield from reader.take(string.hexdigits, limit=_HEX_DIGITS[kind])
        if len(digits) < _HEX_DIGITS[kind] or (code := int(digits, 16)) > sys.maxunicode:
            raise MalformedError
        # Half of a surrogate pair can only be written as an escape.
        return f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else to_json(chr(code))[1:-1]

    def key(self) -> Wait[None]:
        yield from self.string((yield from self._reader.expect(*self.quotes)))
        yield from self._reader.expect(":")


class _Rules(ValueRules):
    any_key, after_key = f"/{_STRING}/", COLON

    def call(self) -> str:
        """Matches a call to the tool."""
        arguments = (
            self.fields(form, lambda name: [f"{name}="], _ANY_ARGUMENT, after_key="") or '""'
            for form in alternatives(self._tool.schema, self._tool.schema)
        )
        return f"{self._lark.text(self._tool.name)} {bracketed('()', either(arguments))}"

    def of(self, schema: object) -> str:
        """Holds a strict tool's values to JSON's spelling, in which every keyword is enforced."""
        if self._tool.strict and isinstance(schema, dict):
            return self._lark.json(standalone(schema, self._tool.schema), compact=True)
        return super().of(schema)

    def key_spellings(self, name: object) -> Sequence[str]:
        return list(dict.fromkeys([to_json(name), repr(name)]))

    def scalar(self, value: object) -> str:
        return either(map(self._lark.text, self.key_spellings(value)))

    def string(self, form: Schema) -> str:
        return f"/{_STRING}/"
