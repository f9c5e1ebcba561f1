"""Llama 3.1 to 3.3: the whole answer is one JSON object, perhaps after <|python_tag|>.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from collections.abc import Sequence

from firstword.structured.lark import COLON, COMMA, GAP, Lark
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import Calls, Dialect, json_call, json_signs, read_json_call
from firstword.text.reader import Reader, Wait


class Llama3(Dialect):
    opener = "<|python_tag|>"
    markers = (opener,)
    bare = True
    parallel = False  # its template refuses a turn with several calls

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<|start_header_id|>" in template and '"parameters": ' in template

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        yield from read_json_call(reader, calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        kind = f'(/"type"/ {COLON} /"function"/ {COMMA})?'
        return f"{GAP} {json_call(lark, tools, 'parameters', first=kind)}"

    def bare_signs(self, name: str) -> tuple[str, ...]:
        return (*json_signs(name), f'{{"type": "function", "name": "{name}"')
