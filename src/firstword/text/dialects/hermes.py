"""Hermes, Qwen2.5, Qwen3 and Granite 4: JSON in tags. Models without a dialect are taught it.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Sequence

from firstword.structured.lark import GAP, Lark
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import (
    Calls,
    Dialect,
    json_call,
    json_signs,
    read_json_call,
)
from firstword.text.messages import to_json
from firstword.text.reader import Reader, Wait

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON between these tags:
<tool_call>
{{"name": "function name", "arguments": {{"argument name": "value"}}}}
</tool_call>
Its result will come back to you between <tool_response> tags."""


class Hermes(Dialect):
    opener = "<tool_call>"
    markers = (opener, "</tool_call>")

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<tool_call>" in template

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        yield from read_json_call(reader, calls)
        yield from reader.accept_closer("</tool_call>")

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        return f"{GAP} {json_call(lark, tools)} {GAP} {lark.markup('</tool_call>')}"

    def signs(self, name: str) -> tuple[str, ...]:
        return tuple(gap + sign for gap in ("\n", "") for sign in json_signs(name))


def teaching(tools: Sequence[Tool]) -> str:
    """Returns the text that offers tools to a model which knows no dialect."""
    return _INSTRUCTIONS.format(tools="\n".join(to_json(t.declaration["function"]) for t in tools))
