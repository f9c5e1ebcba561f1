"""Qwen3-Coder and Qwen3.5: a tag for each argument. Only the schema says which are strings.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import json
from collections.abc import Sequence

from firstword.structured.lark import Lark, either
from firstword.structured.schema import Schema, alternatives, listed, members, nodes
from firstword.structured.tools import Tool
from firstword.text.dialects.dialect import Calls, Dialect, read_raw_string, repeated
from firstword.text.reader import Reader, Wait

_END = "\n</parameter>"
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the template prints them
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class QwenXML(Dialect):
    opener = "<tool_call>"
    markers = (opener, "</tool_call>")

    @staticmethod
    def is_spoken_by(template: str) -> bool:
        return "<tool_call>" in template and "<parameter=" in template

    def read(self, reader: Reader, calls: Calls) -> Wait[None]:
        yield from reader.expect("<function=")
        schema, before = calls.open((yield from reader.word(">"))[0]), "{"
        known = {k: v for form in alternatives(schema, schema) for k, v in members(form).items()}
        while (yield from reader.expect("<parameter=", "</function>")) == "<parameter=":
            name, _ = yield from reader.word(">")
            calls.write(f"{before}{json.dumps(name, ensure_ascii=False)}: ")
            before, forms = ", ", alternatives(known.get(name), schema)
            yield from reader.accept("\n", after="")
            if all(form["type"] == "string" for form in forms):
                yield from read_raw_string(reader, calls, _END)
            else:
                calls.write(_as_json((yield from reader.word(_END))[0], forms))
        calls.write("{}" if before == "{" else "}")
        yield from reader.accept_closer("</tool_call>")

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str:
        text = lark.until(_END)
        functions = either(_function(lark, tool, text) for tool in tools)
        end = lark.markup("\n</function>\n</tool_call>")
        return repeated(lark.rule(f"{functions} {end}"), lark.markup("\n<tool_call>"), many)


def _as_json(text: str, forms: list[Schema]) -> str:
    """Returns an argument as JSON: a string, unless it parses as another type that is allowed."""
    try:
        value = json.loads(_PYTHON.get(text.strip(), text))
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        written.encode()
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    fitting = [None, _TYPES.get(type(value), "null"), "number" if type(value) is int else None]
    fits = any(form["type"] in fitting and text not in listed(form, "enum") for form in forms)
    return written if fits and not isinstance(value, str) else json.dumps(text, ensure_ascii=False)


def _function(lark: Lark, tool: Tool, text: str) -> str:
    """Returns the Lark expression for a call to one tool. `text` matches a free-form value."""

    def parameters(form: Schema) -> str:
        if not members(form) and form.get("additionalProperties") is not False:
            return f"(/\\n<parameter=[^>\\n]+>\\n/ {text})*"
        fields = []
        for name, schema in members(form).items():
            head = lark.text(f"\n<parameter={name}>\n")
            forms = alternatives(schema, tool.schema)
            if values := [value for each in forms for value in _values(lark, each, tool, text)]:
                chosen = text if text in values else either(values)
                fields.append((f"{head} {chosen}", name in listed(form, "required")))
        return lark.fields(fields)

    head = lark.text(f"\n<function={tool.name}>")
    return f"{head} {either(map(parameters, alternatives(tool.schema, tool.schema)))}"


def _values(lark: Lark, form: Schema, tool: Tool, text: str) -> list[str]:
    """Returns Lark expressions for the values of a plain schema, each with its closing tag."""
    constants: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
    if values := listed(form, "enum") or constants.get(str(form["type"])):
        spellings = [v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
        spellings += [str(value) for value in values if value is None or isinstance(value, bool)]
        return [lark.text(spelling + _END) for spelling in spellings]
    if form["type"] in ("string", None):
        return [text]
    # The subschema is compiled alone, so its references need a copy of the whole schema.
    part = json.loads(json.dumps(form))
    if any("$ref" in node for node in nodes(part)):
        part["$defs"] = {"whole": json.loads(json.dumps(tool.schema))}
        for node in nodes(part):
            if str(node.get("$ref")).startswith("#"):
                node["$ref"] = "#/$defs/whole" + node["$ref"][1:]
    return [f"{lark.json(part, compact=True, lenient=not tool.strict)} {lark.text(_END)}"]
