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

from firstword.structured.lark import GAP, Lark, either
from firstword.structured.schema import Schema, alternatives, listed, members, standalone
from firstword.structured.tools import Tool
from firstword.structured.values import JsonRules, constants
from firstword.text.dialects.dialect import (
    PYTHON_CONSTANTS,
    Calls,
    Dialect,
    read_raw_string,
)
from firstword.text.messages import to_json
from firstword.text.reader import Reader, Wait

_CLOSER = "</tool_call>"
_ANY_KEY = r"/[^<>\n]+/"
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
        objects = alternatives(schema, schema)
        known = {key: value for form in objects for key, value in members(form).items()}
        others = next(filter(None, (form.get("additionalProperties") for form in objects)), None)
        while tag == key_tag:
            key, _ = yield from reader.word(self._after_key[0])
            calls.write(f"{before}{to_json(key)}: ")
            before, forms = ", ", alternatives(known.get(key, others), schema)
            for piece in self._after_key[1:]:
                yield from reader.accept(piece, after="")
            if (yield from reader.accept(self._after_value.lstrip(), after="")):
                calls.write('""')  # an empty value may share its one line break between the tags
            elif all(form["type"] == "string" for form in forms):
                yield from read_raw_string(reader, calls, self._after_value)
            else:
                calls.write(_as_json((yield from reader.word(self._after_value))[0], forms))
            tag = yield from reader.expect(key_tag, last_tag)
        calls.write("{}" if before == "{" else "}")
        if last_tag != _CLOSER:
            yield from reader.accept_closer(_CLOSER)

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        last_tag, *closer = self._after_arguments.split()
        functions = either(self._function(lark, tool) for tool in tools)
        # A call that lacked its opener may lack its closer too.
        ending = f"({GAP} {lark.markup(_CLOSER)})?" if closer else ""
        return f"{GAP} {functions} {GAP} {lark.markup(last_tag)} {ending}"

    def _function(self, lark: Lark, tool: Tool) -> str:
        """Returns the Lark expression for one tool's name and arguments."""
        rules = JsonRules(lark, tool)
        before_key = f"{GAP} {lark.markup(self._before_key.strip())}"

        def argument(key: str, schema: object) -> str:
            forms = alternatives(schema, tool.schema) or [{"type": "null"}]
            values = [value for form in forms for value in self._values(lark, rules, form, tool)]
            if (any_text := lark.until(self._after_value)) in values:
                values = [any_text]  # the others would only compete with it for the same text
            return f"{before_key} {key} {lark.markup(''.join(self._after_key))} {either(values)}"

        forms = (
            rules.pairs(
                form,
                lambda name, schema: argument(lark.text(name), schema),
                lambda names, schema: argument(lark.other_than(_ANY_KEY, names), schema),
                separator="",
            )
            for form in alternatives(tool.schema, tool.schema)
        )
        head = lark.text(tool.name.join(self._around_name).strip())
        return f"{head} {either(form or lark.text('') for form in forms)}"

    def _values(self, lark: Lark, rules: JsonRules, form: Schema, tool: Tool) -> list[str]:
        """Returns Lark expressions for the values of a plain schema, each with its closing tag."""
        words: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
        if values := constants(form) or words.get(str(form["type"])):
            spellings = [value if isinstance(value, str) else to_json(value) for value in values]
            spellings += [str(v) for v in values if v is None or isinstance(v, bool)]
            return [lark.markup(spelling + self._after_value) for spelling in spellings]
        if form["type"] in ("string", None):
            return [rules.raw_text(form, self._after_value)]
        if tool.strict:
            value = lark.json(standalone(form, tool.schema), compact=True)
        else:
            value = rules.plain(form)
        return [f"{value} {lark.markup(self._after_value)}"]


class QwenXML(_Tagged):
    markers = (_Tagged.opener, _CLOSER)
    _around_name = "\n<function=", ">"
    _before_key, _after_key = "\n<parameter=", (">", "\n")
    _after_value, _after_arguments = "\n</parameter>", f"\n</function>\n{_CLOSER}"
    ends_thought_by_call = True

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<tool_call>" in template and "<parameter=" in template

    def signs(self, name: str) -> tuple[str, ...]:
        return f"\n<function={name}>", f"<function={name}>"

    def bare_signs(self, name: str) -> tuple[str, ...]:
        return (f"<function={name}>",)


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
