"""Gemma 4: like JSON, but with bare keys in sorted order, and strings between markers.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import json
from collections.abc import Iterable, Sequence

from firstword.structured.lark import GAP, Lark, either
from firstword.structured.schema import MAX_DEPTH, Schema, members, nodes
from firstword.structured.tools import Tool
from firstword.structured.values import ValueRules
from firstword.text.dialects.dialect import Calls, Dialect, read_raw_string
from firstword.text.dialects.literals import ValueReader
from firstword.text.reader import Reader, Wait

_QUOTE, _CLOSER = '<|"|>', "<tool_call|>"


class Gemma(Dialect):
    opener = "<|tool_call>"
    markers = (opener, _CLOSER, _QUOTE)
    ends_thought_by_call = True

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<|tool_call>" in template

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        yield from reader.expect("call:")
        values = _Values(reader, calls, calls.open((yield from reader.word("{"))[0]))
        yield from values.items("}", values.key, MAX_DEPTH)
        yield from reader.accept_closer(_CLOSER)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        calls = (f"{lark.text(f'call:{t.name}')} {_Rules(lark, t).of(t.schema)}" for t in tools)
        return f"{either(calls)} {GAP} {lark.markup(_CLOSER)}"

    def signs(self, name: str) -> tuple[str, ...]:
        return (f"call:{name}{{",)

    def lacks_turn(self, prompt: str) -> bool:
        """After a turn with text, calls and results, the template closes it and opens no other."""
        return prompt.endswith("<turn|>\n")


class _Values(ValueReader):
    quotes = (_QUOTE,)

    def __init__(self, reader: Reader, calls: Calls, schema: Schema) -> None:
        super().__init__(reader, calls)
        self._keys_with_colons = [k for node in nodes(schema) for k in members(node) if ":" in k]

    def string(self, quote: str) -> Wait[None]:
        return read_raw_string(self._reader, self._calls, quote)

    def key(self) -> Wait[None]:
        return self.bare_key(":", self._keys_with_colons)


class _Rules(ValueRules):
    any_key, after_key = r"/[^:,{}<\s][^:,{}<]*:/", GAP

    def key_spellings(self, name: str) -> Sequence[str]:
        return [f"{name}:"]

    def string(self, form: Schema) -> str:
        return f"{self._lark.markup(_QUOTE)} {self.raw_text(form, _QUOTE)}"

    def scalar(self, value: object) -> str:
        if isinstance(value, str):
            return self._lark.markup(_QUOTE + value + _QUOTE)
        return self._lark.text(json.dumps(value))

    def ordered(self, names: Iterable[str]) -> Iterable[str]:
        return sorted(names, key=str.lower)
