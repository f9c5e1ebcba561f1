"""Granite 3 and Nemotron Nano v2: a marker, and then all the calls as one JSON list.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]
<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo"}}]</TOOLCALL>
"""

from collections.abc import Sequence

from firstword.structured.lark import GAP, Lark
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import (
    Calls,
    Dialect,
    enclosed,
    json_call,
    json_list,
    read_json_list,
)
from firstword.text.messages import Spliced, to_json
from firstword.text.reader import Reader, Wait


class _JsonList(Dialect):
    closer = ""

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        yield from reader.expect("[")
        yield from read_json_list(reader, calls)
        if self.closer:
            yield from reader.accept_closer(self.closer)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        closer = f"{GAP} {lark.markup(self.closer)}" if self.closer else ""
        return f"{json_list(json_call(lark, tools), many)} {closer}"

    def write(self, calls: Sequence[tuple[str, object]]) -> Spliced:
        listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return enclosed(self.opener, to_json(listed), self.closer)


class Granite3(_JsonList):
    opener = "<|tool_call|>"
    markers = (opener, "<tool_call>")

    @property
    def openers(self) -> tuple[str, ...]:
        """Granite 3.1 writes the second, although its template asks for the first."""
        return self.markers

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<|tool_call|>" in template and "<|start_of_role|>" in template


class Nemotron(_JsonList):
    opener, closer = "<TOOLCALL>", "</TOOLCALL>"
    markers = (opener, closer)

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<TOOLCALL>" in template
