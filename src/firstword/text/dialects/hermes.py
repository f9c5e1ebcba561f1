"""Hermes, Qwen2.5, Qwen3 and Granite 4: JSON in tags. Models without a dialect are taught it.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Sequence

from firstword.structured.lark import Lark
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import (
    Calls,
    Dialect,
    json_call,
    read_json_call,
    repeated,
    to_json,
)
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
        parts = lark.text("\n"), json_call(lark, tools), lark.markup("}\n</tool_call>")
        return repeated(lark.rule(" ".join(parts)), lark.markup("\n<tool_call>"), many)


def teaching(tools: Sequence[Tool]) -> str:
    """Returns the text that offers tools to a model which knows no dialect."""
    return _INSTRUCTIONS.format(tools="\n".join(to_json(t.declaration["function"]) for t in tools))
