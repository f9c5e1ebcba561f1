"""Gemma 4: like JSON, but with bare keys in sorted order, and strings between markers.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from firstword.structured.lark import Lark, either
from firstword.structured.schema import MAX_DEPTH, Schema, alternatives, listed, members, nodes
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import Calls, Dialect, read_raw_string, repeated
from firstword.text.reader import MalformedError, Reader, Wait

_QUOTE, _CLOSER, _COMMA = '<|"|>', "<tool_call|>", '","'
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


class Gemma(Dialect):
    opener = "<|tool_call>"
    markers = (opener, _CLOSER, _QUOTE)

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<|tool_call>" in template

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        yield from reader.expect("call:")
        schema = calls.open((yield from reader.word("{"))[0])
        keys = [f"{key}:" for node in nodes(schema) for key in members(node) if ":" in key]
        yield from _Values(reader, calls, sorted(keys, reverse=True)).items("{}", MAX_DEPTH)
        yield from reader.accept_closer(_CLOSER)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        string = f"{lark.markup(_QUOTE)} {lark.until(_QUOTE)}"
        call = either(
            f"{lark.text(f'call:{tool.name}')} {_Rules(lark, tool.schema, string).of(tool.schema)}"
            for tool in tools
        )
        return repeated(lark.rule(f"{call} {lark.markup(_CLOSER)}"), lark.markup(self.opener), many)


@dataclass(frozen=True)
class _Values:
    """Reads values in Gemma's syntax, and writes them as JSON."""

    reader: Reader
    calls: Calls
    keys_with_colons: list[str]  # a key comes before any key that is a prefix of it

    def items(self, brackets: str, depth: int) -> Wait[None]:
        """Reads an object or an array whose opening bracket has been read."""
        reader, calls = self.reader, self.calls
        calls.write(brackets[0])
        more = not (yield from reader.accept(brackets[1]))
        while more:
            if brackets == "{}":
                known = yield from reader.accept(*self.keys_with_colons)
                key = known[:-1] if known else (yield from reader.word(":"))[0].strip()
                calls.write(json.dumps(key.replace(_QUOTE, ""), ensure_ascii=False) + ": ")
            yield from self._value(depth)
            if more := (yield from reader.expect(",", brackets[1])) == ",":
                calls.write(", ")
        calls.write(brackets[1])

    def _value(self, depth: int) -> Wait[None]:
        start = yield from self.reader.accept(_QUOTE, "{", "[")
        if start == _QUOTE:
            yield from read_raw_string(self.reader, self.calls, _QUOTE)
        elif start and depth:
            yield from self.items("{}" if start == "{" else "[]", depth - 1)
        else:
            yield from self.reader.skip()
            word = (yield from self.reader.scalar()).replace("None", "null")
            if start or not _SCALAR.fullmatch(word):
                raise MalformedError
            self.calls.write(word)


def _within(brackets: str, items: Iterable[str]) -> str:
    return f'"{brackets[0]}" {_COMMA.join(items)} "{brackets[1]}"'


class _Rules:
    """Writes the rules that enforce a schema's types, fields, constants and numeric bounds."""

    def __init__(self, lark: Lark, root: Schema, string: str) -> None:
        self._lark, self._root, self._string = lark, root, string
        self._named: dict[int, tuple[object, str]] = {}

    def of(self, schema: object) -> str:
        """Returns the name of the rule for a subschema, which is written only once."""
        if id(schema) not in self._named:
            self._named[id(schema)] = schema, (name := self._lark.declare())
            forms = alternatives(schema, self._root) or [{"type": "null"}]
            self._lark.rule(either(map(self._form, forms)), name)
        return self._named[id(schema)][1]

    def _form(self, form: Schema) -> str:
        kind = form["type"]
        if values := listed(form, "enum"):
            return either(map(self._constant, values))
        if kind == "string":
            return self._string
        if kind in ("number", "integer"):
            return self._lark.json(
                {k: form[k] for k in ("type", *_BOUNDS) if k in form}, compact=True
            )
        if kind in ("boolean", "null"):
            return '"null"' if kind == "null" else '("true" | "false")'
        if kind == "array":
            return self._array(form)
        if kind == "object":
            return self._object(form)
        return either(self._form({"type": each}) for each in _TYPES)

    def _array(self, form: Schema) -> str:
        least, most = form.get("minItems"), form.get("maxItems")
        if (fixed := listed(form, "prefixItems")) or most == 0:
            return _within("[]", (f" {self.of(each)} " for each in fixed))
        least, item = least if type(least) is int else 0, self.of(form.get("items"))
        count = f"{{{max(least - 1, 0)},{most - 1 if type(most) is int else ''}}}"
        items = item if most == 1 else f"{item} ({_COMMA} {item}){count}"
        return _within("[]", [items if least else f"({items})?"])

    def _object(self, form: Schema) -> str:
        others = form.get("additionalProperties")
        if not members(form) and others is not False:
            pair = f"/[^:,{{}}<\\s][^:,{{}}<]*:/ {self.of(others)}"
            return _within("{}", [f"({pair} ({_COMMA} {pair})*)?"])
        fields = [
            (f"{self._lark.text(f'{name}:')} {self.of(schema)}", name in listed(form, "required"))
            for name, schema in sorted(members(form).items(), key=lambda item: item[0].lower())
        ]
        return _within("{}", [self._lark.fields(fields, _COMMA)])

    def _constant(self, value: object) -> str:
        lark = self._lark
        if isinstance(value, str):
            return lark.markup(_QUOTE + value + _QUOTE)
        if isinstance(value, list):
            return _within("[]", map(self._constant, value))
        if isinstance(value, dict):
            return _within("{}", (lark.text(f"{k}:") + self._constant(v) for k, v in value.items()))
        return lark.text(json.dumps(value))
