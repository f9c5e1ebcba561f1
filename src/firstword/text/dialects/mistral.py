"""Mistral, in the three forms that its tokenizers have had.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

import hashlib
import re
from collections.abc import Sequence

from firstword.structured.lark import COLON, COMMA, GAP, Lark, either
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import (
    Calls,
    Dialect,
    json_arguments,
    json_call,
    json_list,
    read_json_list,
)
from firstword.text.messages import Messages
from firstword.text.reader import Reader, Wait

_ID = "[a-zA-Z0-9]{9}"


class Mistral(Dialect):
    opener = "[TOOL_CALLS]"
    markers = (opener, "[CALL_ID]", "[ARGS]")

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "[TOOL_CALLS]" in template

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        if (yield from reader.accept("[")):
            yield from read_json_list(reader, calls)
            return
        name, marker = yield from reader.word("[CALL_ID]", "[ARGS]")
        calls.open(name.strip())
        if marker == "[CALL_ID]":
            yield from reader.word("[ARGS]")
        yield from reader.json_value(calls.write)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        if "[ARGS]" not in self._template:
            call_id = f'({COMMA} /"id"/ {COLON} /"{_ID}"/)?'
            return json_list(json_call(lark, tools, last=call_id), many)
        middle = lark.markup("[ARGS]")
        if "[CALL_ID]" in self._template:
            middle = f"({lark.markup('[CALL_ID]')} /{_ID}/)? {middle}"
        calls = (f"{lark.text(t.name)} {middle} {GAP} {json_arguments(lark, t)}" for t in tools)
        return either(calls)

    def adapt(self, messages: Messages) -> Messages:
        """Rewrites call ids as nine letters and digits, which Mistral's templates insist on."""
        for message in messages:
            if "tool_call_id" in message:
                message["tool_call_id"] = _short(message["tool_call_id"])
            for call in message.get("tool_calls", ()):
                call["id"] = _short(call.get("id"))
        return messages


def _short(given: object) -> str:
    if isinstance(given, str) and re.fullmatch(_ID, given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
