"""Qwen's XML and GLM: each argument is text between tags. Only the schema says which are strings.

<tool_call>                  <tool_call>weather
<function=weather>           <arg_key>city</arg_key>
<parameter=city>             <arg_value>Oslo</arg_value>
Oslo                         </tool_call>
</parameter>
</function>
</tool_call>

Qwen3-Coder, Qwen3.5, Nemotron 3 and LFM3 write the first. GLM 4.7 leaves out the line breaks.
"""

import json
import re
from collections.abc import Sequence

from firstword.structured.lark import Lark, either
from firstword.structured.schema import Schema, alternatives, listed, members, standalone
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import (
    PYTHON_CONSTANTS,
    Calls,
    Dialect,
    read_raw_string,
    repeated,
    to_json,
)
from firstword.text.reader import Reader, Wait

_CLOSER = "</tool_call>"
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class _Tagged(Dialect):
    """The attributes hold the text around each part of a call, with the template's line breaks."""

    opener = "<tool_call>"
    _around_name: tuple[str, str]
    _before_key: str
    _after_key: tuple[str, ...]  # the pieces between a key and its value
    _after_value: str
    _after_arguments: str

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        key_tag, last_tag = self._before_key.strip(), self._after_arguments.split()[0]
        yield from reader.expect(self._around_name[0].strip())
        name = yield from reader.name()
        yield from reader.expect(self._around_name[1])
        tag = yield from reader.expect(key_tag, last_tag)
        schema, before = calls.open(name), "{"
        known = {k: v for form in alternatives(schema, schema) for k, v in members(form).items()}
        while tag == key_tag:
            key, _ = yield from reader.word(self._after_key[0])
            calls.write(f"{before}{to_json(key)}: ")
            before, forms = ", ", alternatives(known.get(key), schema)
            for piece in self._after_key[1:]:
                yield from reader.accept(piece, after="")
            if all(form["type"] == "string" for form in forms):
                yield from read_raw_string(reader, calls, self._after_value)
            else:
                calls.write(_as_json((yield from reader.word(self._after_value))[0], forms))
            tag = yield from reader.expect(key_tag, last_tag)
        calls.write("{}" if before == "{" else "}")
        if last_tag != _CLOSER:
            yield from reader.accept_closer(_CLOSER)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        text = lark.until(self._after_value)
        functions = either(self._function(lark, tool, text) for tool in tools)
        call = lark.rule(f"{functions} {lark.markup(self._after_arguments)}")
        # Nemotron 3 ends its last call with a line break, which must not commit it to another.
        gap = r"/\n{1,2}/?"
        calls = repeated(call, f"{gap} {lark.markup(self.opener)}", many)
        return f"{calls} {gap}" if many else calls

    def _function(self, lark: Lark, tool: Tool, text: str) -> str:
        """Returns the Lark expression for a call to one tool. `text` matches a free-form value."""
        after_key = "".join(self._after_key)

        def parameters(form: Schema) -> str:
            if not members(form) and form.get("additionalProperties") is not False:
                key = f"{lark.markup(self._before_key)} /[^<>\\n]+/ {lark.markup(after_key)}"
                return f"({key} {text})*"
            fields = []
            for name, schema in members(form).items():
                head = lark.markup(self._before_key + name + after_key)
                forms = alternatives(schema, tool.schema)
                if values := [v for each in forms for v in self._values(lark, each, tool, text)]:
                    chosen = text if text in values else either(values)
                    fields.append((f"{head} {chosen}", name in listed(form, "required")))
            return lark.fields(fields)

        head = lark.text(tool.name.join(self._around_name))
        return f"{head} {either(map(parameters, alternatives(tool.schema, tool.schema)))}"

    def _values(self, lark: Lark, form: Schema, tool: Tool, text: str) -> list[str]:
        """Returns Lark expressions for the values of a plain schema, each with its closing tag."""
        constants: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
        if values := listed(form, "enum") or constants.get(str(form["type"])):
            spellings = [value if isinstance(value, str) else to_json(value) for value in values]
            spellings += [str(v) for v in values if v is None or isinstance(v, bool)]
            return [lark.markup(spelling + self._after_value) for spelling in spellings]
        if form["type"] in ("string", None):
            return [text]
        value = lark.json(standalone(form, tool.schema), compact=True, lenient=not tool.strict)
        return [f"{value} {lark.markup(self._after_value)}"]


class QwenXML(_Tagged):
    markers = (_Tagged.opener, _CLOSER)
    _around_name = "\n<function=", ">"
    _before_key, _after_key = "\n<parameter=", (">", "\n")
    _after_value, _after_arguments = "\n</parameter>", f"\n</function>\n{_CLOSER}"

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<tool_call>" in template and "<parameter=" in template


class GLM(_Tagged):
    markers = (_Tagged.opener, _CLOSER, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    _around_name = "", ""
    _after_value = "</arg_value>"

    def __init__(self, template: str) -> None:
        super().__init__(template)
        gap = "\n" if re.search(r"</arg_key>(\n|\\n)", template) else ""
        self._before_key, self._after_key = f"{gap}<arg_key>", ("</arg_key>", gap, "<arg_value>")
        self._after_arguments = gap + _CLOSER

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<tool_call>" in template and "<arg_key>" in template


def _as_json(text: str, forms: list[Schema]) -> str:
    """Returns an argument as JSON: a string, unless it parses as another type that is allowed."""
    try:
        value = json.loads(PYTHON_CONSTANTS.get(text.strip(), text))
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        written.encode()
    except (ValueError, RecursionError):
        return to_json(text)
    fitting = [None, _TYPES.get(type(value), "null"), "number" if type(value) is int else None]
    fits = any(form["type"] in fitting and text not in listed(form, "enum") for form in forms)
    return written if fits and not isinstance(value, str) else to_json(text)
